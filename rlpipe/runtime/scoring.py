"""Plays a saved policy on episodes that neither training nor its evaluations have seen."""

import contextlib
import math
from collections.abc import Callable

from rlpipe.acting.evaluator import BaseEvaluator
from rlpipe.algorithms.base import BaseAlgorithm
from rlpipe.runtime.evaluators import make_evaluator
from rlpipe.runtime.rebuild import algorithm_from, evaluation_of
from rlpipe.sources.watchdog import watching
from rlpipe.spec.config import EnvConfig, EvaluationConfig, parse
from rlpipe.spec.errors import ConfigError, RunError, warn
from rlpipe.spec.job import Stream, derive_seed, in_work_dir
from rlpipe.spec.reports import Evaluation
from rlpipe.spec.results import Penalty, charge_failures, failure_warning, no_episode_finishes
from rlpipe.store.checkpoints import Checkpoint

MakeEvaluator = Callable[[BaseAlgorithm, EnvConfig, EvaluationConfig], BaseEvaluator]


def score(saved: Checkpoint, seed: int, make: MakeEvaluator = make_evaluator) -> Evaluation:
    env, settings = parse(EnvConfig, saved.config["env"], "env"), evaluation_of(saved)
    algorithm = algorithm_from(saved.config, saved.spec, saved.snapshot.counters)
    with (
        in_work_dir(saved.config["work_dir"]),
        watching(saved.config["cluster"]["timeout_s"]),
        contextlib.closing(make(algorithm, env, settings)) as evaluator,
    ):
        if difference := saved.spec.difference(evaluator.spec):
            raise ConfigError(
                f"the spaces of {settings.env_like(env).name} are not those that the policy was trained on: "
                f"{difference}."
            )
        evaluator.start(saved.snapshot.weights, derive_seed(seed, Stream.SCORING), saved.snapshot.counters)
        evaluation = evaluator.advance(math.inf)
    assert evaluation is not None
    if len(evaluation.failures) == len(evaluation.returns):
        raise RunError(no_episode_finishes(settings.env_like(env).name, evaluation))
    if evaluation.failures:
        warn(failure_warning(evaluation))
    return charge_failures(evaluation, Penalty())

"""Plays a saved policy on episodes that neither training nor its evaluations have seen."""

import contextlib
import math
from collections.abc import Callable

from rlpipe.acting.driver import Observer
from rlpipe.acting.evaluator import Evaluator
from rlpipe.runtime.evaluators import make_evaluator
from rlpipe.runtime.rebuild import algorithms_from, evaluation_of
from rlpipe.sources.base import Source
from rlpipe.sources.watchdog import watching
from rlpipe.spec.env_config import EnvConfig
from rlpipe.spec.errors import ConfigError, RunError, warn
from rlpipe.spec.job import Stream, derive_seed, in_work_dir
from rlpipe.spec.lineup import difference_of
from rlpipe.spec.reports import Evaluation, EvaluationRequest, Snapshot
from rlpipe.spec.results import Penalty, charge_failures, failure_warning, no_episode_finishes
from rlpipe.spec.section import parse
from rlpipe.store.checkpoints import Checkpoint


def score(
    saved: Checkpoint, seed: int, recorder: Callable[[Evaluator], Observer] | None = None, side: tuple[str, ...] = ()
) -> Evaluation:
    """Evaluate a saved policy on fresh episodes.

    `recorder` builds an observer, which sees the environment's raw observations. `side` is as in `EvaluationRequest`.
    """
    with (
        in_work_dir(saved.config["work_dir"]),
        watching(saved.config["cluster"]["timeout_s"]),
        contextlib.closing(evaluator_of(saved, seed, keeps_raw=recorder is not None)) as evaluator,
    ):
        evaluator.observers += [recorder(evaluator)] if recorder else []
        episodes = evaluation_of(saved).episodes
        evaluator.start(EvaluationRequest(policy_in(saved), derive_seed(seed, Stream.SCORING), episodes, side))
        evaluation = evaluator.advance(math.inf)
    assert evaluation is not None
    if len(evaluation.failures) == len(evaluation.returns):
        raise RunError(no_episode_finishes(evaluator.source.name, evaluation))
    if evaluation.failures:
        warn(failure_warning(evaluation))
    return charge_failures(evaluation, Penalty())


def evaluator_of(saved: Checkpoint, seed: int, source: Source | None = None, keeps_raw: bool = False) -> Evaluator:
    env = parse(EnvConfig, saved.config["env"], "env")
    evaluator = make_evaluator(algorithms_from(saved), env, evaluation_of(saved), seed, source, keeps_raw)
    if difference := difference_of(saved.specs, evaluator.source.specs):
        evaluator.close()
        raise ConfigError(
            f"the spaces of {evaluator.source.name} are not those that the policy was trained on: {difference}."
        )
    return evaluator


def policy_in(saved: Checkpoint) -> Snapshot:
    """Return the checkpoint's weights and counters without its pool, since scoring does not play against the pool."""
    return Snapshot(saved.snapshot.counters, saved.snapshot.weights)

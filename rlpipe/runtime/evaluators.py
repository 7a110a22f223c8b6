"""Builds the evaluator of a run or of a saved policy, with the opponent that `evaluation.opponent` names."""

import functools
from collections.abc import Mapping

from rlpipe.acting.evaluator import Evaluator, copies_for
from rlpipe.acting.held_out import HeldOutEvaluator
from rlpipe.acting.network_player import Networks
from rlpipe.acting.players import FunctionPlayer, MakePlayer
from rlpipe.algorithms.base import BaseAlgorithm
from rlpipe.algorithms.modules import algorithms_of
from rlpipe.algorithms.offline import Offline
from rlpipe.runtime.rebuild import Randomness, algorithms_from
from rlpipe.sources.base import Source
from rlpipe.sources.dataset import split_of
from rlpipe.sources.opening import open_source
from rlpipe.spec.config import EvaluationConfig
from rlpipe.spec.env_config import EnvConfig
from rlpipe.spec.errors import ConfigError
from rlpipe.spec.job import Job, Stream, derive_seed, seed_global_generators
from rlpipe.spec.lineup import SOLE, difference_of
from rlpipe.spec.spaces import EnvSpec
from rlpipe.spec.targets import import_target
from rlpipe.store.checkpoints import load_checkpoint

_KEY = "evaluation.opponent"


def evaluator_for(job: Job, source: Source | None = None) -> Evaluator | HeldOutEvaluator:
    """Build a run's evaluator. If `source` is given, the evaluator borrows it instead of opening an environment."""
    config, algorithms = job.config, algorithms_of(job)
    if not config.env.is_none:
        return make_evaluator(algorithms, config.env, config.evaluation, config.seed, source)
    algorithm = algorithms[SOLE]
    assert isinstance(algorithm, Offline)
    return HeldOutEvaluator(algorithm, split_of(config, job.spec))


def make_evaluator(
    algorithms: Mapping[str, BaseAlgorithm],
    env: EnvConfig,
    config: EvaluationConfig,
    seed: int = 0,
    source: Source | None = None,
    keeps_raw: bool = False,
) -> Evaluator:
    """Build an evaluator that plays episodes.

    `env` is the config of the training environment. `seed` seeds the random numbers that an environment's constructor
    draws.
    """
    env, seed = config.env_like(env), derive_seed(seed, Stream.EVALUATION)
    networks = Networks(algorithms, config.stochastic, config.epsilon)
    opponent = opponent_of(env, config, {policy: algorithm.spec for policy, algorithm in algorithms.items()})
    seed_global_generators(seed)
    source = source or open_source(env, copies_for(config), seed=seed, evaluates=True, keeps_raw=keeps_raw)
    return Evaluator(networks, source, env, config, opponent)


def opponent_of(env: EnvConfig, config: EvaluationConfig, specs: Mapping[str, EnvSpec]) -> MakePlayer | None:
    if (name := config.opponent) is None:
        return None
    if not env.has_rivals:
        raise ConfigError(
            f"{_KEY} is for games whose players compete, and {env.name} is not played as one.\n"
            "Leave it out, or use env=pettingzoo with env.self_play=true or with env.teams."
        )
    if not config.opponent_is_run:
        if not callable(function := import_target(_KEY, name)):
            raise ConfigError(
                f"{_KEY}={name} is not a function.\nName one that takes an observation, or a run's folder."
            )
        return functools.partial(FunctionPlayer, name, function)
    try:
        saved = load_checkpoint(name)
    except ConfigError as error:
        raise ConfigError(f"{_KEY}: {error}") from error
    if difference := difference_of(saved.specs, specs):
        raise ConfigError(
            f"{_KEY}={name} was trained on other spaces than those of {env.name}: {difference}.\n"
            "Name a run of the same game."
        )
    return Networks(algorithms_from(saved), Randomness.of(saved.config).stochastic).load(saved.snapshot.weights).player

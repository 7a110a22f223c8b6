"""The evaluator for an environment, and the opponent that `evaluation.opponent` names."""

import functools

from rlpipe.acting.evaluator import BaseEvaluator, Evaluator
from rlpipe.acting.game_evaluator import GameEvaluator
from rlpipe.acting.players import FunctionPlayer, MakePlayer, saved_player
from rlpipe.algorithms.base import BaseAlgorithm
from rlpipe.runtime.rebuild import Randomness, algorithm_from
from rlpipe.spec.config import EnvConfig, EvaluationConfig
from rlpipe.spec.errors import ConfigError
from rlpipe.spec.spaces import EnvSpec
from rlpipe.spec.targets import import_target
from rlpipe.store.checkpoints import load_checkpoint

_KEY = "evaluation.opponent"


def make_evaluator(algorithm: BaseAlgorithm, env: EnvConfig, config: EvaluationConfig, seed: int = 0) -> BaseEvaluator:
    if not env.is_game:
        return Evaluator(algorithm, env, config, seed)
    return GameEvaluator(algorithm, env, config, seed, opponent_of(env, config, algorithm.spec))


def opponent_of(env: EnvConfig, config: EvaluationConfig, spec: EnvSpec) -> MakePlayer | None:
    if (name := config.opponent) is None:
        return None
    if not env.self_play:
        raise ConfigError(
            f"{_KEY} is for games of two players who compete, and {env.name} is not played as one.\n"
            "Leave it out, or use env=pettingzoo with env.self_play=true."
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
    if difference := saved.spec.difference(spec):
        raise ConfigError(
            f"{_KEY}={name} was trained on other spaces than those of {env.name}: {difference}.\n"
            "Name a run of the same game."
        )
    algorithm = algorithm_from(saved.config, saved.spec, saved.snapshot.counters)
    return saved_player(algorithm, saved.snapshot.weights, Randomness.of(saved.config).stochastic)

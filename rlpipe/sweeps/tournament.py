"""Ranks the members of a population in a competitive game, by playing them against each other.

Other measures cannot tell which member is strongest: all members soon beat a random player, and each member's rating
comes from games against its own earlier policies. So every member plays the same few members as opponents.
"""

import contextlib
import math
from collections.abc import Callable, Mapping

import numpy as np

from rlpipe.acting.evaluator import Evaluator, copies_for
from rlpipe.acting.network_player import Networks
from rlpipe.config.playing import for_playing, ready_to_play
from rlpipe.runtime.rebuild import algorithms_from, evaluation_of
from rlpipe.runtime.scoring import policy_in
from rlpipe.sources.opening import open_source
from rlpipe.sources.watchdog import watching
from rlpipe.spec.env_config import EnvConfig
from rlpipe.spec.job import in_work_dir, seed_global_generators
from rlpipe.spec.reports import EvaluationRequest
from rlpipe.spec.results import Results, Scorecard
from rlpipe.spec.section import parse
from rlpipe.store.checkpoints import Checkpoint, load_checkpoint
from rlpipe.store.trust import Trust

_MOST_OPPONENTS = 4  # a cap, so that the number of games grows linearly with the population's size


def play_tournament(
    run_dirs: Mapping[str, str], rng: np.random.Generator, trust: Trust, is_interrupted: Callable[[], bool]
) -> dict[str, float]:
    """The mean of `evaluation.metric` for each member's latest policy. The result is empty after an interrupt.

    Each member plays one evaluation against a random player and one against each opponent, taking each team in turn.
    """
    members = {
        name: ready_to_play(for_playing(load_checkpoint(run_dir, "latest"), run_dir, [], trust), trust)
        for name, run_dir in run_dirs.items()
    }
    networks = {name: _networks_of(saved) for name, saved in members.items()}
    opponents = [None, *(networks[name].player for name in rng.permutation(list(members))[:_MOST_OPPONENTS])]
    seeds = rng.integers(2**30, size=len(opponents)).tolist()
    config = evaluation_of(next(iter(members.values())))  # all members share it
    scorecard, results = Scorecard(config), {name: Results(policy_in(saved)) for name, saved in members.items()}
    for name, saved in members.items():
        env = config.env_like(parse(EnvConfig, saved.config["env"], "env"))
        seed_global_generators(seeds[0])
        with (
            in_work_dir(saved.config["work_dir"]),
            watching(saved.config["cluster"]["timeout_s"]),
            contextlib.closing(open_source(env, copies_for(config), seed=seeds[0], evaluates=True)) as source,
        ):
            teams = len(set(source.lineup.teams))
            episodes = teams * math.ceil(config.episodes / teams)
            for opponent, seed in zip(opponents, seeds, strict=True):
                evaluator = Evaluator(networks[name], source, env, config, opponent)
                evaluator.start(EvaluationRequest(results[name].snapshot, seed, episodes))
                while (evaluation := evaluator.advance(0)) is None:
                    if is_interrupted():
                        return {}
                scorecard.add(results[name], evaluation)
    for own in results.values():
        scorecard.recharge(own)
    return {name: scorecard.sign * float(own.merits.mean()) for name, own in results.items() if len(own.merits)}


def _networks_of(saved: Checkpoint) -> Networks:
    config = evaluation_of(saved)
    return Networks(algorithms_from(saved), config.stochastic, config.epsilon).load(saved.snapshot.weights)

"""The evaluator, which scores policies on separate episodes from those of the exploring runners."""

import dataclasses
import time
from collections.abc import Generator, Sequence

import numpy as np

from rlpipe.acting.driver import Driver, Observer, Player
from rlpipe.acting.network_player import NetworkPlayer, Networks
from rlpipe.acting.players import OURS, MakePlayer, RandomPlayer, Seating
from rlpipe.acting.ratings import performance_rating
from rlpipe.acting.scores import Scores
from rlpipe.sources.base import Source
from rlpipe.spec.config import EvaluationConfig
from rlpipe.spec.env_config import EnvConfig
from rlpipe.spec.job import seed_global_generators
from rlpipe.spec.reports import AGAINST_POOL, Evaluation, EvaluationRequest
from rlpipe.spec.results import Penalty, charge_failures
from rlpipe.spec.rivals import Pool


def copies_for(config: EvaluationConfig) -> int:
    """The fewest copies of the environment that play all the episodes in the fewest possible rounds."""
    rounds = -(-config.episodes // config.max_copies)
    return -(-config.episodes // rounds)


class Evaluator:
    """Plays in rounds of one episode in each copy, so that short episodes are not over-represented.

    In a game with opposing teams, the policies play one team in each episode, and an opponent plays the others.
    """

    def __init__(
        self,
        networks: Networks,
        source: Source,
        env: EnvConfig,
        config: EvaluationConfig,
        opponent: MakePlayer | None = None,
    ) -> None:
        """The default `opponent` plays at random."""
        self._networks, self.source, self._env, self._config, self._opponent = networks, source, env, config, opponent
        self.observers: list[Observer] = []  # they see the scored episodes, but not those against the pool
        self.seating = Seating(source, {})
        self._steps: Generator[None, None, Evaluation] | None = None

    def start(self, request: EvaluationRequest) -> None:
        counters = request.snapshot.counters
        for algorithm in self._networks.load(request.snapshot.weights).algorithms.values():
            algorithm.run_clock.set(counters.kept_steps, counters.updates)
        seed_global_generators(request.seed)
        self._steps = self._play(request)

    def advance(self, seconds: float) -> Evaluation | None:
        """Play for about `seconds`, and at least one step. Return the result if the evaluation has finished."""
        assert self._steps is not None
        return work_for(seconds, self._steps)

    def close(self) -> None:
        self.source.close()

    def _play(self, request: EvaluationRequest) -> Generator[None, None, Evaluation]:
        rng, lineup = np.random.default_rng(request.seed), self.source.lineup
        opponents = [(self._opponent or RandomPlayer)(self.source, rng)] if lineup.has_rivals else []
        scores = yield from self._meet(opponents, request, rng, self.observers)
        evaluation = scores.evaluation(request.snapshot.counters.steps, has_agents=self._env.is_game)
        pool = () if self._opponent else request.snapshot.pool
        if self._env.self_play:
            return dataclasses.replace(evaluation, duels=(yield from self._rate(scores, pool, request, rng)))
        if pool:
            more = yield from self._meet(self._players_of(pool, rng), request, rng)
            evaluation.by_episode[AGAINST_POOL] = charge_failures(more.evaluation(0, False), Penalty()).returns
        return evaluation

    def _rate(
        self, scores: Scores, pool: Pool, request: EvaluationRequest, rng: np.random.Generator
    ) -> Generator[None, None, dict[str, float]]:
        """Compute the rates of wins, draws and losses against the opponent, and an Elo rating.

        The opponent's rating is defined as 0. The policy also plays the pool's rated members, and those games count
        towards its rating too.
        """
        outcomes, ratings = scores.outcomes.tolist(), [0.0] * request.episodes
        shares = {"win_rate": 1.0, "draw_rate": 0.5, "loss_rate": 0.0}
        results = {name: outcomes.count(outcome) / len(outcomes) for name, outcome in shares.items()}
        if rated := tuple(rival for rival in pool if rival.elo is not None):
            more = yield from self._meet(self._players_of(rated, rng), request, rng)
            results["pool_win_rate"] = float(np.mean(more.outcomes == 1))
            outcomes += more.outcomes.tolist()
            ratings += [rated[-key].elo or 0.0 for key in more.seats.max(1).tolist()]
        return results | {"elo": performance_rating(ratings, outcomes)}

    def _players_of(self, pool: Pool, rng: np.random.Generator) -> list[Player]:
        """A player for each member of the pool, the newest first."""
        algorithms, stochastic = self._networks.algorithms, self._config.stochastic
        return [Networks(algorithms, stochastic).load(rival.weights).player(self.source, rng) for rival in pool[::-1]]

    def _meet(
        self,
        opponents: Sequence[Player],
        request: EvaluationRequest,
        rng: np.random.Generator,
        observers: Sequence[Observer] = (),
    ) -> Generator[None, None, Scores]:
        ours: Player = (RandomPlayer if request.at_random else self._networks.player)(self.source, rng)
        source, players = self.source, [ours, *opponents]
        if self._env.self_play and all(isinstance(player, NetworkPlayer) for player in players):
            for player in players:  # a random first move keeps two greedy players from repeating one game
                player.opener = RandomPlayer(source, rng)  # type: ignore[attr-defined]
        self.seating.players = dict(enumerate(players))
        scores = Scores(source, self._seats(request, len(opponents)))
        driver = Driver(source, self.seating, [scores, *observers])
        for scores.first in range(0, request.episodes, source.count):
            seats = scores.seats[scores.first : scores.first + source.count]
            self.seating.table[: len(seats)] = seats
            yield from driver.play(int(rng.integers(2**30)), len(seats), self._config.max_episode_steps)
        return scores

    def _seats(self, request: EvaluationRequest, opponents: int) -> np.ndarray:  # [episodes, seats]
        """The key of the player in each seat. The episodes cycle through the policies' teams and the opponents."""
        lineup, episode = self.source.lineup, np.arange(request.episodes)[:, None]
        is_scored = np.isin(lineup.policies, request.side or lineup.policies)
        teams = np.unique(np.array(lineup.teams)[is_scored])
        opponent = 1 + episode // len(teams) % max(1, opponents)
        return np.where(teams[episode % len(teams)] == lineup.teams, OURS, opponent)


def work_for(seconds: float, steps: Generator[None, None, Evaluation]) -> Evaluation | None:
    """Advance an evaluation by at least one step, and until the time is up. Return its result if it has finished."""
    deadline = time.perf_counter() + seconds
    try:
        next(steps)
        while time.perf_counter() < deadline:
            next(steps)
    except StopIteration as finished:
        return finished.value
    return None

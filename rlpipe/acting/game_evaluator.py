"""Scores a policy in a game with several agents: as a team, or from both seats against an opponent."""

import functools
import statistics
from collections import defaultdict
from collections.abc import Callable, Generator, Iterator, Sequence

import numpy as np

from rlpipe.acting.evaluator import BaseEvaluator, Played
from rlpipe.acting.players import (
    MakePlayer,
    NetworkPlayer,
    Player,
    RandomPlayer,
    play_once,
    saved_player,
)
from rlpipe.algorithms.base import BaseAlgorithm
from rlpipe.sources.games import Episode, Games, Turns
from rlpipe.spec.config import EnvConfig, EvaluationConfig
from rlpipe.spec.reports import Evaluation
from rlpipe.spec.rivals import Pool, performance_rating

_POLICY = 0  # its index among the players

_Played = list[tuple[Episode, np.ndarray]]  # with the player in each seat
Watch = Callable[[Turns, np.ndarray, np.ndarray], None]  # turns, their actions, and whether each is the policy's


class GameEvaluator(BaseEvaluator):
    def __init__(
        self,
        algorithm: BaseAlgorithm,
        env: EnvConfig,
        config: EvaluationConfig,
        seed: int = 0,
        opponent: MakePlayer | None = None,
    ) -> None:
        """Without an `opponent`, a competitive game's is a random player."""
        super().__init__(algorithm, config, seed)
        env = config.env_like(env)
        self.games = self._envs = Games(env, self._copies, 0)
        self.spec = self.games.spec
        self.watch: Watch = lambda turns, action, is_ours: None  # sees the episodes that `returns` are of
        self._is_duel, self._opponent, self._env_config = env.self_play, opponent, env

    def _play(
        self, rng: np.random.Generator, episodes: int, env_steps: int, pool: Pool
    ) -> Generator[None, None, Evaluation]:
        policy = NetworkPlayer(self._algorithm, self._module, self.games, functools.partial(self._choose, rng=rng))
        opponents = [(self._opponent or RandomPlayer)(self.games, rng)] if self._is_duel else []
        if opponents and isinstance(opponents[0], NetworkPlayer):
            self._open_at_random([policy, opponents[0]], rng)
        record = Played(self._env_config, episodes)
        played = yield from self._play_all([policy, *opponents], rng, episodes, record)
        own = [{seat: x for seat, x in e.returns.items() if seats[seat] == _POLICY} for e, seats in played]
        by_agent = defaultdict(list)
        for returns in own:
            for seat, earned in returns.items():
                by_agent[self.games.agents[seat]].append(earned)
        for index, (episode, _) in enumerate(played):
            record.returns[index], record.lengths[index] = sum(own[index].values()), episode.length
            record.cut[index], record.succeeded[index] = episode.was_cut, bool(episode.succeeded and not episode.crash)
            record.tells_success |= episode.succeeded is not None
            if episode.crash:
                record.failures[index] = episode.crash
        return record.evaluation(
            env_steps,
            agent_returns={agent: statistics.fmean(returns) for agent, returns in by_agent.items()},
            duels=(yield from self._rate(policy, played, pool, rng)) if self._is_duel else {},
        )

    def _rate(
        self, policy: NetworkPlayer, played: _Played, pool: Pool, rng: np.random.Generator
    ) -> Generator[None, None, dict[str, float]]:
        """The opponent's rating is 0. Unless the user has named it, the pool's members are played as well."""
        scores, ratings = _scores(played), [0.0] * len(played)
        shares = {"win_rate": 1.0, "draw_rate": 0.5, "loss_rate": 0.0}
        results = {name: scores.count(score) / len(scores) for name, score in shares.items()}
        if rated := [(r.elo, r.weights) for r in reversed(pool) if r.elo is not None and not self._opponent]:
            makers = [saved_player(self._algorithm, weights, self._config.stochastic) for _, weights in rated]
            players = [policy, *(make(self.games, rng) for make in makers)]
            self._open_at_random(players, rng)
            played = yield from self._play_all(players, rng, len(played), None)
            results["pool_win_rate"] = _scores(played).count(1.0) / len(played)
            scores, ratings = scores + _scores(played), ratings + [rated[max(seats) - 1][0] for _, seats in played]
        return results | {"elo": performance_rating(ratings, scores)}

    def _open_at_random(self, players: Sequence[NetworkPlayer], rng: np.random.Generator) -> None:
        """Two greedy ones would play the same game each time."""
        for player in players:
            player.opener = RandomPlayer(self.games, rng)

    def _play_all(
        self, players: Sequence[Player], rng: np.random.Generator, episodes: int, record: Played | None
    ) -> Generator[None, None, _Played]:
        """Play the games. If `record` is given, it collects the `info` of the agents that the policy plays."""
        waiting, played, env = list(self._seatings(len(players) - 1, episodes)), _Played(), self._env_config
        while count := min(len(waiting), self.games.count):
            seating, ended = np.resize(waiting[:count], (self.games.count, len(self.games.agents))), list[Episode]()
            seed, most = int(rng.integers(2**30)), self._config.max_episode_steps
            newest: dict[tuple[int, int], dict[str, float]] = {}  # the info of each game and seat
            for turns, action in play_once(self.games, players, seating, seed, most):
                ended += [episode for episode in turns.ended if episode.game < count]
                if record is not None:
                    is_ours = (seating[turns.game, turns.seat] == _POLICY) & (turns.game < count)
                    for row in np.flatnonzero(is_ours).tolist() if env.info_keys or env.final_info_keys else []:
                        newest[turns.game[row], turns.seat[row]] = turns.info[row]
                        _add_info(record, len(played) + turns.game[row], turns.info[row], env.info_keys)
                    self.watch(turns, action, is_ours)
                yield
            ended.sort(key=lambda episode: episode.game)
            for (game, _), info in newest.items():
                if record is not None and not ended[game].crash:
                    _add_info(record, len(played) + game, info, env.final_info_keys)
            played += [(episode, seating[episode.game]) for episode in ended]
            waiting = waiting[count:]
        return played

    def _seatings(self, opponents: int, episodes: int) -> Iterator[np.ndarray]:  # [seats]
        """The policy meets each opponent in turn, from one seat and then from the other."""
        for index in range(episodes):
            seats = np.full(len(self.games.agents), _POLICY)
            if opponents:
                seats[1 - index % 2] = 1 + index // 2 % opponents
            yield seats


def _add_info(record: Played, episode: int, info: dict[str, float], keys: Sequence[str]) -> None:
    for key in keys:
        if key in info:
            record.add_info(key, episode, info[key])


def _scores(played: _Played) -> list[float]:
    """The higher return wins. A game in which the environment raised is lost."""
    leads = [sum(x if seats[seat] == _POLICY else -x for seat, x in e.returns.items()) for e, seats in played]
    return [0.0 if e.crash else float(np.sign(lead) + 1) / 2 for lead, (e, _) in zip(leads, played, strict=True)]

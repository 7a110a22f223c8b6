"""Plays copies of a game with several agents, and cuts the agents' streams into fragments."""

from typing import Any

import numpy as np

from rlpipe.acting.agent import Agent
from rlpipe.acting.explorer import fields_of
from rlpipe.acting.players import Player, act_in_seats, saved_player
from rlpipe.acting.runner import ACT, ENVIRONMENT, Runner
from rlpipe.acting.streams import Streams
from rlpipe.algorithms.modules import algorithm_of, device_for, set_weights
from rlpipe.sources.games import Episode, Games, Turns
from rlpipe.spec import metrics
from rlpipe.spec.fragment import Arrays, Weights, under
from rlpipe.spec.job import Job, Stream, derive_seed, seed_global_generators
from rlpipe.spec.rivals import Rival

_POLICY = -1  # in the seating


class GameRunner(Runner):
    """Its fragments look as if each agent had an environment of its own, of which the other agents were a part."""

    def __init__(self, job: Job, index: int, restart_count: int = 0) -> None:
        super().__init__(job, index, restart_count)
        config, width = job.config, len(self._rank)
        self._config = config.env
        seed_global_generators(self._seed)
        self._envs = self._games = Games(config.env, max(1, width // job.num_agents), 1 + index)
        self._algorithm = algorithm_of(job)
        self._postprocessor = self._algorithm.make_postprocessor()
        self._agent = Agent(self._algorithm, width, device_for(config.cluster.num_gpus_per_env_runner))
        self._rng = np.random.default_rng(derive_seed(config.seed, Stream.EXPLORATION, index, restart_count))
        self._rivals: dict[int, Player] = {}  # by their env steps; the last one takes the new games
        self._restart_episodes()

    def _restart_episodes(self) -> None:
        width, seats = len(self._rank), (self._games.count, len(self._games.agents))
        self._streams = Streams(width, self._length)
        self._stream_of = np.full(seats, -1)  # of each seat whose agent the policy is playing
        self._rival_of = np.full(seats, _POLICY)  # who has each seat
        self._episode_step, self._return = np.zeros(width, np.int64), np.zeros(width)
        self._turns = self._games.reset(self._seed)

    def _load(self, weights: Weights) -> int:
        set_weights(self._agent.module, weights.arrays)
        self._algorithm.run_clock.set(weights.env_steps, weights.version)
        if weights.rival:
            self._meet(weights.rival)
        return weights.version

    def _meet(self, rival: Rival) -> None:
        """Earlier ones stay until their games have ended."""
        player = self._rivals.pop(rival.env_steps, None)
        player = player or saved_player(self._algorithm, rival.weights, stochastic=True)(self._games, self._rng)
        self._rivals = {name: each for name, each in self._rivals.items() if name in self._rival_of}
        self._rivals[rival.env_steps] = player

    def _make_rows(self, tally: metrics.Tally) -> tuple[Arrays, Arrays, dict[str, Any]]:
        while not self._streams.has_fragment:
            if not len(self._turns):
                self._turns = self._games.reset(int(self._rng.integers(2**30)))
            elif self._streams.has_backlog:
                self._games.wind_down()  # so that the streams that are ahead can drain
            action = self._act(self._turns, tally)
            self._watch.lap(ACT)
            self._turns = self._games.step(action)
            self._watch.lap(ENVIRONMENT)
            for episode in self._turns.ended:
                self._end(episode, tally)
        rows, following = self._streams.take()
        obs, rows = under("obs:", rows), {name: column for name, column in rows.items() if ":" not in name}
        self._newest = {name: part[-1] for name, part in obs.items()}
        return (
            obs,
            rows,
            fields_of(
                self._algorithm, self._agent.module, self._postprocessor, self._rank, rows, lambda: following[":value"]
            ),
        )

    def _newest_obs(self) -> Arrays:
        return self._newest

    def _act(self, turns: Turns, tally: metrics.Tally) -> np.ndarray:
        for game in turns.begun:
            self._rival_of[game] = _POLICY
            if self._rivals and self._rng.random() < self._config.pool_share:
                self._rival_of[game, self._rng.integers(2)] = next(reversed(self._rivals))
        action = act_in_seats(self._games, turns, self._rivals, self._rival_of)
        # One that leaves before its first action has no stream.
        is_ours = (self._rival_of[turns.game, turns.seat] == _POLICY) & ~(turns.first & turns.done)
        if len(rows := np.flatnonzero(is_ours)):
            action[rows] = self._explore(turns, rows)
        final_info = turns.info_at(rows[turns.done[rows]], self._config.final_info_keys)
        for key, value in turns.info_at(rows, self._config.info_keys) + final_info:
            tally.add(metrics.INFO_PREFIX + key, value)
        return action

    def _explore(self, turns: Turns, rows: np.ndarray) -> np.ndarray:  # [N] -> [N] or [N, D]
        game, seat, obs = turns.game[rows], turns.seat[rows], turns.obs_at(rows)
        first, done, reward = turns.first[rows], turns.done[rows], turns.reward[rows]
        self._stream_of[game[first], seat[first]] = self._streams.hold(int(first.sum()))
        streams = self._stream_of[game, seat]
        if not first.all():
            self._streams.close_row(streams[~first], reward=reward[~first], terminated=turns.terminated[rows][~first])
        self._episode_step[streams] = (self._episode_step[streams] + 1) * ~first
        self._return[streams] = self._return[streams] * ~first + reward
        self._ladder.add(streams[done], self._return[streams[done]])
        self._stream_of[game[done], seat[done]] = -1

        self._agent.arrive(streams, reward, first)
        row = {"state": self._agent.state[streams].cpu().numpy()} if self._postprocessor.needs_state else {}
        decision = self._agent.decide_at(streams, obs)
        action, notes = self._algorithm.explore(decision, self._rank[streams], self._rng)
        self._agent.act_at(streams, action)
        row |= {name: np.asarray(note) for name, note in notes.items()} | {f"obs:{n}": x for n, x in obs.items()}
        row |= {"action": action, "final": done, "episode_step": self._episode_step[streams], ":value": decision.value}
        unknown = {"reward": np.zeros(len(rows), np.float32), "terminated": np.zeros(len(rows), bool)}
        self._streams.open_row(streams, row | unknown)
        return action

    def _end(self, episode: Episode, tally: metrics.Tally) -> None:
        if episode.crash:
            streams = self._stream_of[episode.game]
            if len(held := streams[streams >= 0]):
                self._streams.abandon(held)
            streams[:] = -1
            self._count_restart(episode.crash, tally)
            return
        ours = {seat: x for seat, x in episode.returns.items() if self._rival_of[episode.game, seat] == _POLICY}
        tally.add_episodes([sum(ours.values())], [episode.length])
        tally.add(metrics.SUCCESS, bool(episode.succeeded))
        if episode.succeeded is not None:
            tally.add(metrics.TELLS_SUCCESS, 1)
        for seat, earned in ours.items():
            tally.add(metrics.AGENT_RETURN_PREFIX + self._games.agents[seat], earned)

"""A saved policy's episodes, as a Minari dataset."""

import copy
import dataclasses
import functools
import re
from pathlib import Path
from typing import Any

import numpy as np
import optree
from gymnasium import Space, spaces

from rlpipe.acting.evaluator import Evaluator
from rlpipe.acting.game_evaluator import GameEvaluator
from rlpipe.algorithms.base import BaseAlgorithm
from rlpipe.runtime.evaluators import opponent_of
from rlpipe.runtime.scoring import score
from rlpipe.sources.dataset import require_minari
from rlpipe.sources.games import Games, Turns
from rlpipe.sources.spaces import unusable_leaves
from rlpipe.sources.vector import Envs, Step
from rlpipe.spec.config import EnvConfig, EvaluationConfig, parse
from rlpipe.spec.errors import ConfigError
from rlpipe.spec.reports import Evaluation
from rlpipe.spec.spaces import MASK, Observation
from rlpipe.store.checkpoints import Checkpoint


def write_minari(saved: Checkpoint, folder: Path, name: str, episodes: int | None, seed: int) -> list[float]:
    """Play as the run's evaluations do. Returns the episodes' returns."""
    require_minari()
    folder.mkdir()
    changes = {"max_copies": 1} | ({"episodes": episodes} if episodes else {})
    saved = dataclasses.replace(saved, config=saved.config | {"evaluation": saved.config["evaluation"] | changes})

    dataset = _Dataset(folder / "data", _as_id(name))

    class Recorded(_RecordedEnvs):
        _dataset = dataset

    if not parse(EnvConfig, saved.config["env"], "env").is_game:
        return _finished(score(saved, seed, functools.partial(Evaluator, envs_type=Recorded)))
    agents = _RecordedAgents(dataset)
    returns = _finished(score(saved, seed, agents.make_evaluator))
    agents.write_unfinished()
    return returns


def _finished(evaluation: Evaluation) -> list[float]:
    return [value for index, value in enumerate(evaluation.returns) if index not in evaluation.failures]


class _Dataset:
    def __init__(self, data: Path, dataset_id: str) -> None:
        self._data, self._id = data, dataset_id
        self._storage: Any = None

    def add(self, source: Envs | Games, action_space: Space, first: Any, rows: list[Any]) -> None:
        """An episode. `first` is an observation and its infos; a row the next ones, an action, a reward and an end."""
        from minari.data_collector import EpisodeBuffer

        if not rows:
            return
        observations, infos = _joined([first, *(row[0] for row in rows)])
        actions, rewards, terminations = _joined([row[1:] for row in rows])
        truncations = np.arange(len(rows)) == (-1 if terminations[-1] else len(rows) - 1)
        self._storage = self._storage or self._new_storage(source, action_space)
        episode = EpisodeBuffer(
            observations=observations,
            actions=actions,
            rewards=rewards,
            terminations=terminations,
            truncations=truncations,  # type: ignore[arg-type, unused-ignore]
            infos=infos,
        )
        self._storage.update_episodes([episode])

    def _new_storage(self, source: Envs | Games, action_space: Space) -> Any:
        import minari
        from minari.dataset.minari_storage import MinariStorage

        observations = _readable(source.observation_space)
        if unusable := unusable_leaves(observations):
            raise ConfigError(f"{min(unusable)} cannot be left out of its Tuple.\nWrap {source.name} to drop it.")
        storage = MinariStorage.new(self._data, observations, action_space, jpeg_encoding=False)
        about = {"dataset_id": self._id, "description": f"Episodes of an rlpipe policy in {source.name}"}
        storage.update_metadata(about | {"minari_version": minari.__version__})
        return storage


class _RecordedAgents:
    """In one copy of a game, each agent that the policy plays makes an episode of its own."""

    def __init__(self, dataset: _Dataset) -> None:
        self._dataset = dataset
        self._playing: dict[int, tuple[Any, list[Any]]] = {}  # by seat
        self._actions: dict[int, Any] = {}

    def make_evaluator(self, algorithm: BaseAlgorithm, env: EnvConfig, config: EvaluationConfig) -> GameEvaluator:
        evaluator = GameEvaluator(algorithm, env, config, opponent=opponent_of(env, config, algorithm.spec))
        self._games, evaluator.watch = evaluator.games, self._watch
        return evaluator

    def write_unfinished(self) -> None:
        for seat in list(self._playing):
            self._write(seat)

    def _watch(self, turns: Turns, action: np.ndarray, is_ours: np.ndarray) -> None:
        if any(episode.crash for episode in turns.ended):  # such an episode is left out
            self._playing.clear()
        if turns.ended:
            self.write_unfinished()
        for row in np.flatnonzero(is_ours).tolist():
            seat, at = int(turns.seat[row]), [row]
            observation = optree.tree_map(lambda x: np.array([x]), _kept(turns.raw[row], self._games.observation_space))
            seen = observation, {MASK: turns.obs[MASK][at]} if self._games.spec.action_mask == MASK else {}
            if turns.first[row]:
                self._playing[seat] = seen, []
            else:
                self._playing[seat][1].append((seen, self._actions[seat], turns.reward[at], turns.terminated[at]))
            self._actions[seat] = self._games.spec.actions.decode(action[at])
            if turns.done[row]:
                self._write(seat)

    def _write(self, seat: int) -> None:
        self._dataset.add(self._games, self._games.action_space, *self._playing.pop(seat))


class _RecordedEnvs(Envs):
    """One copy. An episode is written once the next begins, or when it closes."""

    _dataset: _Dataset
    _seen: Any = None  # the newest observation as the environment gave it, and the infos that are kept
    _rows: tuple[Any, ...] | list[Any] = ()

    def reset(self, seed: int) -> Observation:
        self._write_episode()
        obs = super().reset(seed)
        self._first, self._rows = self._seen, []
        return obs

    def step(self, action: np.ndarray) -> Step:
        step = super().step(action)
        assert isinstance(self._rows, list)
        self._rows.append((self._seen, self.spec.actions.decode(action), step.reward.copy(), step.terminated.copy()))
        if step.crashed is not None:  # such an episode is left out
            self._rows = []
        return step

    def close(self) -> None:
        try:
            self._write_episode()
        finally:
            super().close()

    def _encode(self, raw: Any, info: dict[str, Any]) -> Observation:
        obs = super()._encode(raw, info)
        self._seen = copy.deepcopy((_kept(raw, self.observation_space), {MASK: obs[MASK]} if MASK in obs else {}))
        return obs

    def _write_episode(self) -> None:
        rows, self._rows = list(self._rows), []
        if rows:
            self._dataset.add(self, self._env.single_action_space, self._first, rows)


def _readable(space: Space) -> Space:
    """Without the members of a Dict that no network reads, such as text."""
    if not isinstance(space, spaces.Dict):
        return space
    members = {key: _readable(member) for key, member in space.items()}
    return spaces.Dict({key: member for key, member in members.items() if "obs" not in unusable_leaves(member)})


def _kept(raw: Any, space: Space) -> Any:
    if not isinstance(space := _readable(space), spaces.Dict):
        return raw
    return {key: _kept(raw[key], member) for key, member in space.items()}


def _joined(trees: list[Any]) -> Any:  # [1, ...] each -> [T, ...]
    return optree.tree_map(lambda *arrays: np.concatenate(arrays), *trees)


def _as_id(name: str) -> str:
    name = re.sub(r"[^\w-]", "_", name)
    return name if re.search(r".-v\d+$", name) else f"{name}-v0"

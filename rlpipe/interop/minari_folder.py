"""A saved policy's episodes, as a Minari dataset."""

import copy
import dataclasses
import re
from pathlib import Path
from typing import Any

import numpy as np
import optree
from gymnasium import Space, spaces

from rlpipe.core.errors import ConfigError
from rlpipe.core.spec import MASK, Observation
from rlpipe.envs.dataset import require_minari
from rlpipe.envs.spaces import unusable_leaves
from rlpipe.envs.vector import Envs, Step
from rlpipe.runs.checkpoints import Checkpoint
from rlpipe.runs.policy import score


def write_minari(saved: Checkpoint, folder: Path, name: str, episodes: int | None, seed: int) -> list[float]:
    """Play as the run's evaluations do. Returns the episodes' returns."""
    require_minari()
    folder.mkdir()
    changes = {"max_copies": 1} | ({"episodes": episodes} if episodes else {})
    saved = dataclasses.replace(saved, config=saved.config | {"evaluation": saved.config["evaluation"] | changes})

    class Recorded(_RecordedEnvs):
        data, dataset_id = folder / "data", _as_id(name)

    return score(saved, seed, Recorded).returns


class _RecordedEnvs(Envs):
    """One copy. An episode is written once the next begins, or when it closes."""

    data: Path
    dataset_id: str
    _storage: Any = None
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
        if step.crashed is not None:  # the evaluator plays that episode again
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
        from minari.data_collector import EpisodeBuffer

        rows, self._rows = self._rows, []
        if not rows:
            return
        observations, infos = _joined([self._first, *(row[0] for row in rows)])
        actions, rewards, terminations = _joined([row[1:] for row in rows])
        truncations = np.arange(len(rows)) == (-1 if terminations[-1] else len(rows) - 1)
        self._storage = self._storage or self._new_storage()
        episode = EpisodeBuffer(
            observations=observations,
            actions=actions,
            rewards=rewards,
            terminations=terminations,
            truncations=truncations,  # type: ignore[arg-type, unused-ignore]
            infos=infos,
        )
        self._storage.update_episodes([episode])

    def _new_storage(self) -> Any:
        import minari
        from minari.dataset.minari_storage import MinariStorage

        observations = _readable(self.observation_space)
        if unusable := unusable_leaves(observations):
            raise ConfigError(f"{min(unusable)} cannot be left out of its Tuple.\nWrap {self.name} to drop it.")
        storage = MinariStorage.new(self.data, observations, self._env.single_action_space, jpeg_encoding=False)
        about = {"dataset_id": self.dataset_id, "description": f"Episodes of an rlpipe policy in {self.name}"}
        storage.update_metadata(about | {"minari_version": minari.__version__})
        return storage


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

"""A saved policy's episodes, as a Minari dataset."""

import dataclasses
import functools
from pathlib import Path
from typing import Any

import numpy as np
import optree
from gymnasium import Space, spaces

from rlpipe.acting.driver import Observer
from rlpipe.acting.evaluator import Evaluator
from rlpipe.interop.minari_files import new_storage
from rlpipe.runtime.scoring import score
from rlpipe.sources.arrays import as_numpy
from rlpipe.sources.dataset import require_minari
from rlpipe.sources.spaces import unusable_leaves
from rlpipe.spec.errors import ConfigError
from rlpipe.spec.spaces import MASK
from rlpipe.spec.turns import Step, Turns
from rlpipe.store.checkpoints import Checkpoint


def write_minari(
    saved: Checkpoint, policy: str, folder: Path, name: str, episodes: int | None, seed: int
) -> list[float]:
    """Play as the run's evaluations do, and record the agents of one policy. Returns the episodes' returns."""
    require_minari()
    folder.mkdir()
    changes = {"max_copies": 1} | ({"episodes": episodes} if episodes else {})
    saved = dataclasses.replace(saved, config=saved.config | {"evaluation": saved.config["evaluation"] | changes})
    evaluation = score(saved, seed, functools.partial(_Recorder, folder / "data", name, policy), (policy,))
    return [value for index, value in enumerate(evaluation.returns) if index not in evaluation.failures]


@dataclasses.dataclass
class _Recording:
    """One agent's episode. Its entries are nests of arrays [1, ...]."""

    copy: int
    seen: list[Any] = dataclasses.field(default_factory=list)  # an observation and its infos
    actions: list[Any] = dataclasses.field(default_factory=list)
    outcomes: list[Any] = dataclasses.field(default_factory=list)  # a reward, and the `terminated` flag


class _Recorder(Observer):
    """Records one episode for each agent that the policy plays. It drops episodes in which the environment raised."""

    def __init__(self, data: Path, dataset_name: str, policy: str, evaluator: Evaluator) -> None:
        self._data, self._dataset_name, self._policy, self._seating = data, dataset_name, policy, evaluator.seating
        self._name, self._spec = evaluator.source.name, evaluator.source.specs[policy]
        self._observation_space, self._action_space = evaluator.source.spaces[policy]
        self._under_way: dict[int, _Recording] = {}  # by stream
        self._whole: list[_Recording] = []  # the episodes of agents that have left a game that is still going
        self._storage: Any = None

    def observe(self, step: Step) -> None:
        for turns in [self._seating.ours(turns) for turns in step.turns if turns.policy == self._policy]:
            for row, stream in enumerate(turns.stream.tolist()):
                if turns.first[row]:
                    self._under_way[stream] = _Recording(int(turns.copy[row]))
                else:
                    self._under_way[stream].outcomes.append((turns.reward[[row]], turns.terminated[[row]]))
                self._under_way[stream].seen.append(self._seen(turns, row))
                if turns.done[row]:
                    self._whole.append(self._under_way.pop(stream))
        for copy in [] if step.ended is None else step.ended.copy.tolist():
            for recording in [*self._whole, *self._under_way.values()]:
                if recording.copy == copy and recording.outcomes and copy not in step.ended.crashes:  # type: ignore[union-attr]
                    self._write(recording)
            self._whole = [recording for recording in self._whole if recording.copy != copy]
            self._under_way = {stream: each for stream, each in self._under_way.items() if each.copy != copy}

    def acted(self, turns: Turns, action: np.ndarray) -> None:
        for row, stream in enumerate(turns.stream.tolist() if turns.policy == self._policy else []):
            if stream in self._under_way:
                self._under_way[stream].actions.append(self._spec.actions.decode(action[[row]]))

    def _seen(self, turns: Turns, row: int) -> Any:
        assert turns.raw is not None
        observation = _as_batch(turns.raw[row], _readable(self._observation_space))
        return observation, {MASK: turns.obs[MASK][[row]]} if self._spec.action_mask == MASK else {}

    def _write(self, recording: _Recording) -> None:
        from minari.data_collector import EpisodeBuffer

        length = len(recording.outcomes)
        (observations, infos), (rewards, terminations) = _joined(recording.seen), _joined(recording.outcomes)
        episode = EpisodeBuffer(
            observations=observations,
            actions=_joined(recording.actions[:length]),
            rewards=rewards,
            terminations=terminations,
            truncations=np.arange(length) == (-1 if terminations[-1] else length - 1),  # type: ignore[arg-type, unused-ignore]
            infos=infos,
        )
        self._storage = self._storage or self._new_storage()
        self._storage.update_episodes([episode])

    def _new_storage(self) -> Any:
        observations = _readable(self._observation_space)
        if unusable := unusable_leaves(observations):
            raise ConfigError(f"{min(unusable)} cannot be left out of its Tuple.\nWrap {self._name} to drop it.")
        about = {"description": f"Episodes of an rlpipe policy in {self._name}"}
        return new_storage(self._data, self._dataset_name, observations, self._action_space, about)


def _readable(space: Space) -> Space:
    """The space without the members of a Dict that no network can read, such as text."""
    if not isinstance(space, spaces.Dict):
        return space
    members = {key: _readable(member) for key, member in space.items()}
    return spaces.Dict({key: member for key, member in members.items() if "obs" not in unusable_leaves(member)})


def _as_batch(raw: Any, space: Space) -> Any:
    """One observation as a nest of arrays [1, ...], with the members and types of the space."""
    if isinstance(space, spaces.Dict):
        return {key: _as_batch(raw[key], member) for key, member in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(map(_as_batch, raw, space))
    return as_numpy(raw, space.dtype)[None]


def _joined(trees: list[Any]) -> Any:  # [1, ...] each -> [T, ...]
    return optree.tree_map(lambda *arrays: np.concatenate(arrays), *trees)

"""One worker of a `Collector`: some environments, and a copy of the user's policy. It loads torch only for them."""

import contextlib
import functools
import os
import pickle
import random
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import optree

from rlpipe.acting.driver import Driver, Observer
from rlpipe.collector.policies import PolicyCopy, is_module
from rlpipe.sources.arrays import as_numpy
from rlpipe.sources.batched import Batched
from rlpipe.sources.opening import side_by_side
from rlpipe.sources.vector import Vector
from rlpipe.spec.job import Stream, allow_imports_from, derive_seed
from rlpipe.spec.spaces import Observation
from rlpipe.spec.turns import Step, Turns

_PER_STEP = ("obs", "action", "reward", "terminated", "truncated", "next_obs", "extras")
# Dicts and tuples are nests. A list is one array, such as a row of actions.
_map: Callable[..., Any] = functools.partial(
    optree.tree_map, is_leaf=lambda node: isinstance(node, list), none_is_leaf=True
)


@dataclass(frozen=True)
class Batch:
    """T steps of B environments. Dict and Tuple spaces keep their structure, with such arrays as leaves."""

    obs: Any  # [T, B, ...]
    action: Any  # [T, B, ...]
    reward: np.ndarray  # [T, B], float32
    terminated: np.ndarray  # [T, B]
    truncated: np.ndarray  # [T, B]
    next_obs: Any  # [T, B, ...]; where an episode ends, its last observation
    extras: dict[str, Any]  # [T, B, ...], what the policy returned beside the action
    worker: np.ndarray  # [B], the index of each column's worker
    version: np.ndarray  # [B], how many weight updates came before the policy that acted
    episode_returns: np.ndarray  # of the episodes that ended in this batch

    @property
    def frames(self) -> int:
        return self.reward.size


def join(batches: list[Batch]) -> Batch:
    """Side by side, in arrays that the caller owns: those that come out of Ray are read-only."""

    def joined(name: str) -> Any:
        axis = 1 if name in _PER_STEP else 0
        return _map(lambda *arrays: np.concatenate(arrays, axis), *(getattr(batch, name) for batch in batches))

    return Batch(**{name: joined(name) for name in vars(batches[0])})


@dataclass(frozen=True)
class Recipe:
    make_env: bytes  # these two are unpickled only once the caller's modules can be found
    policy: bytes
    num_envs: int
    seed: int
    device: str
    work_dir: str
    import_paths: tuple[str, ...]


class _AsGiven:
    """The codec that leaves observations and actions in the environment's own types. Its parts are a nest's leaves."""

    def batch(self, raw: Any, count: int) -> Observation:
        leaves, self._structure = optree.tree_flatten(_map(as_numpy, raw))
        return {str(index): leaf for index, leaf in enumerate(leaves)}

    def rows(self, raws: Sequence[Any]) -> Observation:
        return self.batch(_map(lambda *leaves: np.stack([*map(as_numpy, leaves)]), *raws), len(raws))

    def checked(self, obs: Observation, masks: Any, terminated: np.ndarray, done: np.ndarray) -> Observation:
        return obs

    def decode(self, action: Any) -> Any:
        return _map(np.copy, action)

    def nest(self, obs: Observation) -> Any:
        return optree.tree_unflatten(self._structure, obs.values())


class CollectorWorker(Observer):
    """The driver's player and its observer. Its copies are reset at once, so that every row is a real step."""

    def setup(self, recipe: Recipe, index: int) -> None:
        with contextlib.suppress(OSError):  # another node may lack the folder
            os.chdir(recipe.work_dir)
        allow_imports_from(*recipe.import_paths)
        seed = derive_seed(recipe.seed, Stream.EXPLORATION, index)
        make_env, self._copy = pickle.loads(recipe.make_env), PolicyCopy(recipe.policy, seed)
        self._index, self._device, self._version = index, recipe.device, 0
        if is_module(self._copy.policy):
            self._copy.policy.to(self._device)
        _seed_everything(seed)
        self._codec, self._width = _AsGiven(), recipe.num_envs
        self._source = Batched(Vector(side_by_side(make_env, self._width), "of the Collector", self._codec), spec=None)
        self._driver = Driver(self._source, self, [self])
        self._rows: list[tuple[Any, ...]] = []
        self._returns: list[float] = []
        self._chosen: tuple[Any, Any, dict[str, Any]] | None = None  # observations, and their actions and extras
        self._last: Turns | None = None  # of the copies whose episodes the newest step has ended
        self._driver.reset(derive_seed(recipe.seed, Stream.ENV, index))

    def collect(self, steps: int, version: int, weights: bytes | None) -> Batch:
        if weights is not None:
            self._version = version
            self._copy.update(weights)
        while len(self._rows) < steps:
            self._driver.step()
        (rows, returns), self._rows, self._returns = (self._rows, self._returns), [], []
        return Batch(
            **dict(zip(_PER_STEP, _map(lambda *arrays: np.stack(arrays), *rows), strict=True)),
            worker=np.full(self._width, self._index),
            version=np.full(self._width, self._version),
            episode_returns=np.array(returns),
        )

    def close(self) -> None:
        self._source.close()

    def act(self, turns: Turns) -> Any:
        if turns.done.any():  # the last turns come by themselves, and need no action
            return None
        obs = self._codec.nest(turns.obs)
        given = _map(self._tensor if is_module(self._copy.policy) else np.copy, obs)
        torch = sys.modules.get("torch")
        with torch.no_grad() if torch else contextlib.nullcontext():
            output = self._copy.policy(given)
        has_extras = isinstance(output, tuple) and len(output) == 2 and isinstance(output[1], Mapping)
        action, extras = _map(self._array, (output[0], dict(output[1])) if has_extras else (output, {}))
        self._chosen = obs, action, extras
        return action

    def observe(self, step: Step) -> None:
        (turns,) = step.turns
        if turns.done.any():
            self._last = turns
            self._returns += turns.episode_return.tolist()
        elif self._chosen is not None:
            after, last, self._last = turns.at(turns.copy), self._last, None  # a copy, which takes the last turns
            if last is not None:
                for name, part in last.obs.items():
                    after.obs[name][last.copy] = part
                after.reward[last.copy] = last.reward
                after.terminated[last.copy], after.truncated[last.copy] = last.terminated, last.truncated
            obs, action, extras = self._chosen
            outcome = after.reward.astype(np.float32), after.terminated, after.truncated
            self._rows.append((obs, action, *outcome, self._codec.nest(after.obs), extras))

    def _tensor(self, array: np.ndarray) -> Any:
        import torch

        return torch.tensor(array, dtype=torch.float32 if array.dtype == np.float64 else None, device=self._device)

    def _array(self, output: Any) -> np.ndarray:
        array = np.array(output.detach().cpu().numpy() if hasattr(output, "detach") else output)
        if array.shape[:1] != (self._width,):
            raise ValueError(
                f"the policy got {self._width} observation(s) and returned an array of shape {array.shape}. "
                "Return a row for each, as `action` or `(action, {name: array})`."
            )
        return array


def _seed_everything(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    if torch := sys.modules.get("torch"):
        torch.manual_seed(seed)
        torch.set_num_threads(1)

"""One worker of a `Collector`: some environments, and a copy of the user's policy. It loads torch only for them."""

import contextlib
import functools
import os
import pickle
import random
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import optree
from gymnasium.vector import AutoresetMode, SyncVectorEnv

from rlpipe.collector.policies import PolicyCopy, is_module
from rlpipe.spec.job import Stream, allow_imports_from, derive_seed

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


class _Copies:
    """The worker's only way into the environments, so that its stack shows which call hangs."""

    def __init__(self, make_env: Callable[[], Any], num_envs: int) -> None:
        self.num_envs = num_envs
        # Resets are ours to make, so that every row is a real step and has its true next observation.
        self._env = SyncVectorEnv([make_env] * num_envs, autoreset_mode=AutoresetMode.DISABLED)

    def reset(self, **arguments: Any) -> Any:
        return self._env.reset(**arguments)

    def step(self, action: Any) -> Any:
        return self._env.step(action)

    def close(self) -> None:
        self._env.close()


class CollectorWorker:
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
        self._envs = _Copies(make_env, recipe.num_envs)
        self._obs: Any = self._envs.reset(seed=derive_seed(recipe.seed, Stream.ENV, index))[0]
        self._returns = np.zeros(recipe.num_envs)

    def collect(self, steps: int, version: int, weights: bytes | None) -> Batch:
        if weights is not None:
            self._version = version
            self._copy.update(weights)
        rows, returns = [], []
        for _ in range(steps):
            action, extras = self._act()
            outcome: Any = self._envs.step(_map(np.copy, action))
            next_obs, reward, terminated, truncated, _ = outcome
            rows.append((self._obs, action, reward.astype(np.float32), terminated, truncated, next_obs, extras))
            self._obs, done = next_obs, terminated | truncated
            self._returns += reward
            if done.any():
                returns += self._returns[done].tolist()
                self._returns[done] = 0
                self._obs = self._envs.reset(options={"reset_mask": done})[0]
        width = self._envs.num_envs
        return Batch(
            **dict(zip(_PER_STEP, _map(lambda *arrays: np.stack(arrays), *rows), strict=True)),
            worker=np.full(width, self._index),
            version=np.full(width, self._version),
            episode_returns=np.array(returns),
        )

    def close(self) -> None:
        self._envs.close()

    def _act(self) -> tuple[Any, dict[str, Any]]:
        obs = _map(self._tensor if is_module(self._copy.policy) else np.copy, self._obs)
        torch = sys.modules.get("torch")
        with torch.no_grad() if torch else contextlib.nullcontext():
            output = self._copy.policy(obs)
        has_extras = isinstance(output, tuple) and len(output) == 2 and isinstance(output[1], Mapping)
        return _map(self._array, (output[0], dict(output[1])) if has_extras else (output, {}))

    def _tensor(self, array: np.ndarray) -> Any:
        import torch

        return torch.tensor(array, dtype=torch.float32 if array.dtype == np.float64 else None, device=self._device)

    def _array(self, output: Any) -> np.ndarray:
        array = np.array(output.detach().cpu().numpy() if hasattr(output, "detach") else output)
        if array.shape[:1] != (self._envs.num_envs,):
            raise ValueError(
                f"the policy got {self._envs.num_envs} observation(s) and returned an array of shape {array.shape}. "
                "Return a row for each, as `action` or `(action, {name: array})`."
            )
        return array


def _seed_everything(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    if torch := sys.modules.get("torch"):
        torch.manual_seed(seed)
        torch.set_num_threads(1)

"""One worker of a `Collector`, with some environments and a copy of the user's policy.

It imports torch only if the policy or the environments need it.
"""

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
from rlpipe.sources.faults import InterfaceError
from rlpipe.sources.opening import side_by_side
from rlpipe.sources.vector import Vector
from rlpipe.spec.errors import ConfigError, RunError
from rlpipe.spec.job import Stream, allow_imports_from, derive_seed
from rlpipe.spec.spaces import Observation
from rlpipe.spec.turns import Step, Turns

_PER_STEP = ("obs", "action", "reward", "terminated", "truncated", "next_obs", "extras")
# Maps a function over nested dicts and tuples. A list counts as one array, such as a row of actions.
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
    """Concatenate batches along the environment axis. This also copies the arrays, which Ray returns read-only."""

    def joined(name: str) -> Any:
        axis = 1 if name in _PER_STEP else 0
        return _map(lambda *arrays: np.concatenate(arrays, axis), *(getattr(batch, name) for batch in batches))

    return Batch(**{name: joined(name) for name in vars(batches[0])})


@dataclass(frozen=True)
class Recipe:
    make_env: bytes  # `make_env` and `policy` stay pickled until the caller's modules can be imported
    policy: bytes
    num_envs: int
    seed: int
    device: str
    work_dir: str
    import_paths: tuple[str, ...]


class _AsGiven:
    """A codec that keeps observations and actions in the environment's own types.

    Each leaf of a nested observation becomes one part.
    """

    _layout: tuple[Any, list[str]] | None = None  # the first observation's structure and its parts' names

    def batch(self, raw: Any, count: int) -> Observation:
        paths, leaves, structure = optree.tree_flatten_with_path(_map(as_numpy, raw))
        self._layout = self._layout or (structure, list(map(str, paths)))
        return dict(zip(map(str, paths), leaves, strict=True))

    def rows(self, raws: Sequence[Any]) -> Observation:
        return self.batch(_map(lambda *leaves: np.stack([*map(as_numpy, leaves)]), *raws), len(raws))

    def checked(self, obs: Observation, masks: Any, terminated: np.ndarray, done: np.ndarray) -> Observation:
        return obs

    def check_rewards(self, reward: np.ndarray) -> None:
        """Accept any reward, since the user's loop decides what is valid."""

    def decode(self, action: Any) -> Any:
        return _map(np.copy, action)

    def nest(self, obs: Observation) -> Any:
        assert self._layout is not None
        structure, names = self._layout
        return optree.tree_unflatten(structure, [obs[name] for name in names])


class CollectorWorker(Observer):
    """Acts as both the player and the observer of its driver: it chooses the actions and records the steps."""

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
        env = side_by_side(make_env, self._width)
        self._source = Batched(Vector(env, type(env.unwrapped).__name__, self._codec), spec=None)
        if env.num_envs != self._width:
            raise ConfigError(
                f"make_env gave a batched simulator of {env.num_envs} copies, and envs_per_worker is {self._width}.\n"
                f"Pass envs_per_worker={env.num_envs}."
            )
        self._driver = Driver(self._source, self, [self])
        self._rows: list[tuple[Any, ...]] = []
        self._is_step: list[np.ndarray] = []  # [B] for each row; false where a simulator has only reset the copy
        self._steps = np.zeros(self._width, int)  # the number of real steps that each copy has in `_rows`
        self._returns: list[float] = []
        self._chosen: tuple[Any, Any, dict[str, Any]] | None = None  # observations, and their actions and extras
        # The last turns of episodes whose copies were reset in the same step. They arrive separately, and need no
        # action.
        self._last: Turns | None = None
        _with_own_errors(self._driver.reset, derive_seed(recipe.seed, Stream.ENV, index))

    def collect(self, steps: int, version: int, weights: bytes | None) -> Batch:
        if weights is not None:
            self._version = version
            self._copy.update(weights)
        while self._steps.min() < steps:
            _with_own_errors(self._driver.step)
        columns, returns = _map(lambda *arrays: np.stack(arrays), *self._rows), self._returns
        if len(self._rows) > steps:  # drop the rows that only reset a copy, and keep each copy's first real steps
            rows = np.argsort(~np.stack(self._is_step), axis=0, kind="stable")[:steps]  # [T, B]
            columns = _map(lambda array: array[rows, np.arange(self._width)], columns)
        self._rows, self._is_step, self._returns, self._steps[:] = [], [], [], 0
        return Batch(
            **dict(zip(_PER_STEP, columns, strict=True)),
            worker=np.full(self._width, self._index),
            version=np.full(self._width, self._version),
            episode_returns=np.array(returns),
        )

    def close(self) -> None:
        self._source.close()

    def act(self, turns: Turns) -> Any:
        if self._last is not None:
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
        self._returns += turns.episode_return[turns.done].tolist()
        if turns.done.any() and not self._source.is_dense:
            self._last = turns
        elif self._chosen is not None:
            after, last, self._last = turns.at(turns.copy), self._last, None  # a copy, so the last turns can go into it
            if last is not None:
                for name, part in last.obs.items():
                    after.obs[name][last.copy] = part
                after.reward[last.copy] = last.reward
                after.terminated[last.copy], after.truncated[last.copy] = last.terminated, last.truncated
            obs, action, extras = self._chosen
            outcome = after.reward.astype(np.float32), after.terminated, after.truncated
            self._rows.append((obs, action, *outcome, self._codec.nest(after.obs), extras))
            self._is_step.append(~(turns.first & self._source.is_dense))
            self._steps += self._is_step[-1]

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


def _with_own_errors(call: Callable[..., None], *arguments: Any) -> None:
    """Call the function, and unwrap any exception that the environment raised.

    A source wraps such an exception in a RunError for the console, but the user's loop should get the original.
    """
    try:
        return call(*arguments)
    except RunError as error:
        if isinstance(error, InterfaceError) or error.__cause__ is None:
            raise
        cause = error.__cause__
    raise cause


def _seed_everything(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    if torch := sys.modules.get("torch"):
        torch.manual_seed(seed)
        torch.set_num_threads(1)

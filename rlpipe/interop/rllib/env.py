"""Adapts rlpipe's environments to RLlib's default networks, which take one image or vector and one kind of action."""

import contextlib
import os
import pickle
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from rlpipe.networks.scaling import CLIP
from rlpipe.sources.gym import import_registration
from rlpipe.sources.opening import open_source
from rlpipe.spec.config import NetworkConfig
from rlpipe.spec.job import Job, Stream, allow_imports_from, derive_seed
from rlpipe.spec.lineup import SOLE
from rlpipe.spec.spaces import DiscreteActions, EnvSpec


class Features:
    """Scales and one-hot encodes observations, both as NumPy arrays for RLlib and as tensors for a saved policy."""

    def __init__(self, spec: EnvSpec, network: NetworkConfig) -> None:
        self._parts = spec.parts
        self.is_image = [part.kind for part in spec.parts] == ["image"] and network.encoder != "mlp"
        arrays = {}
        for part in spec.parts:
            if part.kind == "discrete":  # for each one-hot column: the entry that it tests, and the value it tests for
                values = [int(first) + np.arange(size) for first, size in zip(part.shift, part.sizes, strict=True)]
                arrays[part.name] = (np.repeat(np.arange(len(part.sizes)), part.sizes), np.concatenate(values))
            else:
                arrays[part.name] = (np.array(part.shift, np.float32), np.array(part.scale, np.float32))
        self._constants: dict[Any, Any] = {
            np: arrays,
            torch: {name: [*map(torch.from_numpy, pair)] for name, pair in arrays.items()},
        }
        self.shape = self({part.name: part.blank(1) for part in spec.parts}).shape[1:]

    def __call__(self, obs: dict[str, Any]) -> Any:  # name -> [B, ...] -> [B, *shape], float32
        library = torch if torch.is_tensor(obs[self._parts[0].name]) else np
        columns = []
        for part in self._parts:
            x, (first, second) = obs[part.name], self._constants[library][part.name]
            x = x[:, first] == second if part.kind == "discrete" else (x - first) * second
            x = x.float() if library is torch else x.astype(np.float32, copy=False)
            if part.dtype.startswith("float"):
                x = library.nan_to_num(x, posinf=CLIP, neginf=-CLIP)
            columns.append(x if self.is_image else x.reshape(x.shape[0], -1))
        return columns[0] if len(columns) == 1 else library.concatenate(columns, 1)


def spaces_for(spec: EnvSpec, features: Features) -> tuple[spaces.Box, spaces.Space]:
    observations = spaces.Box(-np.inf, np.inf, features.shape, np.float32)
    if isinstance(spec.actions, DiscreteActions):
        return observations, spaces.Discrete(spec.actions.n)
    return observations, spaces.Box(-1, 1, (spec.actions.n,), np.float32)


class BaselineEnvs(VectorEnv):
    """RLlib builds one in each of its env runners, from its `env_config`."""

    def __init__(self, context: dict[str, Any]) -> None:
        job: Job = pickle.loads(context["job"])
        with contextlib.suppress(OSError):  # another node may lack the folder
            os.chdir(job.config.work_dir)
        allow_imports_from(*job.import_paths)
        import_registration(job.registration)
        self.metadata = {"autoreset_mode": AutoresetMode.NEXT_STEP}
        self.num_envs = context["num_envs"]
        index = getattr(context, "worker_index", 0)
        # Restarts are off, because RLlib would treat the step that rebuilds a crashed environment as a real one.
        env = job.config.env.model_copy(update={"max_restarts": 0})
        self._envs = open_source(env, self.num_envs, index, derive_seed(job.config.seed, Stream.ENV, index))
        self._features = Features(job.spec, job.config.network)
        self._seed = 0
        self.single_observation_space, self.single_action_space = spaces_for(job.spec, self._features)
        self.observation_space = batch_space(self.single_observation_space, self.num_envs)
        self.action_space = batch_space(self.single_action_space, self.num_envs)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        # RLlib gives its runners consecutive seeds, so their environments' seeds would overlap. We derive unrelated
        # ones.
        self._seed = derive_seed(self._seed if seed is None else seed, Stream.ENV)
        return self._features(self._envs.reset(self._seed).turns[0].obs), {}

    def step(self, actions: Any) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, dict[str, Any]]:
        (turns,) = self._envs.step({SOLE: np.asarray(actions)}).turns
        return self._features(turns.obs), turns.reward, turns.terminated, turns.done & ~turns.terminated, {}

    def close_extras(self, **kwargs: Any) -> None:
        self._envs.close()

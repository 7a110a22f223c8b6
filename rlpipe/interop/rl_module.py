"""A saved policy as an RLlib `RLModule`. Exported checkpoints name this module and class, so neither may move."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from ray.rllib.core.columns import Columns
from ray.rllib.core.rl_module.torch import TorchRLModule
from ray.rllib.policy.sample_batch import SampleBatch

from rlpipe.algorithms.modules import get_weights, set_weights
from rlpipe.interop.actor import Actor
from rlpipe.runtime.policy import MISSING_REWARD
from rlpipe.runtime.rebuild import GREEDY, Randomness, algorithm_from
from rlpipe.spec.actions import BoxActions, DiscreteActions, FactoredActions, nest, split_leaves
from rlpipe.spec.errors import warn
from rlpipe.spec.reports import Counters
from rlpipe.spec.secrets import PLACEHOLDER, redacted
from rlpipe.spec.spaces import MASK, EnvSpec, ObsPart
from rlpipe.store.checkpoints import FORMAT_VERSION, Checkpoint
from rlpipe.store.migration import export_from_format_1
from rlpipe.store.trust import POLICY, allow_imports_for


class PolicyModule(TorchRLModule):
    """For inference only. Its `model_config` holds the policy's settings, spaces, counters and randomness."""

    def setup(self) -> None:
        saved: Any = self.model_config
        spec, counters = EnvSpec.model_validate_json(saved["spec"]), Counters(**saved.get("counters", {}))
        allow_imports_for(saved["config"])  # RLlib has already unpickled the export, so the user trusts it
        randomness = Randomness(**saved["randomness"]) if "randomness" in saved else GREEDY
        self.actor = Actor(algorithm_from(saved["config"], spec, counters), randomness)

    def get_initial_state(self) -> dict[str, np.ndarray]:
        return {"state": np.zeros(self.actor.state_size, np.float32)} if self.actor.state_size else {}

    def get_state(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        return get_weights(self.actor.module)

    def set_state(self, state: dict[str, Any]) -> None:
        saved: Any = self.model_config
        if "format_version" not in saved:
            self.model_config, state = export_from_format_1(saved, state)
            self.setup()
        set_weights(self.actor.module, state)

    def _forward(self, batch: dict[str, Any], **kwargs: Any) -> dict[str, Any]:
        parts = self.actor.parts
        obs = [torch.as_tensor(batch[MASK] if part.name == MASK else part.select(batch[Columns.OBS])) for part in parts]
        if not self.actor.state_size:
            return self._outputs(*self.actor(obs))
        # RLlib gives a stateful module a time axis: [B, T, ...].
        if obs[0].ndim != len(parts[0].source_shape) + 2:
            raise ValueError(f"this recurrent module takes [batch, time, ...], and got {tuple(obs[0].shape)}")
        count, steps = obs[0].shape[:2]
        state = torch.as_tensor(batch[Columns.STATE_IN]["state"])
        has_begun = steps > 1 or state[:, self.actor.algorithm.state_size].any()
        if SampleBatch.PREV_REWARDS not in batch and self.actor.algorithm.reads_reward and has_begun:
            raise ValueError(MISSING_REWARD.format(argument="the batch's prev_rewards", start="give the initial state"))
        rewards = torch.as_tensor(batch.get(SampleBatch.PREV_REWARDS, state.new_zeros(count, steps)))
        rows = []
        for t, reward in enumerate(rewards.reshape(count, steps).float().T):
            *row, state = self.actor([x[:, t] for x in obs], state, reward)
            rows.append(row)
        columns = (torch.stack(column, 1) for column in zip(*rows, strict=True))
        return self._outputs(*columns) | {Columns.STATE_OUT: {"state": state}}

    def _outputs(self, *tensors: torch.Tensor) -> dict[str, Any]:
        leaves = self.actor.leaves
        actions = {Columns.ACTIONS: nest(leaves, tensors[: len(leaves)]) if leaves else tensors[0]}
        return actions | ({Columns.VF_PREDS: tensors[-1]} if self.actor.has_value else {})


def write_rl_module(saved: Checkpoint, path: Path, stochastic: bool | None = None) -> None:
    config = {key: saved.config[key] for key in POLICY} | {"work_dir": saved.config["work_dir"] or str(Path.cwd())}
    module = PolicyModule(
        observation_space=_observation_space(list(saved.spec.for_actor().observed_parts), 0),
        action_space=_action_space(saved.spec),
        inference_only=True,
        model_config={
            "format_version": FORMAT_VERSION,
            "config": config,
            "spec": saved.spec.model_dump_json(),
            "counters": vars(saved.snapshot.counters),
            "randomness": Randomness.of(saved.config).chosen(stochastic).model_dump(),
        },
    )
    module.actor.load(saved.snapshot.weights)
    if (shared := redacted(config)) != config:
        warn(
            f"the export has {PLACEHOLDER} for a credential that is written out in the settings of the network or the "
            "algorithm. If the policy needs it, train with ${oc.env:NAME} in its place"
        )
        config.update(shared)
    module.save_to_path(path.absolute())


def _observation_space(parts: list[ObsPart], depth: int) -> spaces.Space:
    """Rebuild the observation space's structure and shapes. A checkpoint does not store its bounds."""
    part = parts[0]
    if len(part.path) > depth:
        keys = dict.fromkeys(part.path[depth] for part in parts)
        children = {key: _observation_space([p for p in parts if p.path[depth] == key], depth + 1) for key in keys}
        if isinstance(part.path[depth], int):
            return spaces.Tuple(children.values())
        return spaces.Dict([(str(key), child) for key, child in children.items()])
    if part.kind == "discrete":
        return _choices(part.sizes, part.shift, part.source_shape)
    low, high = (0, 255) if part.dtype == "uint8" else (-np.inf, np.inf)
    return spaces.Box(low, high, part.source_shape, np.dtype(part.dtype).type)


def _action_space(spec: EnvSpec) -> spaces.Space:
    actions = spec.actions
    if isinstance(actions, DiscreteActions):
        return _choices(actions.sizes, actions.starts, actions.shape)
    if isinstance(actions, BoxActions):
        return _box(actions.low, actions.high, actions.shape, actions.dtype)
    discrete = actions if isinstance(actions, FactoredActions) else actions.discrete
    pairs = split_leaves(discrete.leaves, np.array([discrete.options, discrete.starts], int))
    members = [_choices(tuple(sizes.flat), tuple(starts.flat), sizes.shape) for sizes, starts in pairs]
    if not isinstance(actions, FactoredActions):
        pairs = split_leaves(actions.box_leaves, np.array([actions.box.low, actions.box.high]))
        members += [_box(a, b, leaf.shape, leaf.dtype) for (a, b), leaf in zip(pairs, actions.box_leaves, strict=True)]
    return _as_space(nest(actions.leaves, members))


def _as_space(nested: Any) -> spaces.Space:
    if isinstance(nested, dict):
        return spaces.Dict({key: _as_space(member) for key, member in nested.items()})
    return spaces.Tuple(map(_as_space, nested)) if isinstance(nested, tuple) else nested


def _box(low: Any, high: Any, shape: tuple[int, ...], dtype: str) -> spaces.Box:
    low, high = (np.asarray(bound, dtype).reshape(shape) for bound in (low, high))
    return spaces.Box(low, high, dtype=np.dtype(dtype).type)


def _choices(sizes: tuple[int, ...], starts: tuple[float, ...], shape: tuple[int, ...]) -> spaces.Space:
    if not shape:
        return spaces.Discrete(sizes[0], start=int(starts[0]))
    return spaces.MultiDiscrete(np.reshape(sizes, shape), start=np.reshape(starts, shape).astype(int))

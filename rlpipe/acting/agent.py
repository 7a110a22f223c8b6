"""A module acting in B environments. Runners, the evaluator and loaded policies all act through it."""

from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rlpipe.algorithms.base import BaseAlgorithm, Decision, Inputs
from rlpipe.algorithms.modules import make_module
from rlpipe.engine.tracing import Tracer
from rlpipe.networks.choices import mask_of, opened
from rlpipe.spec.spaces import Observation

_Outputs = tuple[Tensor, Tensor, Tensor, dict[str, Tensor]]
_Replay = Callable[[list[Tensor]], _Outputs]


class Agent:
    """Carries the recurrent state and the previous action and reward from step to step."""

    def __init__(
        self, algorithm: BaseAlgorithm, num_envs: int, device: str = "cpu", module: nn.Module | None = None
    ) -> None:
        self.algorithm = algorithm
        self.module = (make_module(algorithm, device=device) if module is None else module).requires_grad_(False).eval()
        self.state = torch.zeros(num_envs, algorithm.state_size, device=device)
        self._device = device
        self._recorded: tuple[list[Any], _Replay] | None = None  # for one layout of the inputs
        self.tracer: Tracer | None = None  # with one, decisions are recorded
        self._prev_action = algorithm.spec.actions.blank(num_envs)
        self._no_action = algorithm.spec.actions.blank(1)[0]
        self._prev_reward = np.zeros(num_envs, np.float32)

    def decide(self, obs: Observation, mask: np.ndarray | None = None) -> Decision[np.ndarray]:
        """Call it at every step, random ones too, or the state misses an observation.

        `mask` [B, options] stands in the place of the observation's.
        """
        decision = self._decide(obs, self._prev_action, self._prev_reward, self.state, mask)
        self.state = decision.state
        return decision

    def peek(self, obs: Observation) -> Decision[np.ndarray]:
        """`decide`, with no trace in the state."""
        return self._decide(obs, self._prev_action, self._prev_reward, self.state)

    def observe(self, action: np.ndarray, reward: np.ndarray) -> None:  # [B], [B]
        """Note the action that was executed, and the environment's reward for it."""
        self._prev_action[:] = action
        self._prev_reward[:] = self.algorithm.learning_reward(reward)

    def forget(self, starting: np.ndarray) -> None:  # [B] bool
        """Blank the memory of the environments whose next observation opens an episode."""
        self._prev_action[starting] = self._no_action
        self._prev_reward[starting] = 0
        if self.algorithm.state_size:
            self.state = self.state.masked_fill(self._tensor(starting).unsqueeze(1), 0)

    def keep(self, kept: np.ndarray) -> None:  # [B] bool
        """From now on, act in these environments alone."""
        self._prev_action, self._prev_reward = self._prev_action[kept], self._prev_reward[kept]
        self.state = self.state[self._tensor(kept)]

    def arrive(self, places: np.ndarray, reward: np.ndarray, first: np.ndarray) -> None:  # [N] each
        """Of agents that take turns, these are next. They have earned `reward` since their last one."""
        self._prev_reward[places] = self.algorithm.learning_reward(reward)
        if first.any():
            self.forget(np.isin(np.arange(len(self._prev_reward)), places[first]))

    def decide_at(self, places: np.ndarray, obs: Observation) -> Decision[np.ndarray]:  # [N], [N, ...]
        index = self._tensor(places)
        decision = self._decide(obs, self._prev_action[places], self._prev_reward[places], self.state[index])
        self.state[index] = decision.state.to(self.state.dtype)
        return decision

    def act_at(self, places: np.ndarray, action: np.ndarray) -> None:  # [N], [N] or [N, D]
        self._prev_action[places] = action

    def _decide(
        self,
        obs: Observation,
        prev_action: np.ndarray,
        prev_reward: np.ndarray,
        state: Tensor,
        mask: np.ndarray | None = None,
    ) -> Decision[np.ndarray]:
        tensors = {name: self._tensor(array) for name, array in obs.items()}
        spec = self.algorithm.spec
        allowed = mask_of(spec, tensors) if mask is None else opened(self._tensor(mask), spec.actions.choices)
        inputs = Inputs(tensors, self._tensor(prev_action), self._tensor(prev_reward), state, allowed)
        tracer = self.tracer
        action, value, state, extras = (
            self._replay(inputs, tracer) if tracer and tracer.is_trusted else self._run(inputs)
        )
        if self._device != "cpu":
            action, value, extras = action.cpu(), value.cpu(), {name: x.cpu() for name, x in extras.items()}
        return Decision(action.numpy(), value.numpy(), state, {name: x.numpy() for name, x in extras.items()})

    def _run(self, inputs: Inputs) -> _Outputs:
        with torch.no_grad():
            made = self.algorithm.decide(self.module, inputs)
        return made.action, made.value, made.state, made.extras

    def _replay(self, inputs: Inputs, tracer: Tracer) -> _Outputs:
        flat = [inputs.prev_action, inputs.prev_reward, inputs.state, *inputs.obs.values()]
        flat += [] if inputs.action_mask is None else [inputs.action_mask]
        layout = [(tensor.shape, tensor.stride()) for tensor in flat]
        if self._recorded is None:
            self._recorded = tracer.record(lambda: self._run(inputs), lambda: (layout, self._record(inputs, flat)))
        if self._recorded is None or self._recorded[0] != layout:
            return self._run(inputs)
        if tracer.may_replay():
            return self._recorded[1](flat)
        with tracer.undone():
            replayed = _named(self._recorded[1](flat))
        with tracer.watching():
            outputs = self._run(inputs)
        tracer.compare(replayed, _named(outputs))
        return outputs

    def _record(self, inputs: Inputs, flat: list[Tensor]) -> _Replay:
        from rlpipe.engine.tape import Tape  # late, since it may not load

        names: list[str] = []

        def run() -> list[Tensor]:
            *outputs, extras = self._run(inputs)
            names.extend(extras)
            return [*outputs, *extras.values()]

        tape = Tape(run, flat)

        def replay(flat: list[Tensor]) -> _Outputs:
            action, value, state, *extras = tape(flat)
            return action, value, state, dict(zip(names, extras, strict=True))

        return replay

    def _tensor(self, array: np.ndarray) -> Tensor:
        tensor = torch.from_numpy(array)
        return tensor if self._device == "cpu" else tensor.to(self._device)


def _named(outputs: _Outputs) -> dict[str, Tensor]:
    return outputs[3] | dict(zip(("action", "value", "state"), outputs[:3], strict=True))


def decide_together(agents: Sequence[Agent], observations: Sequence[Observation]) -> list[Decision[np.ndarray]]:
    """`decide` for agents that share a module, in one pass through it."""
    whole = agents[0]._decide(
        {name: np.concatenate([obs[name] for obs in observations]) for name in observations[0]},
        np.concatenate([agent._prev_action for agent in agents]),
        np.concatenate([agent._prev_reward for agent in agents]),
        torch.cat([agent.state for agent in agents]),
    )
    decisions, edges = [], accumulate((len(agent.state) for agent in agents), initial=0)
    for agent, (start, end) in zip(agents, pairwise(edges), strict=True):
        agent.state = whole.state[start:end]
        extras = {name: extra[start:end] for name, extra in whole.extras.items()}
        decisions.append(Decision(whole.action[start:end], whole.value[start:end], agent.state, extras))
    return decisions

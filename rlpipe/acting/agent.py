"""The agent, which runs a module for B streams. Runners, the evaluator and loaded policies all act through it."""

from collections.abc import Sequence
from itertools import accumulate, pairwise

import numpy as np
import torch
from torch import Tensor, nn

from rlpipe.acting.recorded import MOST_SIZES, RecordedDecisions
from rlpipe.algorithms.base import BaseAlgorithm, Decision, Inputs
from rlpipe.algorithms.modules import make_module
from rlpipe.networks.choices import mask_of, opened
from rlpipe.networks.transfers import Download, upload
from rlpipe.spec.fragment import under
from rlpipe.spec.spaces import Observation
from rlpipe.spec.turns import EVERY_ROW, Cue, Rows

_OBS, _EXTRA = "obs ", "extra "  # name prefixes in the flat dicts of a decision's inputs and outputs


class Agent:
    """Keeps each stream's recurrent state, previous action and previous reward from one step to the next.

    All three stay in host memory. So if the module is on a GPU, a decision synchronises with the device only once, to
    download all its outputs together.
    """

    def __init__(
        self, algorithm: BaseAlgorithm, num_envs: int, device: str = "cpu", module: nn.Module | None = None
    ) -> None:
        self.algorithm = algorithm
        self.module = (make_module(algorithm, device=device) if module is None else module).requires_grad_(False).eval()
        self.state = torch.zeros(num_envs, algorithm.state_size)
        self._device = device
        self.recorded: RecordedDecisions | None = None
        self._prev_action = algorithm.spec.actions.blank(num_envs)
        self._no_action = algorithm.spec.actions.blank(1)[0]
        self._prev_reward = np.zeros(num_envs, np.float32)

    def decide(
        self, obs: Observation, mask: np.ndarray | None = None, streams: Rows = EVERY_ROW
    ) -> Decision[np.ndarray]:
        """Run the module on `obs`, and advance the recurrent state.

        Call it at every step, even if a random action will be taken, or the state misses an observation. `mask`
        [N, options] replaces the observation's own action mask. `streams` [N] are the streams whose turn it is.
        """
        decision = self.peek(obs, streams, mask)
        self._remember(streams, decision.state)
        return decision

    def peek(self, obs: Observation, streams: Rows = EVERY_ROW, mask: np.ndarray | None = None) -> Decision[np.ndarray]:
        """Like `decide`, but it leaves the recurrent state unchanged."""
        if isinstance(streams, slice) or not (self.recorded and self.recorded.tracer.is_trusted):
            return self._decide(obs, *self._memory(streams), mask)
        # A recording has a fixed batch size, so we pad the batch to one of a few sizes by repeating its last row.
        count, step = len(streams), -(-len(self._prev_reward) // MOST_SIZES)
        rows = np.minimum(np.arange(-(-count // step) * step), count - 1)
        padded = {name: part[rows] for name, part in obs.items()}
        return _part_of(
            self._decide(padded, *self._memory(streams[rows]), mask if mask is None else mask[rows]), 0, count
        )

    def arrive(self, streams: Rows, reward: np.ndarray, first: np.ndarray) -> None:  # [N] each
        """Note the reward that these streams have earned since their last turn, and reset those at a `first` turn."""
        self._prev_reward[streams] = self.algorithm.learning_reward(reward)
        if np.count_nonzero(first):
            starting = np.zeros(len(self._prev_reward), bool)
            starting[streams] = first
            self.forget(starting)

    def acted(self, streams: Rows, action: np.ndarray) -> None:  # [N], [N] or [N, D]
        self._prev_action[streams] = action

    def observe(self, action: np.ndarray, reward: np.ndarray) -> None:  # [B], [B]
        """Note the action that was executed in every stream, and the environment's reward for it."""
        self._prev_action[:] = action
        self._prev_reward[:] = self.algorithm.learning_reward(reward)

    def forget(self, starting: np.ndarray) -> None:  # [B] bool
        """Reset the state, previous action and previous reward of the streams that are about to begin an episode."""
        self._prev_action[starting] = self._no_action
        self._prev_reward[starting] = 0
        if self.algorithm.state_size:
            self.state = self.state.masked_fill(torch.from_numpy(starting).unsqueeze(1), 0)

    def state_of(self, streams: Rows) -> np.ndarray:  # [N, state_size]
        return self._memory(streams)[2].numpy()

    def _memory(self, streams: Rows) -> tuple[np.ndarray, np.ndarray, Tensor]:
        if isinstance(streams, slice):
            return self._prev_action, self._prev_reward, self.state
        return self._prev_action[streams], self._prev_reward[streams], self.state[torch.from_numpy(streams)]

    def _remember(self, streams: Rows, state: Tensor) -> None:
        if isinstance(streams, slice):
            self.state = state
        elif self.algorithm.state_size:
            self.state[torch.from_numpy(streams)] = state.to(self.state.dtype)

    def _decide(
        self,
        obs: Observation,
        prev_action: np.ndarray,
        prev_reward: np.ndarray,
        state: Tensor,
        mask: np.ndarray | None = None,
    ) -> Decision[np.ndarray]:
        inputs = {_OBS + name: array for name, array in obs.items()}
        inputs |= {"action": prev_action, "reward": prev_reward} | ({} if mask is None else {"mask": mask})
        recorded = self.recorded if self.recorded and self.recorded.tracer.is_trusted else None
        if recorded and (outputs := recorded.replay(self._run, inputs | {"state": state.numpy()})):
            state = torch.from_numpy(outputs["state"])
        else:
            given = {name: upload(values, self._device) for name, values in (inputs | {"state": state}).items()}
            made = Download(self._run(given)).tensors()
            state = made.pop("state")
            outputs = {name: tensor.numpy() for name, tensor in made.items()}
        return Decision(outputs["action"], outputs["value"], state, under(_EXTRA, outputs))

    @torch.no_grad()
    def _run(self, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        spec, obs = self.algorithm.spec, under(_OBS, inputs)
        allowed = opened(inputs["mask"], spec.actions.choices) if "mask" in inputs else mask_of(spec, obs)
        given = Inputs(obs, inputs["action"], inputs["reward"], inputs["state"], allowed)
        made = self.algorithm.decide(self.module, given)
        extras = {_EXTRA + name: extra for name, extra in made.extras.items()}
        return {"action": made.action, "value": made.value, "state": made.state} | extras


def _part_of(whole: Decision[np.ndarray], start: int, end: int) -> Decision[np.ndarray]:
    extras = {name: extra[start:end] for name, extra in whole.extras.items()}
    return Decision(whole.action[start:end], whole.value[start:end], whole.state[start:end], extras)


def decide_together(agents: Sequence[Agent], cues: Sequence[Cue]) -> list[Decision[np.ndarray]]:
    """Like `decide`, for several agents that share a module, in a single forward pass."""
    actions, rewards, states = zip(*(a._memory(cue.streams) for a, cue in zip(agents, cues, strict=True)), strict=True)
    obs = {name: np.concatenate([cue.obs[name] for cue in cues]) for name in cues[0].obs}
    whole = agents[0]._decide(obs, np.concatenate(actions), np.concatenate(rewards), torch.cat(states))
    decisions = [_part_of(whole, *edges) for edges in pairwise(accumulate(map(len, states), initial=0))]
    for agent, cue, decision in zip(agents, cues, decisions, strict=True):
        agent._remember(cue.streams, decision.state)
    return decisions

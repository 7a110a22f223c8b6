"""A module acting in B environments. Runners, the evaluator and loaded policies all act through it."""

import numpy as np
import torch

from rlpipe.algorithms.base import Acting, Decision, Inputs
from rlpipe.core.spec import Observation
from rlpipe.training.modules import make_module


class Agent:
    """Carries the recurrent state and the previous action and reward from step to step."""

    def __init__(self, algorithm: Acting, num_envs: int, device: str = "cpu") -> None:
        self.algorithm = algorithm
        self.module = make_module(algorithm, device=device).requires_grad_(False).eval()
        self.state = torch.zeros(num_envs, algorithm.state_size, device=device)
        self._device = device
        self._prev_action = algorithm.spec.actions.blank(num_envs)
        self._no_action = algorithm.spec.actions.blank(1)[0]
        self._prev_reward = np.zeros(num_envs, np.float32)

    def decide(self, obs: Observation) -> Decision[np.ndarray]:
        """Call it at every step, random ones too, or the state misses an observation."""
        decision = self.peek(obs)
        self.state = decision.state
        return decision

    def peek(self, obs: Observation) -> Decision[np.ndarray]:
        """`decide`, with no trace in the state."""
        inputs = Inputs(
            {name: self._tensor(array) for name, array in obs.items()},
            self._tensor(self._prev_action),
            self._tensor(self._prev_reward),
            self.state,
        )
        with torch.no_grad():
            made = self.algorithm.decide(self.module, inputs)
        extras = {name: extra.cpu().numpy() for name, extra in made.extras.items()}
        return Decision(made.action.cpu().numpy(), made.value.cpu().numpy(), made.state, extras)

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

    def _tensor(self, array: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(array).to(self._device)

"""Your own batched simulator: thousands of pucks, each pushed towards its own goal, in torch.

rlpipe algorithm=ppo env=gym env._target_=pucks.Pucks cluster.num_envs_per_env_runner=2048
"""

from typing import Any, ClassVar

import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space
from torch import Tensor

TIME_LIMIT, NEAR = 50, 0.1


class Pucks(VectorEnv):
    """Each step costs 1, until the puck is near its goal. A good policy scores about -5.5."""

    metadata: ClassVar = {"autoreset_mode": AutoresetMode.SAME_STEP}
    single_observation_space = spaces.Box(-3, 3, (4,))  # the way to the goal, and the velocity
    single_action_space = spaces.Box(-1, 1, (2,))

    def __init__(self, num_envs: int, device: str = "cpu") -> None:
        self.num_envs, self.device, self.generator = num_envs, device, torch.Generator(device)
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Tensor, dict[str, Any]]:
        if seed is not None:
            self.generator.manual_seed(seed)
        self.state, self.steps = self._starts(), torch.zeros(self.num_envs, device=self.device)
        return self.state, {}

    def step(self, actions: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor, dict[str, Any]]:
        """The actions [B, 2] arrive as a tensor on the device of the observations."""
        velocity = 0.8 * self.state[:, 2:] + 0.05 * actions
        way = (self.state[:, :2] - velocity).clamp(-3, 3)
        reached, self.steps = torch.cat([way, velocity], 1), self.steps + 1
        terminated, truncated = way.norm(dim=1) < NEAR, self.steps >= TIME_LIMIT
        done = terminated | truncated
        self.state, self.steps = torch.where(done[:, None], self._starts(), reached), self.steps * ~done
        # Learning bootstraps from the last observation of an episode that the time limit has cut.
        info = {"final_obs": reached, "is_success": terminated}
        return self.state, -torch.ones_like(self.steps), terminated, truncated, info

    def _starts(self) -> Tensor:  # [B, 4]
        way = 2 * torch.rand(self.num_envs, 2, generator=self.generator, device=self.device) - 1
        return torch.cat([way, torch.zeros_like(way)], 1)

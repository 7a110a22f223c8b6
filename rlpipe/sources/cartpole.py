"""CartPole with its two velocities hidden, so that a policy needs memory. Importing this registers it."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium.envs.classic_control.cartpole import CartPoleEnv, CartPoleVectorEnv
from gymnasium.spaces import Box

_POSITIONS = [0, 2]  # of the cart and the pole


def _hide(obs: Any) -> np.ndarray:
    return obs[..., _POSITIONS]


def _positions(space: Any) -> Box:
    return Box(space.low[_POSITIONS], space.high[_POSITIONS], dtype=np.float32)


def make_single(**kwargs: Any) -> gymnasium.Env:
    env: gymnasium.Env[np.ndarray, Any] = CartPoleEnv(**kwargs)
    return gymnasium.wrappers.TransformObservation(env, _hide, _positions(env.observation_space))


def make_vector(**kwargs: Any) -> gymnasium.vector.VectorEnv:
    env = CartPoleVectorEnv(**kwargs)
    return gymnasium.wrappers.vector.TransformObservation(
        env, _hide, single_observation_space=_positions(env.single_observation_space)
    )


gymnasium.register(
    "CartPoleNoVelocity-v1",
    entry_point=f"{__name__}:make_single",
    vector_entry_point=f"{__name__}:make_vector",
    max_episode_steps=500,
)

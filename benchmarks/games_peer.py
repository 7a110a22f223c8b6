"""Stable-Baselines3's PPO with a shared policy on simple_spread: games_peer.py SEED SECONDS EPISODES."""

import statistics
import sys
import time
from typing import Any

import mpe2  # noqa: F401  # registers its games
import numpy as np
import pettingzoo
import torch
from stable_baselines3 import PPO
from stable_baselines3.common.vec_env import VecEnv, VecNormalize

_ID, _COPIES = "mpe/simple_spread-v4", 4


class Agents(VecEnv):
    """Each agent of each copy is an environment. All episodes end together, at the time limit."""

    def __init__(self, seed: int) -> None:
        self.games, self.first_seed = [pettingzoo.make("parallel", _ID) for _ in range(_COPIES)], seed * _COPIES
        self.names, game = self.games[0].possible_agents, self.games[0]
        super().__init__(
            _COPIES * len(self.names), game.observation_space(self.names[0]), game.action_space(self.names[0])
        )

    def reset(self) -> np.ndarray:
        return self._flat([game.reset(seed=self.first_seed + index)[0] for index, game in enumerate(self.games)])

    def step_async(self, actions: np.ndarray) -> None:
        self.actions = actions.reshape(_COPIES, -1)

    def step_wait(self) -> Any:
        moves = [dict(zip(self.names, row, strict=True)) for row in self.actions]
        steps = [game.step(move) for game, move in zip(self.games, moves, strict=True)]
        obs, rewards, is_over = (
            self._flat([s[0] for s in steps]),
            self._flat([s[1] for s in steps]),
            not self.games[0].agents,
        )
        infos = [{"terminal_observation": last, "TimeLimit.truncated": True} if is_over else {} for last in obs]
        obs = self._flat([game.reset()[0] for game in self.games]) if is_over else obs
        return obs, rewards, np.full(self.num_envs, is_over), infos

    def get_attr(self, attr_name: str, indices: Any = None) -> list[None]:
        return [None] * self.num_envs

    close = set_attr = env_method = env_is_wrapped = lambda self, *args, **kwargs: []

    def _flat(self, by_agent: list[dict[str, Any]]) -> np.ndarray:
        return np.array([values[name] for values in by_agent for name in self.names], np.float32)


def peer(seed: int, seconds: float, episodes: int) -> float:
    """The team's mean return under the last policy: greedy or sampled, whichever is higher."""
    torch.set_num_threads(1)
    envs = VecNormalize(Agents(seed))
    model = PPO("MlpPolicy", envs, n_steps=256, batch_size=256, gamma=0.9, seed=seed)
    end = time.process_time() + seconds
    model.learn(10**9, callback=lambda *_: time.process_time() < end)
    return max(_score(model, envs, episodes, is_greedy) for is_greedy in (True, False))


def _score(model: PPO, envs: VecNormalize, episodes: int, is_greedy: bool) -> float:
    game, returns = pettingzoo.make("parallel", _ID), []
    for episode in range(episodes):
        (obs, _), total = game.reset(seed=10**6 + episode), 0.0
        while game.agents:
            seen = envs.normalize_obs(np.array([obs[agent] for agent in game.agents]))
            actions = model.predict(seen, deterministic=is_greedy)[0]
            obs, rewards, *_ = game.step(dict(zip(game.agents, actions, strict=True)))
            total += sum(rewards.values())
        returns.append(total)
    return statistics.fmean(returns)


if __name__ == "__main__":
    print(peer(int(sys.argv[1]), float(sys.argv[2]), int(sys.argv[3])))

"""A training loop of your own on `rlpipe.Collector`: a small actor-critic for CartPole.

Run it with: python examples/collector_loop.py
"""

import gymnasium
import numpy as np
import torch
from torch import Tensor, nn
from torch.distributions import Categorical

import rlpipe

GAMMA, LAMBDA = 0.98, 0.9


def mlp(outputs: int) -> nn.Module:
    return nn.Sequential(nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, outputs))


class Actor(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.logits = mlp(2)

    def forward(self, obs: Tensor) -> tuple[Tensor, dict[str, Tensor]]:  # [B, 4] -> [B], {name: [B]}
        choice = Categorical(logits=self.logits(obs))
        action = choice.sample()
        return action, {"log_prob": choice.log_prob(action)}


def main() -> list[float]:
    torch.manual_seed(0)
    torch.set_num_threads(1)
    actor, critic = Actor(), mlp(1)
    optimizer = torch.optim.Adam([*actor.parameters(), *critic.parameters()], lr=1e-2)
    returns: list[float] = []
    with rlpipe.Collector(
        lambda: gymnasium.make("CartPole-v1"),
        actor,  # the workers get its new weights before each batch
        frames_per_batch=1024,
        total_frames=30_720,
        num_workers=2,
        envs_per_worker=8,
    ) as collector:
        for batch in collector:
            obs, action = torch.from_numpy(batch.obs), torch.from_numpy(batch.action)  # [T, B, 4], [T, B]
            with torch.no_grad():
                value, next_value = critic(obs)[..., 0], critic(torch.from_numpy(batch.next_obs))[..., 0]
            # A time limit cuts the sum of errors, but still bootstraps.
            advantage = (
                torch.from_numpy(batch.reward) + GAMMA * next_value * torch.from_numpy(~batch.terminated) - value
            )
            goes_on = torch.from_numpy(~(batch.terminated | batch.truncated))
            for t in reversed(range(len(advantage) - 1)):
                advantage[t] += GAMMA * LAMBDA * goes_on[t] * advantage[t + 1]
            target, advantage = value + advantage, (advantage - advantage.mean()) / advantage.std()

            for _ in range(8):
                log_prob = Categorical(logits=actor.logits(obs)).log_prob(action)
                ratio = (log_prob - torch.from_numpy(batch.extras["log_prob"])).exp()
                gain = torch.min(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage).mean()
                optimizer.zero_grad()
                ((critic(obs)[..., 0] - target).square().mean() - gain).backward()
                optimizer.step()

            returns += batch.episode_returns.tolist()
            print(f"{collector.frames:>6} frames, mean return {np.mean(returns[-20:]):.0f}")
    return returns


if __name__ == "__main__":
    main()

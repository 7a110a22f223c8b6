"""A sliding-window UCB bandit (Garivier and Moulines, 2008) with epsilon-greedy choices, as in Agent57."""

import torch
from torch import Tensor, nn


class Bandit(nn.Module):
    """Its state is held in buffers, so it reaches the runners and the checkpoints along with the weights."""

    arms: Tensor
    returns: Tensor
    best: Tensor

    def __init__(self, num_arms: int, window: int) -> None:
        super().__init__()
        self.register_buffer("arms", torch.full((window,), -1))  # the arms played, the newest last; -1 is empty
        self.register_buffer("returns", torch.zeros(window))
        self.register_buffer("best", torch.full((num_arms,), 1 / num_arms))  # each arm's share of the greedy choices

    def chances(self, epsilon: float) -> Tensor:  # [arms]
        return (1 - epsilon) * self.best + epsilon / len(self.best)

    def record(self, arms: Tensor, returns: Tensor, least_deviation: Tensor | float) -> None:  # [N], [N], []
        for window, new in ((self.arms, arms), (self.returns, returns)):
            window.copy_(torch.cat([window, new.to(window)])[len(new) :])
        is_best = (bounds := self.upper_bounds(least_deviation)) == bounds.max()
        self.best.copy_(is_best / is_best.sum())

    def upper_bounds(self, least_deviation: Tensor | float) -> Tensor:  # [arms]
        """Each arm's mean return + deviation / sqrt(count).

        The deviation is that of all returns in the window, so the bounds suit any scale of returns.
        """
        played = self.arms == torch.arange(len(self.best), device=self.arms.device)[:, None]  # [arms, window]
        count, is_filled = played.sum(1), self.arms >= 0
        returns = self.returns.double()
        centred = (returns - (returns * is_filled).sum() / count.sum()) * is_filled
        deviation = (centred.square().sum() / count.sum()).sqrt().clamp(min=least_deviation)
        bounds = (played * returns).sum(1) / count + deviation / count.sqrt()
        return bounds.masked_fill(count == 0, torch.inf)

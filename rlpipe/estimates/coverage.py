"""Measures coverage for a smooth fit: which of a policy's actions the logs support, and when it first takes another.

The "controller" is whatever chose the logged actions. A policy "leaves" the logs when it takes an unsupported action.
"""

import math
from collections.abc import Callable

import numpy as np
import torch
from scipy import sparse
from scipy.spatial import KDTree
from torch import Tensor

from rlpipe.estimates.model import train_network
from rlpipe.estimates.vectors import principal_components

_RARE = 0.01  # an option counts as rare below this fraction of the probability of the controller's likeliest option
# A continuous action is near a logged one within _NEAR standard deviations of the actions in similar states, or within
# _ALWAYS_NEAR standard deviations of all actions.
_NEAR, _ALWAYS_NEAR = 0.75, 0.1
_MOST_NEIGHBOURS, _MOST_SEARCHED, _SEARCHED_COMPONENTS = 64, 20_000, 12
SUCCESSORS = 4
LONGEST_WALK = 1000


def chance_to_leave(state: Tensor, action: Tensor, at: Tensor, chosen: Tensor, options: tuple[int, ...]) -> np.ndarray:
    """The probability [M] that each of the policy's actions takes it out of the logs.

    It is 0 where the controller often does what the policy has chosen, and 1 where it never does.

    Args:
        state: `[N, X]`, the states of the logged steps.
        action: `[N, A]`, the controller's actions in those states, as `action_vectors` gives them.
        at: `[M, X]`, the states in which the policy acts.
        chosen: `[M, A]`, the policy's actions in those states.
        options: The number of options in each discrete choice.
    """
    sizes = [*options, action.shape[1] - sum(options)]

    def loss(outputs: Tensor, batch: Tensor) -> Tensor:
        *choices, (mean, numbers) = zip(outputs.split(sizes, 1), action[batch].split(sizes, 1), strict=True)
        surprises = [-(logits.log_softmax(1) * one_hot).sum(1) for logits, one_hot in choices]
        return sum(surprises, (mean - numbers).square().sum(1)).mean()

    controller = train_network(state, action.shape[1], loss)
    *choices, (mean, numbers) = zip(controller(at).split(sizes, 1), chosen.split(sizes, 1), strict=True)
    support = torch.ones(len(at))
    for logits, one_hot in choices:
        odds = (logits.gather(1, one_hot.argmax(1, keepdim=True))[:, 0] - logits.amax(1)).exp()
        support *= (odds / _RARE).clamp(max=1)
    if sizes[-1]:
        # Actions are compared by how they depart from the controller's mean. Otherwise a controller without noise
        # would seem to have tried several actions in one state, where it has only met several states.
        searched = torch.randperm(len(state))[:_MOST_SEARCHED]
        departures = (action[searched] - controller(state[searched]))[:, -sizes[-1] :]
        similar = nearest_of(state[searched], min(_MOST_NEIGHBOURS, math.ceil(len(searched) ** 0.5)))(at)
        for logged, own in zip(departures.T, (numbers - mean).T, strict=True):
            tried = logged[similar]  # [M, neighbours]
            near = (_NEAR * tried.std(1, correction=0)).clamp(min=_ALWAYS_NEAR)
            support *= (2 - (tried - own[:, None]).abs().amin(1) / near).clamp(0, 1)
    return 1 - support.double().numpy()


class Walk:
    """A Markov chain that simulates the policy on N logged steps. In each state it takes a step similar to its own."""

    def __init__(self, logged: Tensor, own: Tensor, discount: np.ndarray) -> None:
        """Link each of the policy's steps to the most similar logged steps.

        `logged` [N, F] holds the features of the logged steps. `own` [N + E, F] holds those of the step that the policy
        would take after each logged step, and then in each of the E first states.
        """
        nearest = nearest_of(logged, min(SUCCESSORS, len(logged)))(own).numpy()
        source = np.arange(len(own)).repeat(nearest.shape[1])
        chance = np.full(nearest.size, 1 / nearest.shape[1])
        self._takes = sparse.csr_array((chance, (nearest.ravel(), source)), (len(logged), len(own)))
        self._discount = discount

    def follow(self, leaves: np.ndarray) -> tuple[np.ndarray, float]:  # [N + E], the chance to leave at each state
        """The discounted visits [N] to each step, and the mean of gamma^t, where t is the step at which it leaves."""
        steps, starts = len(self._discount), len(leaves) - len(self._discount)
        arriving = np.append(np.zeros(steps), np.full(starts, 1 / starts))
        arrivals, kept = np.zeros(len(leaves)), 0.0
        for _ in range(LONGEST_WALK):
            arrivals += arriving
            before = arriving.sum()
            arriving = np.append(self._discount * (self._takes @ (arriving * (1 - leaves))), np.zeros(starts))
            if (kept := arriving.sum() / before) * before < 1e-3:
                break
        arrivals += arriving / (1 - kept)  # we assume that the rest decays at the last step's rate
        return self._takes @ (arrivals * (1 - leaves)), min(1.0, float(arrivals @ leaves))


def nearest_of(points: Tensor, count: int) -> Callable[[Tensor], Tensor]:  # [N, X] -> ([M, X] -> [M, count] indices)
    """Build a search for the `count` nearest points.

    The search is approximate, since an exact one takes minutes in more than a few dimensions.
    """
    reduce = principal_components(points, _SEARCHED_COMPONENTS)

    def placed(x: Tensor) -> np.ndarray:  # the noise breaks ties, so that equal points share their visits
        return (reduce(x) + 1e-3 * torch.randn_like(reduce(x))).numpy()

    tree = KDTree(placed(points))
    return lambda queries: torch.from_numpy(tree.query(placed(queries), range(1, count + 1), eps=2)[1])

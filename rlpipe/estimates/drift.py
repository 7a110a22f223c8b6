"""Checks whether a policy's small differences from the logged actions add up, and take it to states outside the logs.

Such a policy takes a supported action at every logged state, and yet the fit has no data on the states where it ends
up. `Walk` cannot detect this, because it returns to a logged state after every step.
"""

import torch
from torch import Tensor

from rlpipe.estimates.coverage import LONGEST_WALK, SUCCESSORS, nearest_of
from rlpipe.estimates.model import Prediction, StepModel

_ROLLOUTS, _NEGLIGIBLE = 200, 0.01
# A rollout keeps this fraction of its offset at each step. If it kept all of it, the model's own errors would add up
# too.
_CARRIED = 0.9
_STRETCHES, _MOST_COMPARED, _USUAL = 20, 5000, 0.99
_ALWAYS_NEAR = 0.1  # this distance, in standard deviations of the state, always counts as near


def drifting_out(
    model: StepModel, state: Tensor, action: Tensor, discount: Tensor, at: Tensor, chosen: Tensor
) -> float:
    """The mean of gamma^t, where t is the step at which the policy first gets far from every logged state.

    At each step, a rollout picks a logged step that is similar to the one that the policy would take. It continues from
    that step's real next state plus an offset, which is the difference that the model predicts between the two steps.

    Args:
        model: A model that was trained on the logged steps.
        state: `[N, X]`, the states of the logged steps, in time order.
        action: `[N, A]`, the controller's actions in those states.
        discount: `[N]`, each step's discount, which is 0 if the step ends in a terminal state.
        at: `[N + E, X]`, the state after each of those steps, and then the first states.
        chosen: `[N + E, A]`, the policy's actions in the states `at`.
    """
    if len(state) < _STRETCHES * SUCCESSORS:  # too few to show how far apart states usually lie
        return 0.0
    logged = model(state, action)
    nearest, reach = nearest_of(logged.effect, SUCCESSORS), _reach(logged)
    starts = len(at) - len(state)
    place = len(state) + torch.randperm(starts)[torch.arange(_ROLLOUTS) % starts]  # [R], an index into `at`
    offset, weight, support = torch.zeros_like(at[place]), torch.ones(_ROLLOUTS).double(), torch.ones(_ROLLOUTS)
    leaving = 0.0
    for _ in range(LONGEST_WALK):
        own = model(at[place] + offset, chosen[place])
        similar = nearest(own.effect)  # [R, SUCCESSORS]
        offsets = own.after[:, None] - logged.after[similar]  # [R, SUCCESSORS, X]
        taken = torch.arange(len(place)), torch.randint(SUCCESSORS, place.shape)
        place, offset = similar[taken], _CARRIED * offsets[taken]
        weight = weight * discount[place]
        # Support falls from 1 to 0 as the distance from the logs grows from `reach` to twice that. It never recovers,
        # so only a rollout's furthest point so far counts.
        lost = (support - (2 - offsets.norm(dim=2).amin(1) / reach).clamp(min=0)).clamp(min=0)
        leaving, support = leaving + float((weight * lost).sum()) / _ROLLOUTS, support - lost
        going_on = weight * support > _NEGLIGIBLE
        if not going_on.any():
            break
        place, offset, weight, support = place[going_on], offset[going_on], weight[going_on], support[going_on]
    return leaving


def _reach(logged: Prediction) -> float:
    """The distance from the logs that is still normal for the controller itself.

    We cut the logs into stretches, and measure how far the steps of the odd stretches lie from the nearest steps of the
    even ones. The result is a high quantile of those distances.
    """
    count = len(logged.after)
    is_odd = torch.arange(count) * _STRETCHES // count % 2 == 1
    compared = is_odd.nonzero()[:, 0][torch.randperm(int(is_odd.sum()))[:_MOST_COMPARED]]
    similar = nearest_of(logged.effect[~is_odd], SUCCESSORS)(logged.effect[compared])
    gaps = (logged.after[compared, None] - logged.after[~is_odd][similar]).norm(dim=2).amin(1)
    return max(_ALWAYS_NEAR, float(gaps.quantile(_USUAL)))

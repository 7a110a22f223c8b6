"""Whether a policy's small differences from the logged actions add up, and carry it into states that the logs lack.

Such a policy takes a supported action at every logged state. The fit knows nothing of where it ends up, and `Walk`
cannot follow it there, because that goes back to a logged state after every step.
"""

import torch
from torch import Tensor

from rlpipe.estimates.coverage import LONGEST_WALK, SUCCESSORS, nearest_of
from rlpipe.estimates.model import Prediction, StepModel

_ROLLOUTS, _NEGLIGIBLE = 200, 0.01
_CARRIED = 0.9  # of a rollout's offset, at each step. With all of it, the model's own errors would add up too.
_STRETCHES, _MOST_COMPARED, _USUAL = 20, 5000, 0.99
_ALWAYS_NEAR = 0.1  # standard deviations of the state


def drifting_out(
    model: StepModel, state: Tensor, action: Tensor, discount: Tensor, at: Tensor, chosen: Tensor
) -> float:
    """The mean of gamma^t, where t is the step at which the policy first gets far from every logged state.

    At each step a rollout takes a logged step that is like its own. It goes on from that step's real next state, plus
    the offset by which the model expects its own step to end elsewhere.

    Args:
        model: Of the logged steps.
        state: `[N, X]`, of logged steps, in time order.
        action: `[N, A]`, the controller's there.
        discount: `[N]`, which is 0 at a true end.
        at: `[N + E, X]`, the state after each of those steps, and then the first states.
        chosen: `[N + E, A]`, the policy's actions there.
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
        # Support fades between one reach and two, and only a rollout's furthest point so far counts.
        lost = (support - (2 - offsets.norm(dim=2).amin(1) / reach).clamp(min=0)).clamp(min=0)
        leaving, support = leaving + float((weight * lost).sum()) / _ROLLOUTS, support - lost
        going_on = weight * support > _NEGLIGIBLE
        if not going_on.any():
            break
        place, offset, weight, support = place[going_on], offset[going_on], weight[going_on], support[going_on]
    return leaving


def _reach(logged: Prediction) -> float:
    """How far from the logs the controller itself gets: from the steps of every other stretch to those of the rest."""
    count = len(logged.after)
    is_odd = torch.arange(count) * _STRETCHES // count % 2 == 1
    compared = is_odd.nonzero()[:, 0][torch.randperm(int(is_odd.sum()))[:_MOST_COMPARED]]
    similar = nearest_of(logged.effect[~is_odd], SUCCESSORS)(logged.effect[compared])
    gaps = (logged.after[compared, None] - logged.after[~is_odd][similar]).norm(dim=2).amin(1)
    return max(_ALWAYS_NEAR, float(gaps.quantile(_USUAL)))

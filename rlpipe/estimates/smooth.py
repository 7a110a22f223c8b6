"""The smooth fit, for logs whose states do not recur. Q is linear in smooth features of a step's predicted next state.

An action matters only through its reward and its next state. So the features need to span only the states, and not
every pair of a state and an action. The model is used only to build the features: all targets are logged rewards and
states.
"""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from rlpipe.estimates import vectors
from rlpipe.estimates.coverage import Walk, chance_to_leave
from rlpipe.estimates.drift import drifting_out
from rlpipe.estimates.least_squares import fixed_points
from rlpipe.estimates.model import StepModel, standardised
from rlpipe.estimates.task import Fit, Fitted, Task

_MODELS = 3
_RIDGES = (1e-5, 1e-4, 1e-3)  # smaller ridges are unstable, and larger ones pull the value towards the controller's
_MOST_STEPS, _STEPS_PER_FIT, _MOST_STARTS = 100_000, 40_000, 20_000
_FEWEST_STEPS = 1000
_MOST_BUMPS, _STEPS_PER_BUMP = 256, 30
_BUMP_RANKS = (6, 16, 48)  # a bump's width is the distance to its k-th nearest bump, with k taken from these
_SQUARED_COMPONENTS = 12
# The steps' weights have a mean of about 1. Each step gets _EVEN_SHARE, and the rest is in proportion to the policy's
# visits, which count as at most _HEAVIEST times their mean.
_EVEN_SHARE, _HEAVIEST = 0.3, 30
_TELLING_HISTORY = 0.2  # we warn if the previous step explains more than this share of a target's variance


def fit_smooth(task: Task) -> Fitted:
    episodes = task.episodes
    steps, first = _at_most(_MOST_STEPS, len(task.reward)), task.first_rows[_at_most(_MOST_STARTS, len(episodes))]
    rows = episodes.rows[steps]
    states, (actions, choices) = vectors.state_vectors(task), vectors.action_vectors(task)
    state, action, ends = states[rows], actions[steps], torch.from_numpy(episodes.ends[steps])
    reward, discount = torch.from_numpy(task.reward[steps]), torch.from_numpy(task.discount[steps])
    outcome = torch.stack([reward, ends, torch.from_numpy(task.returns[steps])], 1)
    models = [StepModel(state, action, states[rows + 1], outcome, ends) for _ in range(_MODELS)]

    asked = np.append(rows + 1, first)  # the policy acts at the observation after each step, and at the first ones
    at, chosen = states[asked], choices[asked]
    walk = Walk(models[0](state, action).effect, models[0](at, chosen).effect, discount.numpy())
    _, leaving = walk.follow(chance_to_leave(state, action, at, chosen, task.spec.actions.choices))
    visits = torch.from_numpy(walk.follow(np.zeros(len(asked)))[0])
    weights = _EVEN_SHARE + (1 - _EVEN_SHARE) * (visits / visits.mean()).clamp(max=_HEAVIEST)

    fits: list[Fit] = []
    for model in models:
        some, weight = _thinned(weights)
        features = _q_features(model, state[some], action[some], weight)
        now, later = features(state[some], action[some]), features(at[some], chosen[some])
        starts = features(states[first], choices[first])
        fits += fixed_points(now, later, reward[some], discount[some], weight, starts, _RIDGES)
    doubts, logged = _doubts(task, states, actions, models[0]), _logged_values(task, states)
    drifting = float(np.median([drifting_out(model, state, action, discount, at, chosen) for model in models]))
    leaving = max(leaving, drifting)  # a rare action often leads to a rare state, so a sum would count it twice
    assumed = leaving * float(np.median([fit.values.mean() for fit in fits]))
    return Fitted(fits, logged, leaving, assumed, is_exact=False, doubts=doubts)


def _thinned(weight: Tensor) -> tuple[Tensor, Tensor]:  # [N] -> indices [M], and their weights [M]
    """Subsample the steps if there are too many, and reweight those that are kept so that sums stay unbiased.

    A step with a larger weight is more likely to be kept.
    """
    if len(weight) <= _STEPS_PER_FIT:
        return torch.arange(len(weight)), weight
    chance = (weight * _STEPS_PER_FIT / weight.sum()).clamp(max=1)
    kept = (torch.rand(len(weight)) < chance).nonzero()[:, 0]
    return kept, (weight / chance)[kept]


def _logged_values(task: Task, states: Tensor) -> np.ndarray:  # [E]
    """The controller's discounted return in each episode, plus an estimate of what would have followed a truncation.

    That estimate is a value function fitted to the logged returns. Those of truncated episodes bootstrap from the same
    function.
    """
    starts, steps = task.episodes.starts, _at_most(_STEPS_PER_FIT, len(task.reward))
    if task.episodes.terminated.all():
        return task.returns[starts]
    state, weight = states[task.episodes.rows[steps]], torch.ones(len(steps))
    features = _state_features(state, weight)
    returns, discount = (torch.from_numpy(column[steps]) for column in (task.returns, task.last_discount))
    later, asked = (features(states[task.last_rows[each]]) for each in (steps, starts))
    (fit,) = fixed_points(features(state), later, returns, discount, weight, asked, [_RIDGES[1]])
    return np.asarray(task.returns[starts] + task.last_discount[starts] * fit.values.clip(*task.value_range()))


def _q_features(model: StepModel, state: Tensor, action: Tensor, weight: Tensor) -> Callable[[Tensor, Tensor], Tensor]:
    of_state = _state_features(model(state, action).after, weight)

    def features(state: Tensor, action: Tensor) -> Tensor:  # [N, X], [N, A] -> [N, F]
        predicted = model(state, action)
        return torch.cat([of_state(predicted.after), predicted.outcome, predicted.hidden], 1)

    return features


def _state_features(sample: Tensor, weight: Tensor) -> vectors.Map:  # [N, X], [N]
    """Build a state's features: its entries, products of its principal components, and radial bumps.

    The bumps are more numerous and narrower where the sample has more weight.
    """
    count = min(_MOST_BUMPS, 1 + len(sample) // _STEPS_PER_BUMP)
    centres = sample[torch.multinomial(weight, count)]
    ranks = torch.tensor(_BUMP_RANKS).clamp(max=count - 1)[torch.arange(count) % len(_BUMP_RANKS)]
    widths = torch.cdist(centres, centres).sort(1).values[torch.arange(count), ranks].clamp(min=0.05)
    reduce = vectors.principal_components(sample, _SQUARED_COMPONENTS)

    def features(state: Tensor) -> Tensor:  # [N, X] -> [N, F]
        main = reduce(state)
        left, right = torch.triu_indices(main.shape[1], main.shape[1])
        bumps = torch.cdist(state, centres).div_(widths).square_().add_(1).pow_(-2)
        return torch.cat([state, 0.3 * main[:, left] * main[:, right], bumps], 1)

    return features


def _doubts(task: Task, states: Tensor, actions: Tensor, model: StepModel) -> list[str]:
    doubts, width = [], vectors.observation_width(task)
    if len(task.reward) < _FEWEST_STEPS:
        doubts.append(f"a fit needs {_FEWEST_STEPS:,} steps or more, and the logs have only {len(task.reward):,}")
    if width > vectors.WIDEST:
        doubts.append(f"the fit sees only {vectors.WIDEST} principal components of an observation's {width:,} numbers")
    if task.choices.memory is not None:
        doubts.append(f"the fit sees only {vectors.MEMORY_COMPONENTS} principal components of the policy's memory")
    if not doubts and _told_by_history(task, states, actions, model) > _TELLING_HISTORY:
        doubts.append(
            "the observation does not hold the whole state, since the step before it helps to predict what follows "
            "(add what is missing, such as a rate of change or the previous action, or smooth a noisy sensor)"
        )
    return doubts


def _told_by_history(task: Task, states: Tensor, actions: Tensor, model: StepModel) -> float:
    """How much the previous step improves the prediction of a step's reward and of each entry of its change in state.

    The result is the largest gain, as a share of that target's variance. It is near 0 if the observation holds the
    whole state.
    """
    has_past = ~task.episodes.ends
    has_past[task.episodes.starts] = False
    steps = np.flatnonzero(has_past)[_at_most(_STEPS_PER_FIT // 2, int(has_past.sum()))]
    if len(steps) < _FEWEST_STEPS // 2:
        return 0.0
    rows, reward = task.episodes.rows[steps], torch.from_numpy(task.reward[steps, None])
    targets = standardised(torch.cat([states[rows + 1] - states[rows], reward], 1)).double().numpy()
    present = [torch.ones(len(steps), 1), states[rows], actions[steps], model(states[rows], actions[steps]).hidden]

    def unexplained(inputs: list[Tensor]) -> np.ndarray:  # [X + 1]
        known = torch.cat(inputs, 1).double().numpy()
        residual = targets - known @ np.linalg.lstsq(known, targets, rcond=1e-6)[0]
        return np.asarray(np.square(residual).sum(0) / max(1, len(steps) - known.shape[1]))

    return float((unexplained(present) - unexplained([*present, states[rows - 1], actions[steps - 1]])).max())


def _at_most(most: int, count: int) -> np.ndarray:
    """A random sample of at most `most` indices below `count`, in increasing order."""
    return torch.randperm(count)[:most].sort().values.numpy()

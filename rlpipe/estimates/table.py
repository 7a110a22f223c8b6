"""The tabular fit, for logs whose states recur. One sparse linear system gives fitted Q evaluation's fixed point."""

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import SuperLU, splu

from rlpipe.estimates.task import Fit, Fitted, Task, variance_of_sum

# We use a table if at most this share of the steps have a state that occurs only once. That share also estimates the
# probability that a further step would meet a new state.
_MOST_SEEN_ONCE = 0.01
_WIDEST = 4096  # the most bytes in an observation for a table, since wider ones take too long to sort


def recurring_states(task: Task) -> np.ndarray | None:  # [S + E]
    """A number for each observation's state, or None if a table of states and actions would be mostly empty."""
    parts, memory = list(task.episodes.obs.values()), task.choices.memory
    if task.episodes.action.dtype.kind == "f" or sum(part[0].nbytes for part in parts) > _WIDEST:
        return None
    others = [] if memory is None else [memory.round(3)]
    state = _numbered(*parts, *others, *([] if task.clock is None else [task.clock]))
    observed = [part for part in task.spec.observed_parts if part.name not in task.spec.mask_names]
    if memory is None and [(part.kind, part.shape) for part in observed] == [("discrete", (1,))]:
        return state  # a single state number has no similar states, so a smooth fit could not do better
    return state if (np.bincount(state[task.episodes.rows]) == 1).sum() <= _MOST_SEEN_ONCE * len(task.reward) else None


def fit_table(task: Task, state: np.ndarray) -> Fitted:
    """Evaluate the policy in a table. Where its action was never logged, it takes the controller's for that step."""
    rows, count = task.episodes.rows, state.max() + 1
    at, after, first = state[rows], state[rows + 1], state[task.first_rows]

    # A pair is a state with an action. `chance` is the probability that the policy takes the action in that state.
    drawn = [task.choices.action, *task.choices.redraws]
    states = np.concatenate([at, *[state] * len(drawn)])
    pairs = _numbered(np.concatenate([task.episodes.action, *drawn])) * count + states
    known, pair = np.unique(pairs, return_inverse=True)
    state_of, taken, draws = known % count, pair[: len(rows)], np.bincount(state) * len(drawn)
    chance = np.bincount(pair[len(rows) :], minlength=len(known)) / draws[state_of]  # [pairs]
    repeats, visits = np.bincount(taken, minlength=len(known)), np.bincount(at, minlength=count)
    missing = np.bincount(state_of, chance * (repeats == 0), count)  # [states], the chance of an unlogged action

    # For each logged step [S], the probability that the policy takes it in its state: either as its own choice, or as a
    # substitute for an action that was never logged.
    own, standing_in = chance[taken] / repeats[taken], missing[at] / visits[at]
    logged_value = _logged_values(task, state)
    guess = logged_value * (visits == 0)  # [states]
    system = _factorised(at, after, task.discount * (own + standing_in), count)
    value = system.solve(np.bincount(at, (own + standing_in) * task.reward, count) + guess)  # [states]
    start = np.bincount(first, minlength=count) / len(first)
    occupancy = system.solve(start, "T")  # [states], the policy's discounted visits

    target = task.reward + task.discount * value[after]  # [S]
    q = (np.bincount(taken, target, len(known)) / repeats.clip(min=1))[taken]  # [S]
    weight = occupancy[at] * (own + standing_in)  # [S], the visits that each logged step stands for
    # A pair that was logged only once has no residual, which would hide its error. So each pair also gets one step's
    # worth of the average variance.
    usual = np.square(target - q).sum() / max(1, len(rows) - np.count_nonzero(repeats))
    variance = variance_of_sum(weight * (target - q)) + usual * (np.square(weight) / repeats[taken]).sum()
    variance += own @ (np.square(occupancy[at] * (q - value[at])) / draws[at])  # from sampling the policy's actions

    # `within` counts only the visits before the policy leaves the logs.
    within = _factorised(at, after, task.discount * own, count).solve(start, "T")
    assumed = within @ (np.bincount(at, standing_in * target, count) + guess)
    logged = (task.returns + task.last_discount * logged_value[state[task.last_rows]])[task.episodes.starts]
    return Fitted([Fit(value[first], variance**0.5)], logged, float(within @ missing), float(assumed), is_exact=True)


def _logged_values(task: Task, state: np.ndarray) -> np.ndarray:  # [states]
    """The controller's mean return from each state. Truncated episodes bootstrap from these same values.

    A state in which no step was logged gets the overall mean.
    """
    at, last, count = state[task.episodes.rows], state[task.last_rows], state.max() + 1
    visits = np.bincount(at, minlength=count)
    share, mean = 1 / visits[at], task.returns.sum() / (1 - task.last_discount).sum()
    returns = np.where(visits, np.bincount(at, share * task.returns, count), mean)
    return np.asarray(_factorised(at, last, task.last_discount * share, count).solve(returns))


def _factorised(source: np.ndarray, target: np.ndarray, weight: np.ndarray, count: int) -> SuperLU:
    """The LU factorisation of I - P, where P[i, j] is the sum of the weights with source i and target j."""
    return splu(sparse.identity(count, format="csc") - sparse.csc_array((weight, (source, target)), (count, count)))


def _numbered(*columns: np.ndarray) -> np.ndarray:  # [N, ...] each -> [N], equal where all columns are
    if len(columns) == 1 and columns[0].size == len(columns[0]):  # numbers sort much faster than bytes
        return np.unique(columns[0].ravel(), return_inverse=True)[1]
    # Adding 0 turns -0.0 into 0.0, whose bytes differ.
    rows = np.hstack([np.ascontiguousarray(each.reshape(len(each), -1) + 0).view(np.uint8) for each in columns])
    return np.unique(rows.view(f"V{rows.shape[1]}").ravel(), return_inverse=True)[1]

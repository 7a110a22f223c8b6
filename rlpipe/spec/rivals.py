"""The pool of earlier policies, which serve as opponents."""

from dataclasses import dataclass

import numpy as np

Arrays = dict[str, np.ndarray]


@dataclass(frozen=True, eq=False)
class Rival:
    env_steps: int  # the run's env steps when this was the current policy; they also identify it
    elo: float | None  # its rating above a random player; None if it was rated against another opponent
    weights: Arrays


Pool = tuple[Rival, ...]  # oldest first


def joined(pool: Pool, rival: Rival, size: int) -> Pool:
    """The pool with `rival` added.

    When the pool is full, we remove the policy that is closest in age to its neighbours, so that the pool still spans
    the whole run.
    """
    members = [*(member for member in pool if member.env_steps < rival.env_steps), rival]
    while len(members) > max(1, size):
        steps = np.array([0, *(member.env_steps for member in members)])
        del members[int(np.argmin(steps[2:] - steps[:-2]))]
    return tuple(members[:size])


def flattened(pool: Pool) -> Arrays:
    """The pool as a flat dict of arrays, for a checkpoint."""
    arrays = {f"{rival.env_steps}/weights/{name}": array for rival in pool for name, array in rival.weights.items()}
    return arrays | {f"{r.env_steps}/elo": np.array([] if r.elo is None else [r.elo], np.float64) for r in pool}


def unflattened(arrays: Arrays) -> Pool:
    def rival(env_steps: int) -> Rival:
        prefix = f"{env_steps}/weights/"
        weights = {name.removeprefix(prefix): array for name, array in arrays.items() if name.startswith(prefix)}
        return Rival(env_steps, next(iter(arrays[f"{env_steps}/elo"].tolist()), None), weights)

    return tuple(map(rival, sorted({int(name.partition("/")[0]) for name in arrays})))

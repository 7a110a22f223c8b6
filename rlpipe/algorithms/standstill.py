"""Notices a policy that has learnt to avoid a penalty by going nowhere, so that its entropy bonus can be raised.

Early in training, all states near a penalty get low values, because the policy often runs into it. The policy then
stays away from those states, so their values are never corrected, and it never finds a goal that lies beyond them.
"""

import numpy as np

_MOST_FACTOR = 30.0
_DOUBLING_STEPS = 4096  # the steps of standstill over which the factor doubles
# The most steps of standstill in total. If no goal has been found by then, avoiding the penalty may be the whole task.
_PATIENCE = 200_000
_LEAST_SHARE = 0.9  # in a standstill, at least this share of the steps have the usual cost
_LARGE = 10  # a penalty is more than this many times the usual cost


class Standstill:
    def __init__(self) -> None:
        self._factor, self._has_penalty, self._steps = 1.0, False, 0

    def observe(self, reward: np.ndarray, terminated: np.ndarray) -> float:  # [N] each
        """Return the factor on the entropy bonus. It grows during a standstill, and any other fragment halves it."""
        if len(reward):
            is_usual = reward == (usual := reward.max())
            has_only_costs = usual <= 0 and is_usual.mean() >= _LEAST_SHARE and not terminated[is_usual].any()
            self._has_penalty |= bool(usual <= 0 and reward.min() < _LARGE * usual)
            stands_still = bool(has_only_costs and self._has_penalty and self._steps < _PATIENCE)
            self._steps += stands_still * len(reward)
            change = 2 ** (len(reward) / _DOUBLING_STEPS) if stands_still else 0.5
            self._factor = float(np.clip(self._factor * change, 1, _MOST_FACTOR))
        return self._factor

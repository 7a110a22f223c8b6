"""Notices a policy that has learnt to avoid a penalty by going nowhere, so that its entropy bonus can be raised.

While the policy is still clumsy, all states near a penalty get low values. It then stays away from them, so those
values are never corrected, and it never finds a goal that lies beyond.
"""

import numpy as np

_MOST_FACTOR = 30.0
_DOUBLING_STEPS = 4096  # of a standstill
_PATIENCE = 200_000  # steps of standstill in all. If no goal has shown by then, avoiding the penalty may be the task.
_LEAST_SHARE = 0.9  # of the steps that pay the usual cost
_LARGE = 10  # times the usual cost


class Standstill:
    def __init__(self) -> None:
        self._factor, self._has_penalty, self._steps = 1.0, False, 0

    def observe(self, reward: np.ndarray, terminated: np.ndarray) -> float:  # [N] each
        """The factor on the entropy bonus. It grows while steps only cost, and halves with any other fragment."""
        if len(reward):
            is_usual = reward == (usual := reward.max())
            has_only_costs = usual <= 0 and is_usual.mean() >= _LEAST_SHARE and not terminated[is_usual].any()
            self._has_penalty |= bool(usual <= 0 and reward.min() < _LARGE * usual)
            stands_still = bool(has_only_costs and self._has_penalty and self._steps < _PATIENCE)
            self._steps += stands_still * len(reward)
            change = 2 ** (len(reward) / _DOUBLING_STEPS) if stands_still else 0.5
            self._factor = float(np.clip(self._factor * change, 1, _MOST_FACTOR))
        return self._factor

"""Central inference, as in SEED RL (Espeholt et al., 2019): one network for each policy acts for many runners."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from rlpipe.acting.explorer import LocalExplorer, act_together
from rlpipe.algorithms.modules import algorithms_of, device_for, make_module, set_weights
from rlpipe.spec.errors import WorkerLost
from rlpipe.spec.fragment import Arrays, Weights
from rlpipe.spec.job import Job
from rlpipe.spec.lineup import of_policy
from rlpipe.spec.metrics import Tally
from rlpipe.spec.spaces import Observation
from rlpipe.spec.turns import Cue, Question


@dataclass
class _Seat:
    restart_count: int
    explorer: LocalExplorer
    obs: Observation  # [B, ...], the last observations, to whose frame stacks the next frames are added


class InferenceServer:
    """Acts for many runners. It keeps each runner's recurrent state, frame stacks and exploration state."""

    def __init__(self, job: Job) -> None:
        self._job, self._device = job, device_for(job.config.cluster.num_gpus_per_learner)
        # These are kept so that their clocks can be set, since a module may read its algorithm's scheduled settings.
        self._algorithms = algorithms_of(job)
        self._modules = {policy: make_module(each, device=self._device) for policy, each in self._algorithms.items()}
        self._seats: dict[tuple[int, str], _Seat] = {}  # by the runner's index and the policy
        self._clock = Weights(-1, {})  # the newest weights, without their arrays
        self.age: tuple[int, ...] = ()

    @property
    def num_runners(self) -> int:
        return len({index for index, _ in self._seats})

    def version_of(self, policy: str) -> int:
        return self._clock.of(policy).version

    def join(self, policy: str, index: int, restart_count: int, rank: np.ndarray) -> LocalExplorer:
        explorer = LocalExplorer(self._job, policy, index, restart_count, rank, self._device, self._modules[policy])
        blank = {part.name: part.blank(len(rank)) for part in self._job.specs[policy].parts}
        self._seats[index, policy] = _Seat(restart_count, explorer, blank)
        self._set_clocks()
        return explorer

    def load(self, weights: Weights) -> None:
        if weights.age > self.age:  # a slow runner may send older weights than the current ones
            for policy, module in self._modules.items():
                set_weights(module, of_policy(policy, weights.arrays))
            self._clock, self.age = dataclasses.replace(weights, arrays={}, rival=None), weights.age
            self._set_clocks()

    def check(self, question: Question) -> None:
        seat = self._seats.get((question.index, question.policy))
        if seat is None or seat.restart_count != question.restart_count:
            raise WorkerLost(f"env runner {question.index} has been replaced")

    def act(self, questions: Sequence[Question]) -> list[np.ndarray]:
        """Return the actions for each question. There must be at most one question from each runner."""
        actions: dict[int, np.ndarray] = {}
        for policy in dict.fromkeys(question.policy for question in questions):
            seats = {q.index: self._seats[q.index, policy] for q in questions if q.policy == policy}
            cues = [self._whole(question) for question in questions if question.policy == policy]
            for seat, cue in zip(seats.values(), cues, strict=True):
                seat.obs = cue.obs
            actions |= zip(seats, act_together([seat.explorer for seat in seats.values()], cues), strict=True)
        return [actions[question.index] for question in questions]

    def postprocess(self, question: Question, rows: Arrays) -> dict[str, Any]:
        """Postprocess a runner's `rows`. `question` holds the turns that follow them, which have no actions yet."""
        rows = {name: column.copy() for name, column in rows.items()}  # they arrive read-only
        cue = None if question.cue is None else self._whole(question)
        return self._seats[question.index, question.policy].explorer.postprocess(rows, cue, Tally())

    def _set_clocks(self) -> None:
        seated = [(policy, seat.explorer.agent.algorithm) for (_, policy), seat in self._seats.items()]
        for policy, algorithm in [*self._algorithms.items(), *seated]:
            algorithm.run_clock.set(self._clock.env_steps, max(0, self.version_of(policy)))

    def _whole(self, question: Question) -> Cue:
        """The question's cue, with whole frame stacks rebuilt from the newest frames and the previous observations.

        Only a dense source has frame stacks, so row i of such a cue is the same stream at every step.
        """
        assert question.cue is not None
        cue, before, obs = question.cue, self._seats[question.index, question.policy].obs, {}
        for part in self._job.specs[question.policy].parts:
            new = cue.obs[part.name]
            if part.stack == 1:
                obs[part.name] = new.copy()
                continue
            # Each frame of the stack is kept contiguous in memory, so that shifting the stack copies whole frames.
            old = np.moveaxis(before[part.name].reshape(*new.shape, part.stack), -1, 1)  # [B, stack, *stored_shape]
            stack = np.concatenate([old[:, 1:], new[:, None]], 1)
            stack[cue.first, :-1] = new[cue.first, None] if part.repeats_first else 0
            obs[part.name] = np.moveaxis(stack, 1, -1).reshape(len(new), *part.shape)
        streams = cue.streams if isinstance(cue.streams, slice) else cue.streams.copy()
        return Cue(streams, cue.at, obs, cue.reward.copy(), cue.first.copy())

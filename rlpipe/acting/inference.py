"""Central inference, as in SEED RL (Espeholt et al., 2019): one network acts for many runners at once."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from rlpipe.acting.explorer import LocalExplorer, act_together
from rlpipe.algorithms.modules import algorithm_of, device_for, make_module, set_weights
from rlpipe.spec.errors import WorkerLost
from rlpipe.spec.fragment import Arrays, Turn, Weights
from rlpipe.spec.job import Job
from rlpipe.spec.metrics import Tally
from rlpipe.spec.spaces import Observation


@dataclass
class _Seat:
    restart_count: int
    explorer: LocalExplorer
    obs: Observation  # [B, ...], the last ones, whose stacks the next frames join


class InferenceServer:
    """Keeps each runner's recurrent state, frame stacks and exploration."""

    def __init__(self, job: Job) -> None:
        self._job, self._device = job, device_for(job.config.cluster.num_gpus_per_learner)
        self._algorithm = algorithm_of(job)
        self._module = make_module(self._algorithm, device=self._device)
        self._seats: dict[int, _Seat] = {}
        self.version = -1
        self.age: tuple[int, ...] = ()

    @property
    def num_runners(self) -> int:
        return len(self._seats)

    def join(self, index: int, restart_count: int, rank: np.ndarray) -> LocalExplorer:
        explorer = LocalExplorer(self._job, index, restart_count, rank, self._device, self._module)
        self._seats[index] = _Seat(
            restart_count, explorer, {part.name: part.blank(len(rank)) for part in self._job.spec.parts}
        )
        explorer.agent.algorithm.run_clock.set(self._algorithm.run_clock.env_steps, self._algorithm.run_clock.updates)
        return explorer

    def load(self, weights: Weights) -> None:
        if weights.age > self.age:  # a slow runner may bring older ones
            set_weights(self._module, weights.arrays)
            self.version, self.age = weights.version, weights.age
            for algorithm in (self._algorithm, *(seat.explorer.agent.algorithm for seat in self._seats.values())):
                algorithm.run_clock.set(weights.env_steps, weights.version)

    def check(self, turn: Turn) -> None:
        if turn.index not in self._seats or self._seats[turn.index].restart_count != turn.restart_count:
            raise WorkerLost(f"env runner {turn.index} has been replaced")

    def act(self, turns: Sequence[Turn]) -> list[np.ndarray]:
        """Each runner's actions."""
        seats = [self._seats[turn.index] for turn in turns]
        for seat, turn in zip(seats, turns, strict=True):
            seat.obs = self._take_in(seat, turn)
        return act_together([seat.explorer for seat in seats], [seat.obs for seat in seats])

    def postprocess(self, turn: Turn, rows: Arrays) -> dict[str, Any]:
        """`turn` is the one that will open the next fragment."""
        seat = self._seats[turn.index]
        rows = {name: column.copy() for name, column in rows.items()}  # they arrive read-only
        return seat.explorer.postprocess(rows, self._take_in(seat, turn), Tally())

    def _take_in(self, seat: _Seat, turn: Turn) -> Observation:
        """The turn's whole observations. Taking a turn in twice does no harm."""
        if turn.outcome is not None:
            seat.explorer.observe(*turn.outcome)
        obs = {}
        for part in self._job.spec.parts:
            new = turn.frames[part.name]
            if part.stack == 1:
                obs[part.name] = new.copy()
                continue
            # The frames lie apart in memory, so that whole frames are copied.
            old = np.moveaxis(seat.obs[part.name].reshape(*new.shape, part.stack), -1, 1)  # [B, stack, *stored_shape]
            stack = np.concatenate([old[:, 1:], new[:, None]], 1)
            starting = slice(None) if turn.outcome is None else turn.outcome[1]
            stack[starting, :-1] = new[starting, None] if part.repeats_first else 0
            obs[part.name] = np.moveaxis(stack, 1, -1).reshape(len(new), *part.shape)
        return obs

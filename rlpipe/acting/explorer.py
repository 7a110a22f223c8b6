"""The part of an env runner that runs the network. It lives in the runner, or in an inference server."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import nn

from rlpipe.acting.agent import Agent, decide_together
from rlpipe.acting.recorded import RecordedDecisions
from rlpipe.acting.streams import Table
from rlpipe.algorithms.base import Decision
from rlpipe.algorithms.modules import algorithm_of, can_record, set_weights
from rlpipe.algorithms.reward_unit import within_limit
from rlpipe.engine.tracing import Tracer
from rlpipe.networks.layers import speed_up_eager_acting
from rlpipe.spec.fragment import Arrays, Weights
from rlpipe.spec.job import Job, Stream, derive_seed
from rlpipe.spec.metrics import Tally
from rlpipe.spec.turns import Cue

_VALUE = ":value"  # a column of values, kept only to bootstrap from the row that follows a fragment


class LocalExplorer:
    def __init__(
        self,
        job: Job,
        policy: str,
        index: int,
        restart_count: int,
        rank: np.ndarray,
        device: str,
        module: nn.Module | None = None,
    ) -> None:
        """`rank` [B] is each stream's place on the exploration ladder. Pass `module` to share it between explorers."""
        job = job.for_policy(policy)
        self._policy, self._rank, self._length = policy, rank, job.config.cluster.rollout_fragment_length
        self._algorithm = algorithm_of(job)
        self._postprocessor = self._algorithm.make_postprocessor()
        self.agent = Agent(self._algorithm, len(rank), device, module)
        # An inference server's decisions are not recorded, because its batch size keeps changing.
        if module is None and device == "cpu" and job.config.cluster.cpu_graphs:
            if can_record(self._algorithm, self.agent.module, job.config, device):
                self.agent.recorded = RecordedDecisions(Tracer(self._algorithm, [self.agent.module]))
            else:
                speed_up_eager_acting(self.agent.module)
        self.whole_stacks, self.has_memory = self._postprocessor.whole_stacks, self._algorithm.state_size > 0
        self._rng = np.random.default_rng(derive_seed(job.config.seed, Stream.EXPLORATION, index, restart_count))
        self._notes, self._is_dense = Table(len(rank), self._length), True

    def load(self, weights: Weights) -> int:
        weights = weights.of(self._policy)
        set_weights(self.agent.module, weights.arrays)
        self._algorithm.run_clock.set(weights.env_steps, weights.version)
        return weights.version

    def act(self, cue: Cue) -> np.ndarray:
        state = self._arrive(cue)
        return self._choose(cue, self.agent.decide(cue.obs, streams=cue.streams), state)

    def postprocess(self, rows: Arrays, cue: Cue | None, tally: Tally) -> dict[str, Any]:
        algorithm, module = self._algorithm, self.agent.module
        stored = None if self._is_dense else self._notes.following(_VALUE)
        rows = {name: column for name, column in self._notes.take().items() if name != _VALUE} | rows
        reward = algorithm.learning_reward(rows["reward"])
        limited = {"reward": within_limit(reward, module, algorithm.outlier_factor)}
        fields = self._postprocessor.postprocess(module, rows | limited, lambda: self._next_value(stored, cue))
        declared = {name: rows[name].astype(kind.dtype, copy=False) for name, kind in algorithm.extra_columns().items()}
        for message in self.agent.recorded.tracer.warnings if self.agent.recorded else []:
            tally.warn(message)
        notes = declared | fields.get("notes", {})
        return fields | {"reward": reward, "notes": notes, "epsilons": algorithm.epsilons(self._rank)}

    def _next_value(self, stored: Any, cue: Cue | None) -> np.ndarray:  # [B]
        """The value of the observation that follows the fragment in each stream.

        If a stream has already acted on that observation, its value is in `stored`. Otherwise it is computed from
        `cue`.
        """
        if cue is None:
            return stored
        self.agent.arrive(cue.streams, cue.reward, cue.first)
        value = self.agent.peek(cue.obs, cue.streams).value
        if isinstance(cue.streams, slice):
            return value
        is_next = cue.at == self._length
        stored[cue.streams[is_next]] = value[is_next]
        return stored

    def _arrive(self, cue: Cue) -> Arrays:
        """Pass the turns' rewards to the agent. Return the recurrent state before these turns, if it is stored."""
        self.agent.arrive(cue.streams, cue.reward, cue.first)
        return {"state": self.agent.state_of(cue.streams)} if self._postprocessor.needs_state else {}

    def _choose(self, cue: Cue, decision: Decision[np.ndarray], row: Arrays) -> np.ndarray:
        if not isinstance(cue.streams, slice):
            decision, self._is_dense = dataclasses.replace(decision, streams=cue.streams), False
            row[_VALUE] = decision.value
        action, notes = self._algorithm.explore(decision, self._rank[cue.streams], self._rng)
        self.agent.acted(cue.streams, action)
        self._notes.write(cue.at, cue.streams, row | {name: np.asarray(note) for name, note in notes.items()})
        return action


def act_together(explorers: Sequence[LocalExplorer], cues: Sequence[Cue]) -> list[np.ndarray]:
    """Like `act`, for several explorers that share a module, in a single forward pass."""
    states = [explorer._arrive(cue) for explorer, cue in zip(explorers, cues, strict=True)]
    decisions = decide_together([explorer.agent for explorer in explorers], cues)
    return [each._choose(*rest) for each, *rest in zip(explorers, cues, decisions, states, strict=True)]  # type: ignore[arg-type]

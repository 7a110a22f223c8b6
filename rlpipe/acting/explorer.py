"""The network's side of one env runner. It lives in the runner, or with others in an inference server."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from torch import nn

from rlpipe.acting.agent import Agent, decide_together
from rlpipe.algorithms.base import Algorithm, Decision, Postprocessor
from rlpipe.algorithms.modules import algorithm_of, can_record, set_weights
from rlpipe.algorithms.reward_unit import within_limit
from rlpipe.engine.tracing import Tracer
from rlpipe.networks.encoder import use_cpu_kernels
from rlpipe.spec.fragment import Arrays, Weights
from rlpipe.spec.job import Job, Stream, derive_seed
from rlpipe.spec.metrics import Tally
from rlpipe.spec.spaces import Observation


class LocalExplorer:
    def __init__(
        self, job: Job, index: int, restart_count: int, rank: np.ndarray, device: str, module: nn.Module | None = None
    ) -> None:
        """`rank` [B] places the environments on the exploration ladder. A `module` is shared with other explorers."""
        self._algorithm = algorithm_of(job)
        self._postprocessor = self._algorithm.make_postprocessor()
        self.agent = Agent(self._algorithm, len(rank), device, module)
        # A server's batches keep changing their size.
        if module is None and device == "cpu" and job.config.cluster.cpu_graphs:
            use_cpu_kernels(self.agent.module, only_acts=True)
            if can_record(self._algorithm, self.agent.module, job.config, device):
                self.agent.tracer = Tracer(self._algorithm, [self.agent.module])
        self.whole_stacks = self._postprocessor.whole_stacks
        self._rank = rank
        self._rng = np.random.default_rng(derive_seed(job.config.seed, Stream.EXPLORATION, index, restart_count))
        self._columns: defaultdict[str, list[np.ndarray]] = defaultdict(list)
        self._action: np.ndarray

    @property
    def epsilons(self) -> np.ndarray | None:
        return self._algorithm.epsilons(self._rank)

    def load(self, weights: Weights) -> int:
        set_weights(self.agent.module, weights.arrays)
        self._algorithm.run_clock.set(weights.env_steps, weights.version)
        return weights.version

    def act(self, obs: Observation) -> np.ndarray:
        self._note_state()
        return self._choose(self.agent.decide(obs))

    def observe(self, reward: np.ndarray, final: np.ndarray) -> None:
        self.agent.observe(self._action, reward)
        if np.count_nonzero(final):
            self.agent.forget(final)

    def postprocess(self, rows: Arrays, obs: Observation, tally: Tally) -> dict[str, Any]:
        rows = {name: np.stack(column) for name, column in self._columns.items()} | rows
        self._columns.clear()
        fields = fields_of(
            self._algorithm,
            self.agent.module,
            self._postprocessor,
            self._rank,
            rows,
            lambda: self.agent.peek(obs).value,
        )
        for message in self.agent.tracer.warnings if self.agent.tracer else []:
            tally.warn(message)
        return fields

    def _note_state(self) -> None:
        if self._postprocessor.needs_state:
            self._columns["state"].append(self.agent.state.cpu().numpy())

    def _choose(self, decision: Decision[np.ndarray]) -> np.ndarray:
        self._action, notes = self._algorithm.explore(decision, self._rank, self._rng)
        for name, note in notes.items():
            self._columns[name].append(np.array(note))  # a copy, since `explore` may use its array again
        return self._action


def fields_of(
    algorithm: Algorithm,
    module: nn.Module,
    postprocessor: Postprocessor,
    rank: np.ndarray,
    rows: Arrays,
    next_value: Callable[[], np.ndarray],
) -> dict[str, Any]:
    """What `Explorer.postprocess` returns. `next_value` [B] is of the observations that follow `rows` [T, B]."""
    reward = algorithm.learning_reward(rows["reward"])
    limited = within_limit(reward, module, algorithm.outlier_factor)
    fields = postprocessor.postprocess(module, rows | {"reward": limited}, next_value)
    declared = {name: rows[name].astype(kind.dtype, copy=False) for name, kind in algorithm.extra_columns().items()}
    notes = declared | fields.get("notes", {})
    return fields | {"reward": reward, "notes": notes, "epsilons": algorithm.epsilons(rank)}


def act_together(explorers: Sequence[LocalExplorer], observations: Sequence[Observation]) -> list[np.ndarray]:
    """`act` for explorers that share a module, in one pass through it."""
    for explorer in explorers:
        explorer._note_state()
    decisions = decide_together([explorer.agent for explorer in explorers], observations)
    return [explorer._choose(decision) for explorer, decision in zip(explorers, decisions, strict=True)]

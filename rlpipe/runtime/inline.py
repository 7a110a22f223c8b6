"""Runs all workers in the calling process. They take turns in an order that does not depend on the clock."""

import contextlib
import os
import random
import socket
from collections.abc import Callable
from itertools import cycle
from typing import Any

import numpy as np
import torch

from rlpipe.acting.env_runner import EnvRunner
from rlpipe.learning.loop import LearnerLoop
from rlpipe.learning.sources import FragmentSource
from rlpipe.learning.weight_sync import WeightSync
from rlpipe.runtime.evaluators import evaluator_for
from rlpipe.spec.errors import RunError
from rlpipe.spec.fragment import Fragment, Weights
from rlpipe.spec.job import Job
from rlpipe.spec.reports import SLICE_S, Evaluation, EvaluationRequest, Progress, Snapshot
from rlpipe.spec.rivals import Pool


class InlineRunners:
    num_dropped = 0

    def __init__(self, job: Job) -> None:
        self.runners = [EnvRunner(job, index, job.restart_count) for index in range(job.config.cluster.num_env_runners)]
        self.num_healthy = len(self.runners)
        self._turns = cycle(self.runners)
        self._sync = WeightSync(job.config.cluster, lambda weights: weights)

    def receive(self, timeout: float, current: Callable[[], Weights], room: int | None) -> Fragment:
        runner = next(self._turns)
        return runner.sample(self._sync.for_next_request(runner.index, current, newest=room is not None))

    def close(self) -> None:
        for runner in self.runners:
            runner.close()


class InlineWorkers:
    def __init__(self, job: Job, source: FragmentSource | None = None) -> None:
        self._job, self._config, self._source = job, job.config, source
        self._cleanup = contextlib.ExitStack()
        self._training = self._evaluating = False
        self._calls = ""
        self._pool: Pool = ()
        self._lender: EnvRunner | None = None  # under env.max_copies=1, evaluations use this runner's environment
        self._has_borrowed = False

    def wait_until_ready(self) -> None:
        self._cleanup.callback(torch.set_rng_state, torch.get_rng_state())
        self._cleanup.callback(random.setstate, random.getstate())
        self._cleanup.callback(np.random.set_state, np.random.get_state())
        self._cleanup.callback(torch.set_num_threads, torch.get_num_threads())
        self._loop, self._num_runners = self._build_loop()
        borrowed = self._lender.source if self._lender else None
        self._evaluator = evaluator_for(self._job, borrowed)
        if not borrowed:
            self._cleanup.callback(self._evaluator.close)

    def start(self, restore: Snapshot | None) -> None:
        if restore:
            self._loop.restore(restore)
        torch.set_num_threads(self._config.cluster.num_threads_per_learner)
        self._training = True

    def poll(self) -> Progress | Evaluation | None:
        # Training waits for an evaluation, so that `stop.eval_return` ends it at the same step every time.
        if self._evaluating and not (self._training and self._loop.is_out_of_time):
            evaluation = self._evaluator.advance(SLICE_S)
            self._evaluating = evaluation is None
            return evaluation
        if self._lender and self._has_borrowed and self._training:
            self._lender.restart_episodes()
            self._has_borrowed = False
        self._loop.calls, self._loop.pool = self._calls, self._pool
        return self._loop.advance(SLICE_S) if self._training else None

    def stop_training(self) -> list[Progress]:
        self._training = False
        return []

    def evaluate(self, request: EvaluationRequest) -> None:
        self._evaluator.start(request)
        self._evaluating = self._has_borrowed = True

    def call_envs(self, calls: str) -> None:
        if self._config.env.max_copies == 1:
            raise RunError(
                "call_envs would change the evaluations too, since with env.max_copies=1 they borrow the training copy."
                "\nLeave the call out, or raise env.max_copies if the environment allows that."
            )
        self._calls = calls

    def set_pool(self, pool: Pool) -> None:
        self._pool = pool

    def checkpoint(self, is_last: bool = False) -> Snapshot:
        return self._loop.checkpoint(is_last)

    def roster(self) -> list[dict[str, int | str]]:
        roles = [("learner", 0), ("evaluator", 0), *(("env_runner", index) for index in range(self._num_runners))]
        return [{"role": role, "index": i, "pid": os.getpid(), "node": socket.gethostname()} for role, i in roles]

    def close(self, for_good: bool = True) -> None:
        self._cleanup.close()

    def _build_loop(self) -> tuple[Any, int]:
        """Return the learner's loop, and the number of env runners that feed it."""
        source = self._cleanup.enter_context(contextlib.closing(self._source or InlineRunners(self._job)))
        if self._config.env.max_copies == 1 and isinstance(source, InlineRunners) and source.runners:
            (self._lender,) = source.runners
        return LearnerLoop(self._job, source), self._config.cluster.num_env_runners

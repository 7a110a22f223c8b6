"""Batches of experience from Ray workers, for a training loop of the user's own."""

import contextlib
import math
import os
import sys
import time
import weakref
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, Self

import cloudpickle
import gymnasium

from rlpipe.collector.worker import Batch, CollectorWorker, Recipe, join, pack_policy, pack_weights
from rlpipe.compat.ray_local import local_ray
from rlpipe.core.config import Count, NonNegative, Positive, Section, Whole, parse
from rlpipe.core.errors import ConfigError, RunError, describe

_START_UP_S, _START_UP_S_PER_WORKER = 60, 10  # workers that share a core import torch in turn
_CLOSE_S = 2
_MOST_WORKERS_PER_CORE = 16


class _Settings(Section):
    frames_per_batch: Count
    total_frames: Count | None
    num_workers: Count
    envs_per_worker: Count
    sync: bool
    auto_update: bool
    resources_per_worker: dict[str, NonNegative]
    straggler_s: Positive | None
    timeout_s: Positive
    seed: Whole


class Collector:
    """An iterator of `Batch`es, and a context manager that ends its workers. docs/collector.md has the details.

    `make_env()` returns one Gymnasium environment. `policy(observations)` returns a row of actions for each, or
    `(actions, {name: array})`. A torch module is given tensors, and any other callable NumPy arrays.
    """

    _weights: Any

    def __init__(
        self,
        make_env: Callable[[], gymnasium.Env],
        policy: Callable[[Any], Any],
        *,
        frames_per_batch: int,
        total_frames: int | None = None,
        num_workers: int = 1,
        envs_per_worker: int = 1,
        sync: bool = True,
        auto_update: bool = True,
        resources_per_worker: Mapping[str, float] | None = None,
        straggler_s: float | None = None,
        timeout_s: float = 120,
        seed: int = 0,
    ) -> None:
        resources_per_worker = {"CPU": 1, **(resources_per_worker or {})}
        arguments = locals()
        settings = self._settings = parse(_Settings, {name: arguments[name] for name in _Settings.model_fields})
        self._steps = _steps_per_request(settings)
        recipe = _recipe(make_env, policy, settings)
        self.frames = 0  # in the batches so far
        self._policy = policy
        self._version, self._weights = 0, None
        self._versions_sent = [0] * settings.num_workers
        self._requests: dict[Any, int] = {}  # reference -> worker, the oldest first
        self._workers: list[Any] = []
        cleanup = contextlib.ExitStack()
        self._finalizer = weakref.finalize(self, cleanup.close)
        with self._closing_on_error():
            cleanup.enter_context(_SHARED_RAY.use(settings))
            cleanup.callback(_end, self._workers)
            self._start(recipe)

    def update_weights(self) -> None:
        """Send the policy as it is now. Each worker takes it up when it starts its next part of a batch."""
        import ray

        if self._finalizer.alive:
            self._version, self._weights = self._version + 1, ray.put(pack_weights(self._policy))

    def close(self) -> None:
        """End the workers, and Ray if the collector started it. Later calls do nothing."""
        self._requests.clear()
        self._weights = None
        self._finalizer()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Batch:
        if self._frames_left <= 0:
            self.close()
        if not self._finalizer.alive:
            raise StopIteration
        with self._closing_on_error():
            if self._settings.auto_update:
                self.update_weights()
            self._ask_idle_workers()
            ready = self._wait()
            batch = join([_result(ref, self._requests.pop(ref)) for ref in ready])
            self.frames += batch.frames
            if not self._settings.sync:  # they work on while the caller trains
                self._ask_idle_workers()
        return batch

    @property
    def _frames_left(self) -> float:
        return (self._settings.total_frames or math.inf) - self.frames

    def _start(self, recipe: Recipe) -> None:
        import ray

        count, custom = self._settings.num_workers, dict(self._settings.resources_per_worker)
        for name, amount in custom.items():
            if count * amount > (held := ray.cluster_resources().get(name, 0)) + 1e-9:  # Ray would wait for ever
                raise ConfigError(
                    f"{count} worker(s) need {count * amount:g} {name}, and the Ray instance has {held:g}.\n"
                    "Lower num_workers or resources_per_worker."
                )
        options: Any = {"num_cpus": custom.pop("CPU"), "num_gpus": custom.pop("GPU", 0)}
        kind: Any = ray.remote(**options, memory=custom.pop("memory", 0), resources=custom)(CollectorWorker)
        self._workers.extend(kind.remote() for _ in range(count))
        shared = ray.put(recipe)
        setups = {worker.setup.remote(shared, index): index for index, worker in enumerate(self._workers)}
        patience = max(self._settings.timeout_s, _START_UP_S) + _START_UP_S_PER_WORKER * count
        deadline = time.monotonic() + patience
        while setups:
            ready, _ = ray.wait(list(setups), timeout=max(0, deadline - time.monotonic()))
            if not ready:
                raise RunError(
                    f"worker {min(setups.values())} did not start within {patience:g} s.\n"
                    "Check that the Ray instance has resources free; if make_env is only slow, raise timeout_s."
                )
            _result(ready[0], setups.pop(ready[0]))

    def _ask_idle_workers(self) -> None:
        busy = set(self._requests.values())
        for index, worker in enumerate(self._workers):
            if index not in busy:
                weights = self._weights if self._versions_sent[index] < self._version else None
                self._versions_sent[index] = self._version
                self._requests[worker.collect.remote(self._steps, self._version, weights)] = index

    def _wait(self) -> list[Any]:
        """The requests that make up the next batch."""
        import ray

        settings, start = self._settings, time.monotonic()
        waiting = list(self._requests)
        while waiting:
            ready = len(waiting) < len(self._requests)
            limit = min(settings.straggler_s or math.inf, settings.timeout_s) if ready else settings.timeout_s
            arrived, waiting = ray.wait(waiting, timeout=max(0, start + limit - time.monotonic()))
            if not arrived and ready and settings.straggler_s:
                break
            if not arrived:
                raise RunError(
                    f"worker {self._requests[waiting[0]]} gave no answer for {settings.timeout_s:g} s.\n"
                    "If it is only slow, raise timeout_s."
                )
            if not settings.sync:  # Ray picks any ready one, which could pass a worker over for ever
                arrived, _ = ray.wait(list(self._requests), num_returns=len(self._requests), timeout=0)
                return [next(ref for ref in self._requests if ref in arrived)]
            _result(arrived[0], self._requests[arrived[0]])  # an error does not wait for the others
        return sorted((ref for ref in self._requests if ref not in waiting), key=self._requests.__getitem__)

    @contextlib.contextmanager
    def _closing_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self.close()
            raise


class _SharedRay:
    """Ray lives as long as any collector does, whichever of them started it."""

    def __init__(self) -> None:
        self._users = 0
        self._stack = contextlib.ExitStack()

    @contextlib.contextmanager
    def use(self, settings: _Settings) -> Iterator[None]:
        if not self._users:
            num_gpus = 0
            if settings.resources_per_worker.get("GPU") or "torch" in sys.modules:
                import torch

                num_gpus = torch.cuda.device_count()
            # Workers share the cores, as under cluster=local.
            self._stack.enter_context(local_ray(_MOST_WORKERS_PER_CORE * (os.cpu_count() or 1), num_gpus))
        self._users += 1
        try:
            yield
        finally:
            self._users -= 1
            if not self._users:
                self._stack.close()


_SHARED_RAY = _SharedRay()


def _steps_per_request(settings: _Settings) -> int:
    width = settings.envs_per_worker * (settings.num_workers if settings.sync else 1)
    steps, rest = divmod(settings.frames_per_batch, width)
    if rest:
        raise ConfigError(
            f"frames_per_batch={settings.frames_per_batch} does not divide among a batch's {width} environments.\n"
            f"Use a multiple of {width}, such as {(steps + 1) * width}."
        )
    if settings.straggler_s and not settings.sync:
        raise ConfigError("straggler_s needs sync=True.\nAn asynchronous collector waits for no straggler.")
    return steps


def _recipe(make_env: Any, policy: Any, settings: _Settings) -> Recipe:
    if not callable(make_env):
        raise ConfigError('make_env is not a function.\nPass one such as lambda: gymnasium.make("CartPole-v1").')
    if not callable(policy):
        raise ConfigError("policy is not callable.\nPass a torch module, or a function from observations to actions.")
    try:
        packed = cloudpickle.dumps(make_env), pack_policy(policy)
    except Exception as error:
        raise ConfigError(
            f"make_env or policy cannot be sent to a worker: {describe(error)}.\n"
            "Create open files, locks and connections inside make_env."
        ) from error
    device = "cuda" if settings.resources_per_worker.get("GPU") else "cpu"
    return Recipe(*packed, settings.envs_per_worker, settings.seed, device, str(Path.cwd()), tuple(sys.path))


def _result(ref: Any, index: int) -> Any:
    import ray
    from ray.exceptions import RayActorError, RayError, RayTaskError

    try:
        return ray.get(ref)
    except RayActorError as error:
        raise RunError(f"worker {index} died: it crashed, was killed, or ran out of memory") from error
    except RayError as error:
        cause = error.cause if isinstance(error, RayTaskError) else error
        # Ray's own stand for an exception that does not pickle. StopIteration would end the caller's loop in silence.
        if isinstance(cause, RayError | StopIteration):
            raise RunError(f"worker {index} failed: {error}") from error
        raise cause from error


def _end(workers: list[Any]) -> None:
    import ray

    if workers and ray.is_initialized():
        ray.wait([worker.close.remote() for worker in workers], num_returns=len(workers), timeout=_CLOSE_S)
        for worker in workers:
            ray.kill(worker)
    workers.clear()

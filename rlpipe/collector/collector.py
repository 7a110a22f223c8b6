"""Collects batches of experience on Ray workers, for the user's own training loop."""

import contextlib
import math
import os
import sys
import time
import weakref
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, Self

import gymnasium
import ray
from ray.exceptions import RayActorError, RayError, RayTaskError

from rlpipe.collector.policies import pack_policy, pack_update
from rlpipe.collector.worker import Batch, CollectorWorker, Recipe, join
from rlpipe.compat.ray_local import local_ray
from rlpipe.runtime.ray.supervision import START_UP_S_PER_PROCESS, Supervised, due, end, no_answer, take_all
from rlpipe.sources.hangs import Hung
from rlpipe.spec.errors import ConfigError, RunError, describe
from rlpipe.spec.pickling import dumps
from rlpipe.spec.resources import MOST_WORKERS_PER_CORE
from rlpipe.spec.section import Count, NonNegative, Positive, Section, Whole, parse

_START_UP_S = 60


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


class _Worker(Supervised):
    version: int | None = None  # the version of the weights last sent to the worker; None until it is set up
    timeout_setting = "timeout_s"

    def _read(self, ref: ray.ObjectRef) -> Any:
        try:
            return ray.get(ref)
        except RayActorError as error:
            raise RunError(f"{self.who} died: it crashed, was killed, or ran out of memory") from error
        except RayError as error:
            cause = error.cause if isinstance(error, RayTaskError) else error
            # Two exceptions cannot be raised as they are. A RayError stands in for an exception that could not be
            # pickled, and a StopIteration would silently end the caller's loop.
            if isinstance(cause, RayError | StopIteration):
                raise RunError(f"{self.who} failed: {error}") from error
            raise cause from error

    def _silence(self, patience: float) -> RunError:
        silence = no_answer(self.who, patience, call := self.env_call(), self.timeout_setting)
        if self.version is None and not call:
            return RunError(
                f"{self.who} did not start within {patience:g} s.\n"
                "Check that the Ray instance has resources free; if make_env is only slow, raise timeout_s."
            )
        return RunError(str(silence))


class Collector:
    """An iterator of `Batch`es, and a context manager that ends its workers. docs/collector.md has the details.

    Args:
        make_env: Returns one Gymnasium environment, or a batched simulator with `envs_per_worker` copies.
        policy: A callable that maps the observations of B environments to B actions, or to `(actions, {name: array})`.
            A torch module is given tensors, and any other callable is given NumPy arrays.
        frames_per_batch: The env steps in a batch. It must be a multiple of the number of environments that fill one.
        total_frames: Iteration ends after the batch that brings the total of env steps to this number.
        num_workers: The number of Ray actors that step environments.
        envs_per_worker: The number of environments in each worker. One call of the policy acts for all of them.
        sync: If true, all workers contribute to each batch, and are idle between batches. If false, each worker fills
            whole batches, and keeps collecting while you train.
        auto_update: Whether to send the policy's current weights to the workers whenever a batch is requested.
        resources_per_worker: Each worker's Ray resources, such as `{"GPU": 0.5}`. The default is one CPU.
        straggler_s: With `sync`, the seconds after which a batch is built from only the workers that have answered.
        timeout_s: The longest time to wait for a batch, in seconds.
        seed: The seed of the environments, and of the workers' global random generators.
    """

    _weights: Any

    def __init__(
        self,
        make_env: Callable[[], gymnasium.Env | gymnasium.vector.VectorEnv],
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
        self.frames = 0  # the env steps in all batches so far
        self._policy = policy
        self._version, self._weights = 0, None
        self._workers: list[_Worker] = []
        cleanup = contextlib.ExitStack()
        self._finalizer = weakref.finalize(self, cleanup.close)
        with self._closing_on_error():
            cleanup.enter_context(_SHARED_RAY.use(settings))
            cleanup.callback(_end, self._workers)
            self._start(recipe)

    def update_weights(self) -> None:
        """Send the policy's current weights. Each worker loads them when it starts on its next batch."""
        if self._finalizer.alive:
            self._version, self._weights = self._version + 1, ray.put(pack_update(self._policy))

    def close(self) -> None:
        """End the workers, and Ray if the collector started it. Later calls do nothing."""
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
            batch = join(self._receive())
            self.frames += batch.frames
            if not self._settings.sync:  # the workers keep collecting while the caller trains
                self._ask_idle_workers()
        return batch

    @property
    def _frames_left(self) -> float:
        return (self._settings.total_frames or math.inf) - self.frames

    def _start(self, recipe: Recipe) -> None:
        settings = self._settings
        count, custom = settings.num_workers, dict(settings.resources_per_worker)
        for name, amount in custom.items():
            if count * amount > (held := ray.cluster_resources().get(name, 0)) + 1e-9:  # Ray would wait for ever
                raise ConfigError(
                    f"{count} worker(s) need {count * amount:g} {name}, and the Ray instance has {held:g}.\n"
                    "Lower num_workers or resources_per_worker."
                )
        options: Any = {"num_cpus": custom.pop("CPU"), "num_gpus": custom.pop("GPU", 0)}
        kind: Any = ray.remote(**options, memory=custom.pop("memory", 0), resources=custom)(CollectorWorker)
        shared, patience = ray.put(recipe), max(settings.timeout_s, _START_UP_S) + START_UP_S_PER_PROCESS * count
        for index in range(count):
            self._workers.append(_Worker(f"worker {index}", kind.remote(), settings.timeout_s))
            self._workers[index].ask("setup", shared, index, patience=patience)
        take_all(self._workers)

    def _ask_idle_workers(self) -> None:
        for worker in self._workers:
            if not worker.pending:
                weights = None if worker.version == self._version else self._weights
                worker.version = self._version
                worker.ask("collect", self._steps, self._version, weights)

    def _receive(self) -> list[Batch]:
        """Wait for the workers that fill the next batch, and return their parts in the order of the workers."""
        settings, start = self._settings, time.monotonic()
        waiting, parts = list(self._workers), list[Batch]()
        for worker in waiting:  # the time that the caller spent training does not count towards the timeout
            worker.waiting_since = start
        while waiting and (settings.sync or not parts):
            limit = settings.straggler_s if parts and settings.straggler_s else math.inf
            if not (heard := due(waiting, start + limit - time.monotonic())):
                break
            waiting.remove(worker := heard[0])
            parts.append(worker.take())
            self._workers.remove(worker)
            self._workers.append(worker)  # so the worker that answered longest ago is served first
        return sorted(parts, key=lambda part: part.worker[0])

    @contextlib.contextmanager
    def _closing_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            with contextlib.suppress(RunError):  # an error while closing must not hide the original one
                self.close()
            raise


class _SharedRay:
    """Keeps Ray running until the last collector closes, whichever collector started it."""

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
            self._stack.enter_context(local_ray(MOST_WORKERS_PER_CORE * (os.cpu_count() or 1), num_gpus))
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
        packed = dumps(make_env), pack_policy(policy)
    except Exception as error:
        raise ConfigError(
            f"make_env or policy cannot be sent to a worker: {describe(error)}.\n"
            "Create open files, locks and connections inside make_env."
        ) from error
    device = "cuda" if settings.resources_per_worker.get("GPU") else "cpu"
    return Recipe(*packed, settings.envs_per_worker, settings.seed, device, str(Path.cwd()), tuple(sys.path))


def _end(workers: list[_Worker]) -> None:
    try:
        if workers and ray.is_initialized():
            end(workers)
    except Hung as error:
        raise RunError(str(error)) from None
    finally:
        workers.clear()

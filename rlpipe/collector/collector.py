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

import gymnasium
import ray
from ray.exceptions import RayActorError, RayError, RayTaskError

from rlpipe.collector.policies import pack_policy, pack_update
from rlpipe.collector.worker import Batch, CollectorWorker, Recipe, join
from rlpipe.compat.ray_local import local_ray
from rlpipe.runtime.ray.supervision import START_UP_S_PER_PROCESS, Supervised, due, end, no_answer, take_all
from rlpipe.sources.hangs import Hung
from rlpipe.spec.config import Count, NonNegative, Positive, Section, Whole, parse
from rlpipe.spec.errors import ConfigError, RunError, describe
from rlpipe.spec.pickling import dumps
from rlpipe.spec.resources import MOST_WORKERS_PER_CORE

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
    version: int | None = None  # of the weights that it was last sent; None until it is set up
    timeout_setting = "timeout_s"

    def _read(self, ref: ray.ObjectRef) -> Any:
        try:
            return ray.get(ref)
        except RayActorError as error:
            raise RunError(f"{self.who} died: it crashed, was killed, or ran out of memory") from error
        except RayError as error:
            cause = error.cause if isinstance(error, RayTaskError) else error
            # Ray's own stand for an exception that does not pickle. StopIteration would end the caller's loop unseen.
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
        policy: From the observations of B environments to B actions, or to `(actions, {name: array})`. A torch
            module is given tensors, and any other callable NumPy arrays.
        frames_per_batch: Env steps in a batch. A multiple of the number of environments that fill it.
        total_frames: Iteration ends with the batch that reaches it.
        num_workers: Ray actors that step environments.
        envs_per_worker: The environments of each, which share one call of the policy.
        sync: All workers fill one batch, and rest between batches. Otherwise each fills whole ones, and works on.
        auto_update: Send the policy's weights whenever a batch is asked for.
        resources_per_worker: Ray's, such as `{"GPU": 0.5}`. A worker has one CPU unless this says otherwise.
        straggler_s: With `sync`, the seconds after which a batch is made of the workers that have answered.
        timeout_s: The longest wait for a batch.
        seed: Of the environments, and of the workers' global generators.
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
        self.frames = 0  # in the batches so far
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
        """Send the policy as it is now. Each worker takes it up when it starts its next part of a batch."""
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
            if not self._settings.sync:  # they work on while the caller trains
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
        """The parts of the next batch, in the order of their workers."""
        settings, start = self._settings, time.monotonic()
        waiting, parts = list(self._workers), list[Batch]()
        for worker in waiting:  # the time that the caller has spent training is not held against them
            worker.waiting_since = start
        while waiting and (settings.sync or not parts):
            limit = settings.straggler_s if parts and settings.straggler_s else math.inf
            if not (heard := due(waiting, start + limit - time.monotonic())):
                break
            waiting.remove(worker := heard[0])
            parts.append(worker.take())
            self._workers.remove(worker)
            self._workers.append(worker)  # the one heard longest ago comes first
        return sorted(parts, key=lambda part: part.worker[0])

    @contextlib.contextmanager
    def _closing_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            with contextlib.suppress(RunError):  # the first error is the one to tell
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

"""Makes, resets and steps one copy of an environment before a run: to check it, and to measure it."""

import contextlib
import dataclasses
import multiprocessing
import os
import re
import signal
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from typing import IO, NoReturn

import numpy as np
import psutil

from rlpipe.compat.parent import die_with_parent
from rlpipe.compat.stacks import new_dump_file, offer_stacks, stacks_of
from rlpipe.sources.bounds import needs_float64
from rlpipe.sources.gym import single_maker
from rlpipe.sources.hangs import EnvCall, call_among
from rlpipe.sources.info import InterfaceError
from rlpipe.sources.spaces import unusable_leaves
from rlpipe.sources.vector import Envs
from rlpipe.sources.wrappers import running_statistics_in
from rlpipe.spec.config import EnvConfig
from rlpipe.spec.errors import ConfigError, RunError
from rlpipe.spec.spaces import EnvSpec

_STEPS = 3
_LOOKS = 4  # at the child, within the time limit
_SILENCE_S = 30.0  # beyond the time limit, for a child that is in no call or does not show its stack
_HEAVY_BYTES = 50e6
_OLD_INTERFACE = re.compile(r"reset\(\) got an unexpected keyword|values to unpack \(expected [25]\b")


@dataclasses.dataclass(frozen=True)
class Probe:
    step_s: float = 0.0  # the quickest, which other programs have disturbed least
    step_cpu_s: float = 0.0
    bytes_per_copy: int = 0  # 0 for a light one
    unused_mask: str | None = None  # the `env.action_mask` that would take it up
    fault: str | None = None  # of its interface
    needs_float64: bool = False
    running_statistics: str | None = None  # the refusal of a wrapper that keeps some


def probe(config: EnvConfig, patience_s: float, warn: Callable[[str], None]) -> tuple[EnvSpec, Probe]:
    """Raises ConfigError for a wrong interface, and RunError for a hang. A crash is left to the run's remedies."""
    config = config.model_copy(update={"max_restarts": 0, "threaded": False})
    if config.kind != "atari":
        with contextlib.suppress(Exception):  # making it reports that
            single_maker(config)  # imports its modules once for both processes, and keeps them out of a copy's size
    found = _in_a_child(config, patience_s)  # first, since a copy made here may start threads that a fork lacks
    with contextlib.closing(Envs(config, 1)) as envs:
        for name, kind in unusable_leaves(envs.observation_space).items():
            warn(f"the policy does not see {name}, a {kind}. To use it, wrap the environment to give numbers there")
        if envs.own_env:
            found = dataclasses.replace(found, running_statistics=running_statistics_in(envs.own_env))
    if found.fault:
        raise ConfigError(found.fault)
    if config.action_mask == "auto" and not envs.spec.action_mask and found.unused_mask:
        warn(
            f"{config.name} offers an action mask that this run ignores. "
            f"To obey it, add env.action_mask={found.unused_mask}"
        )
    return envs.spec, found


def _in_a_child(config: EnvConfig, patience_s: float) -> Probe:
    """A fork has the user's classes and the libraries loaded, and whatever it does leaves this process whole."""
    ours, theirs = multiprocessing.Pipe(duplex=False)
    with ours, new_dump_file() as dumps:
        with warnings.catch_warnings(action="ignore"):  # of forking with threads
            child = os.fork()
        if not child:
            _report(config, theirs, dumps)
        theirs.close()
        try:
            return _wait_for(ours, lambda: call_among(stacks_of(child, dumps)), patience_s)
        except EOFError:
            return Probe()
        finally:
            for kill in (os.killpg, os.kill):  # it may not have its group yet
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    kill(child, signal.SIGKILL)
            os.waitpid(child, 0)


def _wait_for(child: Connection, current_call: Callable[[], EnvCall | None], patience_s: float) -> Probe:
    """The child sends None around each call into the environment, and then its findings."""
    waited = 0.0
    while True:
        if child.poll(patience_s / _LOOKS):  # in parts, so that the time for which a command is suspended counts little
            if found := child.recv():
                return found
            waited = 0.0
        elif (waited := waited + patience_s / _LOOKS) >= patience_s:
            call = current_call()
            if call and waited >= call.limit_s(patience_s):
                raise RunError(call.overdue(patience_s))
            if waited > patience_s + _SILENCE_S:
                raise RunError(
                    f"a trial copy of the environment gave no answer for {waited:g} s.\n"
                    "If it is only slow, raise cluster.timeout_s."
                )


def _report(config: EnvConfig, parent: Connection, dumps: IO[bytes]) -> NoReturn:
    @contextlib.contextmanager
    def opened(worker_index: int) -> Iterator[Envs]:
        parent.send(None)
        with contextlib.closing(Envs(config, 1, worker_index)) as envs:
            try:
                parent.send(None)
                yield envs
            finally:
                parent.send(None)
        parent.send(None)

    try:
        offer_stacks(dumps)
        os.setpgid(0, 0)  # so that the processes that it starts end with it
        die_with_parent()
        if torch := sys.modules.get("torch"):
            torch.set_num_threads(1)  # the parent's thread pool is not here
        with opened(0) as envs:
            found = _try_out(envs, lambda: parent.send(None))
            if _memory() > _HEAVY_BYTES:  # the first copy may have loaded libraries, so a second one is weighed
                before = _memory()
                with contextlib.suppress(RunError), opened(1) as second:
                    second.reset(0)
                    grown = _memory() - before
                    found = dataclasses.replace(found, bytes_per_copy=grown if grown > _HEAVY_BYTES else 0)
        parent.send(found)
    finally:
        os._exit(0)  # the parent's exit handlers are not ours to run


def _memory() -> int:
    """What this process does not share with its parent."""
    return psutil.Process().memory_full_info().uss


def _try_out(envs: Envs, before_call: Callable[[], None]) -> Probe:
    rng, times, unused_mask = np.random.default_rng(0), list[tuple[float, float]](), None
    try:
        obs = envs.reset(0)
        unused_mask = envs.unused_mask()
        while len(times) < _STEPS:  # several, since the first may connect or compile
            action = envs.spec.actions.random(rng, 1, envs.spec.mask_in(obs))  # type: ignore[arg-type]
            before_call()
            start, cpu = time.perf_counter(), time.process_time()
            step = envs.step(action)
            times.append((time.perf_counter() - start, time.process_time() - cpu))
            before_call()
            obs = envs.reset(0) if step.done.any() else step.obs
    except InterfaceError as error:
        return Probe(fault=str(error))
    except RunError as error:
        cure = (
            "That looks like Gym's old interface. In Gymnasium's, `reset(*, seed, options)` returns "
            "(observation, info), and `step` (observation, reward, terminated, truncated, info)."
        )
        return Probe(unused_mask=unused_mask, fault=f"{error}\n{cure}" if _OLD_INTERFACE.search(str(error)) else None)
    is_wide = needs_float64(envs.observation_space, envs.spec, obs)
    return Probe(*min(times), unused_mask=unused_mask, needs_float64=is_wide)

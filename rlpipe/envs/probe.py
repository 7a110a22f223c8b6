"""Makes, resets and steps one copy of an environment before a run: to check it, and to measure it."""

import contextlib
import dataclasses
import multiprocessing
import os
import re
import sys
import time
import warnings
from collections.abc import Callable
from multiprocessing.connection import Connection

import numpy as np
import psutil

from rlpipe.core.config import EnvConfig
from rlpipe.core.errors import ConfigError, RunError
from rlpipe.core.spec import EnvSpec
from rlpipe.envs.info import InterfaceError
from rlpipe.envs.spaces import unusable_leaves
from rlpipe.envs.vector import Envs

_MOST_STEPS, _ENOUGH_S = 5, 0.25
_HEAVY_BYTES = 50e6
_OLD_INTERFACE = re.compile(r"reset\(\) got an unexpected keyword|values to unpack \(expected [25]\b")


@dataclasses.dataclass(frozen=True)
class Probe:
    step_s: float = 0.0  # the quickest, which other programs have disturbed least
    step_cpu_s: float = 0.0
    bytes_per_copy: int = 0  # 0 for a light one
    unused_mask: str | None = None  # the `env.action_mask` that would take it up
    fault: str | None = None  # of its interface


def probe(config: EnvConfig, patience_s: float, warn: Callable[[str], None]) -> tuple[EnvSpec, Probe]:
    """Raises ConfigError for a wrong interface. An exception, a crash or a hang is left to the run's own remedies."""
    config = config.model_copy(update={"max_restarts": 0, "threaded": False})
    with contextlib.closing(Envs(config, 1)) as envs:
        for name, kind in unusable_leaves(envs.observation_space).items():
            warn(f"the policy does not see {name}, a {kind}. To use it, wrap the environment to give numbers there")
    found = _in_a_child(config, patience_s)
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
    child = multiprocessing.get_context("fork").Process(target=_report, args=(config, theirs))
    with warnings.catch_warnings(action="ignore"), theirs:  # of forking with threads
        child.start()
    try:
        return ours.recv() if ours.poll(patience_s) else Probe()
    except EOFError:
        return Probe()
    finally:
        ours.close()
        child.kill()
        child.join()


def _report(config: EnvConfig, parent: Connection) -> None:
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)  # the parent's thread pool is not here
    try:
        before = psutil.Process().memory_full_info().uss
        with contextlib.closing(Envs(config, 1)) as envs:
            found = _try_out(envs)
            grown = psutil.Process().memory_full_info().uss - before
        parent.send(dataclasses.replace(found, bytes_per_copy=grown if grown > _HEAVY_BYTES else 0))
    finally:
        os._exit(0)  # the parent's exit handlers are not ours to run


def _try_out(envs: Envs) -> Probe:
    rng, times = np.random.default_rng(0), list[tuple[float, float]]()
    try:
        obs = envs.reset(0)
        unused_mask = envs.unused_mask()
        while len(times) < _MOST_STEPS and sum(wall for wall, _ in times) < _ENOUGH_S:
            action = envs.spec.actions.random(rng, 1, envs.spec.mask_in(obs))  # type: ignore[arg-type]
            start, cpu = time.perf_counter(), time.process_time()
            step = envs.step(action)
            times.append((time.perf_counter() - start, time.process_time() - cpu))
            obs = step.obs
            if step.done.any():
                break
    except InterfaceError as error:
        return Probe(fault=str(error))
    except RunError as error:
        cure = (
            "That looks like Gym's old interface. In Gymnasium's, `reset(*, seed, options)` returns "
            "(observation, info), and `step` (observation, reward, terminated, truncated, info)."
        )
        return Probe(fault=f"{error}\n{cure}" if _OLD_INTERFACE.search(str(error)) else None)
    return Probe(*min(times), unused_mask=unused_mask)

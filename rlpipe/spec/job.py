"""A checked experiment, with all that a worker needs to take part in it."""

import contextlib
import math
import random
import sys
import uuid
from dataclasses import dataclass, field, replace
from enum import IntEnum
from pathlib import Path

import numpy as np

from rlpipe.spec.config import Experiment
from rlpipe.spec.fragment import Arrays
from rlpipe.spec.lineup import SOLE, Lineup, of_policy
from rlpipe.spec.spaces import EnvSpec
from rlpipe.spec.targets import Given


@dataclass(frozen=True)
class Logged:
    """What the start-up check has found in the dataset at `data.path`."""

    steps: int
    episodes: int
    held_out_steps: int
    mean_return: float
    merit_is: str  # what the held-out episodes measure, in words


@dataclass(frozen=True)
class Job:
    config: Experiment
    specs: dict[str, EnvSpec]  # the spaces of each policy
    num_parameters: int
    initial_weights: Arrays | None = None
    # The pickled Gymnasium registration, for an id that only the caller's process has registered.
    registration: bytes | None = None
    import_paths: tuple[str, ...] = ()  # the caller's sys.path
    label: str = "run"  # the algorithm and environment, for a folder's name
    workers: str | None = None  # the import path of the algorithm's own `Workers`, if it has any
    transport_url: str | None = field(default=None, repr=False)  # the whole URL, including its password
    # The environment variables that the config refers to, and wandb's key for a trial on an existing cluster.
    secrets: dict[str, str] = field(default_factory=dict, repr=False)
    url: str | None = None  # the URL that the run folder is mirrored to
    resumes: bool = False
    token: str = field(default_factory=lambda: uuid.uuid4().hex)  # marks the run folder as held by this job
    restart_count: int = 0  # differs each time the workers are built, so that they do not repeat their episodes
    memory_bytes: int = 0  # the memory that the run will need on this machine once the replay is full
    lineup: Lineup = field(default_factory=Lineup)
    goals: Given | None = None  # holds the environment's `Goals`, in a run with hindsight
    logged: Logged | None = None  # a summary of the dataset, if the run learns from one
    taken_over: str = ""  # lines for the console that say which weights were taken from `init_from`
    is_one_round: bool = False  # true for one round of a population, whose training goes on after this job's budget

    @property
    def spec(self) -> EnvSpec:
        """The spaces of the only policy. It raises KeyError if there are several."""
        return self.specs[SOLE]

    @property
    def copies_per_runner(self) -> int:
        return max(1, self.config.cluster.num_envs_per_env_runner // self.lineup.size())

    def for_policy(self, policy: str) -> "Job":
        """The job as one of its policies sees it: with its spaces, its own seed, and its share of the replay."""
        if policy == SOLE:
            return self
        config, lineup, replay = self.config, self.lineup, self.config.replay
        share = lineup.size(policy) / lineup.size()
        shared_out = {name: math.ceil(share * getattr(replay, name)) for name in ("capacity", "learning_starts")}
        taught = {"demonstrations": replay.demonstrations and f"{replay.demonstrations}/{policy}"}
        streams = {"num_envs_per_env_runner": self.copies_per_runner * lineup.size(policy)}
        changes = {
            "seed": derive_seed(config.seed, Stream.POLICY, list(self.specs).index(policy)),
            "replay": replay.model_copy(update=shared_out | taught),
            "cluster": config.cluster.model_copy(update=streams),
        }
        weights = self.initial_weights and of_policy(policy, self.initial_weights)
        return replace(
            self, config=config.model_copy(update=changes), specs={SOLE: self.specs[policy]}, initial_weights=weights
        )

    @property
    def storage(self) -> str:
        """Where the learners keep the replay."""
        return self.url or self.config.run_dir


class Stream(IntEnum):
    """The purposes that need random numbers. Each gets its own seeds, so that their random numbers are independent."""

    NETWORK = 0
    REPLAY = 1
    ENV = 2
    EXPLORATION = 3
    EVALUATION = 4
    SCORING = 5
    LOSS = 6
    POLICY = 7


def derive_seed(seed: int, stream: Stream, index: int = 0, restart_count: int = 0) -> int:
    """A seed for one purpose and worker. `restart_count` gives a replaced or resumed worker a different one."""
    # We keep 30 bits, because vector environments add each copy's index, and ALE takes a signed 32-bit seed.
    return int(np.random.SeedSequence([seed, stream, index, restart_count]).generate_state(1)[0] >> 2)


def seed_global_generators(seed: int) -> None:
    """Seed `random` and `np.random`, for environments that use those instead of a generator of their own."""
    random.seed(seed)
    np.random.seed(seed)


def in_work_dir(folder: str) -> contextlib.AbstractContextManager[None]:
    """Change to the folder in which the run was started, if it exists here, so that relative paths still work."""
    return contextlib.chdir(folder) if folder and Path(folder).is_dir() else contextlib.nullcontext()


def allow_imports_from(*folders: str) -> None:
    """Make the user's own modules importable. The folders go last in sys.path, so they hide no installed package."""
    sys.path.extend(folder for folder in dict.fromkeys(folders) if folder not in sys.path)

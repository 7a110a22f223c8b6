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
    """What the check before a run has found in `data.path`."""

    steps: int
    episodes: int
    held_out_steps: int
    mean_return: float
    merit_is: str  # what the held-out episodes measure, in words


@dataclass(frozen=True)
class Job:
    config: Experiment
    specs: dict[str, EnvSpec]  # by policy
    num_parameters: int
    initial_weights: Arrays | None = None
    # The pickled Gymnasium registration, for an id that only the caller's process has registered.
    registration: bytes | None = None
    import_paths: tuple[str, ...] = ()  # the caller's sys.path
    label: str = "run"  # the algorithm and environment, for a folder's name
    workers: str | None = None  # the algorithm's own `Workers`, if it has any
    transport_url: str | None = field(default=None, repr=False)  # with its password
    # The environment variables that the config refers to, and wandb's key for a trial on an existing cluster.
    secrets: dict[str, str] = field(default_factory=dict, repr=False)
    url: str | None = None  # where the run folder is mirrored to
    resumes: bool = False
    token: str = field(default_factory=lambda: uuid.uuid4().hex)  # marks the run folder as held by this job
    restart_count: int = 0  # differs each time the workers are built, so that they do not repeat their episodes
    memory_bytes: int = 0  # with the replay full
    lineup: Lineup = field(default_factory=Lineup)
    goals: Given | None = None  # holds the environment's `Goals`, in a run with hindsight
    logged: Logged | None = None  # in a run from a dataset
    taken_over: str = ""  # lines that say what `init_from` has given
    is_one_round: bool = False  # of a population, so the end of its budget is not the end of its training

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
    """The uses of randomness. Each has its own seeds, so that none repeats another's episodes."""

    NETWORK = 0
    REPLAY = 1
    ENV = 2
    EXPLORATION = 3
    EVALUATION = 4
    SCORING = 5
    LOSS = 6
    POLICY = 7


def derive_seed(seed: int, stream: Stream, index: int = 0, restart_count: int = 0) -> int:
    """`restart_count` sets a replaced or resumed worker apart from those before it."""
    # 30 bits: vector environments add each copy's index, and ALE takes a signed 32-bit seed.
    return int(np.random.SeedSequence([seed, stream, index, restart_count]).generate_state(1)[0] >> 2)


def seed_global_generators(seed: int) -> None:
    """For environments that draw from `random` or `np.random`, and not from a generator of their own."""
    random.seed(seed)
    np.random.seed(seed)


def in_work_dir(folder: str) -> contextlib.AbstractContextManager[None]:
    """An environment's relative paths mean what they meant where the run was started, if that folder is here."""
    return contextlib.chdir(folder) if folder and Path(folder).is_dir() else contextlib.nullcontext()


def allow_imports_from(*folders: str) -> None:
    """Make the user's own modules importable. They come last, so that none hides an installed package."""
    sys.path.extend(folder for folder in dict.fromkeys(folders) if folder not in sys.path)

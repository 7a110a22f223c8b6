"""sweep.json, which holds the sweep's definition and its trials so far. Each trial's results are in its own folder."""

import json
from pathlib import Path

from pydantic import BaseModel, Field

from rlpipe.report.credentials import numbered_placeholder
from rlpipe.report.progress import column_of
from rlpipe.spec.errors import ConfigError
from rlpipe.spec.secrets import PLACEHOLDER
from rlpipe.store.files import write_json
from rlpipe.store.lineage import Rounds, Takeover
from rlpipe.sweeps import space
from rlpipe.sweeps.config import SCORE, SweepConfig
from rlpipe.sweeps.space import Axis, Choices, Point

FILE_NAME = "sweep.json"
FORMAT_VERSION = 1


class TrialRecord(BaseModel):
    name: str = Field(pattern=r"^(trial|[^/]*=[^/]*)$")  # the name of the trial's folder
    setting: Point  # the values of the swept keys, except the seed
    seed: str | None  # None unless seeds vary
    extend: bool = False  # true if the trial finished, and a resume then changed the limit that ended it
    error: str | None = None  # the reason that the trial could not start
    takeovers: list[Takeover] = []

    @property
    def current(self) -> Point:
        """A population member's setting after its latest takeover."""
        return self.takeovers[-1].setting if self.takeovers else self.setting

    @property
    def point(self) -> Point:
        return self.setting if self.seed is None else self.setting | {"seed": self.seed}


class Sweep(BaseModel):
    format_version: int = FORMAT_VERSION
    config: SweepConfig
    work_dir: str
    config_dir: str | None  # as the user typed it
    config_name: str | None
    overrides: list[str]  # the overrides that all trials share
    resume_overrides: list[str] = []
    axes: list[Axis]
    seeds: list[str]  # every setting runs on each of these; empty unless seeds vary
    trials: list[TrialRecord] = []
    evaluation_metric: str = "return"  # the trials' `evaluation.metric`, which their scores measure
    clock: str = "env_steps"  # or "updates", for trials that learn from a dataset
    auto_grace_env_steps: int | None = None  # saved, so that ASHA's rungs stay if a resume changes the budget
    rounds: Rounds | None = None  # only population-based training has rounds

    @property
    def home(self) -> Path:
        """The folder that relative paths start from.

        It is the sweep's original working directory. If that does not exist, as on another machine, it is the current
        one.
        """
        return Path(self.work_dir) if Path(self.work_dir).is_dir() else Path.cwd()

    @property
    def recipes(self) -> str | None:
        return self.config_dir and str(self.home / self.config_dir)

    @property
    def logged_metric(self) -> str:
        """The metric that compares trials during training. A score cannot, since it is measured only at the end."""
        return column_of(self.evaluation_metric) if self.config.metric == SCORE else self.config.metric

    @property
    def unit(self) -> str:
        """What the trials count as their steps, in words."""
        return self.clock.replace("_", " ")

    @property
    def num_settings(self) -> int:
        whole = space.size(self.axes)
        return int(whole if self.tries_all else min(whole, self.config.num_samples))

    @property
    def tries_all(self) -> bool:
        is_listed = all(isinstance(axis, Choices) for axis in self.axes)
        return self.config.search == "grid" or (self.config.search == "pbt" and is_listed)

    @property
    def num_trials(self) -> int:
        return max(len(self.trials), self.num_settings * max(1, len(self.seeds)))

    @property
    def is_exhaustive(self) -> bool:
        return self.num_settings == space.size(self.axes)

    def points(self) -> list[Point]:
        """The points to check before the sweep starts.

        If the settings are few and known in advance, these are all trials' points. Otherwise they are a representative
        sample.
        """
        is_few = self.is_exhaustive and self.num_settings <= space.MOST_CHECKED
        settings = list(space.grid(self.axes)) if is_few else space.probes(self.axes)
        seeds = [{"seed": seed} for seed in self.seeds] or [{}]
        return [setting | seed for setting in settings for seed in seeds]

    def overrides_at(self, point: Point) -> list[str]:
        return [*self.overrides, *self.resume_overrides, *space.overrides_of(point)]

    def shown(self, point: Point) -> Point:
        """The point with its credentials replaced by placeholders, for folder names and the console.

        The placeholders are numbered, so that the values of one axis stay distinct.
        """
        listed = {axis.key: axis.values for axis in self.axes if isinstance(axis, Choices)}
        shown = {key: space.shown_value(key, value) for key, value in point.items()}
        for key, value in point.items():
            if shown[key] != value and value in listed.get(key, ()):
                shown[key] = shown[key].replace(PLACEHOLDER, numbered_placeholder(listed[key].index(value)))
        return shown

    def by_setting(self) -> list[list[TrialRecord]]:
        groups: dict[tuple[str, ...], list[TrialRecord]] = {}
        for trial in self.trials:
            groups.setdefault(tuple(trial.setting.values()), []).append(trial)
        return list(groups.values())

    def add(self, setting: Point) -> list[TrialRecord]:
        """Add one trial of `setting` for each seed, and return the new trials."""
        taken = {trial.name.lower() for trial in self.trials}  # some file systems ignore case
        seeds: list[str | None] = [*self.seeds] or [None]
        for seed in seeds:
            trial = TrialRecord(name="trial", setting=setting, seed=seed)
            trial.name = space.name_of(self.shown(trial.point)) or trial.name
            if trial.name.lower() in taken:
                trial.name += f"-{len(self.trials)}"
            self.trials.append(trial)
        return self.trials[-len(seeds) :]

    def save(self, folder: Path) -> None:
        write_json(folder / FILE_NAME, json.loads(space.without_passwords(self.model_dump_json(indent=1))))


def load(folder: Path) -> Sweep:
    path = folder / FILE_NAME
    try:
        values = json.loads(path.read_bytes())
        if values["format_version"] > FORMAT_VERSION:
            raise ConfigError(f"{path} was written by a newer rlpipe.\nUpgrade rlpipe to continue it.")
        return Sweep.model_validate(values)
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise ConfigError(
            f"{path} is damaged or unreadable.\nEach trial can still continue: rlpipe resume TRIAL_DIR."
        ) from error

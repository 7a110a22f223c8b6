"""The interface that the launcher uses for every kind of cluster."""

import functools
import json
import os
import shlex
import shutil
import sys
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from importlib import metadata, resources
from pathlib import Path
from typing import Any, ClassVar, Literal

import jinja2

from rlpipe.launch import variables
from rlpipe.launch.plan import PLAN_FILE, Plan
from rlpipe.launch.settings import Settings, parse_settings
from rlpipe.launch.shell import Shell, Step
from rlpipe.runtime.loggers.wandb_login import Login, find_login
from rlpipe.spec.errors import ConfigError
from rlpipe.spec.variables import reference

JOB_FILE = "rlpipe-job.json"
ENTRY = ("-m", "rlpipe.launch.entry")
SAVE_S = 120  # how long a job that is told to stop may take to save
_FOREIGN = ("RAY_ADDRESS", "RAY_API_SERVER_ADDRESS")  # these would redirect Ray's tools to another cluster
_PASSED = ("WANDB_BASE_URL", "WANDB_ENTITY", "WANDB_MODE")


@dataclass(frozen=True)
class State:
    # `lost` means that the job ended without exiting by itself. `unknown` means that the cluster does not answer.
    phase: Literal["pending", "running", "finished", "failed", "stopped", "lost", "unknown", "absent"]
    detail: str = ""
    exit_status: int | None = None

    @property
    def live(self) -> bool:
        return self.phase in ("pending", "running")

    def __str__(self) -> str:
        return f"{self.phase} ({self.detail})" if self.detail else self.phase


class Target(ABC):
    files: tuple[str, ...]  # all that `render` writes into the folder
    starts_afresh: ClassVar[bool] = False  # whether `up` must first take down what an earlier `up` has left
    sends_wandb_login: ClassVar[bool] = False

    def __init__(self, plan: Plan, folder: Path) -> None:
        self.plan, self.folder = plan, folder
        self.settings: Settings = parse_settings(plan.settings)
        self.env = {name: value for name, value in os.environ.items() if name not in _FOREIGN}
        self.shell = Shell(folder / "launch.log", self.env)
        self.left_out = ""  # `render`'s description of the files that are not sent with the job

    @property
    def restarts(self) -> int:
        """How often the launcher starts a lost job again."""
        return self.settings.max_restarts

    @abstractmethod
    def render(self) -> None:
        """Write the files. This needs no tool and no credentials."""

    @abstractmethod
    def check(self) -> None:
        """Raise ConfigError if a tool, a credential or a setting would stop the launch. This creates nothing."""

    def check_files(self) -> None:  # noqa: B027
        """Have the cluster validate the written files, if it can do so without acting on them."""

    @abstractmethod
    def exists(self) -> bool:
        """Whether a cluster or a job with this launch's name exists, and so could be taken down."""

    @abstractmethod
    def up(self) -> list[Step]:
        """The steps that start the cluster and submit the job."""

    @abstractmethod
    def down(self) -> list[Step]:
        """The steps that remove whatever `up` created, even if it stopped part-way."""

    @abstractmethod
    def state(self) -> State: ...

    @abstractmethod
    def log(self) -> str:
        """All that the job has printed."""

    @abstractmethod
    def new_output(self, ended: bool) -> str:
        """What the job has printed since the last call. The cost must not grow with the length of the log."""

    @abstractmethod
    def stop(self) -> None:
        """Tell the job to save and end."""

    def await_results(self) -> None:  # noqa: B027
        """Wait until the results are stored, so that `down` cannot destroy any. Raise RunError if they are not."""

    def describe_cluster(self) -> str:
        """Describe the cluster's state, given that `exists` is true."""
        return "up"

    def close(self) -> None:  # noqa: B027
        """Drop any connection."""

    def write(self) -> None:
        ours = [self.folder / name for name in (*self.files, PLAN_FILE)]
        if not (self.folder / PLAN_FILE).exists() and (taken := next(filter(Path.exists, ours), None)):
            raise ConfigError(f"{taken} exists, and the launcher would replace it.\nName another folder with --out.")
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            for path in ours:
                shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)
            try:
                self.render()
            finally:
                self.plan.save(self.folder)  # marks the files as ours
        except OSError as error:
            raise ConfigError(f"cannot write the launch folder {self.folder}: {error}.") from error

    def write_job(self, folder: Path) -> None:
        """Write the job's arguments to a file, since no quoting would survive all the shells on the way to the job."""
        job = {"run_dir": self.plan.run_dir, "arguments": self.plan.arguments, "versions": versions()}
        (folder / JOB_FILE).write_text(json.dumps(job, indent=2) + "\n", encoding="utf-8")

    def write_template(self, template: str, name: str, **values: Any) -> None:
        jinja = jinja2.Environment(
            loader=jinja2.FunctionLoader(read_template),
            undefined=jinja2.StrictUndefined,
            trim_blocks=True,
            lstrip_blocks=True,
            keep_trailing_newline=True,
        )
        jinja.filters |= {"json": lambda value: json.dumps(value, ensure_ascii=False), "sh": shlex.quote}
        groups = {group.name: group for group in self.plan.groups}
        text = jinja.get_template(template).render(
            name=self.plan.name, plan=self.plan, launch=self.settings, groups=groups, versions=versions(), **values
        )
        (self.folder / name).write_text(text, encoding="utf-8")

    def describe(self) -> str:
        """Describe the plan, where wandb will log, and which files are not sent."""
        lines = [self.plan.describe()]
        if self.plan.wandb and self.sends_wandb_login:
            lack = "offline unless the cluster has an API key, since this machine has none to send"
            lines.append(f"wandb: {self.wandb_login.base_url if self.wandb_login else lack}")
        if self.private_env:
            lines.append(f"variables that the job gets from here: {', '.join(self.private_env)}")
        return "\n".join(filter(None, [*lines, self.left_out]))

    @functools.cached_property
    def wandb_login(self) -> Login | None:
        """The wandb login to send to the head node. `launch.env` may give another address for the same server."""
        login = find_login() if self.plan.wandb and self.sends_wandb_login else None
        if not (login and login.key):
            return None
        return replace(login, base_url=variables.expand(self.settings.env.get("WANDB_BASE_URL", login.base_url)))

    def job_env(self) -> dict[str, str]:
        """The job's environment variables that are safe to show in files and commands."""
        passed = {name: os.environ[name] for name in _PASSED if name in os.environ and name not in self.private_env}
        return passed | self.public_env | {"PYTHONUNBUFFERED": "1", "RAY_JOB_STOP_WAIT_TIME_S": str(SAVE_S)}

    @property
    def public_env(self) -> dict[str, str]:
        return {name: text for name, text in self.settings.env.items() if not variables.has_reference(text)}

    @property
    def private_env(self) -> dict[str, str]:
        """The job's secret environment variables, as `${oc.env:NAME}` references and not as values."""
        given = {name: text for name, text in self.settings.env.items() if variables.has_reference(text)}
        return {name: reference(name) for name in self.plan.variables} | given

    def private_values(self) -> dict[str, str]:
        return {name: variables.expand(text) for name, text in self.private_env.items()}

    def setup_commands(self) -> tuple[list[str], dict[str, str]]:
        """Return the setup commands, and the environment variables that they need.

        A command that refers to a variable may hold a secret. So it is sent as an environment variable itself, and is
        replaced by an `eval` of that variable. The returned variables still hold references, not values.
        """
        commands, private = [], {}
        for index, command in enumerate(getattr(self.settings, "setup", [])):
            if variables.has_reference(command):
                private[f"RLPIPE_SETUP_{index}"] = command
            commands.append(f'eval "${{RLPIPE_SETUP_{index}:?}}"' if variables.has_reference(command) else command)
        return commands, private

    def check_variables(self) -> None:
        """Raise ConfigError if an environment variable that the launch will send is not set."""
        for text in (*self.private_env.values(), *self.setup_commands()[1].values(), *self.settings.pip):
            variables.expand(text)


def read_template(path: str) -> str:
    return resources.files("rlpipe.launchers").joinpath(path).read_text(encoding="utf-8")


def versions() -> dict[str, str]:
    installed = {name: metadata.version(name).partition("+")[0] for name in ("rlpipe", "ray", "torch")}
    # Leave out the patch version. uv and Docker lack some of them, and Ray only needs the nodes to agree with each
    # other.
    return installed | {"python": f"{sys.version_info.major}.{sys.version_info.minor}"}

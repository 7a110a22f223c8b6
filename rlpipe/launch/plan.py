"""The plan of a launch. It is saved in the launch folder, so that later commands need only that folder."""

from pathlib import Path
from typing import Any

from pydantic import ValidationError

from rlpipe.launch.sizing import Group
from rlpipe.spec.errors import ConfigError
from rlpipe.spec.resources import LEARNER_CPU
from rlpipe.spec.section import Section

PLAN_FILE = "launch.json"


class Plan(Section):
    name: str
    settings: dict[str, Any]  # the `launch` section
    groups: list[Group]
    run_dir: str
    arguments: list[str]  # the arguments of the `rlpipe` command on the cluster
    work_dir: str
    config_dir: str | None = None
    address: str | None = None  # the address of the Jobs API, if the cluster is already up
    reads: tuple[str, ...] = ()  # the URLs of the runs that `init_from` and `evaluation.opponent` name
    datasets: tuple[str, ...] = ()  # the folders of the datasets that are sent with the code, relative to `work_dir`
    keep: bool = False  # keep the cluster up after the job, when it would otherwise shut itself down
    variables: tuple[str, ...] = ()  # the environment variables that the config refers to; values are never saved
    wandb: bool = False
    placement_timeout_s: float = 600
    placeholders: tuple[str, ...] = ()  # the unset keys for which a dry run wrote placeholders

    def save(self, folder: Path) -> None:
        (folder / PLAN_FILE).write_text(self.model_dump_json(indent=2) + "\n", encoding="utf-8")

    @classmethod
    def load(cls, folder: Path) -> "Plan":
        try:
            return cls.model_validate_json((folder / PLAN_FILE).read_bytes())
        except (OSError, ValidationError) as error:
            raise ConfigError(
                f"{folder} holds no readable {PLAN_FILE}.\nName the launch folder that `rlpipe launch` printed."
            ) from error

    def resources(self, group: Group) -> dict[str, int]:
        """What a node offers to Ray."""
        # The head holds the run folder and runs no worker. Its LEARNER_CPU tells the job that its learners should
        # request that resource.
        if group.name == "head":
            return {"CPU": 0, "GPU": 0} | ({LEARNER_CPU: 1} if any(one.learner_cpus for one in self.groups) else {})
        kept = {LEARNER_CPU: group.learner_cpus} if group.learner_cpus else {}
        return {"CPU": group.cpus - group.learner_cpus, "GPU": group.gpus} | kept

    def describe(self) -> str:
        lines = [f"launch {self.name} on {self.address or self.settings['target']}"]
        for group in self.groups:
            count = f"{group.min_nodes} to {group.max_nodes}" if group.min_nodes < group.max_nodes else group.max_nodes
            size = [
                f"{group.cpus} CPUs",
                f"{group.gpus} GPUs" if group.gpus else None,
                f"{group.memory_gb:g} GB" if group.memory_gb else None,
            ]
            kind = " ".join(filter(None, [group.instance_type, "spot" if group.spot else None]))
            lines.append(f"  {group.name:<9}{count:>9} x {kind}{' ' * bool(kind)}({', '.join(filter(None, size))})")
        if self.groups:
            cpus, gpus = (
                sum(group.max_nodes * getattr(group, key) for group in self.groups) for key in ("cpus", "gpus")
            )
            lines.append(f"  at most {cpus} CPUs and {gpus} GPUs")
        return "\n".join([*lines, f"results: {self.run_dir}"])

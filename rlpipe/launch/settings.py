"""The typed schema of the `launch` section. Defaults live in conf/cluster/, meanings in docs/launch/."""

import ipaddress
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field

from rlpipe.launch.variables import KEPT_SETTINGS, has_reference, without_references
from rlpipe.spec.config import Count, Positive, Section, Whole, parse
from rlpipe.spec.errors import ConfigError, suggest

_WIDEST_PREFIX = 8
_SECRETS = ("WANDB_API_KEY", "RAY_AUTH_TOKEN", "RLPIPE_REDIS_PASSWORD", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")


def _narrow_range(cidr: str) -> str:
    try:
        network = ipaddress.IPv4Network(cidr, strict=False)
    except ValueError:
        raise ValueError("it should be an IPv4 range, such as 203.0.113.7/32") from None
    if network.prefixlen < _WIDEST_PREFIX:
        raise ValueError("that opens SSH to the world; give your own address, such as 203.0.113.7/32")
    return str(network)


# The strictest of the rules for a RayJob, a GCP service account and a CloudFormation stack.
Name = Annotated[str, Field(pattern=r"^[a-z][a-z0-9-]{1,23}[a-z0-9]$")]
Word = Annotated[str, Field(pattern=r"^[\w.,:/@+=-]+$")]  # safe in every file format and shell
Variable = Annotated[str, Field(pattern=r"^[A-Za-z_]\w*$")]


class Nodes(Section):
    instance_type: Word | None = None
    cpus: Count | None = None
    gpus: Whole | None = None
    memory_gb: Positive | None = None
    min_nodes: Whole = 0
    max_nodes: Whole | None = None
    spot: bool = False


class Settings(Section):
    target: str
    name: Name | None = None
    max_restarts: Whole = 0
    env: dict[Variable, str] = Field(default_factory=dict)
    exclude: list[str] = Field(default_factory=list)
    pip: list[str] = Field(default_factory=list)


class Pools(Settings):
    """A head, and separate machines for learners and env runners."""

    bucket: Word | None
    head: Nodes
    learners: Nodes
    runners: Nodes


class Cloud(Pools):
    ssh_cidr: Annotated[str, AfterValidator(_narrow_range)] | None
    image: Word
    disk_gb: Count
    setup: list[str]


class AwsSettings(Cloud):
    target: Literal["aws"]
    region: Annotated[str, Field(pattern=r"^[a-z]{2}(-[a-z]+)+-\d$")]
    vpc: Word | None


class GcpSettings(Cloud):
    target: Literal["gcp"]
    project: Word | None
    zone: Annotated[str, Field(pattern=r"^[a-z]+-[a-z]+\d+-[a-z]$")]


class KubernetesSettings(Pools):
    target: Literal["kubernetes"]
    image: Word | None
    context: str | None
    namespace: Word
    service_account: Word
    env_secret: Word | None


class SlurmSettings(Settings):
    target: Literal["slurm"]
    nodes: Nodes
    partition: Word | None
    account: Word | None
    time_limit_min: Count
    save_s: Count
    options: list[Annotated[str, Field(pattern=r"^--[^\n]+$")]]
    setup: list[str]


_SCHEMAS: dict[str, type[Settings]] = {
    "aws": AwsSettings,
    "gcp": GcpSettings,
    "kubernetes": KubernetesSettings,
    "slurm": SlurmSettings,
    "existing": Settings,
}


def parse_settings(values: Mapping[str, Any]) -> Settings:
    target = str(values.get("target"))
    if target not in _SCHEMAS:
        raise ConfigError(f"unknown launch.target {target}.\n{suggest(target, _SCHEMAS)}")
    # `parse` would read the variables, which only a start needs.
    kept = {key: values[key] for key in KEPT_SETTINGS if key in values}
    settings = parse(_SCHEMAS[target], {**values, **without_references(kept)}, "launch").model_copy(update=kept)
    for key, nodes in settings:
        if isinstance(nodes, Nodes) and nodes.max_nodes is not None and nodes.min_nodes > nodes.max_nodes:
            raise ConfigError(
                f"launch.{key}.min_nodes={nodes.min_nodes} is above launch.{key}.max_nodes={nodes.max_nodes}.\n"
                "Lower the first or raise the second."
            )
    for name in _SECRETS:
        if name in settings.env and not has_reference(settings.env[name]):
            raise ConfigError(
                f"launch.env.{name} is written into files, so it takes no secret.\n"
                f"Refer to a variable instead: '+launch.env.{name}=${{oc.env:{name}}}'."
            )
    if isinstance(settings, KubernetesSettings) and any(map(has_reference, settings.pip)):
        raise ConfigError(
            "launch.pip refers to a variable, whose value would be built into the image.\n"
            "Install that package in a Dockerfile of your own."
        )
    if settings.pip and not isinstance(settings, Pools):
        raise ConfigError(f"cluster={target} installs nothing.\nInstall the packages of launch.pip there yourself.")
    if isinstance(settings, SlurmSettings) and 2 * settings.save_s > 60 * settings.time_limit_min:
        raise ConfigError(
            f"launch.save_s={settings.save_s} is over half of launch.time_limit_min={settings.time_limit_min}.\n"
            "Lower the first or raise the second."
        )
    return settings

"""The typed schema of the `launch` section. Defaults live in conf/cluster/."""

import ipaddress
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field

from rlpipe.launch.variables import KEPT_SETTINGS, has_reference, without_references
from rlpipe.spec.errors import ConfigError, suggest
from rlpipe.spec.section import Count, Positive, Section, Whole, parse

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


# The pattern satisfies the naming rules of a RayJob, a GCP service account and a CloudFormation stack.
Name = Annotated[str, Field(pattern=r"^[a-z][a-z0-9-]{1,23}[a-z0-9]$")]
Word = Annotated[str, Field(pattern=r"^[\w.,:/@+=-]+$")]  # safe in every file format and shell
Variable = Annotated[str, Field(pattern=r"^[A-Za-z_]\w*$")]


class Nodes(Section):
    """The machines of one kind.

    Attributes:
        instance_type: The type of machine on AWS and GCP. Common x86 families are known by name.
        cpus: The CPUs of a pod, or of an instance type that is not known by name. On Slurm, the most that a node
            offers.
        gpus: The GPUs of a pod, or of an instance type that is not known by name. On Slurm, the most that a node
            offers.
        memory_gb: The memory of a pod, a Slurm node, or an instance type that is not known by name.
        min_nodes: The number of machines that stay up even when they are idle.
        max_nodes: The most machines. `null` is as many as the job needs. A cap that is too low for the job is refused.
        spot: Whether to use spot machines, on AWS and GCP.
    """

    instance_type: Word | None = None
    cpus: Count | None = None
    gpus: Whole | None = None
    memory_gb: Positive | None = None
    min_nodes: Whole = 0
    max_nodes: Whole | None = None
    spot: bool = False


class Settings(Section):
    """What `rlpipe launch` starts. See docs/launch/README.md.

    Attributes:
        target: Where the job runs. Choosing `cluster=NAME` sets it.
        name: The name of the cluster and the run, as 3 to 25 lower-case letters, digits and hyphens. `null` is
            `rlpipe-<date>-<time>`.
        max_restarts: How many times a lost job is resumed automatically. On Slurm it counts the requeues at the time
            limit, and a run that fails or is killed waits for `rlpipe launch up`.
        env: Environment variables for the job, as in `+launch.env.MUJOCO_GL=egl`. A literal value is written into
            files, so give a secret as a reference. See docs/launch/README.md#secrets.
        exclude: Further globs of files that are not sent with the job, as in `'launch.exclude=[data,*.npz]'`.
        pip: Further packages to install, as in `'launch.pip=[Box2D,popgym]'`. A name without a version gets the version
            that is installed on your machine. This key is refused on Slurm and on a cluster that is already up.
    """

    target: str
    name: Name | None = None
    max_restarts: Whole = 0
    env: dict[Variable, str] = Field(default_factory=dict)
    exclude: list[str] = Field(default_factory=list)
    pip: list[str] = Field(default_factory=list)


class Pools(Settings):
    """A head, and separate machines for learners and env runners.

    Attributes:
        bucket: The bucket for the results, which go to `BUCKET/NAME`. On Kubernetes, write it as an `s3://` or `gs://`
            URL. To choose the exact location, give a URL as `run_dir` instead.
    """

    bucket: Word | None
    head: Nodes
    learners: Nodes
    runners: Nodes


class Cloud(Pools):
    """The settings that AWS and GCP share.

    Attributes:
        ssh_cidr: The range of addresses that may use SSH. Give your public address, followed by `/32`.
        image: The machines' image: an AMI's id or SSM parameter on AWS, or the path of an image or a family on GCP. It
            needs pip and NVIDIA's driver, and on AWS also cloud-init and the user `ubuntu`.
        disk_gb: The size of each machine's disk.
        setup: Shell commands that every machine runs first, and again if its setup fails.
    """

    ssh_cidr: Annotated[str, AfterValidator(_narrow_range)] | None
    image: Word
    disk_gb: Count
    setup: list[str]


class AwsSettings(Cloud):
    """The settings of a launch on EC2.

    Attributes:
        region: The AWS region.
        vpc: The VPC, whose subnets must give public addresses. `null` is the region's default one.
    """

    target: Literal["aws"]
    region: Annotated[str, Field(pattern=r"^[a-z]{2}(-[a-z]+)+-\d$")]
    vpc: Word | None


class GcpSettings(Cloud):
    """The settings of a launch on Compute Engine.

    Attributes:
        project: The Google Cloud project.
        zone: The Compute Engine zone.
    """

    target: Literal["gcp"]
    project: Word | None
    zone: Annotated[str, Field(pattern=r"^[a-z]+-[a-z]+\d+-[a-z]$")]


class KubernetesSettings(Pools):
    """The settings of a launch through KubeRay.

    Attributes:
        image: The pods' container image.
        context: The kubectl context, which later commands use too. `null` is the current one.
        namespace: The job's namespace, which later commands use too.
        service_account: The pods' service account. It is created if it is absent, and kept afterwards.
        env_secret: A Secret of yours whose keys become the pods' variables, such as a bucket's credentials.
    """

    target: Literal["kubernetes"]
    image: Word | None
    context: str | None
    namespace: Word
    service_account: Word
    env_secret: Word | None


class SlurmSettings(Settings):
    """The settings of a Slurm job.

    Attributes:
        partition: The Slurm partition. `null` is the site's default.
        account: The Slurm account. `null` is the site's default.
        time_limit_min: The job's time limit in minutes. The job is requeued when it reaches that.
        save_s: How many seconds before the time limit the run is told to save. It may be at most half of the limit.
        options: Further options for sbatch, as in `'launch.options=["--qos=long"]'`.
        setup: Shell commands that run first, as in `'launch.setup=["module load cuda"]'`.
    """

    target: Literal["slurm"]
    nodes: Nodes
    partition: Word | None
    account: Word | None
    time_limit_min: Count
    save_s: Count
    options: list[Annotated[str, Field(pattern=r"^--[^\n]+$")]]
    setup: list[str]


SCHEMAS: dict[str, type[Settings]] = {
    "aws": AwsSettings,
    "gcp": GcpSettings,
    "kubernetes": KubernetesSettings,
    "slurm": SlurmSettings,
    "existing": Settings,
}


def parse_settings(values: Mapping[str, Any]) -> Settings:
    target = str(values.get("target"))
    if target not in SCHEMAS:
        raise ConfigError(f"unknown launch.target {target}.\n{suggest(target, SCHEMAS)}")
    # Keep references out of `parse`, which would read their variables. Those are needed only when the job starts.
    kept = {key: values[key] for key in KEPT_SETTINGS if key in values}
    settings = parse(SCHEMAS[target], {**values, **without_references(kept)}, "launch").model_copy(update=kept)
    for key, nodes in settings:
        if isinstance(nodes, Nodes) and nodes.max_nodes is not None and nodes.min_nodes > nodes.max_nodes:
            raise ConfigError(
                f"launch.{key}.min_nodes={nodes.min_nodes} is above launch.{key}.max_nodes={nodes.max_nodes}.\n"
                "Lower the first or raise the second."
            )
    for name in _SECRETS:
        if name in settings.env and not has_reference(settings.env[name]):
            raise ConfigError(
                f"launch.env.{name} is written into files, so it must not hold a secret.\n"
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

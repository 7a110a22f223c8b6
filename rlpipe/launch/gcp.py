"""Launches on Compute Engine. Each cluster gets its own network, since the default one opens SSH to the world."""

import functools
import importlib
import json
import time

from rlpipe.launch import shell
from rlpipe.launch.cloud import RayCloud
from rlpipe.launch.machines import gcp_disk_type
from rlpipe.launch.settings import GcpSettings
from rlpipe.launch.shell import Step
from rlpipe.spec.errors import ConfigError

_SUBNET = "10.80.0.0/16"
# All launches share these two IAM roles. We never delete them, because a deleted role's name cannot be reused for
# weeks. They grant nothing while they are bound to no account.
_ROLE, _DISABLER = "rlpipeHead", "rlpipeDisabler"
_DELETE_S = 30
_ACCOUNTS = "iam service-accounts"
_ROLES = ("head", "work")  # "worker" is shortened, since a service account's name is limited to 30 characters
_PERMISSIONS = (
    *(f"compute.instances.{verb}" for verb in ("create", "delete", "get", "list", "setLabels", "setMetadata")),
    "compute.instances.setServiceAccount",
    "compute.disks.create",
    "compute.images.useReadOnly",
    "compute.subnetworks.use",
    "compute.subnetworks.useExternalIp",
    "compute.zoneOperations.get",
)


class Gcp(RayCloud):
    settings: GcpSettings
    client_library = ("google-api-python-client", "googleapiclient")

    @property
    def _region(self) -> str:
        return self.settings.zone.rpartition("-")[0]

    def _account(self, role: str) -> str:
        return f"{self.plan.name}-{role}@{self.settings.project}.iam.gserviceaccount.com"

    def render_cluster(self) -> None:
        self.write_cluster_file(
            region=self._region,
            head_account=self._account("head"),
            worker_account=self._account("work"),
            disk_type=gcp_disk_type,
        )

    def check(self) -> None:
        shell.need("gcloud", "Install the Google Cloud CLI.")
        super().check()
        require, zone = self.shell.require, self.settings.zone
        require(
            self._gcloud("auth application-default print-access-token"), "Run gcloud auth application-default login."
        )
        require(
            self._gcloud(f"projects describe {self.settings.project}"),
            "Run gcloud auth login, and check launch.project.",
        )
        require(self._gcloud(f"storage buckets describe gs://{self.bucket}"), "Create the bucket, or name another.")
        for group in self.plan.groups:
            question = self._gcloud(f"compute machine-types describe {group.instance_type} --zone={zone} --format=json")
            found = json.loads(
                require(question, f"Name a type that {zone} offers in launch.{group.name}.instance_type.")
            )
            gpus = sum(kind["guestAcceleratorCount"] for kind in found.get("accelerators", []))
            self.check_machine(group, found["guestCpus"], gpus)
        parts = self.settings.image.split("/")  # projects/PROJECT/global/images/[family/]NAME
        if len(parts) not in (5, 6):
            raise ConfigError("launch.image is not an image's path.\nWrite projects/PROJECT/global/images/family/NAME.")
        verb = "describe-from-family" if len(parts) == 6 else "describe"
        require(["gcloud", "compute", "images", verb, parts[-1], f"--project={parts[1]}"], "Set launch.image.")

    def exists(self) -> bool:
        return bool(self.shell.ask(self._find("compute networks", self.plan.name)).strip())

    def up(self) -> list[Step]:
        name = self.plan.name
        options = {
            ("compute networks", name): "--subnet-mode=custom",
            ("compute networks subnets", name): f"--network={name} --range={_SUBNET}",
            ("compute firewall-rules", f"{name}-ssh"): (
                f"--network={name} --allow=tcp:22 --source-ranges={self.settings.ssh_cidr}"
            ),
            ("compute firewall-rules", f"{name}-inside"): f"--network={name} --allow=tcp,udp --source-ranges={_SUBNET}",
            ("iam roles", _ROLE): f"--permissions={','.join(_PERMISSIONS)}",
            ("iam roles", _DISABLER): "--permissions=iam.serviceAccounts.disable",
        }
        steps = [
            Step(self._on(kind, "create", item, more), unless=self._on(kind, "describe", item))
            for (kind, item), more in options.items()
        ]
        for role in _ROLES:
            known = self._on(_ACCOUNTS, "describe", self._account(role))
            steps.append(Step(self._on(_ACCOUNTS, "create", f"{name}-{role}"), unless=known))
        # Retry the bindings, since a new service account takes a moment to propagate.
        return [*steps, *(Step(words, tries=6) for words in self._bindings("add")), *super().up()]

    def down(self) -> list[Step]:
        name = self.plan.name
        # Retry, since deleting a machine that has just shut itself down is an error.
        steps = [Step(self._instances("ITS-MACHINES"), self._delete_instances, tries=3)]
        # Ignore failures here. A binding is absent if `up` failed early, and has no effect once its account is deleted.
        steps += [Step(words, functools.partial(self.shell.succeeds, words)) for words in self._bindings("remove")]
        for account in map(self._account, _ROLES):
            found = self._gcloud(f"{_ACCOUNTS} list --filter=email={account} --format=value(email)")
            steps.append(Step(self._on(_ACCOUNTS, "delete", account), only_if=found))
        for kind, item in (
            ("compute firewall-rules", f"{name}-ssh"),
            ("compute firewall-rules", f"{name}-inside"),
            ("compute networks subnets", name),
            ("compute networks", name),  # last, since `exists` looks for it
        ):
            steps.append(Step(self._on(kind, "delete", item), only_if=self._find(kind, item)))
        return [*steps, *super().down()]

    def head_is_up(self) -> bool:
        wanted = f"labels.ray-cluster-name~^{self.plan.name}$ AND labels.ray-node-type=head AND status=RUNNING"
        question = [*self._gcloud("compute instances list --format=value(name)"), f"--filter={wanted}"]
        return bool(self.shell.ask(question).strip())

    def end_from_within(self) -> None:
        """Uses the same client library as Ray's autoscaler, since the machine's image may not have gcloud."""
        discovery = importlib.import_module("googleapiclient.discovery")
        instances = discovery.build("compute", "v1", cache_discovery=False).instances()
        accounts = discovery.build("iam", "v1", cache_discovery=False).projects().serviceAccounts()
        place = {"project": self.settings.project, "zone": self.settings.zone}

        def machines(kind: str) -> list[str]:
            wanted = f"(labels.ray-cluster-name = {self.plan.name}) AND (labels.ray-node-type = {kind})"
            return [found["name"] for found in instances.list(**place, filter=wanted).execute().get("items", [])]

        while workers := machines("worker"):  # delete the head last, since only the head can retry
            for name in workers:
                instances.delete(**place, instance=name).execute()
            time.sleep(_DELETE_S)
        for name in machines("head"):
            instances.delete(**place, instance=name).execute()
        for role in reversed(_ROLES):
            accounts.disable(name=f"projects/{self.settings.project}/serviceAccounts/{self._account(role)}").execute()

    def _delete_instances(self) -> None:
        question = f"compute instances list --filter=labels.ray-cluster-name~^{self.plan.name}$ --format=value(name)"
        while names := self.shell.ask(self._gcloud(question)).split():  # the head may start a worker meanwhile
            self.shell.run(self._instances(" ".join(names)))

    def _instances(self, names: str) -> list[str]:
        return self._on("compute instances", "delete", names, f"--zone={self.settings.zone}")

    def _bindings(self, verb: str) -> list[list[str]]:
        project, bucket = self.settings.project, f"gs://{self.bucket}"
        grants = [
            ("head", "projects", project, f"projects/{project}/roles/{_ROLE}"),
            ("head", _ACCOUNTS, self._account("work"), "roles/iam.serviceAccountUser"),  # to start the workers
            *(("head", _ACCOUNTS, self._account(role), f"projects/{project}/roles/{_DISABLER}") for role in _ROLES),
            *((role, "storage buckets", bucket, "roles/storage.objectUser") for role in _ROLES),
            *(
                ("head", "storage buckets", f"gs://{url.split('/')[2]}", "roles/storage.objectViewer")
                for url in self.plan.reads
            ),
        ]
        return [
            self._gcloud(
                f"{kind} {verb}-iam-policy-binding {item} --member=serviceAccount:{self._account(who)} "
                f"--role={role} --condition=None"
            )
            for who, kind, item, role in grants
        ]

    def _find(self, kind: str, item: str) -> list[str]:
        """A command that lists the resource if it exists. Unlike `describe`, it fails only if the request fails."""
        return self._gcloud(f"{kind} list --filter=name~^{item}$ --format=value(name)")

    def _on(self, kind: str, verb: str, item: str, more: str = "") -> list[str]:
        region = f"--region={self._region}" if kind.endswith("subnets") else ""
        return self._gcloud(f"{kind} {verb} {item} {more} {region}")

    def _gcloud(self, words: str) -> list[str]:
        """A gcloud command. Splitting `words` is safe, because the settings that appear in it cannot contain spaces."""
        return ["gcloud", *words.split(), f"--project={self.settings.project}", "--quiet"]

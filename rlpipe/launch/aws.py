"""Launches on EC2.

A CloudFormation stack creates the firewall and the IAM roles, because those that Ray would create are too permissive.
"""

import contextlib
import re
from collections.abc import Iterator
from typing import Any

from rlpipe.launch.cloud import RayCloud
from rlpipe.launch.settings import AwsSettings
from rlpipe.launch.shell import Step
from rlpipe.spec.errors import ConfigError, RunError

_POLLING = {"Delay": 5, "MaxAttempts": 240}
_NOT_ENDED = ["pending", "running", "stopping", "stopped", "shutting-down"]
_OWNER = "aws-account"  # the file in the launch folder that records which AWS account launched the cluster


class Aws(RayCloud):
    files = (*RayCloud.files, "stack.yaml")
    settings: AwsSettings
    client_library = ("boto3", "boto3")

    def render_cluster(self) -> None:
        self.write_template("ray/aws-stack.yaml.j2", "stack.yaml", bucket=self.bucket, prefix=self.prefix)
        self.write_cluster_file()

    def check(self) -> None:
        super().check()
        self._account(ConfigError)
        with self._aws("s3", ConfigError, f"Create the bucket {self.bucket}, or name one that you can read.") as s3:
            s3.head_bucket(Bucket=self.bucket)
        for group in self.plan.groups:
            cure = f"Name a type that {self.settings.region} offers in launch.{group.name}.instance_type."
            with self._aws("ec2", ConfigError, cure) as ec2:
                (found,) = ec2.describe_instance_types(InstanceTypes=[group.instance_type])["InstanceTypes"]
            gpus = sum(kind["Count"] for kind in found.get("GpuInfo", {}).get("Gpus", []))
            self.check_machine(group, found["VCpuInfo"]["DefaultVCpus"], gpus)
        self._image()
        self._vpc()

    def exists(self) -> bool:
        if self._stack() is not None:
            return True
        # Credentials for another account would find no stack either. We must not mistake that for a cluster that is
        # down.
        if (path := self.folder / _OWNER).exists() and (owner := path.read_text()) != (ours := self._account()):
            raise RunError(
                f"{self.plan.name} was launched in AWS account {owner}, and these credentials are for {ours}."
            )
        return False

    def up(self) -> list[Step]:
        words = self._cli("cloudformation", "deploy", "--stack-name", self.plan.name)
        words += ["--template-file", str(self.folder / "stack.yaml"), "--capabilities", "CAPABILITY_NAMED_IAM"]
        words += ["--parameter-overrides", f"Vpc={self.settings.vpc or 'DEFAULT'}", f"Ssh={self.settings.ssh_cidr}"]
        return [Step(words, self._deploy), *super().up()]

    def down(self) -> list[Step]:
        return [
            Step(self._cli("ec2", "terminate-instances", "--instance-ids", "ITS-MACHINES"), self._terminate),
            Step(self._cli("cloudformation", "delete-stack", "--stack-name", self.plan.name), self._delete_stack),
            *super().down(),
        ]

    def head_is_up(self) -> bool:
        return bool(self._machines(["pending", "running"], "head"))

    def end_from_within(self) -> None:
        self._terminate("worker")
        heads = self._machines(_NOT_ENDED, "head")
        with self._aws("ec2") as ec2, self._aws("iam") as iam:
            ec2.terminate_instances(InstanceIds=heads)
            for role in ("worker", "head"):
                iam.delete_role_policy(RoleName=f"{self.plan.name}-{role}", PolicyName="rlpipe")

    def _account(self, kind: type[Exception] = RunError) -> str:
        with self._aws("sts", kind, "Set up credentials, such as with `aws configure` or AWS_PROFILE.") as sts:
            return sts.get_caller_identity()["Account"]

    def _deploy(self) -> None:
        (self.folder / _OWNER).write_text(self._account())
        with self._aws("cloudformation") as stacks:
            if not self.exists():
                stacks.create_stack(
                    StackName=self.plan.name,
                    TemplateBody=(self.folder / "stack.yaml").read_text(encoding="utf-8"),
                    Parameters=[
                        {"ParameterKey": "Vpc", "ParameterValue": self._vpc()},
                        {"ParameterKey": "Ssh", "ParameterValue": self.settings.ssh_cidr},
                    ],
                    Capabilities=["CAPABILITY_NAMED_IAM"],
                )
            with contextlib.suppress(_waiter_error()):
                stacks.get_waiter("stack_create_complete").wait(StackName=self.plan.name, WaiterConfig=_POLLING)
            if (stack := self._stack() or {}).get("StackStatus") != "CREATE_COMPLETE":
                events = stacks.describe_stack_events(StackName=self.plan.name)["StackEvents"]
                faults = [e.get("ResourceStatusReason") for e in events if e["ResourceStatus"] == "CREATE_FAILED"]
                raise RunError(f"the stack {self.plan.name} failed: {faults[-1] if faults else stack['StackStatus']}")
        (group_id,) = (output["OutputValue"] for output in stack["Outputs"])
        text = self.cluster_file.read_text(encoding="utf-8")
        text = re.sub(r"(SecurityGroupIds: ).*", rf"\1[{group_id}]", text)
        # Pin the image, so that all nodes use the same one even if a newer one is published during the run.
        text = re.sub(r"(ImageId: )resolve:.*", rf"\1{self._image()}", text)
        self.cluster_file.write_text(text, encoding="utf-8")

    def _machines(self, states: list[str], kind: str | None = None) -> list[str]:
        filters = [
            {"Name": "tag:ray-cluster-name", "Values": [self.plan.name]},
            {"Name": "instance-state-name", "Values": states},
            *([{"Name": "tag:ray-node-type", "Values": [kind]}] if kind else []),
        ]
        with self._aws("ec2") as ec2:
            pages = ec2.get_paginator("describe_instances").paginate(Filters=filters)
            return list(pages.search("Reservations[].Instances[].InstanceId"))

    def _terminate(self, kind: str | None = None) -> None:
        with self._aws("ec2") as ec2:
            # Repeat, since the head may start a worker while it shuts down.
            while ids := self._machines(_NOT_ENDED, kind):
                ec2.terminate_instances(InstanceIds=ids)
                ec2.get_waiter("instance_terminated").wait(InstanceIds=ids, WaiterConfig=_POLLING)

    def _delete_stack(self) -> None:
        with self._aws("cloudformation") as stacks:
            stacks.delete_stack(StackName=self.plan.name)
            stacks.get_waiter("stack_delete_complete").wait(StackName=self.plan.name, WaiterConfig=_POLLING)

    def _stack(self) -> dict[str, Any] | None:
        with self._aws("cloudformation") as stacks:
            try:
                return stacks.describe_stacks(StackName=self.plan.name)["Stacks"][0]
            except stacks.exceptions.ClientError as error:
                if "does not exist" in str(error):
                    return None
                raise

    def _image(self) -> str:
        image, cure = self.settings.image, "Set launch.image to an AMI's id, or to an SSM parameter that holds one."
        if image.startswith("/"):
            with self._aws("ssm", ConfigError, cure) as ssm:
                return ssm.get_parameter(Name=image)["Parameter"]["Value"]
        with self._aws("ec2", ConfigError, cure) as ec2:
            if not ec2.describe_images(ImageIds=[image])["Images"]:
                raise ConfigError(f"{self.settings.region} has no image {image}.\n{cure}")
        return image

    def _vpc(self) -> str:
        vpc, cure = self.settings.vpc, "Set launch.vpc to a VPC whose subnets give public addresses."
        wanted = {"Name": "vpc-id", "Values": [vpc]} if vpc else {"Name": "is-default", "Values": ["true"]}
        with self._aws("ec2", ConfigError, cure) as ec2:
            if not (found := ec2.describe_vpcs(Filters=[wanted])["Vpcs"]):
                raise ConfigError(f"{self.settings.region} has no {f'VPC {vpc}' if vpc else 'default VPC'}.\n{cure}")
        return found[0]["VpcId"]

    def _cli(self, *words: str) -> list[str]:
        return ["aws", "--region", self.settings.region, *words]

    @contextlib.contextmanager
    def _aws(self, service: str, kind: type[Exception] = RunError, cure: str = "") -> Iterator[Any]:
        import boto3
        from botocore.exceptions import BotoCoreError, ClientError

        try:
            # Use a new session, since the default one caches old keys.
            yield boto3.Session().client(service, region_name=self.settings.region)
        except (BotoCoreError, ClientError) as error:
            raise kind(f"AWS: {' '.join(str(error).split())}\n{cure}".strip()) from error


def _waiter_error() -> type[Exception]:
    from botocore.exceptions import WaiterError

    return WaiterError

"""Launches a KubeRay RayJob. The container image holds rlpipe, and a ConfigMap holds the user's code."""

import base64
import json
import re
import shutil
import tempfile
from pathlib import Path
from typing import Any

from rlpipe.launch import payload, shell
from rlpipe.launch.plan import Plan
from rlpipe.launch.settings import KubernetesSettings
from rlpipe.launch.shell import Step
from rlpipe.launch.target import ENTRY, JOB_FILE, State, Target, read_template, versions
from rlpipe.spec.errors import ConfigError, RunError

_MOST_ZIP_BYTES = 1_000_000  # a ConfigMap holds 1 MiB
_MOUNT = "/rlpipe"


class Kubernetes(Target):
    files = ("rayjob.yaml", "code.yaml", JOB_FILE, "image")
    settings: KubernetesSettings
    starts_afresh = True  # KubeRay does not rerun a RayJob that has ended
    sends_wandb_login = True

    def __init__(self, plan: Plan, folder: Path) -> None:
        super().__init__(plan, folder)
        self._read_until = ""  # the timestamp of the last line that `new_output` returned

    def render(self) -> None:
        self.write_job(self.folder)
        with tempfile.TemporaryDirectory(prefix="rlpipe-") as scratch:
            code = Path(scratch, "code")
            self.left_out = payload.copy_code(self.plan, code, self.settings.exclude, self.folder)
            archive = Path(shutil.make_archive(str(code), "zip", code)).read_bytes()
            if len(archive) > _MOST_ZIP_BYTES:
                files = [path.relative_to(code) for path in code.rglob("*") if path.is_file()]
                raise payload.too_large(self.plan, code, files, "the 1 MB, zipped, that a ConfigMap takes")
        job = (self.folder / JOB_FILE).read_text(encoding="utf-8")
        encoded = base64.b64encode(archive).decode()
        self.write_template("kubernetes/code.yaml.j2", "code.yaml", job_file=JOB_FILE, job=job, code=encoded)
        self.write_template(
            "kubernetes/rayjob.yaml.j2",
            "rayjob.yaml",
            entrypoint=" ".join(["python", *ENTRY, f"{_MOUNT}/{JOB_FILE}", f"{_MOUNT}/code.zip"]),
            mount=_MOUNT,
            secrets=[*filter(None, [self.settings.env_secret]), *[f"{self.plan.name}-env"] * bool(self.private_env)],
            # Kubernetes reads $(NAME) in a value as a reference, and $$ as $.
            env={name: value.replace("$", "$$") for name, value in self.job_env().items()},
        )
        payload.write_package(self.folder / "image", self.settings.pip)
        dockerfile = read_template("docker/Dockerfile").replace("PYTHON=3.11\n", f"PYTHON={versions()['python']}\n")
        (self.folder / "image" / "Dockerfile").write_text(dockerfile, encoding="utf-8")

    def check(self) -> None:
        shell.need("kubectl", "Install it, and point it at your cluster.")
        if self.settings.context is None:  # save the current context, so that later commands reach the same cluster
            current = self.shell.require(["kubectl", "config", "current-context"], "Point kubectl at your cluster.")
            self.settings = self.settings.model_copy(update={"context": current.strip()})
            self.plan = self.plan.model_copy(update={"settings": self.settings.model_dump()})
        if not self.shell.require(self._kubectl("api-resources", "--api-group=ray.io", "-o=name"), "Check your login."):
            raise ConfigError("the cluster has no RayJob resource.\nInstall the KubeRay operator, 1.6 or newer.")
        if self.settings.env_secret:
            self.shell.require(self._kubectl("get", "secret", self.settings.env_secret), "Check launch.env_secret.")

    def check_files(self) -> None:
        cure = "Check launch.namespace, your permissions there, and that KubeRay is 1.6 or newer."
        self.shell.require([*self._apply("code.yaml", "rayjob.yaml"), "--dry-run=server"], cure)

    def exists(self) -> bool:
        found = self._kubectl("get", "rayjob,configmap", self.plan.name, "--ignore-not-found", "-o=name")
        return bool(self.shell.ask(found).strip())

    def up(self) -> list[Step]:
        account = ("serviceaccount", self.settings.service_account)
        steps = [Step(self._kubectl("create", *account), unless=self._kubectl("get", *account))]
        steps.append(Step(self._apply("code.yaml")))
        if self.wandb_login:
            steps.append(Step(self._apply("-"), self._send_wandb_key))
        if self.private_env:
            steps.append(Step(self._apply("-"), lambda: self._send_secret("env", self.private_values())))
        return [*steps, Step(self._apply("rayjob.yaml"))]

    def down(self) -> list[Step]:
        ours = f"--selector=app.kubernetes.io/name=rlpipe,app.kubernetes.io/instance={self.plan.name}"
        return [Step(self._kubectl("delete", "rayjob,secret,configmap", ours, "--timeout=10m"))]

    def state(self) -> State:
        try:
            status = self._status()
        except RunError as error:
            return State("unknown", str(error))
        if status is None:
            return State("absent")
        stage, job = status.get("jobDeploymentStatus", ""), status.get("jobStatus")
        if stage == "Failed" and status.get("reason") == "JobStatusCheckTimeoutExceeded":
            return State("lost", "the head was away for too long")  # KubeRay does not retry this
        if stage in ("Failed", "ValidationFailed") or (stage == "Complete" and job == "FAILED"):
            return State("failed", status.get("message", "").partition("\n")[0])
        if stage == "Complete":
            return State("finished" if job == "SUCCEEDED" else "stopped")
        return State("running") if stage == "Running" else State("pending", stage.lower() or "waiting for the operator")

    def log(self) -> str:
        return self._logs()

    def new_output(self, ended: bool) -> str:
        since = [f"--since-time={self._read_until}"] if self._read_until else []
        # The server rounds `--since-time` down to a second, so we drop repeated lines. The timestamps have a fixed
        # width, so they can be compared as text.
        lines = re.findall(r"^(\d{4}-\S+) (.*)$", self._logs("--timestamps", *since), re.MULTILINE)
        new = [(stamp, text) for stamp, text in lines if stamp > self._read_until]
        self._read_until = max((stamp for stamp, _ in new), default=self._read_until)
        return "".join(f"{text}\n" for _, text in new)

    def stop(self) -> None:
        status = self._status() or {}
        head = f"--selector=ray.io/cluster={status.get('rayClusterName')},ray.io/node-type=head"
        if status.get("jobStatus") != "RUNNING":
            raise RunError("the job has not started.")
        for pod in self.shell.ask(self._kubectl("get", "pods", head, "-o=name")).split():
            stop = ["ray", "job", "stop", "--no-wait", status["jobId"]]
            self.shell.ask(self._kubectl("exec", pod, "--container=ray", "--", *stop))

    def _logs(self, *options: str) -> str:
        return self.shell.ask(self._kubectl("logs", f"job/{self.plan.name}", "--pod-running-timeout=1s", *options))

    def _status(self) -> dict[str, Any] | None:
        found = self.shell.ask(self._kubectl("get", "rayjob", self.plan.name, "--ignore-not-found", "-o=json"))
        return json.loads(found).get("status", {}) if found.strip() else None

    def _send_wandb_key(self) -> None:
        assert self.wandb_login
        # Send the server's URL with its key, since the login may have changed after the RayJob was written.
        self._send_secret("wandb", {"key": self.wandb_login.key, "url": self.wandb_login.base_url})

    def _send_secret(self, suffix: str, values: dict[str, Any]) -> None:
        labels = {"app.kubernetes.io/name": "rlpipe", "app.kubernetes.io/instance": self.plan.name}
        metadata = {"name": f"{self.plan.name}-{suffix}", "labels": labels}
        secret = {"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "stringData": values}
        self.shell.ask(self._apply("-"), json.dumps(secret))

    def _apply(self, *names: str) -> list[str]:
        # Apply on the server side. A client-side apply copies each object into an annotation, even a secret or large
        # one.
        paths = [name if name == "-" else str(self.folder / name) for name in names]
        return self._kubectl("apply", "--server-side", *(word for path in paths for word in ("-f", path)))

    def _kubectl(self, *words: str) -> list[str]:
        context = [f"--context={self.settings.context}"] if self.settings.context else []
        return ["kubectl", *context, f"--namespace={self.settings.namespace}", *words]

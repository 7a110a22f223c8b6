"""What AWS and GCP share: Ray's cluster launcher brings the machines up, and an SSH tunnel reaches the Jobs API."""

import contextlib
import importlib.util
import secrets
import socket
import subprocess
import sysconfig
import tempfile
import time
from pathlib import Path
from typing import ClassVar
from urllib.parse import urlsplit

from rlpipe.core.errors import ConfigError, RunError
from rlpipe.launch import payload, shell
from rlpipe.launch.jobs import RayJobs
from rlpipe.launch.plan import Plan
from rlpipe.launch.settings import Cloud
from rlpipe.launch.shell import Step
from rlpipe.launch.sizing import Group
from rlpipe.launch.target import State

_TUNNEL_S = 90


class RayCloud(RayJobs):
    files: tuple[str, ...] = ("code", "package", "cluster.yaml")
    settings: Cloud
    sends_wandb_login = True
    client_library: ClassVar[tuple[str, str]]  # its package and its module; the head's autoscaler needs it too

    def __init__(self, plan: Plan, folder: Path) -> None:
        super().__init__(plan, folder)
        self.cluster_file = folder / "cluster.yaml"
        self.bucket, _, self.prefix = plan.run_dir.partition("://")[2].rstrip("/").partition("/")
        self._token_file = folder / "token"
        self._tunnel: subprocess.Popen[bytes] | None = None
        self._port = 0
        # Each cluster has a token of its own, which `ray up` copies to the nodes.
        self.env.pop("RAY_AUTH_TOKEN", None)
        self.env |= {"RAY_AUTH_TOKEN_PATH": str(self._token_file), "RAY_USAGE_STATS_ENABLED": "0"}
        # A proxy would get the token, and could not reach the tunnel.
        direct = self.env.get("no_proxy") or self.env.get("NO_PROXY")
        self.env["no_proxy"] = direct if direct == "*" else ",".join(filter(None, [direct, "127.0.0.1"]))

    def render(self) -> None:
        super().render()
        payload.write_package(self.folder / "package", [self.client_library[0], *self.settings.pip])

    def render_cluster(self, **values: object) -> None:
        package = str(self.folder / "package")
        self.write_template(f"ray/{self.settings.target}.yaml.j2", self.cluster_file.name, package=package, **values)

    def check(self) -> None:
        if importlib.util.find_spec(self.client_library[1]) is None:
            extra = self.settings.target
            raise ConfigError(f"cluster={extra} needs {self.client_library[0]}.\nInstall rlpipe[{extra}].")
        for tool in ("ssh", "rsync"):
            shell.need(tool, "Ray's cluster launcher reaches the machines with ssh and rsync; install both.")

    def check_machine(self, group: Group, cpus: int, gpus: int) -> None:
        if group.cpus > cpus or group.gpus > gpus:
            raise ConfigError(
                f"{group.instance_type} has {cpus} CPUs and {gpus} GPUs, not {group.cpus} and {group.gpus}.\n"
                f"Correct launch.{group.name}.cpus and launch.{group.name}.gpus."
            )

    def up(self) -> list[Step]:
        up = self._ray("up", "--yes", "--no-config-cache", "--disable-usage-stats")
        steps = [Step(up, lambda: self._with_token(up))]
        if self.wandb_login:
            steps.append(Step(self._ray("rsync-up", "NETRC", "~/.netrc"), self._send_wandb_key))
        return [*steps, Step(self._ray("dashboard", "--port", "TUNNEL"), self._await_api, tries=3), *super().up()]

    def ray_down(self) -> Step:
        words = self._ray("down", "--yes")

        def take_down() -> None:
            self.close()
            with contextlib.suppress(RunError, OSError):  # the next step removes whatever this leaves
                self._with_token(words)

        return Step(words, take_down)

    def job_env(self) -> dict[str, str]:
        return super().job_env() | ({"WANDB_BASE_URL": self.wandb_login.base_url} if self.wandb_login else {})

    def state(self) -> State:
        try:
            return super().state() if self._tunnel or self.exists() else State("absent")
        except RunError as error:
            return State("unknown", str(error))

    def connect(self) -> tuple[str, dict[str, str]]:
        if self._tunnel is None or self._tunnel.poll() is not None:
            self._open_tunnel()
        return f"http://127.0.0.1:{self._port}", {"Authorization": f"Bearer {self._token_file.read_text()}"}

    def close(self) -> None:
        super().close()
        self._close_tunnel()

    def _close_tunnel(self) -> None:
        if self._tunnel:
            shell.end(self._tunnel)
            self._tunnel = None

    def _ray(self, command: str, *words: str) -> list[str]:
        return [str(Path(sysconfig.get_path("scripts"), "ray")), command, str(self.cluster_file), *words]

    def _with_token(self, words: list[str]) -> None:
        if not self._token_file.exists():
            self._token_file.touch(0o600)
            self._token_file.write_text(secrets.token_hex(32))
        self.shell.run(words)

    def _send_wandb_key(self) -> None:
        """Through SSH to the head alone, where the trial runs. Ray would show a job's variables in its logs."""
        login = self.wandb_login
        assert login
        with tempfile.NamedTemporaryFile("w", prefix="rlpipe-") as netrc:
            netrc.write(f"machine {urlsplit(login.base_url).netloc}\n  login user\n  password {login.key}\n")
            netrc.flush()
            self.shell.run(self._ray("rsync-up", netrc.name, "~/.netrc"))

    def _await_api(self) -> None:
        with self._client() as client:
            client.list_jobs()

    def _open_tunnel(self) -> None:
        with socket.create_server(("127.0.0.1", 0)) as free:
            self._port = free.getsockname()[1]
        self._tunnel = self.shell.start(self._ray("dashboard", "--port", str(self._port)))
        deadline = time.monotonic() + _TUNNEL_S
        while self._tunnel.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", self._port), 1):
                return
            time.sleep(0.5)
        self._close_tunnel()
        raise RunError(f"no SSH connection to the head; is this machine in launch.ssh_cidr? See {self.shell.log}")

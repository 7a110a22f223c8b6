"""What AWS and GCP share: Ray's cluster launcher starts the machines, and an SSH tunnel reaches the Jobs API.

The head node also reports through the bucket, so the launcher can follow and stop the job without SSH.
"""

import contextlib
import importlib.util
import secrets
import shlex
import shutil
import socket
import subprocess
import sysconfig
import tempfile
import time
from abc import abstractmethod
from pathlib import Path
from typing import ClassVar
from urllib.parse import urlsplit

import yaml

from rlpipe.launch import entry, payload, shell, variables
from rlpipe.launch.bulletin import Bulletin, Report
from rlpipe.launch.jobs import RayJobs
from rlpipe.launch.plan import Plan
from rlpipe.launch.settings import Cloud
from rlpipe.launch.shell import Step
from rlpipe.launch.sizing import Group
from rlpipe.launch.target import SAVE_S, State
from rlpipe.spec.errors import ConfigError, RunError

HEAD_OUTPUTS = "~/rlpipe/outputs"  # where the job works on its run folder, and the warden finds it
_ORDERS = "~/rlpipe/orders"  # the head's folder with the plan, the job's id and any secret setup commands
_PUBLIC_KEY = "THE-PUBLIC-KEY"  # a placeholder in cluster.yaml, since each start makes a new key
# Every machine runs this at boot. After 90 minutes, it powers the machine off as soon as neither Ray nor the warden is
# running. That ends a machine whose setup was interrupted, and a worker that has lost its head node.
_POWER_OFF = (
    "systemd-run --no-block sh -c 'sleep 5400; "
    "while pgrep -x raylet || pgrep -f rlpipe.launch.[w]arden; do sleep 300; done >/dev/null; poweroff'"
)
_TUNNEL_S, _NEXT_TUNNEL_S = 90, 300
_FIRST_REPORT_S = 90
_STORE_S = SAVE_S + 300
_POLL_S = 2
_NO_SSH = "no SSH connection to the head; is this machine in launch.ssh_cidr?"
_UP = ("up", "--yes", "--no-config-cache", "--disable-usage-stats")


class RayCloud(RayJobs):
    files: tuple[str, ...] = ("code", "package", "cluster.yaml")
    settings: Cloud
    sends_wandb_login = True
    starts_afresh = True  # a head node shuts itself down after its one job, so it cannot be reused
    client_library: ClassVar[tuple[str, str]]  # (package, module); the head's autoscaler needs this library too

    def __init__(self, plan: Plan, folder: Path) -> None:
        super().__init__(plan, folder)
        self.cluster_file = folder / "cluster.yaml"
        self.bucket, _, self.prefix = plan.run_dir.partition("://")[2].rstrip("/").partition("/")
        self._token_file = folder / "token"
        self._key_file = folder / "ssh-key"
        self._tunnel: subprocess.Popen[bytes] | None = None
        self._port, self._next_tunnel_at = 0, 0.0
        self._ordered_id = ""  # the id of the job that the newest head node expects
        self._bulletins: dict[str, Bulletin] = {}
        # Each cluster has a token of its own, which `ray up` copies to the nodes.
        self.env.pop("RAY_AUTH_TOKEN", None)
        self.env |= {"RAY_AUTH_TOKEN_PATH": str(self._token_file), "RAY_USAGE_STATS_ENABLED": "0"}
        # Bypass any proxy for the tunnel. A proxy would see the token, and could not reach the tunnel anyway.
        direct = self.env.get("no_proxy") or self.env.get("NO_PROXY")
        self.env["no_proxy"] = direct if direct == "*" else ",".join(filter(None, [direct, "127.0.0.1"]))

    @abstractmethod
    def render_cluster(self) -> None:
        """Write the provider's files."""

    @abstractmethod
    def head_is_up(self) -> bool: ...

    @abstractmethod
    def end_from_within(self) -> None:
        """Called on the head node: terminate all machines, and revoke the permissions of the cluster's identities."""

    def render(self) -> None:
        super().render()
        self._render_machines()

    def write_cluster_file(self, **values: object) -> None:
        self.write_template(
            f"ray/{self.settings.target}.yaml.j2",
            self.cluster_file.name,
            package=str(self.folder / "package"),
            orders=_ORDERS,
            private_key=str(self._key_file),
            public_key=_PUBLIC_KEY,
            power_off=_POWER_OFF,
            setup=self.setup_commands()[0],
            private_setup=bool(self._private_setup()),
            private_packages=list(self._private_packages()),
            **values,
        )

    def check_files(self) -> None:
        if _ORDERS not in self.cluster_file.read_text(encoding="utf-8"):  # without a warden, it would never shut down
            shell.say(f"{self.cluster_file} lacks the warden that shuts the cluster down, so it is being rewritten")
            shutil.rmtree(self.folder / "package")
            self._render_machines()

    def check(self) -> None:
        if importlib.util.find_spec(self.client_library[1]) is None:
            extra = self.settings.target
            raise ConfigError(f"cluster={extra} needs {self.client_library[0]}.\nInstall rlpipe[{extra}].")
        for tool in ("ssh", "ssh-keygen", "rsync"):
            shell.need(tool, "Ray's cluster launcher reaches the machines with ssh and rsync; install both.")

    def check_machine(self, group: Group, cpus: int, gpus: int) -> None:
        if group.cpus > cpus or group.gpus > gpus:
            raise ConfigError(
                f"{group.instance_type} has {cpus} CPUs and {gpus} GPUs, not {group.cpus} and {group.gpus}.\n"
                f"Correct launch.{group.name}.cpus and launch.{group.name}.gpus."
            )

    def up(self) -> list[Step]:
        keygen = ["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-C", "ubuntu", "-f", str(self._key_file)]
        steps = [Step(keygen, lambda: self._make_credentials(keygen)), Step(self._ray(*_UP), self._ray_up)]
        if self.wandb_login:
            steps.append(Step(self._ray("rsync-up", "NETRC", "~/.netrc"), self._send_wandb_key))
        return [*steps, Step(self._ray("dashboard", "--port", "TUNNEL"), self._await_head, tries=3), *super().up()]

    def down(self) -> list[Step]:
        files = [self._token_file, self._key_file, self._key_file.with_suffix(".pub")]
        return [Step(["rm", "-f", *map(str, files)], self._drop_credentials)]

    def job_env(self) -> dict[str, str]:
        server = {"WANDB_BASE_URL": self.wandb_login.base_url} if self.wandb_login else {}
        return super().job_env() | server | {entry.OUTPUTS: HEAD_OUTPUTS}

    def state(self) -> State:
        if self._tunnel and (state := super().state()).phase != "unknown":
            return state
        self._close_tunnel()
        try:
            return self._state_from_afar() if self.job_id and self.exists() else State("absent")
        except RunError as error:
            return State("unknown", str(error))

    def log(self) -> str:
        if not self._tunnel and (report := self._report()) and not report.state.live:
            return self._bulletin().log()
        return super().log()

    def new_output(self, ended: bool) -> str:
        return super().new_output(ended) if self._tunnel or ended else ""

    def stop(self) -> None:
        super().stop() if self._tunnel else self._bulletin().ask_to_stop()

    def await_results(self) -> None:
        deadline, has_asked = time.monotonic() + _STORE_S, False
        while self.job_id and self.head_is_up() and (report := self._report()) and report.state.live:
            if report.is_stale and super().state().phase == "unknown":
                return  # the head is frozen, so no results will come
            if time.monotonic() > deadline:
                raise RunError(f"the head has not yet stored the results in {self.plan.run_dir}.")
            if not has_asked:
                shell.say("waiting for the head to store the results")
                self._bulletin().ask_to_stop()
                has_asked = True
            time.sleep(_POLL_S)

    def describe_cluster(self) -> str:
        return "up" if self.head_is_up() else "its head has ended; the firewall and the roles are left"

    def connect(self) -> tuple[str, dict[str, str]]:
        if self._tunnel is None or self._tunnel.poll() is not None:
            self._open_tunnel()
        try:
            return f"http://127.0.0.1:{self._port}", {"Authorization": f"Bearer {self._token_file.read_text()}"}
        except OSError as error:  # `down` has removed it
            raise RunError(f"cannot read the cluster's token: {error}") from error

    def close(self) -> None:
        super().close()
        self._close_tunnel()

    def _close_tunnel(self) -> None:
        if self._tunnel:
            shell.end(self._tunnel)
            self._tunnel = None

    def _render_machines(self) -> None:
        public = [wanted for wanted in self.settings.pip if not variables.has_reference(wanted)]
        payload.write_package(self.folder / "package", [self.client_library[0], *public])
        self.render_cluster()

    def _private_packages(self) -> dict[str, str]:
        private = filter(variables.has_reference, self.settings.pip)
        return {f"RLPIPE_PIP_{index}": wanted for index, wanted in enumerate(private)}

    def _private_setup(self) -> dict[str, str]:
        return self.setup_commands()[1] | self._private_packages()

    def _state_from_afar(self) -> State:
        try:
            report = self._report()
        except RunError:
            return super().state()
        if report and not report.state.live:
            return report.state
        if not self.head_is_up():
            return State("lost", "the head has gone")
        state = super().state() if time.monotonic() >= self._next_tunnel_at else State("unknown", _NO_SSH)
        if state.phase != "unknown" or report is None:
            return state
        self._close_tunnel()
        if report.is_stale:
            return State("lost", "the head neither answers nor reports")
        return State(report.state.phase, f"as the head reports through the bucket; {_NO_SSH}")

    def _bulletin(self, job_id: str = "") -> Bulletin:
        job_id = job_id or self.job_id
        return self._bulletins.setdefault(job_id, Bulletin(self.plan.run_dir, job_id))

    def _report(self) -> Report | None:
        return self._bulletin().report() if self.job_id else None

    def _next_id(self) -> str:
        return self._ordered_id

    def _ray(self, command: str, *words: str, file: Path | None = None) -> list[str]:
        return [str(Path(sysconfig.get_path("scripts"), "ray")), command, str(file or self.cluster_file), *words]

    def _make_credentials(self, keygen: list[str]) -> None:
        """Create the cluster's token and SSH key. `down` removes them, so no two clusters share credentials."""
        self._id_file.unlink(missing_ok=True)
        if not self._token_file.exists():
            self._token_file.touch(0o600)
            self._token_file.write_text(secrets.token_hex(32))
        if not self._key_file.exists():
            self.shell.run(keygen)

    def _drop_credentials(self) -> None:
        self.close()
        for path in (self._token_file, self._key_file, self._key_file.with_suffix(".pub")):
            path.unlink(missing_ok=True)

    def _ray_up(self) -> None:
        """Run `ray up` on a temporary copy of the cluster file.

        The copy adds the values that are specific to this start, and the secrets that must not be saved in the launch
        folder.
        """
        self._ordered_id = super()._next_id()
        public_key = self._key_file.with_suffix(".pub").read_text().strip()
        config = yaml.safe_load(self.cluster_file.read_text(encoding="utf-8").replace(_PUBLIC_KEY, public_key))
        with tempfile.TemporaryDirectory(prefix="rlpipe-") as scratch:
            (orders := Path(scratch, "orders")).mkdir(0o700)
            self.plan.save(orders)
            (orders / self._id_file.name).write_text(self._ordered_id)
            lines = [f"{name}={shlex.quote(variables.expand(text))}\n" for name, text in self._private_setup().items()]
            (orders / "setup.sh").write_text("".join(lines), encoding="utf-8")
            config["file_mounts"][_ORDERS] = str(orders)
            (copy := Path(scratch, self.cluster_file.name)).write_text(yaml.safe_dump(config), encoding="utf-8")
            self.shell.run(self._ray(*_UP, file=copy))

    def _send_wandb_key(self) -> None:
        """Copy the API key over SSH to the head node, where the trial runs.

        We do not pass it as a job's variable, because Ray shows those in its logs.
        """
        login = self.wandb_login
        assert login
        with tempfile.NamedTemporaryFile("w", prefix="rlpipe-") as netrc:
            netrc.write(f"machine {urlsplit(login.base_url).netloc}\n  login user\n  password {login.key}\n")
            netrc.flush()
            self.shell.run(self._ray("rsync-up", netrc.name, "~/.netrc"))

    def _await_head(self) -> None:
        """Wait until the head node answers and has written to the bucket.

        A job must not start on a head that could not store its results or shut itself down.
        """
        with self._client() as client:
            client.list_jobs()
        deadline = time.monotonic() + _FIRST_REPORT_S
        while self._bulletin(self._ordered_id).report() is None:
            if time.monotonic() > deadline:
                raise RunError(f"the head has written nothing to {self.plan.run_dir}.\nCheck the bucket's policy.")
            time.sleep(_POLL_S)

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
        self._next_tunnel_at = time.monotonic() + _NEXT_TUNNEL_S
        raise RunError(f"{_NO_SSH} See {self.shell.log}")

"""Launches through an sbatch script. The nodes share this machine's files, so they use its Python and code directly."""

import sys
import sysconfig
from pathlib import Path

from rlpipe.launch import shell, variables
from rlpipe.launch.plan import Plan
from rlpipe.launch.settings import SlurmSettings
from rlpipe.launch.shell import Step
from rlpipe.launch.target import ENTRY, JOB_FILE, State, Target
from rlpipe.spec.errors import RunError

_OURS = ("JOB_NAME", "TIMELIMIT", "GRES", "SIGNAL", "NO_REQUEUE", "OPEN_MODE", "OUTPUT", "EXPORT")


class Slurm(Target):
    files = ("job.sbatch", JOB_FILE)
    settings: SlurmSettings

    def __init__(self, plan: Plan, folder: Path) -> None:
        super().__init__(plan, folder)
        self._script, self._log_file = folder / "job.sbatch", folder / "job.log"
        self._id_file, self._status_file = folder / "job-id", folder / "exit-status"
        self._read_until = 0  # bytes
        # Drop Slurm's environment variables, since they override the script's options and filter what squeue lists.
        given = {"PARTITION": self.settings.partition, "ACCOUNT": self.settings.account}
        ours = {f"SBATCH_{name}" for name in (*_OURS, *filter(given.get, given))}
        for name in [name for name in self.env if name in ours or name.startswith(("SQUEUE_", "SCANCEL_"))]:
            del self.env[name]

    @property
    def restarts(self) -> int:
        return 0  # the script requeues itself, and we must not restart a job that someone cancelled, which looks lost

    def render(self) -> None:
        self.write_job(self.folder)
        self.write_template(
            "slurm/job.sbatch.j2",
            self._script.name,
            python=sys.executable,
            ray=str(Path(sysconfig.get_path("scripts"), "ray")),
            entry=[*ENTRY, str(self.folder / JOB_FILE)],
            log=str(self._log_file).replace("%", "%%").replace('"', '\\"'),
            env={"PYTHONUNBUFFERED": "1"} | self.public_env,
            private=list(self.private_env),
            setup=self.setup_commands()[0],
            status_file=str(self._status_file),
        )

    def check(self) -> None:
        for tool in ("sbatch", "squeue", "scancel"):
            shell.need(tool, "Run this command on the cluster's login node.")

    def check_files(self) -> None:
        cure = "Check launch.partition, launch.account, launch.time_limit_min and the sizes in launch.nodes."
        self.shell.require(["sbatch", "--test-only", str(self._script)], cure)

    def exists(self) -> bool:
        return self._queued() is not None

    def up(self) -> list[Step]:
        words = ["sbatch", "--parsable", str(self._script)]

        def submit() -> None:
            self._status_file.unlink(missing_ok=True)
            # sbatch passes its own environment variables on to the job.
            values = {name: variables.expand(text) for name, text in self.setup_commands()[1].items()}
            values |= {f"RLPIPE_ENV_{name}": value for name, value in self.private_values().items()}
            answer = shell.Shell(self.shell.log, self.env | values).ask(words)
            self._id_file.write_text(answer.strip().partition(";")[0])

        return [Step(words, submit)]

    def down(self) -> list[Step]:
        return [Step(["scancel", self._id() or "JOB"])]

    def state(self) -> State:
        if not self._id():
            return State("absent")
        try:
            queued = self._queued()
        except RunError as error:
            return State("unknown", str(error))
        if queued:
            stage, reason = queued
            return State("running") if stage in ("RUNNING", "COMPLETING") else State("pending", reason)
        # Listing the folder refreshes the NFS cache, which may still say that the file is absent.
        written = self._status_file.read_text().strip() if self._status_file in self.folder.glob("*") else ""
        if not written.isdigit():
            return State("lost", f"Slurm job {self._id()} ended and left no exit status")
        if (status := int(written)) == 0:
            return State("finished", exit_status=0)
        return State("stopped" if status == 143 else "failed", f"exit status {status}", status)

    def log(self) -> str:
        return self._log_file.read_text(encoding="utf-8", errors="replace") if self._log_file.exists() else ""

    def new_output(self, ended: bool) -> str:
        if not self._log_file.exists():
            return ""
        with self._log_file.open("rb") as log:
            log.seek(self._read_until)
            data = log.read()
        data = data if ended else data[: data.rfind(b"\n") + 1]  # an unfinished line may end in mid-character
        self._read_until += len(data)
        return data.decode(errors="replace")

    def stop(self) -> None:
        # Signal only the batch script, since Ray must stay up until the last checkpoint is saved.
        signal = ["--batch", "--signal=TERM"] if self.state().phase == "running" else []
        self.shell.ask(["scancel", *signal, self._id()])

    def _id(self) -> str:
        return self._id_file.read_text() if self._id_file.exists() else ""

    def _queued(self) -> tuple[str, str] | None:
        # Look the job up by name, since squeue fails on an id that Slurm has forgotten.
        listed = self.shell.ask(["squeue", "--all", "--noheader", f"--name={self.plan.name}", "--format=%i|%T|%r"])
        rows = [line.split("|", 2) for line in listed.splitlines()]
        return next(((stage, reason) for job, stage, reason in rows if job == self._id()), None)

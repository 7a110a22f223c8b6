"""A job on a Ray cluster that is already up, through Ray's Jobs API."""

import contextlib
import json
import logging
import os
import secrets
import shlex
import shutil
import tempfile
from collections.abc import AsyncIterator, Iterator
from pathlib import Path
from typing import Any

from rlpipe.compat.environ import undone_by
from rlpipe.launch import entry, payload
from rlpipe.launch.plan import Plan
from rlpipe.launch.shell import Step
from rlpipe.launch.tail import Tail
from rlpipe.launch.target import ENTRY, JOB_FILE, State, Target
from rlpipe.spec.errors import ConfigError, RunError

_TIMEOUT_S = (10, 300)  # for connecting, and for a response or the upload of the code
FORGOTTEN = State("lost", "the cluster no longer knows the job")


class RayJobs(Target):
    files: tuple[str, ...] = ("code",)

    def __init__(self, plan: Plan, folder: Path) -> None:
        super().__init__(plan, folder)
        self._id_file = folder / "job-id"
        self._tail = Tail(self._stream, self.log)

    @property
    def job_id(self) -> str:
        """Empty until a job has been submitted."""
        return self._id_file.read_text() if self._id_file.exists() else ""

    def render(self) -> None:
        self.left_out = payload.copy_code(self.plan, self.folder / "code", self.settings.exclude, self.folder)
        self.write_job(self.folder / "code")

    def check(self) -> None:
        try:
            with self._client() as client:
                client.list_jobs()
        except RunError as error:
            raise ConfigError(
                f"{error}\nCheck --address, and that RAY_AUTH_TOKEN or ~/.ray/auth_token holds the cluster's token."
            ) from error

    def exists(self) -> bool:
        if (state := self.state()).phase == "unknown":  # the job may well be running
            raise RunError(state.detail)
        return state.live

    def up(self) -> list[Step]:
        options = ["--address", self.plan.address or "TUNNEL", "--working-dir", str(self.folder / "code")]
        options += ["--runtime-env-json", json.dumps({"env_vars": self.job_env()})]
        return [Step(["ray", "job", "submit", *options, "--no-wait", "--", "python", *ENTRY, JOB_FILE], self._submit)]

    def down(self) -> list[Step]:
        return []  # rlpipe did not start this cluster, so it leaves it running

    def state(self) -> State:
        if not self.job_id:
            return State("absent")
        try:
            with self._client() as client:
                job = _find(client, self.job_id)
        except RunError as error:
            return State("unknown", str(error))
        if job is None:
            return FORGOTTEN
        status, code = str(job.status.value).lower(), job.driver_exit_code
        if status != "failed":
            return State({"succeeded": "finished"}.get(status, status), exit_status=code)  # type: ignore[arg-type]
        if code in (1, 2):
            return State("failed", f"exit status {code}", code)
        # rlpipe did not exit by itself: a signal killed it, or Ray lost it.
        return State("lost", f"exit status {code}" if code else (job.message or "").partition("\n")[0], code)

    def log(self) -> str:
        with self._client() as client:
            return client.get_job_logs(self.job_id) if self.job_id else ""

    def new_output(self, ended: bool) -> str:
        return self._tail.read(ended)

    def close(self) -> None:
        self._tail.close()

    def stop(self) -> None:
        with self._client() as client:
            client.stop_job(self.job_id)

    def connect(self) -> tuple[str, dict[str, str]]:
        """The address of the Jobs API, and any headers beyond the token that Ray finds by itself."""
        assert self.plan.address
        return self.plan.address, {}

    def _stream(self) -> AsyncIterator[str]:
        with self._client() as client:
            return client.tail_job_logs(self.job_id)

    def _next_id(self) -> str:
        return f"{self.plan.name}-{secrets.token_hex(4)}"

    def _submit(self) -> None:
        self._tail.close()
        self._tail = Tail(self._stream, self.log)
        self._id_file.write_text(self._next_id())  # written first, so that an interrupt can find the job
        with tempfile.TemporaryDirectory(prefix="rlpipe-") as scratch, self._client() as client:
            runtime_env = {"working_dir": str(self.folder / "code"), "env_vars": self.job_env()}
            if values := self.private_values():  # these go in a file, since Ray's dashboard and logs show `env_vars`
                code = shutil.copytree(self.folder / "code", Path(scratch, "code"))
                (code / entry.VARIABLES_FILE).write_text(json.dumps(values), encoding="utf-8")
                hook = f"{entry.__name__}.{entry.load_variables.__name__}"
                runtime_env |= {"working_dir": str(code), "worker_process_setup_hook": hook}
            entrypoint = shlex.join(["exec", "python", *ENTRY, JOB_FILE])
            client.submit_job(submission_id=self.job_id, entrypoint=entrypoint, runtime_env=runtime_env)

    @contextlib.contextmanager
    def _client(self) -> Iterator[Any]:
        from ray.exceptions import AuthenticationError
        from ray.job_submission import JobSubmissionClient

        class Client(JobSubmissionClient):
            def _do_request(self, *args: Any, **kwargs: Any) -> Any:  # Ray's client has no timeout
                kwargs.setdefault("timeout", _TIMEOUT_S)
                return super()._do_request(*args, **kwargs)

        address, headers = self.connect()
        logging.disable(logging.INFO)
        try:
            with contextlib.ExitStack() as settings:
                with undone_by(settings):
                    os.environ.clear()
                    os.environ.update(self.env)
                yield Client(address, headers=headers)
        except AuthenticationError as error:
            raise RunError(f"the Ray cluster at {address} refused the token.") from error
        except (OSError, RuntimeError, ValueError) as error:
            reason = str(error).strip().partition("\n")[0][:200]
            raise RunError(f"Ray's Jobs API at {address} failed: {reason}") from error
        finally:
            logging.disable(logging.NOTSET)


def _find(client: Any, job_id: str) -> Any | None:
    try:
        return client.get_job_info(job_id)
    # Ray raises this for any failure. Only the list of jobs, which may be long, shows whether the job is unknown.
    except RuntimeError:
        return next((job for job in client.list_jobs() if job.submission_id == job_id), None)

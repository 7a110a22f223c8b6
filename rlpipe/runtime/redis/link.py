"""Reaching a Redis server: its URL, its password, and staying connected."""

import math
import os
import re
import sys
import threading
import time
from collections.abc import Callable
from typing import Any
from urllib.parse import parse_qsl, quote, unquote, urlencode, urlsplit

import numpy as np
import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from rlpipe.runtime.redis.wire import Keys
from rlpipe.spec.config import Experiment
from rlpipe.spec.errors import ConfigError, RunError, describe
from rlpipe.spec.job import Job

PASSWORD_VARIABLE = "RLPIPE_REDIS_PASSWORD"
BEAT_S = 1.0  # the time between heartbeats, from both runners and learners
NAME_TTL_S = 5  # how long a killed run's name stays claimed
KEY_TTL_S = 60  # how long a killed run's other keys stay in Redis
OUTAGE = (redis.RedisError, OSError)

_ANSWER_S = 3.0
_TRANSFER_S = 30.0  # the timeout for one whole message; it is sent on a background thread
_RETRY_S = 0.25
_TLS_OPTIONS = ("ssl_ca_certs", "ssl_ca_path", "ssl_certfile", "ssl_keyfile", "ssl_cert_reqs", "ssl_check_hostname")
_URL = re.compile(r"(rediss?|unix)://(?:(.*)@)?([^?#]*)(?:\?([^#]*))?", re.DOTALL)
_OVERRIDE = re.compile(r"(transport\.url=).*(@|password=).*", re.DOTALL)


def resolve(config_url: str | None) -> tuple[str, str]:
    """Return the URL without its password, and the URL with it.

    Errors never quote the URL, since any part of it may be the password. The password is also removed from `sys.argv`,
    which wandb records.
    """
    # We avoid urlsplit, which would treat an unescaped / or # in a password as the end of the address.
    match = _URL.fullmatch(config_url or "")
    if not match or not _is_address(match[1], match[3]):
        raise ConfigError(
            "the Redis URL cannot be read.\n"
            "Write redis://[[USER]:PASSWORD@]HOST[:PORT][/DB], or rediss://... for TLS, or unix:///PATH."
        )
    scheme, credentials, address, query = match.groups("")
    user, password = credentials.split(":", 1) if ":" in credentials else ("", credentials)  # as redis-cli reads it
    options = dict(parse_qsl(query, keep_blank_values=True))
    in_query = options.pop("password", "")
    password = unquote(password) or in_query or os.environ.get(PASSWORD_VARIABLE, "")
    user = quote(options.pop("username", unquote(user)), safe="")
    if not options.keys() <= {"db", *(_TLS_OPTIONS if scheme == "rediss" else ())}:
        raise ConfigError(
            f"the Redis URL has an unknown option.\nIt takes db, and after rediss:// also {', '.join(_TLS_OPTIONS)}."
        )
    if not options.get("db", "0").isdecimal():
        raise ConfigError("the Redis URL's db is not a number.\nWrite it as in redis://HOST:6379/0.")

    def url(secret: str) -> str:
        login = f"{user}:{quote(secret, safe='')}@" if user or secret else ""
        return f"{scheme}://{login}{address}{'?' if options else ''}{urlencode(options, safe='/')}"

    sys.argv[:] = [_OVERRIDE.sub(lambda key: key[1] + url(""), word) for word in sys.argv]
    return url(""), url(password)


def _is_address(scheme: str, address: str) -> bool:
    if scheme == "unix":
        return address.startswith("/")
    match = re.fullmatch(r"(?:[\w-]{1,63}(?:\.[\w-]{1,63})*\.?|\[[\da-fA-F:.]+\])(?::(\d+))?(?:/\d*)?", address)
    return match is not None and 0 < int(match[1] or 1) < 2**16


def url_of(job: Job) -> str:
    return job.transport_url or resolve(job.config.transport.url)[1]


def connect(url: str, timeout: float = _ANSWER_S) -> Any:
    """A client that connects on first use, and reconnects after a failure. It never retries a command."""
    tls = {"ssl_check_hostname": "ssl_cert_reqs=none" not in url} if url.startswith("rediss") else {}
    return redis.Redis.from_url(
        url,
        protocol=2,
        socket_timeout=timeout,
        socket_connect_timeout=_ANSWER_S,
        socket_read_size=1 << 18,
        retry=Retry(NoBackoff(), 0),
        **tls,
    )


def is_refusal(error: BaseException) -> bool:
    """Whether the server answered and refused us, in which case waiting cannot help."""
    refusals = (redis.AuthenticationError, redis.ResponseError, redis.InvalidResponse)
    return isinstance(error, refusals) or "CERTIFICATE_VERIFY_FAILED" in str(error)


def explain(error: BaseException, url: str) -> str:
    """An error message with the cause and the cure, and without the password."""
    where, cause = resolve(url)[0], str(error).rstrip(".")
    password = unquote(urlsplit(url).password or "")
    if "without any password configured" in cause:
        return f"Redis at {where} has no password, and one was given.\nTake it out of the URL and {PASSWORD_VARIABLE}."
    if isinstance(error, redis.AuthenticationError):
        fault = "refused the user or password" if password else "needs a password"
        return f"Redis at {where} {fault}.\nSet {PASSWORD_VARIABLE}, or write redis://:PASSWORD@HOST:PORT."
    if password:
        cause = cause.replace(password, "***")  # a server quotes the arguments of a command that it does not know
    if "CERTIFICATE_VERIFY_FAILED" in cause:
        cure = "Use the host name that its certificate has, and add ?ssl_ca_certs=FILE if you signed that yourself."
    elif isinstance(error, redis.ResponseError):
        return f"Redis at {where} refused a command: {cause}.\nCheck the server's memory limit and the user's rights."
    else:
        cure = "Start the server, or correct the URL; a server with TLS needs rediss://."
    return f"cannot reach Redis at {where}: {cause}.\n{cure}"


def name_in_use(config: Experiment) -> str:
    return (
        f"another run is live under transport.name={config.transport.name} on this Redis server.\n"
        "Wait for it to end, or give this run another transport.name."
    )


def check(job: Job) -> None:
    """Raise ConfigError if the run could not use its server. Writes nothing."""
    cluster, transport, url = job.config.cluster, job.config.transport, url_of(job)
    least = (
        cluster.rollout_fragment_length
        * job.copies_per_runner
        * max(
            job.lineup.size(policy)
            * sum(math.prod(part.stored_shape) * np.dtype(part.dtype).itemsize for part in spec.parts)
            for policy, spec in job.specs.items()
        )
    )
    if least > transport.max_message_bytes:
        raise ConfigError(too_large(least, job.config))
    key = Keys(transport.name).run
    try:
        with connect(url) as client:
            # A live run keeps renewing its name's time to live, whereas a killed run's only counts down.
            left = client.pttl(key)
            for _ in range(10 * (NAME_TTL_S + 1)):
                if left == -2:  # no such key
                    return
                time.sleep(0.1)
                before, left = left, client.pttl(key)
                if left >= before:
                    break
    except OUTAGE as error:
        raise ConfigError(explain(error, url)) from None
    raise ConfigError(name_in_use(job.config))


def too_large(size: int, config: Experiment) -> str:
    return (
        f"a fragment takes {size:,} bytes or more, and transport.max_message_bytes={config.transport.max_message_bytes}"
        ".\nRaise that, or lower cluster.rollout_fragment_length or the number of environments in a runner."
    )


class Courier:
    """A thread with its own connection, so that a slow or absent server blocks nothing else.

    It calls `step` in a loop, and keeps trying through any outage. When it is told to stop, it calls `farewell` once.
    """

    def __init__(self, url: str, step: Callable[[Any], None], farewell: Callable[[Any], None] | None = None) -> None:
        self.stopping = threading.Event()
        self._url, self._step, self._farewell = url, step, farewell
        self._outage: tuple[float, BaseException] | None = None  # when it began, and the latest error
        self._crash: Exception | None = None
        self._thread = threading.Thread(target=self._work, name="rlpipe-redis", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def check(self, patience: float = math.inf) -> None:
        """Raise the error that ended the thread, or RunError if an outage has lasted over `patience` seconds."""
        if isinstance(self._crash, RunError):
            raise self._crash
        if self._crash:
            raise RunError(f"the Redis transport failed with {describe(self._crash)}") from self._crash
        if (outage := self._outage) and time.monotonic() - outage[0] > patience:
            raise RunError(f"after {patience:g} s of trying, {explain(outage[1], self._url)}")

    def join(self) -> None:
        self._thread.join(_ANSWER_S)

    def _work(self) -> None:
        try:
            with connect(self._url, _TRANSFER_S) as client:
                while not self.stopping.is_set():
                    try:
                        self._step(client)
                        self._outage = None
                    except OUTAGE as error:
                        self._outage = (self._outage[0] if self._outage else time.monotonic(), error)
                        self.stopping.wait(_RETRY_S)
                if self._farewell:
                    self._farewell(client)
        except Exception as error:
            self._crash = error

"""A real redis-server of a test's own, on a free loopback port, and the transport's two ends on it."""

import signal
import socket
import subprocess
import time
from contextlib import closing
from dataclasses import replace
from urllib.parse import quote

import redis
from builders import make_job
from running import PATIENCE_S, wait_until

from rlpipe.algorithms.modules import fresh_weights
from rlpipe.runtime.redis import wire
from rlpipe.runtime.redis.link import connect
from rlpipe.runtime.redis.runner import RedisRunner
from rlpipe.runtime.redis.source import RedisSource
from rlpipe.spec.fragment import Weights

PASSWORD = "s3cr/et@#:?word"  # with every character that means something in a URL


class Server:
    def __init__(self, folder, password=None, tls=False, options=(), certified="IP:127.0.0.1"):
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            self.port = probe.getsockname()[1]
        self._options = ["--bind", "127.0.0.1", "--dir", str(folder), "--save", "", "--hz", "100", *options]
        self._options += ["--requirepass", password] if password else []
        self.bare_url = f"{'rediss' if tls else 'redis'}://127.0.0.1:{self.port}"
        if tls:
            key, certificate = folder / "key.pem", folder / "certificate.pem"
            make = ["openssl", "req", "-x509", "-nodes", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:prime256v1"]
            make += ["-subj", "/CN=test", "-addext", f"subjectAltName={certified}", "-keyout", key, "-out", certificate]
            subprocess.run(make, check=True, capture_output=True)
            self._options += ["--port", "0", "--tls-port", str(self.port), "--tls-auth-clients", "no"]
            self._options += ["--tls-key-file", key, "--tls-cert-file", certificate]
            self.bare_url += f"?ssl_ca_certs={certificate}"
        else:
            self._options += ["--port", str(self.port)]
        self.url = self.bare_url.replace("//", f"//:{quote(password, safe='')}@", 1) if password else self.bare_url
        self.client = connect(self.url + "&ssl_check_hostname=false" * tls)

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *error):
        self.client.close()
        self.kill()

    def start(self):
        self._process = subprocess.Popen(["redis-server", *self._options], stdout=subprocess.DEVNULL)
        wait_until(self._answers)

    def kill(self):
        """Everything that it holds is lost."""
        self._process.kill()
        self._process.wait()

    def freeze(self):
        self._process.send_signal(signal.SIGSTOP)

    def thaw(self):
        self._process.send_signal(signal.SIGCONT)

    def _answers(self):
        assert self._process.poll() is None
        try:
            return self.client.ping()
        except redis.ConnectionError:
            return False


class Rig:
    """A job's sources and runners, which take turns in the test's thread."""

    def __init__(self, server, stack, job=None, **changes):
        job = job or make_job(**changes | {"transport": {"kind": "redis"} | changes.get("transport", {})})
        self.job = replace(job, transport_url=server.url)
        self.keys = wire.Keys("rlpipe", wire.run_id(self.job))
        self.version, self.runners = 0, []
        self._arrays = fresh_weights(self.job)
        self._stack = stack

    def current(self):
        return Weights(self.version, self._arrays)

    def source(self, rank=0):
        return self._stack.enter_context(closing(RedisSource(self.job, rank)))

    def runner(self, index=0):
        self.runners.append(self._stack.enter_context(closing(RedisRunner(self.job, index))))
        return self.runners[-1]

    def take(self, source, count=1, room=None):
        fragments, deadline = [], time.monotonic() + PATIENCE_S
        while len(fragments) < count:
            assert time.monotonic() < deadline
            for runner in self.runners:
                runner.advance(0)
            fragments += filter(None, [source.receive(0.01, self.current, room)])
        return fragments


def kill(end):
    """Stop a source's or a runner's threads with no farewell."""
    for courier in getattr(end, "_couriers", None) or [end._courier]:
        courier._farewell = None
    end.close()

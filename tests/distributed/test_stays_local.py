"""Traces every socket call of a run, in a network namespace that has an address and a route but leads nowhere."""

import ipaddress
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from running import COMMAND, PATIENCE_S, SMALL, summary_of

NAMESPACE = ["unshare", "--net", "--map-root-user"]
# 192.0.2.0/24 is reserved for documentation.
SET_UP = (
    'ip link set lo up && ip addr add 192.0.2.1/24 dev lo && ip route add default dev lo src 192.0.2.1 && exec "$@"'
)
TRACE = ["strace", "--seccomp-bpf", "-f", "-yy", "-o", "trace", "-e", "trace=listen,connect,sendto,sendmsg,sendmmsg"]

pytestmark = pytest.mark.skipif(
    not all(map(shutil.which, ["unshare", "ip", "strace"])) or subprocess.run([*NAMESPACE, "true"]).returncode != 0,
    reason="needs strace, iproute2 and the right to create a network namespace",
)


def addresses_used(command):
    """Where the command and its descendants listened, and where they sent."""
    subprocess.run([*NAMESPACE, "sh", "-c", SET_UP, "sh", *TRACE, *command], check=True, timeout=PATIENCE_S)
    trace = Path("trace").read_text(errors="replace")
    listened = re.findall(r"listen\(\d+<TCP(?:v6)?:\[\[?(.+?)\]?(?::\d+)?\]>", trace)
    sent = re.findall(r'(?:sin_addr=inet_addr\(|inet_pton\(AF_INET6, )"([^"]+)"', trace)
    return set(listened), set(sent)


def outside(addresses):
    def is_loopback(text):
        address = ipaddress.ip_address(text)
        return (getattr(address, "ipv4_mapped", None) or address).is_loopback

    return {address for address in addresses if address.isdecimal() or not is_loopback(address)}


def test_the_trace_catches_an_open_listener_and_an_outside_request():
    script = "import socket as s; a = s.create_server(('', 0)); s.socket().connect_ex(('192.0.2.1', 9))"
    listened, sent = addresses_used([sys.executable, "-c", script])
    assert (outside(listened), outside(sent)) == ({"0.0.0.0"}, {"192.0.2.1"})


def test_a_local_run_listens_on_loopback_only_and_sends_nothing_outside():
    listened, sent = addresses_used([*COMMAND, *SMALL, "run_dir=run"])
    assert summary_of("run")["status"] == "finished"
    assert list(Path("run/wandb").glob("offline-run-*"))
    assert listened and sent
    assert (outside(listened), outside(sent)) == (set(), set())
    assert not {".ray", "ray_results", "ray_bootstrap_config.yaml"} & {path.name for path in Path.home().iterdir()}

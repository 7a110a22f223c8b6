import subprocess
import sys
from contextlib import closing
from dataclasses import replace

import pytest
from builders import make_job
from redis_server import PASSWORD, Server
from running import wait_until

from rlpipe.runtime.redis.link import PASSWORD_VARIABLE, check, resolve
from rlpipe.runtime.redis.source import RedisSource
from rlpipe.spec.errors import ConfigError


@pytest.fixture(autouse=True)
def _no_password(monkeypatch):
    monkeypatch.delenv(PASSWORD_VARIABLE, raising=False)


def job_at(url, **transport):
    public, secret = resolve(url)
    return replace(make_job(transport={"kind": "redis", "url": public} | transport), transport_url=secret)


def refusal(url, **transport):
    with pytest.raises(ConfigError) as caught:
        check(job_at(url, **transport))
    assert "s3cr" not in str(caught.value) and len(str(caught.value).splitlines()) == 2
    return str(caught.value)


@pytest.mark.parametrize(
    ("given", "public", "secret"),
    [
        ("redis://host:1/2", "redis://host:1/2", "redis://host:1/2"),
        ("redis://:pw@host", "redis://host", "redis://:pw@host"),
        ("redis://pw@host", "redis://host", "redis://:pw@host"),
        ("redis://me:p%40w@[::1]:1", "redis://me:@[::1]:1", "redis://me:p%40w@[::1]:1"),
        ("redis://:a/b#c@d?e@host", "redis://host", "redis://:a%2Fb%23c%40d%3Fe@host"),
        ("redis://host?password=pw&db=1", "redis://host?db=1", "redis://:pw@host?db=1"),
        ("rediss://:pw@host?ssl_ca_certs=/a", "rediss://host?ssl_ca_certs=/a", "rediss://:pw@host?ssl_ca_certs=/a"),
        ("unix://:pw@/a.sock", "unix:///a.sock", "unix://:pw@/a.sock"),
    ],
)
def test_the_password_is_split_off_and_the_environment_puts_it_back(given, public, secret, monkeypatch):
    assert resolve(given) == (public, secret)
    monkeypatch.setenv(PASSWORD_VARIABLE, "other")
    assert resolve(public)[0] == public and ":other@" in resolve(public)[1]
    assert public == secret or resolve(given) == (public, secret)  # the URL's own wins


@pytest.mark.parametrize(
    "url",
    [None, "", "s3cr", "http://:s3cr@h", "redis://:s3cr", "redis://h:s3cr", "redis://h:99999", "redis://h?pass=s3cr"],
)
def test_a_wrong_url_is_refused_without_being_quoted(url):
    with pytest.raises(ConfigError, match="Redis URL") as caught:
        resolve(url)
    assert "s3cr" not in str(caught.value)


def test_checking_needs_no_torch():
    code = "import sys, rlpipe.runtime.redis.link, rlpipe.runtime.redis.guest; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_passwords(tmp_path, monkeypatch):
    with Server(tmp_path, PASSWORD) as server:
        check(job_at(server.url))
        check(job_at(f"redis://:{PASSWORD}@127.0.0.1:{server.port}"))
        assert "needs a password" in refusal(server.bare_url)
        assert "refused the user or password" in refusal(f"redis://:s3cr@127.0.0.1:{server.port}")
        server.client.execute_command("ACL", "SETUSER", "me", "on", ">s3cr2", "~rlpipe:*", "+@all")
        monkeypatch.setenv(PASSWORD_VARIABLE, "s3cr2")
        check(job_at(f"redis://me:@127.0.0.1:{server.port}"))
        assert "refused a command" in refusal(f"redis://me:@127.0.0.1:{server.port}", name="other")
        assert server.client.keys() == []
    assert "cannot reach Redis" in refusal(server.url)


@pytest.mark.parametrize(("options", "cause"), [([], "has no password"), (["--rename-command", "AUTH", ""], "***")])
def test_a_password_that_the_server_does_not_want(tmp_path, options, cause):
    with Server(tmp_path, options=options) as server:
        assert cause in refusal(f"redis://:s3cr@127.0.0.1:{server.port}")


def test_tls_needs_a_certificate_that_is_trusted_and_names_the_host(tmp_path):
    with Server(tmp_path, PASSWORD, tls=True) as server:
        check(job_at(server.url))
        assert "ssl_ca_certs" in refusal(server.url.partition("?")[0])
        assert "rediss://" in refusal(server.url.partition("?")[0].replace("rediss", "redis"))
    with Server(tmp_path, tls=True, certified="DNS:elsewhere") as server:
        assert "mismatch" in refusal(server.url)


def test_a_live_run_holds_its_name_and_a_dead_one_does_not(tmp_path):
    with Server(tmp_path) as server:
        with closing(RedisSource(job_at(server.url), 0)):
            wait_until(lambda: server.client.exists("rlpipe:run"))
            assert "transport.name=rlpipe" in refusal(server.url)
            check(job_at(server.url, name="other"))
        check(job_at(server.url))
        server.client.set("rlpipe:run", "killed", px=300)
        check(job_at(server.url))


def test_a_limit_that_no_fragment_fits(tmp_path):
    with Server(tmp_path) as server:
        assert "transport.max_message_bytes=10" in refusal(server.url, max_message_bytes=10)

import os
from pathlib import Path

import pytest
from wandb_server import DEFAULT_HOST, KEY, LOGINS, Server

from rlpipe.runtime.loggers.wandb_login import Login, find_login
from rlpipe.spec.errors import ConfigError


@pytest.mark.parametrize("kind", LOGINS)
def test_a_login_is_found_without_a_word(kind, monkeypatch, capfd):
    assert find_login() is None
    with Server() as server:
        for name, value in server.log_in(kind, Path.home()).items():
            monkeypatch.setenv(name, value)
    before = dict(os.environ)
    login = find_login()
    assert login == Login(KEY, server.url if kind == "self-hosted" else f"https://{DEFAULT_HOST}")
    assert KEY not in repr(login) and capfd.readouterr() == ("", "") and os.environ == before


def test_a_key_is_only_for_its_own_host_and_port(monkeypatch):
    (Path.home() / ".netrc").write_text(f"machine localhost:8080 login user password {KEY}")
    assert find_login() is None
    monkeypatch.setenv("WANDB_BASE_URL", "http://localhost:8081")
    assert find_login() is None
    monkeypatch.setenv("WANDB_BASE_URL", "http://localhost:8080/")
    assert find_login() == Login(KEY, "http://localhost:8080")


def test_an_identity_token_is_a_login_with_no_key(monkeypatch):
    monkeypatch.setenv("WANDB_IDENTITY_TOKEN_FILE", "token")
    assert find_login() == Login(None, f"https://{DEFAULT_HOST}")


def test_a_damaged_netrc_is_no_login(capfd):
    (Path.home() / ".netrc").write_text("not a netrc")
    assert find_login() is None and capfd.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("name", "value", "cause"), [("WANDB_API_KEY", "short", "API key"), ("WANDB_BASE_URL", "localhost", "base_url")]
)
def test_a_login_that_wandb_would_refuse_is_named(name, value, cause, monkeypatch):
    monkeypatch.setenv(name, value)
    with pytest.raises(ConfigError, match=cause):
        find_login()

import shutil
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import pytest
from builders import make_experiment, make_job
from redis_server import PASSWORD, Rig, Server, kill
from running import PATIENCE_S, started, wait_until

from rlpipe.cli.commands import actor
from rlpipe.runtime.redis import wire
from rlpipe.runtime.redis.guest import Guest
from rlpipe.runtime.redis.imports import for_actor
from rlpipe.spec.errors import ConfigError, RunError

CARTPOLE = {"kind": "gym", "id": "CartPole-v1"}


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.delenv("RLPIPE_REDIS_PASSWORD", raising=False)
    with Server(tmp_path, PASSWORD) as server:
        yield server


@pytest.fixture
def stack(server):
    with ExitStack() as stack:
        yield stack


def guest(url, num_envs=None, wait_s=60.0, say=print):
    return Guest(url, "rlpipe", num_envs, [], wait_s, say)


def test_an_actor_waits_for_the_run_outlives_a_restart_and_ends_with_it(server, stack, monkeypatch):
    shutil.copy(Path(__file__).parents[1] / "tiny_envs.py", "own_envs.py")
    monkeypatch.setenv("RLPIPE_REDIS_PASSWORD", PASSWORD)
    job = make_job(env={"id": "tiny_envs:Corridor-v0"}, cluster={"num_env_runners": 3}, transport={"kind": "redis"})
    env = job.config.env.model_copy(update={"id": "own_envs:Corridor-v0"})
    rig = Rig(server, stack, replace(job, config=job.config.model_copy(update={"env": env})))
    with started("actor", "--url", server.bare_url, "--num-envs", "5") as (process, _):
        assert "waiting for the run rlpipe" in process.stderr.readline()
        source = rig.source()
        assert "joined as env runner 3" in process.stderr.readline()
        assert [(f.runner, f.offset, f.final.shape) for f in rig.take(source, 2)] == [(3, 0, (8, 5)), (3, 8, (8, 5))]
        server.kill()
        server.start()
        assert rig.take(source, 4)[-1].runner == 3
        source.close()
        assert process.wait(PATIENCE_S) == 0
        assert process.stderr.read() == "the run has ended\n"
    assert server.client.keys("*seat*") == []


@pytest.mark.parametrize("signum", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.parametrize("at_work", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_signal_ends_an_actor_cleanly(server, stack, signum, at_work):
    with started("actor", "--url", server.url) as (process, _):
        lines = process.stderr.readline()
        if at_work:
            rig = Rig(server, stack, env=CARTPOLE)
            source = rig.source()
            rig.take(source)
        process.send_signal(signum)
        assert process.wait(PATIENCE_S) == 128 + signum
        lines += process.stderr.read()
    assert len(lines.splitlines()) == 1 + at_work and "s3cr" not in lines
    assert server.client.keys("*seat*") == []


@pytest.mark.slow
def test_actors_keep_apart_and_follow_a_run_that_is_resumed_with_other_settings(server, stack):
    rig = Rig(server, stack, env=CARTPOLE, cluster={"num_env_runners": 2})
    source = rig.source()
    with ThreadPoolExecutor() as pool:
        guests = [pool.submit(guest(server.url).serve) for _ in range(2)]
        wait_until(lambda: source.num_healthy == 2)
        assert {fragment.runner for fragment in rig.take(source, 30)} == {2, 3}

        server.client.set(rig.keys.seat(2), "a newcomer's, after a restart")
        wait_until(lambda: rig.take(source)[0].runner == 4)

        kill(source)
        server.client.delete(rig.keys.run)  # as it would by itself in a few seconds
        rig = Rig(server, stack, env=CARTPOLE, cluster={"rollout_fragment_length": 4})
        source = rig.source()
        wait_until(lambda: source.num_healthy == 2)
        assert {(f.runner, len(f.final)) for f in rig.take(source, 30)} == {(1, 4), (2, 4)}
        source.close()
        assert [future.result(PATIENCE_S) for future in guests] == [None, None]


@pytest.mark.slow
def test_an_actor_gives_up_on_a_run_that_was_killed(server, stack):
    source = Rig(server, stack, env=CARTPOLE).source()
    wait_until(lambda: server.client.exists("rlpipe:run"))

    def say(line):
        if "joined" in line:
            kill(source)
            server.client.delete("rlpipe:run")

    with pytest.raises(RunError, match="gone for 0.1 s without ending"):
        guest(server.url, wait_s=0.1, say=say).serve()


def test_an_actor_that_finds_no_run_says_why(server, stack):
    source = Rig(server, stack, env=CARTPOLE).source()
    wait_until(lambda: server.client.exists("rlpipe:run"))
    source.close()
    with pytest.raises(RunError, match="no run named rlpipe"):  # an earlier run's end is not taken for this one's
        guest(server.url, wait_s=0.1).serve()
    with pytest.raises(ConfigError, match="needs a password"):
        guest(server.bare_url).serve()
    server.kill()
    with pytest.raises(ConfigError, match="cannot reach Redis"):
        guest(server.url, wait_s=0.1).serve()


def test_an_actor_refuses_a_run_that_it_cannot_serve(server):
    def refusal(announcement, num_envs=None):
        server.client.mset({"rlpipe:run": "a", wire.Keys("rlpipe", "a").announcement: announcement})
        with pytest.raises(ConfigError) as caught:
            guest(server.url, num_envs).serve()
        return str(caught.value)

    job = make_job(env=CARTPOLE)
    assert "--num-envs 125 or fewer" in refusal(wire.announce(job), num_envs=126)
    assert "other spaces here" in refusal(wire.announce(replace(job, specs=make_job().specs)))
    assert "'this:Env'" in refusal(wire.announce(replace(job, config=make_experiment(env={"id": "this:Env"}))))
    assert "this" not in sys.modules
    for data in (b"\xff", b"[]", wire.announce(job).replace(b'"format": %d' % wire.FORMAT, b'"format": 1')):
        assert "version of rlpipe" in refusal(data)


@pytest.mark.parametrize(
    ("changes", "module"),
    [
        ({"env": {"id": None, "_target_": "subprocess.run"}}, "subprocess"),
        ({"env": {"id": None, "_target_": "rlpipe.sources.gym.import_target"}}, "rlpipe.sources.gym"),
        ({"env": {"wrappers": ["os.system"]}}, "os"),
        ({"env": {"wrappers": [{"_target_": "json.loads"}]}}, "json"),  # a file of that name would not be imported
        ({"algorithm": {"_target_": "this.Algorithm"}}, "this"),
        ({"network": {"_target_": "torch.nn.Linear"}}, "torch.nn"),
    ],
)
def test_a_fetched_config_may_name_an_installed_module_only_if_it_is_allowed(changes, module, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("json.py").touch()
    config = make_experiment(**changes | {"env": CARTPOLE | changes.get("env", {})}).plain()
    with pytest.raises(ConfigError, match=f"is '{module}(?s:.*)--trust, or --allow"):
        for_actor(config, "rlpipe", ["other"])
    for_actor(config, "rlpipe", [module.partition(".")[0]])
    for_actor(config, "rlpipe", trust=True)


def test_a_fetched_config_may_name_built_in_code_and_the_users_own(monkeypatch, tmp_path):
    Path("my_networks.py").touch()
    Path("lib/my_package").mkdir(parents=True)
    monkeypatch.syspath_prepend(tmp_path / "lib")
    wrappers = ["gymnasium.wrappers.ClipReward", {"_target_": "my_package.wrappers.Mine"}]
    env = {"id": "rlpipe.sources.cartpole:CartPoleNoVelocity-v1", "wrappers": wrappers}
    config = make_experiment(env=env, network={"_target_": "my_networks.Net"})
    assert for_actor(config.plain(), "rlpipe")["env"]["wrappers"] == wrappers
    with pytest.raises(ConfigError, match="only rlpipe.s own classes"):
        for_actor(config.plain(), "rlpipe", trust=False)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "--url"),
        (["--url", "x", "redis://:s3cr@host"], "unrecognized"),
        (["--url", "x", "--num-envs", "0"], "--num-envs"),
        (["--url", "x", "--wait", "nan"], "--wait"),
    ],
)
def test_wrong_arguments(arguments, cause):
    with pytest.raises(ConfigError, match=cause) as caught:
        actor.main(arguments)
    assert "s3cr" not in str(caught.value)

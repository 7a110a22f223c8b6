"""Both ends on a real server. What Ray's transport shares with them is in test_transport_contract.py."""

import json
import pickle
from contextlib import ExitStack
from dataclasses import replace

import numpy as np
import pytest
from builders import make_job
from redis_server import PASSWORD, Rig, Server, kill
from running import PATIENCE_S, wait_until

from rlpipe.acting.env_runner import EnvRunner
from rlpipe.config.compose import compose
from rlpipe.config.preflight import prepare
from rlpipe.runtime.redis import ledger as redis_ledger
from rlpipe.runtime.redis import source as redis_source
from rlpipe.runtime.redis import wire
from rlpipe.runtime.redis.validator import Validator
from rlpipe.spec.config import TransportConfig
from rlpipe.spec.errors import RunError
from rlpipe.spec.fragment import Weights
from rlpipe.spec.metrics import Tally


@pytest.fixture
def server(tmp_path):
    with Server(tmp_path, PASSWORD) as server:
        yield server


@pytest.fixture
def make_rig(server):
    with ExitStack() as stack:
        yield lambda job=None, **changes: Rig(server, stack, job, **changes)


def composed(*overrides):
    small = ["cluster=inline", "logger=none", "cluster.num_envs_per_env_runner=3", "network.hidden=[8]"]
    job = prepare(*compose([*small, *overrides]), print)
    return replace(job, config=job.config.model_copy(update={"transport": TransportConfig(kind="redis")}))


@pytest.mark.parametrize(
    "overrides",
    [
        ["algorithm=r2d2", "env=gym", "env.id=Blackjack-v1"],
        ["algorithm=apex_dpg", "env=pendulum"],
        ["algorithm=sac", "env=pendulum"],
        ["algorithm=ppo", "env=pendulum"],
        ["algorithm=a2c", "env=cartpole"],
        ["algorithm=impala", "algorithm.core=lru", "env=cartpole"],
        pytest.param(["algorithm=apex_dqn", "env=atari", "replay.capacity=60000"], marks=pytest.mark.slow),
        pytest.param(["algorithm=ppo", "env=atari"], marks=pytest.mark.slow),
    ],
    ids=" ".join,
)
def test_each_algorithms_fragments_arrive_as_they_were_made(make_rig, overrides):
    rig = make_rig(composed(*overrides))
    source, twin = rig.source(), EnvRunner(rig.job, 0)
    rig.runner()
    for fragment in rig.take(source, 4):
        expected = twin.sample(rig.current())
        np.testing.assert_equal(fragment.arrays(), expected.arrays())
        assert (fragment.offset, fragment.tally.returns) == (expected.offset, expected.tally.returns)
    assert source.num_dropped == 0
    fetched = wire.read_announcement(wire.announce(rig.job), dict)
    assert (fetched.spec, fetched.config.algorithm) == (rig.job.spec, rig.job.config.algorithm)


def test_fragments_cross_tls(tmp_path):
    with Server(tmp_path, PASSWORD, tls=True) as server, ExitStack() as stack:
        rig = Rig(server, stack)
        rig.runner()
        assert [fragment.offset for fragment in rig.take(rig.source(), 3)] == [0, 8, 16]


def test_a_learner_that_takes_nothing_stops_its_runners_and_leaves_redis_empty(server, make_rig):
    rig = make_rig()
    source, runner = rig.source(), rig.runner()
    taken = rig.take(source, 5)
    runner.advance(0.5)
    assert runner.advance(1.2) == 0  # through a repeat of the learner's order
    wait_until(lambda: server.client.xlen(rig.keys.inbox(0)) == 0)
    waiting = list(iter(lambda: source.receive(0.2, rig.current), None))
    assert [fragment.offset for fragment in taken + waiting] == list(range(0, 8 * (5 + 2), 8))
    assert all(server.client.ttl(key) != -1 for key in server.client.scan_iter())  # a killed run leaves nothing


def test_each_learner_gets_its_own_runners_alone(make_rig):
    rig = make_rig(cluster={"num_learners": 2, "num_env_runners": 2})
    sources = [rig.source(0), rig.source(1)]
    for index in range(4):
        rig.runner(index)
    wait_until(lambda: [source.num_healthy for source in sources] == [2, 2])
    assert [{fragment.runner for fragment in rig.take(source, 20)} for source in sources] == [{0, 2}, {1, 3}]


@pytest.mark.parametrize("room", [None, 1])
def test_both_ends_outlive_a_restart_that_loses_everything(server, make_rig, room):
    rig = make_rig()
    source, runner = rig.source(), rig.runner()
    before = rig.take(source, 3, room)
    server.kill()
    rig.version = 7
    for _ in range(3):
        runner.advance(0.05)
        before += filter(None, [source.receive(0.05, rig.current, room)])
    server.start()
    after = rig.take(source, 5, room)
    offsets = [fragment.offset for fragment in before + after]
    assert offsets == sorted(set(offsets)) and after[-1].version == 7 and source.num_dropped == 0
    wait_until(lambda: server.client.get(rig.keys.run) == rig.keys.run_id.encode())
    assert PASSWORD[:4].encode() not in server.client.get(rig.keys.announcement)


def test_a_frozen_server_does_not_hold_the_learner(server, make_rig):
    rig = make_rig()
    source = rig.source()
    rig.runner()
    rig.take(source)
    server.freeze()
    for _ in range(100):  # if each waited for a socket's timeout, this would take most of an hour
        source.receive(0, rig.current)
    server.thaw()
    assert len(rig.take(source, 4)) == 4


def test_an_outage_longer_than_the_timeout_fails_the_run(server, make_rig):
    rig = make_rig(cluster={"timeout_s": 0.3})
    source = rig.source()
    server.kill()
    with pytest.raises(RunError, match="after 0.3 s of trying, cannot reach Redis") as caught:
        source.receive(PATIENCE_S, rig.current)
    assert "s3cr" not in str(caught.value)


def test_a_rebuilt_learner_gets_nothing_made_with_its_predecessors_weights(make_rig):
    rig = make_rig()
    first = rig.source()
    rig.runner()
    rig.version = 9
    assert rig.take(first, 2)[-1].version == 9
    kill(first)
    rig.version = 4
    second = rig.source()
    assert {fragment.version for fragment in rig.take(second, 4)} == {4}
    assert second.num_dropped == 0


@pytest.mark.parametrize("ending", ["leaves", "dies", "hangs"])
def test_the_room_of_a_lost_runner_goes_to_another(make_rig, monkeypatch, ending):
    if ending == "dies":
        monkeypatch.setattr(redis_ledger, "SILENCE_S", 1.2)
    rig = make_rig(cluster={"num_env_runners": 2, "timeout_s": 0.5 if ending == "hangs" else 1000})
    source, lost = rig.source(), rig.runner(0)
    rig.take(source, room=1)
    assert source.receive(0, rig.current, 1) is None  # asks it for the next
    rig.runners.clear()
    {"leaves": lost.close, "dies": lambda: kill(lost), "hangs": lambda: None}[ending]()
    rig.runner(1)
    assert [fragment.runner for fragment in rig.take(source, 2, room=1)] == [1, 1]
    assert source.num_healthy == 1


def test_the_second_of_two_runs_that_start_together_fails(server, make_rig, monkeypatch):
    monkeypatch.setattr(redis_source, "NAME_TTL_S", 2)
    monkeypatch.setattr(redis_source, "BEAT_S", 0.2)
    first, second = make_rig(), make_rig(seed=1)
    first.source()
    wait_until(lambda: server.client.exists("rlpipe:run"))
    source = second.source()
    with pytest.raises(RunError, match="another run is live"):
        source.receive(PATIENCE_S, second.current)
    source.close()
    assert server.client.get("rlpipe:run") == first.keys.run_id.encode()


def test_two_holders_of_one_index_are_never_joined_into_one_stream():
    job = make_job()
    ledger, runner = redis_ledger.Ledger(job.config.cluster), EnvRunner(job, 0)
    fragments = [runner.sample() for _ in range(3)]
    for session, sent in [("a", fragments[:1]), ("b", fragments[1:])]:
        ledger.hear(wire.Head(runner=0, session=session, made=0), None)
        ledger.grant(lambda: Weights(0, {}), None)
        for made, fragment in enumerate(sent, 1):
            label = wire.Label(offset=fragment.offset, weights=ledger.published[0], tally=Tally())
            ledger.hear(wire.Head(runner=0, session=session, made=made, label=label), fragment)
        assert [fragment.offset for fragment in ledger.waiting] == ([0] if session == "a" else [16])
        ledger.waiting.clear()


def test_bad_messages_are_dropped_and_counted_and_the_run_goes_on(server, make_rig, tmp_path):
    class Trap:
        def __reduce__(self):
            return (open, (str(tmp_path / "unpickled"), "w"))

    rig = make_rig(transport={"max_message_bytes": 10_000})
    source, runner = rig.source(), rig.runner()
    (fragment,) = rig.take(source)
    stamp = wire.read(wire.Stamp, server.client.hget(rig.keys.weights(0), "stamp"))
    label = wire.Label(offset=0, weights=stamp, tally=Tally())
    good = wire.pack(wire.Head(runner=5, session="a", made=0, label=label), fragment)
    bad = [
        {b"junk": b"\xff"},
        {b"head": pickle.dumps(Trap())},
        {b"head": b"[" * 5000},
        {b"head": good[b"head"]},
        good | {b"head": json.dumps(json.loads(good[b"head"]) | {"runner": -1})},
        good | {b"arrays": pickle.dumps(Trap())},
        good | {b"arrays": good[b"arrays"][:-1]},
        good | {b"arrays": bytes(10_001)},
        wire.pack(wire.Head(runner=5, session="a", made=99, label=label), fragment),  # never asked for
    ]
    for entry in bad:
        server.client.xadd(rig.keys.inbox(0), entry)
    server.client.rpush(runner._orders, b"junk")
    server.client.hset(rig.keys.weights(0), "arrays", b"junk")
    wait_until(lambda: source.num_dropped == len(bad))
    rig.runner(1)
    wait_until(lambda: rig.take(source)[0].runner == 1)  # so the weights were mended
    assert source.num_dropped == len(bad) and not (tmp_path / "unpickled").exists()


def test_the_user_is_told_why_a_message_was_dropped(server, make_rig):
    rig = make_rig(transport={"max_message_bytes": 10_000})
    source = rig.source()
    rig.runner()
    rig.take(source)
    server.client.xadd(rig.keys.inbox(0), wire.pack(wire.Head(runner=5, session="a", made=0)) | {b"x": bytes(10_000)})
    wait_until(lambda: source.num_dropped)
    (warning,) = rig.take(source)[0].tally.warnings
    assert "larger than transport.max_message_bytes" in warning


def test_a_runner_whose_fragments_would_all_be_dropped_says_so(make_rig):
    rig = make_rig(transport={"max_message_bytes": 500})
    rig.runner()
    with pytest.raises(RunError, match="transport.max_message_bytes=500"):
        rig.take(rig.source())


def put(name, value):
    def spoil(arrays):
        arrays[name].flat[0] = value

    return spoil


def wider(arrays):
    arrays.update({name: np.concatenate([a] * 4, int(name != "item_state")) for name, a in arrays.items()})


R2D2 = ("algorithm=r2d2", "env=gym", "env.id=FrozenLake-v1", "cluster.rollout_fragment_length=200")
DPG, PPO = ("algorithm=apex_dpg", "env=pendulum"), ("algorithm=ppo", "env=cartpole")
FAULTS = {
    (*R2D2, "replay.capacity=2200", "replay.learning_starts=100", "algorithm.batch_size=4"): [
        (lambda arrays: arrays.pop("item_state"), "other arrays"),
        (lambda arrays: arrays.update(more=np.zeros(1)), "other arrays"),
        (lambda arrays: arrays.update(item_state=arrays["item_state"][1:]), "item_state has the wrong"),
        (lambda arrays: arrays.update(reward=arrays["reward"].astype(float)), "reward has the wrong"),
        (lambda arrays: arrays.update(action=arrays["action"][:, :1]), "action has the wrong"),
        (lambda arrays: arrays.update(final=arrays["final"][:0]), "empty"),
        (lambda arrays: arrays.update(first=~arrays["first"]), "episodes do not start"),
        (lambda arrays: arrays["terminated"].view(np.uint8).fill(4), "neither true nor false"),
        (wider, "too large for the learner"),
        (put("action", 4), "action lies outside"),
        (put("action", -1), "action lies outside"),
        (put("obs:obs", 16), "observation lies outside"),
        (put("reward", np.nan), "reward is NaN"),
        (put("item_state", np.inf), "item_state is NaN"),
    ],
    DPG: [
        (put("action", 1.5), "action lies outside"),
        (put("obs:obs", np.nan), "obs is NaN"),
        (put("priority", -2), "priority is negative"),
        (put("priority", np.inf), "priority is NaN"),
    ],
    PPO: [
        (lambda arrays: arrays.pop("notes:log_prob"), "other arrays"),
        (put("notes:log_prob", np.nan), "log_prob is NaN"),
    ],
}


@pytest.mark.parametrize("overrides", FAULTS, ids=lambda overrides: overrides[0])
def test_a_fragment_must_fit_the_spaces_and_the_algorithm(overrides):
    job = composed(*overrides)
    screen, fragment = Validator(job), EnvRunner(job, 0).sample()

    def screened(spoil=lambda arrays: None, tally=fragment.tally):
        arrays = {name: array.copy() for name, array in fragment.arrays().items()}
        spoil(arrays)
        label = wire.Label(offset=0, weights=wire.Stamp(epoch="a", serial=0, version=0), tally=tally)
        entry = wire.pack(wire.Head(runner=0, session="a", made=1, label=label))
        return screen.fragment_in(wire.read(wire.Head, entry[b"head"]), entry | {b"arrays": wire.pack_arrays(arrays)})

    assert screened().tally == fragment.tally
    assert screened(tally=Tally(sums={"env_runners/info/x": (np.nan, 1)}))  # an info value may be undefined
    for spoil, reason in FAULTS[overrides]:
        with pytest.raises(wire.Malformed, match=reason):
            screened(spoil)
    for tally in [
        Tally(sums={"evaluation/episode_return_mean": (1, 1)}),
        Tally(returns=[1.0]),
        Tally(returns=[np.nan], lengths=[1]),
        Tally(episodes=-1),
    ]:
        with pytest.raises(wire.Malformed):
            screened(tally=tally)

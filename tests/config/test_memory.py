"""A run that this machine's memory cannot hold is refused before it takes that memory."""

import resource

import pytest

import rlpipe
from rlpipe.compat import machine
from rlpipe.config.compose import compose
from rlpipe.config.preflight import prepare


def job_of(*overrides, **options):
    return prepare(*compose(["cluster=inline", "logger=none", *overrides]), print, **options)


@pytest.mark.parametrize(
    ("overrides", "weights"),
    [
        (["network.hidden=[1000000,1000000]"], r"4,000\.\d GB"),  # 4 bytes for each of 10^12
        (["network.hidden=[1000000,1000000]", "algorithm=r2d2"], r"4,00\d\.\d GB"),
        (["network.hidden=[1000000,1000000]", "algorithm=sac", "env=pendulum"], r"12,000\.\d GB"),  # two critics too
        (["network.hidden=[200000,200000,200000]"], r"320\.\d GB"),
        (["algorithm.core_size=1000000", "algorithm=r2d2", "algorithm.core=lstm"], r"16,00\d\.\d GB"),
        (["network.hidden=[1000000,1000000]", "algorithm=ppo", "algorithm.core=gru"], r"\d,00\d\.\d GB"),
    ],
)
def test_a_huge_network_is_refused_with_its_size_and_its_key_before_it_is_allocated(overrides, weights):
    job_of(*overrides[1:])  # so that imports are not counted
    before_kb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    with pytest.raises(rlpipe.ConfigError, match=f"^the network, with {weights} of weights") as refusal:
        job_of(*overrides)
    _, cure = str(refusal.value).splitlines()
    assert overrides[0] in cure
    assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before_kb < 200_000


def test_the_driver_of_a_launch_refuses_a_network_that_it_cannot_build():
    with pytest.raises(rlpipe.ConfigError, match=r"the network, with 4,000\.\d GB"):
        job_of("network.hidden=[1000000,1000000]", on_this_machine=False)


def test_a_network_counts_with_its_copies_and_beside_the_replay(monkeypatch):
    wide = ["network.hidden=[1000,1000]", "replay.capacity=10000"]  # 4 MB of weights
    small, large = job_of("network.hidden=[4]", wide[1]).memory_bytes, job_of(*wide).memory_bytes
    assert 15 < (large - small) / 4e6 < 30
    monkeypatch.setattr(machine, "memory_bytes", lambda: large - 1)
    with pytest.raises(rlpipe.ConfigError, match=r"^the network, .* of which the rest of the run needs 250\.\d MB"):
        job_of(*wide)
    monkeypatch.setattr(machine, "memory_bytes", lambda: large + 10**8)
    with pytest.raises(rlpipe.ConfigError, match=r"Lower replay\.capacity to at most \d+\.$") as refusal:
        job_of(wide[0], "replay.capacity=1e8")
    most = int(str(refusal.value).rpartition(" ")[2].rstrip("."))
    assert job_of(wide[0], f"replay.capacity={most}").memory_bytes == pytest.approx(large + 10**8, abs=100)

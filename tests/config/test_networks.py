"""The default network of a grid of objects."""

import pytest
from running import train

import rlpipe
from rlpipe.config.compose import compose
from rlpipe.config.preflight import prepare
from rlpipe.config.resume import resumed_job

pytest.importorskip("minatar")

POOLED, PLAIN = (32, 5, 1), None


def network_of(*overrides):
    return prepare(*compose(["env=minatar", "cluster=inline", "logger=none", *overrides]), print).config.network


@pytest.mark.parametrize(
    ("override", "pooled", "hidden"),
    [
        ("seed=0", POOLED, [128, 128]),
        ("network.hidden=[7]", POOLED, [7]),
        ("network=small_cnn", PLAIN, None),
        ("network.pooled_filters=null", PLAIN, None),
        ("network.conv_filters=[]", PLAIN, None),
    ],
)
def test_a_grid_gets_pooled_filters_unless_the_user_has_shaped_the_network(override, pooled, hidden):
    network = network_of(override)
    assert (network.pooled_filters, network.hidden) == (pooled, hidden)


@pytest.mark.parametrize(("overrides", "pooled"), [([], POOLED), (["network.pooled_filters=null"], PLAIN)])
def test_a_saved_run_keeps_its_layers_on_resume_and_under_init_from(overrides, pooled):
    short = ["stop.env_steps=64", "replay.capacity=1000", "evaluation.max_episode_steps=5"]
    run_dir = train("env=minatar", *short, *overrides).run_dir
    assert resumed_job(str(run_dir), ["stop.env_steps=128"]).config.network.pooled_filters == pooled
    assert network_of(f"init_from={run_dir}").pooled_filters == pooled
    assert rlpipe.load_policy(run_dir).act([[[0] * 4] * 10] * 10) in range(6)

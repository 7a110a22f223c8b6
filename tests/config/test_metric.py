"""A metric that a run would never have is refused before it trains."""

from pathlib import Path

import pytest
from running import train

import rlpipe

CORRIDOR = "env=gym env.id=tiny_envs:Corridor-v0"


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (f"{CORRIDOR} evaluation.metric=info/room", r"does not read.\nAdd 'env.final_info_keys=\[room\]'"),
        (f"{CORRIDOR} evaluation.metric=info/rom env.final_info_keys=[rom]", r'needs info\["rom"\], which'),
        (f"{CORRIDOR} evaluation.metric=success_rate", r'needs info\["is_success"\] or'),
        ("env=pettingzoo env.id=classic/tictactoe_v3 evaluation.metric=success_rate", "random episodes"),
        (f"{CORRIDOR} env.info_keys=[room] env.final_info_keys=[room]", "is in both"),
    ],
)
def test_a_metric_that_the_run_would_never_have_is_refused(overrides, message):
    with pytest.raises(rlpipe.ConfigError, match=message):
        train("run_dir=run", *overrides.split())
    assert not Path("run").exists()

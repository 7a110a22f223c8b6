import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from running import PATIENCE_S

NAMESPACE = ["unshare", "--map-root-user", "--net", "--pid", "--fork", "--mount-proc", "--kill-child"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "scenario",
    [
        "runners_come_and_go",
        "learners_survive_a_cut_link_and_a_lost_host",
        "a_replay_is_saved_from_the_other_host_and_loaded_on_both",
        "a_hang_on_the_other_host_is_located",
    ],
)
def test_on_two_hosts(scenario):
    in_a_namespace("two_hosts.py", scenario)


@pytest.mark.slow
def test_weights_leave_the_learners_node_once_and_outlast_a_lost_node():
    in_a_namespace("many_nodes.py")


def in_a_namespace(name, *arguments):
    script = Path(__file__).with_name(name)
    (Path.home() / "ray_bootstrap_config.yaml").write_text("{}")  # or Ray asks the cloud metadata addresses
    with tempfile.TemporaryDirectory(dir="/tmp") as sockets:
        paths = os.pathsep.join(filter(None, [str(script.parents[1]), os.environ.get("PYTHONPATH")]))
        env = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
        env |= {"RAY_TMPDIR": sockets, "PYTHONPATH": paths}
        env |= {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"} if name == "many_nodes.py" else {}  # all on loopback
        done = subprocess.run([*NAMESPACE, sys.executable, script, *arguments], env=env, timeout=4 * PATIENCE_S)
    assert done.returncode == 0

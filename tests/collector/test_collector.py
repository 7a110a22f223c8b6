"""The Collector, on one Ray instance that the tests share."""

import os
import runpy
import subprocess
import sys
import threading
import time
import warnings
from pathlib import Path

import gymnasium
import numpy as np
import psutil
import pytest
import torch
from gymnasium import spaces
from running import PATIENCE_S, alive, wait_until

from rlpipe import ConfigError, RunError
from rlpipe.collector.collector import Collector
from rlpipe.compat.ray_local import SETTINGS, local_ray

EXAMPLE = Path(__file__).parents[2] / "examples/collector_loop.py"


@pytest.fixture(scope="module")
def _ray():
    with local_ray(num_cpus=4, num_gpus=0):
        yield


on_ray = pytest.mark.usefixtures("_ray")


def counting(gate=None, error=None):
    """Makes episodes of three steps. One worker's stand still while the file `gate` exists, or raise `error`."""

    class Counting(gymnasium.Env):
        observation_space = spaces.Dict(t=spaces.Discrete(4), noise=spaces.Box(0, 1), pid=spaces.Discrete(2**31))
        action_space = spaces.Discrete(100)

        def __init__(self):
            self.gated = False
            if gate:
                try:
                    Path(f"{gate}.taken").touch(exist_ok=False)
                    self.gated = True
                except FileExistsError:
                    pass

        def reset(self, *, seed=None, options=None):
            super().reset(seed=seed)
            self.t = 0
            return self.observe(), {}

        def step(self, action):
            while self.gated and Path(gate).exists():
                time.sleep(0.01)
            if error:
                raise error
            self.t += 1
            return self.observe(), float(action), False, self.t == 3, {}

        def observe(self):
            return {"t": self.t, "noise": self.np_random.random(1, np.float32), "pid": os.getpid()}

    return Counting


def constant():
    class Constant:
        action = 1

        def __call__(self, obs):
            return np.full(len(obs["t"]), self.action), {"draw": np.random.random(len(obs["t"]))}

    return Constant()


@on_ray
def test_synchronous_batches_hold_every_step_of_every_worker_and_a_seed_repeats_them():
    def collect(seed):
        policy, batches = constant(), []
        sizes = {"frames_per_batch": 16, "total_frames": 32, "num_workers": 2, "envs_per_worker": 2}
        for batch in Collector(counting(), policy, seed=seed, **sizes):
            batches.append(batch)
            policy.action += 1
        return batches

    first, second = collect(seed=1)
    assert first.obs["t"].T.tolist() == [[0, 1, 2, 0]] * 4 and second.obs["t"][:, 0].tolist() == [1, 2, 0, 1]
    assert first.next_obs["t"][:, 0].tolist() == [1, 2, 3, 1]  # an episode's last observation, not the next's first
    assert first.truncated[:, 0].tolist() == [False, False, True, False] and not first.terminated.any()
    assert (first.worker.tolist(), first.frames, first.reward.flags.writeable) == ([0, 0, 1, 1], 16, True)
    assert (first.action == 1).all() and (second.action == 2).all()
    assert second.episode_returns.tolist() == [1 + 2 + 2] * 4
    assert len(np.unique(first.obs["noise"])) == len(np.unique(first.extras["draw"])) == 16
    for seed in (1, 2):
        again = collect(seed)[1]
        assert np.array_equal(again.obs["noise"], second.obs["noise"]) == (seed == 1)
        assert np.array_equal(again.extras["draw"], second.extras["draw"]) == (seed == 1)


@on_ray
def test_a_straggler_is_left_out_until_it_answers_and_weights_move_on_request_only():
    gate, policy = Path("gate").absolute(), constant()
    gate.touch()
    settings = {"frames_per_batch": 4, "num_workers": 2, "straggler_s": 0.2, "auto_update": False}
    with Collector(counting(gate), policy, **settings) as collector:
        policy.action = 5
        assert next(collector).action.tolist() == [[1], [1]]
        collector.update_weights()
        (quick,) = (batch := next(collector)).worker
        assert (batch.action.tolist(), collector.frames) == ([[5], [5]], 4)
        gate.unlink()
        batch = next(batch for batch in collector if 1 - quick in batch.worker)
        late = batch.worker == 1 - quick
        assert (batch.version[late], batch.obs["t"][:, late].tolist()) == (0, [[0], [1]])


@on_ray
def test_asynchronous_batches_come_from_whoever_is_ready_and_leaving_the_block_ends_the_workers():
    gate = Path("gate").absolute()
    gate.touch()
    with Collector(counting(gate), constant(), frames_per_batch=3, num_workers=2, sync=False) as collector:
        early = [next(collector) for _ in range(4)]
        assert {(batch.reward.shape, batch.worker[0]) for batch in early} == {((3, 1), early[0].worker[0])}
        gate.unlink()
        late = next(batch for batch in collector if batch.worker != early[0].worker)
        workers = [psutil.Process(int(batch.obs["pid"][0, 0])) for batch in (early[0], late)]
    wait_until(lambda: not alive(workers))
    assert list(collector) == []


@on_ray
def test_an_environments_exception_is_raised_in_the_caller():
    collector = Collector(counting(error=KeyError("the simulator broke")), constant(), frames_per_batch=1)
    with pytest.raises(KeyError, match="the simulator broke") as caught:
        next(collector)
    assert type(caught.value) is KeyError and "in step" in str(caught.value.__cause__)
    assert list(collector) == []


@on_ray
@pytest.mark.slow
def test_other_faults_are_named_and_hang_nothing():
    with pytest.raises(gymnasium.error.NameNotFound):
        Collector(lambda: gymnasium.make("Nowhere-v0"), constant(), frames_per_batch=1)
    with pytest.raises(ValueError, match=r"got 2 observation\(s\) and returned an array of shape \(\)"):
        next(Collector(counting(), lambda obs: 0, frames_per_batch=2, envs_per_worker=2))
    with pytest.raises(RunError, match="StopIteration"):
        next(Collector(counting(error=StopIteration()), constant(), frames_per_batch=1))
    with pytest.raises(RunError, match="worker 0 died"):
        next(Collector(counting(), lambda obs: os._exit(1), frames_per_batch=1))
    Path("gate").touch()
    with pytest.raises(RunError, match=r"gave no answer for 0\.5 s, in the environment's step \(test_collector"):
        next(Collector(counting(Path("gate").absolute()), constant(), frames_per_batch=2, num_workers=2, timeout_s=0.5))


@on_ray
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"frames_per_batch": 10, "num_workers": 4}, "Use a multiple of 4, such as 12"),
        ({"num_workers": 0}, "num_workers=0 is not allowed"),
        ({"sync": False, "straggler_s": 1}, "straggler_s needs sync=True"),
        ({"resources_per_worker": {"GPU": 0.5}}, "need 0.5 GPU, and the Ray instance has 0"),
        ({"make_env": "CartPole-v1"}, "make_env is not a function"),
        ({"policy": threading.Lock().locked}, "cannot be sent to a worker"),
    ],
)
def test_wrong_arguments_are_refused(arguments, message):
    with pytest.raises(ConfigError, match=message):
        Collector(**{"make_env": counting(), "policy": constant(), "frames_per_batch": 4} | arguments)


@on_ray
def test_closing_undoes_only_the_collectors_own_settings(monkeypatch):
    ours, taken_over = list(SETTINGS)[:2]
    monkeypatch.setenv(ours, "earlier")
    monkeypatch.setenv("DROPPED", "1")
    with Collector(counting(), constant(), frames_per_batch=1):
        assert os.environ[ours] == SETTINGS[ours]
        monkeypatch.setenv("ADDED", "1")
        monkeypatch.setenv(taken_over, "mine")
        monkeypatch.delenv("DROPPED")
        warnings.filterwarnings("error", "my own")
    assert [os.environ.get(name) for name in (ours, "ADDED", taken_over, "DROPPED")] == ["earlier", "1", "mine", None]
    with pytest.raises(UserWarning):
        warnings.warn("my own", stacklevel=1)


@on_ray
def test_the_example_learns():
    with torch.random.fork_rng():
        returns = runpy.run_path(str(EXAMPLE))["main"]()
    assert np.mean(returns[:20]) < 40 and np.mean(returns[-20:]) > 120


@pytest.mark.slow
def test_collectors_start_a_private_ray_that_ends_with_the_last_of_them():
    Path("script.py").write_text("""
import gymnasium, os, rlpipe
def start():
    return rlpipe.Collector(lambda: gymnasium.make("CartPole-v1"), lambda obs: [0] * len(obs), frames_per_batch=4)
first, second = start(), start()
first.close()
with second:
    print(next(second).frames)
import ray
print(ray.is_initialized() or any("RAY_AUTH" in name for name in os.environ))
print(next(left_open := start()).frames)
""")
    done = subprocess.run([sys.executable, "script.py"], capture_output=True, text=True, timeout=PATIENCE_S)
    assert (done.returncode, done.stdout, done.stderr) == (0, "4\nFalse\n4\n", "")


@on_ray
@pytest.mark.slow
def test_a_close_that_hangs_in_native_code_is_reported_after_the_last_batch():
    class Unclosable(gymnasium.Wrapper):
        def close(self):
            sum(range(10**15))

    batches, make = [], counting()
    with pytest.raises(RunError, match=r"in the environment's close \(test_collector.py:\d+\)"):
        batches += Collector(lambda: Unclosable(make()), constant(), frames_per_batch=1, total_frames=2, timeout_s=4)
    assert len(batches) == 2


@on_ray
def test_each_worker_may_step_a_batched_simulator():
    sizes = {"frames_per_batch": 8 * 40, "num_workers": 2, "envs_per_worker": 4}
    with Collector(lambda: gymnasium.make_vec("CartPole-v1", 4), lambda obs: [0] * len(obs), **sizes) as collector:
        batch = next(collector)
    assert batch.reward.tolist() == [[1] * 8] * 40  # a step that only resets would pay 0
    goes_on = ~batch.terminated[:-1]
    assert np.array_equal(batch.next_obs[:-1][goes_on], batch.obs[1:][goes_on])
    assert (batch.next_obs[batch.terminated][:, 2] > 0.2).all() and batch.terminated.sum() >= 3 * 8

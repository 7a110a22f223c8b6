"""A script whose every part is defined in `__main__`, on Ray's workers."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from redis_server import Server
from running import PATIENCE_S, rows_of, summary_of, wait_until

LEVEL = "env_runners/info/level"
PARTS = '''
import json, os, pathlib, sys
import gymnasium, torch, rlpipe

class Maze(gymnasium.Env):
    observation_space, action_space, level = gymnasium.spaces.Discrete(2), gymnasium.spaces.Discrete(2), 0

    def __init__(self, pay=1):
        self.pay = pay

    def raise_level(self, by):
        self.level += by  # so a call that came twice, or never, would show

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return 0, {}

    def step(self, action):
        self.t += 1
        return 1, self.pay, self.t == 3, False, {"level": self.level}

class Double(gymnasium.RewardWrapper):
    def reward(self, reward):
        return 2 * reward

class Net(rlpipe.Network):
    def __init__(self, spec):
        super().__init__()
        self.layer, self.size = torch.nn.Linear(1, 8), 8

    def forward(self, obs):
        return self.layer(obs["obs"].float())

class Leaky(rlpipe.Core):
    def __init__(self, inputs, size, keep):
        super().__init__()
        self.layer, self.state_size, self.keep = torch.nn.Linear(inputs, size), size, keep

    def forward(self, x, state):
        outputs = [state := self.keep * state + self.layer(step).tanh() for step in x]
        return torch.stack(outputs), state

class Settings(rlpipe.R2D2.settings_type):
    mark: float = 0.0

class Mine(rlpipe.R2D2):
    settings_type = Settings

    def loss(self, *batch):
        loss = super().loss(*batch)
        return rlpipe.Loss(loss.total, loss.priorities, {"mark": self.settings.mark}, loss.count)

class Promote(rlpipe.Callback):
    """Raises the level to 3 in two calls, and stops once all runners play it and `until` exists."""

    def __init__(self, until="."):
        self.until, self.calls = until, 0

    def on_report(self, run, metrics):
        pathlib.Path("trial.pid").write_text(str(os.getpid()))
        if metrics.get("env_runners/info/level") == 3 and metrics["learners/loss"] and os.path.exists(self.until):
            run.stop()

    def on_evaluation(self, run, evaluation):
        if self.calls < 2:
            self.calls += 1
            print("promoted", self.calls)
            print("and said so", file=sys.stderr)
            run.call_envs("raise_level", by=self.calls)
            run.log({"calls": self.calls})

    def state_dict(self):
        return {"calls": self.calls}

    def load_state_dict(self, state):
        self.calls = state["calls"]

SMALL = {
    "logger": "none", "run_dir": "run", "env.info_keys": ["level"], "algorithm.batch_size": 8, "stop.env_steps": None,
    "replay.learning_starts": 200, "cluster": {"num_env_runners": 1, "num_envs_per_env_runner": 4},
    "evaluation": {"episodes": 1, "every_env_steps": 200},
}
'''


def script(text):
    Path("script.py").write_text(PARTS + text)
    return subprocess.Popen([sys.executable, "script.py"], stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def finish(process, status=0):
    with process:
        try:
            out, err = process.communicate(timeout=PATIENCE_S)
        finally:
            process.kill()
    assert process.returncode == status, out + err
    return out, err


def test_a_scripts_own_parts_train_on_ray_and_resume():
    out, err = finish(
        script("""
promote, pay = Promote(), 5
parts = {"env": lambda: Maze(pay), "network": Net, "algorithm": Mine, "quiet": True}
own = {"algorithm.mark": 7, "env.wrappers": ["__main__.Double"], "algorithm.core": {"_target_": Leaky, "keep": 0.5}}
result = rlpipe.train(SMALL | own | {"algorithm.lr": [(0, 1e-3), (1e6, 0)]}, callbacks=[promote], **parts)
print(promote.calls, rlpipe.load_policy("run").act(0) in (0, 1))
pathlib.Path("first.json").write_text(json.dumps(result.metrics))
steps = result.metrics["num_env_steps_sampled_lifetime"] + 500
rlpipe.resume("run", {"cluster": "inline", "stop.env_steps": steps}, **parts)
""")
    )
    assert out == "promoted 1\npromoted 2\n2 True\n"
    assert err.count("and said so") == 2 and err.count("without its callbacks Promote") == 1
    first, last = json.loads(Path("first.json").read_text()), summary_of("run")["metrics"]
    for metrics in (first, last):
        assert [metrics[key] for key in (LEVEL, "calls", "learners/mark")] == [3, 2, 7]
        assert 0 < metrics["schedules/lr"] < 1e-3
        assert metrics["evaluation/episode_return_mean"] == 30 and metrics["evaluation/info/level"] == 0
    files = [path for path in Path("run").rglob("*") if path.is_file()]
    assert [path for path in files if b"cloudpickle" in path.read_bytes()] == []


@pytest.mark.slow
@pytest.mark.parametrize("way", ["central inference", "redis"])
def test_calls_reach_runners_by_every_way(way, tmp_path):
    with Server(tmp_path) as server:
        words = ["transport=redis", f"transport.url={server.url}"] if way == "redis" else ["cluster.inference=central"]
        words += ["env=gym", "env._target_=__main__.Maze", "network._target_=__main__.Net", "env.info_keys=[level]"]
        words += ["algorithm=r2d2", "algorithm._target_=__main__.Mine", "callbacks=[{_target_:__main__.Promote}]"]
        words += ["logger=none", "run_dir=run", "stop.env_steps=null", "replay.learning_starts=200"]
        words += ["cluster.num_env_runners=2", "cluster.num_envs_per_env_runner=4", "evaluation.every_env_steps=200"]
        out, _ = finish(script(f"rlpipe.train({words!r})"))
    assert "promoted 2" in out and summary_of("run")["reason"] == "run.stop()"
    assert max(row.get(LEVEL) or 0 for row in rows_of("run")) == 3


@pytest.mark.slow
def test_calls_and_states_outlast_a_killed_runner_learner_and_trial():
    process = script(
        "rlpipe.train(SMALL | {'checkpoint.every_s': 1}, env=Maze, callbacks=[Promote(until='enough')], quiet=True)"
    )

    def wait_for(condition):
        wait_until(lambda: process.poll() is not None or condition())
        assert process.poll() is None, process.communicate()

    def pid(role):
        workers = json.loads(Path("run/workers.json").read_text())
        pids = [worker["pid"] for worker in workers if worker["role"] == role]
        return int(Path("trial.pid").read_text() or 0) if role == "trial" else min(pids, default=0)

    def levels(start):
        return [row[LEVEL] for row in rows_of("run")[start:] if row.get(LEVEL) is not None]

    try:
        wait_for(lambda: levels(0).count(3) > 1)
        start = len(rows_of("run"))
        for role in ("env_runner", "learner", "trial"):
            wait_for(lambda role=role: pid(role))
            os.kill(victim := pid(role), signal.SIGKILL)
            wait_for(lambda role=role, victim=victim: pid(role) not in (0, victim))
            replaced_at = len(rows_of("run"))
            wait_for(lambda replaced_at=replaced_at: len(levels(replaced_at)) > 1)
    finally:
        Path("enough").touch()
        out, _ = finish(process)
    assert set(levels(start)) == {3} and out.count("promoted") == 2


@pytest.mark.slow
def test_an_exception_on_ray_shows_the_callbacks_own_traceback():
    text = """
class Broken(Promote):
    def on_evaluation(self, run, evaluation):
        super().on_evaluation(run, evaluation)
        {}["missing"]

broken = Broken()
try:
    rlpipe.train(SMALL, env=Maze, callbacks=[broken], quiet=True)
finally:
    print(broken.calls)
"""
    out, err = finish(script(text), status=1)
    assert out == "promoted 1\n1\n" and "RunError: the callback Broken failed in on_evaluation with KeyError" in err
    assert '{}["missing"]' in err
    assert Path(f"run/checkpoints/state-{rows_of('run')[-1]['num_env_steps_sampled_lifetime']}.safetensors").exists()

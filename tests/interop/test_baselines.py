"""RLlib's algorithms through our configs and run folder."""

import json
import os
import runpy
import shutil
import signal
import subprocess
from pathlib import Path

import numpy as np
import pytest
import tiny_envs
import torch
from gymnasium import spaces
from running import COMMAND, PATIENCE_S, alive, rows_of, started, summary_of, wait_until, wandb_records

import rlpipe
from rlpipe.compat.ray_local import local_ray
from rlpipe.config.compose import compose
from rlpipe.config.preflight import prepare
from rlpipe.interop.rllib.env import Features
from rlpipe.interop.rllib.loop import BaselineLoop
from rlpipe.runtime.runtimes import make_workers
from rlpipe.sources.spaces import describe_spaces
from rlpipe.spec import metrics
from rlpipe.spec.calls import Call
from rlpipe.store.checkpoints import load_checkpoint

SMALL = ["network.hidden=[16]", "cluster.num_envs_per_env_runner=8", "evaluation.episodes=2", "logger=none"]
QUICK = {
    "rllib_dqn": ["algorithm.lr=1e-2", "replay.learning_starts=200", "stop.env_steps=1000"],
    "rllib_ppo": ["algorithm.lr=1e-2", "algorithm.train_batch_size=256", "stop.env_steps=1000"],
    "rllib_impala": ["algorithm.lr=2e-2", "algorithm.batch_size=128", "cluster.rollout_fragment_length=16"],
    "rllib_sac": [
        "algorithm.lr=1e-2",
        "replay.learning_starts=200",
        "replay.samples_per_insert=8",
        "stop.env_steps=500",
    ],
}
QUICK["rllib_impala"] += ["stop.env_steps=2000"]


def settings(algorithm, env_id="tiny_envs:Corridor-v0"):
    return [f"algorithm={algorithm}", "env=gym", f"env.id={env_id}", *SMALL, *QUICK[algorithm]]


@pytest.fixture(scope="module")
def _ray():
    with local_ray(num_cpus=1, num_gpus=0):
        yield


@pytest.mark.usefixtures("_ray")
@pytest.mark.parametrize("algorithm", QUICK)
def test_each_learns_and_leaves_a_run_folder_like_ours(algorithm):
    result = rlpipe.train([*settings(algorithm), "cluster=inline"], quiet=True)
    last, policy = result.metrics, rlpipe.load_policy(result.run_dir, "latest")
    assert [policy.act(room) for room in (10, 11, 12)] == [6, 6, 6] and np.isfinite(policy.last_value)
    assert last[metrics.EVAL_RETURN] == 3 and 1 < last[metrics.RETURN] <= 3
    assert last[metrics.LENGTH] == pytest.approx(3, abs=0.2)  # inline, RLlib counts a step that pads a cut episode
    assert last[metrics.EPISODES] == pytest.approx(last[metrics.SAMPLED] / 3, abs=8)
    assert last[metrics.TRAINED] >= 32 * last[metrics.UPDATES] > 0 and np.isfinite(last[metrics.LOSS])
    assert all(set(metrics.IN_EVERY_ROW) <= set(row) for row in rows_of(result.run_dir))
    assert last[metrics.REPLAY_SIZE] == (last[metrics.SAMPLED] if algorithm in ("rllib_dqn", "rllib_sac") else 0)
    assert list(Path.home().iterdir()) == []


@pytest.mark.usefixtures("_ray")
@pytest.mark.parametrize("algorithm", ["rllib_ppo", pytest.param("rllib_sac", marks=pytest.mark.slow)])
def test_a_restored_learner_has_every_array_and_count_of_the_saved_one(algorithm):
    job = prepare(*compose([*settings(algorithm, "Pendulum-v1"), "cluster=inline"]), print)
    first, second = BaselineLoop(job), BaselineLoop(job)
    try:
        first.build()
        while not first.advance(0.01).counters.updates:
            pass
        saved = first.checkpoint()
        second.build()
        second.restore(saved)
        again = second.checkpoint()
        assert {"optimizer", "tuned"} <= {name.split("/")[0] for name in saved.learner}
        np.testing.assert_equal((again.weights, again.learner), (saved.weights, saved.learner))
        while (counters := second.advance(0.01).counters).updates == saved.counters.updates:
            pass
        assert counters.updates > saved.counters.updates and counters.env_steps > saved.counters.env_steps
    finally:
        second.close()
        first.close()


@pytest.mark.usefixtures("_ray")
def test_an_environments_exception_fails_the_run_with_its_source():
    broken = ["+env.kwargs.fault=raise", "+env.kwargs.steps=5", "cluster=inline"]
    with pytest.raises(rlpipe.RunError, match=r"Troubled-v0 raised RuntimeError: the simulator broke \(tiny_envs"):
        rlpipe.train([*settings("rllib_ppo", "tiny_envs:Troubled-v0"), *broken], quiet=True)


def test_calls_to_the_environments_are_refused():
    workers = make_workers(prepare(*compose([*settings("rllib_ppo"), "cluster=inline"]), print))
    workers.call_envs("")
    with pytest.raises(rlpipe.RunError, match=r"(?s)call_envs cannot reach.*algorithm=ppo"):
        workers.call_envs(Call("promote", (), {}).line())


def test_rllib_trains_on_the_features_that_the_saved_policy_acts_on():
    space = spaces.Tuple([spaces.MultiDiscrete([2, 3], start=[4, -1]), spaces.Box(0, 10, (2,))])
    spec = describe_spaces(space, spaces.Discrete(2))
    features = Features(spec, prepare(*compose(["cluster=inline"]), print).config.network)
    obs = spec.encode(([5, -1], [0, 7.5]))
    assert features(obs).tolist() == [[0, 1, 1, 0, 0, -1, 0.5]]
    assert features({name: torch.tensor(x) for name, x in obs.items()}).tolist() == features(obs).tolist()


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["algorithm=rllib_dqn", "env=pendulum"], "needs discrete actions"),
        (["algorithm=rllib_ppo", "replay=uniform"], "cannot learn from a replay"),
        (["algorithm=rllib_sac", "replay=none"], "learns from a replay"),
        (["algorithm=rllib_ppo", "network=nature_cnn"], "builds its own networks"),
        (["algorithm=rllib_ppo", "+algorithm.options.use_kl_los=false"], "Did you mean use_kl_loss"),
        (["algorithm=rllib_ppo", "algorithm.batch_size=5000"], "RLlib's PPO refuses this run: `minibatch_size`"),
    ],
)
def test_what_rllib_cannot_do_is_refused_before_training(overrides, message):
    with pytest.raises(rlpipe.ConfigError, match=message):
        rlpipe.train(overrides)


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ["rllib_impala", "rllib_dqn"])
def test_on_ray_a_run_logs_to_wandb_saves_at_an_interrupt_and_resumes(algorithm):
    shutil.copy(tiny_envs.__file__, "maze.py")
    more = ["logger=wandb", "stop.env_steps=null", "cluster.num_env_runners=2", "run_dir=run"]
    overrides = [word for word in settings(algorithm, "maze:Corridor-v0") if word != "logger=none"]
    with started(*overrides, *more) as (process, family):
        wait_until(lambda: process.poll() is not None or any(row[metrics.UPDATES] > 20 for row in rows_of("run")))
        assert process.poll() is None, process.communicate()
        workers = json.loads(Path("run/workers.json").read_text())
        assert sorted(worker["role"] for worker in workers) == ["env_runner", "env_runner", "evaluator", "learner"]
        assert len({worker["pid"] for worker in workers} & {member.pid for member in family()}) == 4
        os.killpg(process.pid, signal.SIGINT)
        _, err = process.communicate(timeout=PATIENCE_S)
        assert (process.returncode, alive(family())) == (130, [])
        assert [line for line in err.splitlines() if line and "workers share" not in line] == [
            "saving and stopping; interrupt again to abort"
        ]
    logged = {item.key or "/".join(item.nested_key) for r in wandb_records("run") for item in r.history.item}
    assert {metrics.SAMPLED, metrics.RETURN, metrics.LOSS} <= logged
    before = load_checkpoint("run", "latest").snapshot.counters
    resume = [*COMMAND, "resume", "run", f"stop.env_steps={before.env_steps + 3000}"]
    subprocess.run(resume, check=True, timeout=PATIENCE_S)
    last = summary_of("run")["metrics"]
    assert last[metrics.UPDATES] > before.updates and last[metrics.EVAL_RETURN] == 3
    steps = [row[metrics.SAMPLED] for row in rows_of("run")]
    assert steps == sorted(steps)


@pytest.mark.slow
@pytest.mark.parametrize("cluster", ["inline", "local"])
def test_a_run_listens_on_loopback_only_and_sends_nothing_outside(cluster):
    tracing = runpy.run_path(str(Path(__file__).parents[1] / "distributed/test_stays_local.py"))
    if tracing["pytestmark"].args[0]:
        pytest.skip(tracing["pytestmark"].kwargs["reason"])
    command = [*COMMAND, *settings("rllib_impala", "CartPole-v1"), f"cluster={cluster}"]
    listened, sent = tracing["addresses_used"](command)
    assert listened and sent and tracing["outside"](listened | sent) == set()
    assert not {".ray", "ray_results"} & {path.name for path in Path.home().iterdir()}

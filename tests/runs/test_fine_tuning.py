"""What `init_from` takes over, how it protects that, and `network.freeze`."""

import contextlib
import json

import numpy as np
import pytest
import torch
from gymnasium import spaces
from logs import learn, log_the_valve, write_logs
from running import rows_of, train
from torch import nn

import rlpipe
from rlpipe.cli.commands import eval as command
from rlpipe.config.compose import compose
from rlpipe.config.preflight import prepare
from rlpipe.learning.restraint import Restraint
from rlpipe.spec.config import FineTuningConfig
from rlpipe.store.checkpoints import load_checkpoint

VALVE = ["env=gym", "env._target_=logs.Valve", "cluster=inline", "logger=none", "cluster.cpu_graphs=false"]
VALVE += ["cluster.num_envs_per_env_runner=4", "algorithm.batch_size=32", "evaluation.episodes=8"]
READINGS = np.linspace(-1, 1, 9)[:, None]


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    """Of an operator whose valve never left 35 to 75, where the environment allows 0 to 100."""
    with contextlib.chdir(tmp_path_factory.mktemp("clone")):
        log_the_valve()
        return learn("bc", "algorithm.lr=1e-2", "network.hidden=[16,16]", updates=500).run_dir


def job_of(*overrides):
    warnings = []
    return prepare(*compose([*VALVE, *overrides]), warnings.append), "\n".join(warnings)


def actions_of(run_dir, checkpoint="best"):
    return rlpipe.load_policy(run_dir, checkpoint).act(READINGS)


def weights_of(run_dir, checkpoint):
    return load_checkpoint(run_dir, checkpoint).snapshot.weights


@pytest.mark.parametrize(
    ("algorithm", "critic"),
    [("sac", "critic.output"), pytest.param("apex_dpg", "twin.output", marks=pytest.mark.slow), ("ppo", "value")],
)
def test_a_clone_acts_as_it_did_while_a_new_critic_learns_and_only_then_moves(clone, algorithm, critic, capsys):
    words = [*VALVE, f"algorithm={algorithm}", f"init_from={clone}", "stop.env_steps=600", "fine_tuning.hold_steps=400"]
    words += ["checkpoint.snapshot_every_env_steps=300", "replay.learning_starts=64", "replay.samples_per_insert=4"]
    run_dir = rlpipe.train(words).run_dir
    printed = capsys.readouterr()
    assert (
        "init_from: took " in printed.out and critic.partition(".")[0] in printed.out.partition("starts anew with")[2]
    )
    assert "the bounds of its logs" in printed.err and "allows [[0.0], [100.0]]" in printed.err
    first = rows_of(run_dir, "evaluations")[0]
    assert (first["env_steps"], first["mean"]) == (0, pytest.approx(-5, abs=0.7))
    np.testing.assert_allclose(actions_of(run_dir, 300), actions_of(clone), rtol=1e-5)
    assert np.abs(actions_of(run_dir, "latest") - actions_of(clone)).max() > 1e-3
    shift = "encoder.branches.0.shift"  # the run ends on the ramp, so the statistics are still the clone's
    np.testing.assert_equal(weights_of(run_dir, "latest")[shift], weights_of(clone, "best")[shift])
    job, _ = job_of(*words[len(VALVE) :])
    assert not np.array_equal(job.initial_weights[f"{critic}.weight"], weights_of(run_dir, 300)[f"{critic}.weight"])


def test_the_hold_takes_a_quarter_of_a_budget_of_updates(clone):
    job, _ = job_of("algorithm=sac", f"init_from={clone}", "stop.updates=2000")  # each update earns 2 env steps
    assert job.config.fine_tuning.hold_steps == 2000 + 500 * 2


def test_logs_do_not_narrow_the_bounds_of_a_policy_from_an_environment():
    online = train(*VALVE, "algorithm=sac", "stop.env_steps=64", "network.normalize=false").run_dir
    log_the_valve()
    offline = learn("iql", f"init_from={online}", "fine_tuning.hold_steps=1000000", "network.normalize=false").run_dir
    np.testing.assert_allclose(actions_of(offline, "latest"), actions_of(online), rtol=1e-5)
    assert load_checkpoint(offline).snapshot.counters.updates > 0  # no merit during the hold keeps step 0 the best


@pytest.mark.slow
def test_a_resumed_run_still_holds_its_policy(clone):
    words = [*VALVE, "algorithm=ppo", f"init_from={clone}", "stop.env_steps=100", "fine_tuning.hold_steps=9999"]
    result = rlpipe.resume(rlpipe.train(words, quiet=True).run_dir, ["stop.env_steps=400"], quiet=True)
    np.testing.assert_allclose(actions_of(result.run_dir, "latest"), actions_of(clone), rtol=1e-5)
    assert [row["env_steps"] for row in rows_of(result.run_dir, "evaluations")].count(0) == 1


@pytest.mark.parametrize(("steps", "power", "moved"), [(0, 1, 0), (150, 1, 0.25), (200, 4, 0.0625), (300, 4, 1)])
def test_the_actor_keeps_a_growing_share_of_each_step_and_the_critic_all(steps, power, moved):
    module = nn.ParameterDict({"policy": torch.zeros(1), "critic": torch.zeros(1)})
    with Restraint(module, FineTuningConfig(hold_steps=100, ramp_steps=200), power).at(steps), torch.no_grad():
        for parameter in module.parameters():
            parameter += 1
    assert (module["policy"].item(), module["critic"].item()) == pytest.approx((moved, 1))


def test_by_default_the_critic_gets_its_updates_within_a_quarter_of_the_budget(clone):
    def lengths(*words):
        return tuple(dict(job_of("algorithm=sac", *words)[0].config.fine_tuning).values())

    assert lengths() == (0, 0)
    assert lengths(f"init_from={clone}") == (2000 + 5000, 10_000)  # 2,500 batches of 32, at 16 samples for each step
    assert lengths(f"init_from={clone}", "stop.env_steps=8000") == (800 + 2000, 4000)


def test_a_new_critic_gets_the_policys_statistics_and_sac_a_spread_to_explore_with(clone):
    weights, saved = job_of("algorithm=sac", f"init_from={clone}")[0].initial_weights, weights_of(clone, "best")
    np.testing.assert_equal(weights["twin.encoder.branches.0.scale"], saved["encoder.branches.0.scale"])
    assert np.exp(saved["log_std"]) < 0.15 and np.exp(weights["policy.bias"][1]) == pytest.approx(0.2)


def test_a_changed_network_takes_the_layers_that_fit_and_says_so(clone):
    job, warnings = job_of(
        "algorithm=apex_dpg", f"init_from={clone}", "network.hidden=[16,8]", "network.freeze=[policy]"
    )
    took, left, new = job.taken_over.split("; ")
    assert took == "init_from: took encoder.branches, encoder.dense.linear0, encoder.dense.norm0"
    assert left == "left encoder.dense.linear1, encoder.dense.norm1, log_std, policy"
    assert new == "starts anew with encoder.dense.linear1, encoder.dense.norm1, policy, critic, twin"
    assert "only a part of the policy" in warnings and "network.freeze names policy" in warnings
    assert job.config.fine_tuning.hold_steps == 0


class Normed(rlpipe.Network):
    size = 8

    def __init__(self, spec):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(spec.parts[0].shape[0], 8), nn.BatchNorm1d(8))

    def forward(self, obs):
        return self.layers(obs["obs"])


def test_a_network_of_ones_own_takes_the_scaler(clone):
    job, _ = job_of("algorithm=ppo", f"init_from={clone}", f"network._target_={__name__}.Normed")
    saved = weights_of(clone, "best")["encoder.branches.0.seen"]
    assert saved.any() and np.array_equal(job.initial_weights["encoder.obs_scalers.0.seen"], saved)


@pytest.mark.slow
def test_q_learning_starts_with_a_clones_choices_and_without_random_play():
    obs = np.random.default_rng(0).normal(size=(200, 4))
    write_logs(obs.repeat(2, 0), obs[:, 3] > 0, [0] * 200, [1] * 200, [True] * 200, spaces.Discrete(2))
    clone = learn("bc", "algorithm.lr=1e-2", updates=100).run_dir
    tuned = train("env=gym", "env.id=CartPole-v1", f"init_from={clone}", "stop.env_steps=10").run_dir
    assert (rlpipe.load_policy(tuned).act(obs) == rlpipe.load_policy(clone).act(obs, stochastic=False)).all()
    assert load_checkpoint(tuned).config["algorithm"]["epsilon_base"] == 0.4


def test_a_clone_that_draws_its_choices_is_evaluated_so_by_an_algorithm_that_can_draw():
    write_logs(np.zeros((80, 4)), [0, 1] * 20, [0] * 40, [1] * 40, [True] * 40, spaces.Discrete(2))
    words = ["env=cartpole", "cluster=inline", f"init_from={learn('bc', updates=1).run_dir}"]
    jobs = [prepare(*compose([*words, f"algorithm={name}"]), print) for name in ("ppo", "apex_dqn")]
    assert [job.config.evaluation.stochastic for job in jobs] == [True, False]


def test_a_frozen_part_keeps_its_weights_its_scaler_and_its_batch_statistics():
    own = f"network._target_={__name__}.Normed", "stop.env_steps=400", "cluster.cpu_graphs=false"
    first = train(*own).run_dir
    second = train(*own, f"init_from={first}", "network.freeze=[encoder]", "seed=1").run_dir
    before, after = weights_of(first, "best"), weights_of(second, "latest")
    moved = {name.partition(".")[0] for name in before if not np.array_equal(before[name], after[name])}
    assert "head" in moved and "encoder" not in moved and before["encoder.layers.1.running_mean"].any()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (
            "algorithm=sac network.freeze=[encodr]",
            "names encodr, which is no part of the module.\nDid you mean encoder",
        ),
        ("algorithm=ppo network.freeze=[encoder,policy,log_std,value,value_encoder]", "leaves nothing to train"),
        ("algorithm=sac init_from={} env._target_=null env.id=Pendulum-v1", r"other observations: obs float32 \[1\]"),
    ],
)
def test_what_cannot_work_is_refused(clone, words, message):
    with pytest.raises(rlpipe.ConfigError, match=message):
        job_of(*words.format(clone).split())


def test_a_policy_from_logs_is_played_within_their_bounds_once_an_environment_is_named(clone, capsys):
    with pytest.raises(rlpipe.ConfigError, match="no environment to play in.\nEstimate its value"):
        command.main([str(clone)])
    command.main([str(clone), "env._target_=logs.Valve", "--json"])
    assert json.loads(capsys.readouterr().out)["mean"] == pytest.approx(-5, abs=0.7)


def test_a_policy_that_meets_the_goal_already_ends_the_run_at_step_0(clone):
    result = rlpipe.train([*VALVE, "algorithm=ppo", f"init_from={clone}", "stop.eval_return=-9"], quiet=True)
    assert (result.metrics["num_env_steps_sampled_lifetime"], result.score.mean) == (0, pytest.approx(-5, abs=0.7))


@pytest.mark.slow
def test_on_ray_a_run_that_ends_at_once_has_still_evaluated_its_start(clone):
    words = [*VALVE[:2], *VALVE[3:], "algorithm=sac", f"init_from={clone}", "stop.env_steps=100"]
    assert rows_of(rlpipe.train(words, quiet=True).run_dir, "evaluations")[0]["env_steps"] == 0

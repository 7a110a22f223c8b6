"""`replay.hindsight`, with goal environments as users write them."""

import pickle
from pathlib import Path

import goal_envs
import numpy as np
import pytest
import torch
import yaml
from builders import make_job
from running import train

import rlpipe
from rlpipe.config.compose import Choices, compose
from rlpipe.config.from_python import compose_from_python
from rlpipe.config.hindsight import fit_hindsight
from rlpipe.config.preflight import prepare
from rlpipe.sources.goals import ACHIEVED, DESIRED
from rlpipe.spec.objects import as_targets
from rlpipe.store.checkpoints import load_checkpoint

LINE = "env=gym", "env._target_=goal_envs.Line"
BRIEF = "stop.env_steps=400", "replay.samples_per_insert=4"


def settled(name, hindsight="auto", wrappers=(), runtime="inline", **kwargs):
    """The goals that a learner gets, and the warnings."""
    env = {"id": None, "_target_": f"goal_envs.{name}", "kwargs": kwargs, "wrappers": list(wrappers)}
    job = make_job(env=env, replay={"hindsight": hindsight is True}, cluster={"runtime": runtime})
    values, warnings = job.config.plain(), []
    given = fit_hindsight(values, hindsight == "auto", Choices(), job.specs, warnings.append)
    assert values["replay"]["hindsight"] == (given is not None)
    return given and pickle.loads(pickle.dumps(given)).load(), warnings


def judged(goals):
    """For steps that arrive at their goal, beside it, and far from it."""
    rewards, ends = goals.judge(np.float32([[4], [3], [0]]), np.float32([[4], [4], [4]]))
    return (rewards - rewards[0]).tolist(), ends.tolist()


@pytest.mark.parametrize(
    ("name", "options", "rewards", "ends"),
    [
        ("Line", {}, [0, -1, -1], [True, False, False]),
        ("Line", {"ends": False}, [0, -1, -1], [False] * 3),
        ("Line", {"goal": 99}, [0, -1, -1], [True, False, False]),
        ("NeverEnds", {"goal": 99}, [0, -1, -1], [False] * 3),
        ("Strays", {}, [0, -1, -1], [False, False, True]),
        ("Dense", {}, [0, -1, -4], [True, False, False]),
        ("Dense", {"goal": 99}, [0, -1, -4], [False] * 3),
        ("OnlyBatches", {}, [0, -1, -1], [True, False, False]),
        ("Costly", {}, [0, -1, -1], [True, False, False]),
        ("Crashes", {}, [0, -1, -1], [True, False, False]),
        ("lines", {}, [0, -1, -1], [True, False, False]),
        ("Line", {"wrappers": ["goal_envs.HalvedForAnyGoal"]}, [0, -0.5, -0.5], [True, False, False]),
    ],
)
def test_a_learner_can_judge_any_goal(name, options, rewards, ends):
    goals, warnings = settled(name, **options)
    assert (judged(goals), warnings) == ((rewards, ends), [])


def test_a_compute_reward_that_takes_no_batch_works_with_a_warning():
    goals, (warning,) = settled("OneByOne")
    assert judged(goals) == ([0, -1, -1], [True, False, False])
    assert "takes no batch" in warning


def test_a_learner_opens_no_copy():
    before = goal_envs.Licensed.made
    goals, _ = settled("Licensed", runtime="ray")
    assert judged(goals)[0] == [0, -2, -2]
    assert (goal_envs.Licensed.made - before, goal_envs.Licensed.is_open) == (2, False)  # for the spaces, and the check


@pytest.mark.parametrize(("name", "cause"), [("ScaledByInfo", "reads `info`"), ("ReadsItsState", "whatever goals")])
def test_a_reward_that_needs_more_than_the_goals_turns_auto_off_and_is_refused_under_true(name, cause):
    goals, (warning,) = settled(name)
    assert goals is None
    assert cause in warning
    with pytest.raises(rlpipe.ConfigError, match=cause):
        settled(name, True)


def test_auto_is_off_without_compute_reward_and_false_is_always_off():
    assert settled("NoMethod") == settled("Disagrees", False) == (None, [])


@pytest.mark.parametrize(
    ("name", "wrappers", "example"),
    [
        ("Disagrees", [], r"achieved_goal=\[-?1.\] and desired_goal=\[2.\] it gives -1, and the step paid 0\."),
        ("Bonus", [], r"achieved_goal=\[2.\] and desired_goal=\[2.\] it gives 0, and the step paid 10\."),
        ("Line", ["goal_envs.Halved"], r"it gives -1, and the step paid -0.5\."),
    ],
)
def test_a_compute_reward_that_disagrees_with_step_is_refused_with_an_example(name, wrappers, example):
    with pytest.raises(rlpipe.ConfigError, match=example):
        settled(name, wrappers=wrappers)


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        (["env=cartpole"], "no achieved_goal and no desired_goal"),
        (["env=gym", "env._target_=goal_envs.NoMethod"], "no method compute_reward"),
        ([*LINE, "algorithm=r2d2"], "transitions, which R2D2 does not"),
        ([*LINE, "algorithm=ppo"], "transitions, which PPO does not"),
    ],
)
def test_true_names_what_is_missing(overrides, cause):
    with pytest.raises(rlpipe.ConfigError, match=cause):
        train(*overrides, "replay.hindsight=true")


def test_true_is_refused_in_a_game():
    job = make_job(replay={"hindsight": True})
    values = job.config.plain()
    values["env"]["kind"] = "pettingzoo"
    with pytest.raises(rlpipe.ConfigError, match="one agent"):
        fit_hindsight(values, False, Choices(), job.specs, print)


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ([], (True, 1, 32)),
        (["algorithm.n_step=3", "replay.samples_per_insert=4"], (True, 3, 4)),
        (["replay.hindsight=false"], (False, 3, 4)),
        (["algorithm=sac", "env._target_=goal_envs.Slide"], (True, 1, 64)),
    ],
)
def test_defaults_follow_hindsight_and_given_values_stay(overrides, expected):
    config = prepare(*compose([*LINE, "cluster=inline", *overrides]), print).config
    assert (config.replay.hindsight, config.algorithm["n_step"], config.replay.samples_per_insert) == expected


def test_auto_is_off_for_an_algorithm_of_sequences():
    assert not prepare(*compose([*LINE, "cluster=inline", "algorithm=r2d2"]), print).config.replay.hindsight


def test_a_default_of_the_users_own_class_stays():
    class Settings(rlpipe.ApexDQN.settings_type):
        n_step: int = 5

    class Own(rlpipe.ApexDQN):
        settings_type = Settings

    values, choices = compose_from_python([*LINE, "cluster=inline"], as_targets(algorithm=Own))
    assert prepare(values, choices, print).config.algorithm["n_step"] == 5


def watched(run):
    """The achieved and desired goals of the next observations, and the rewards, of all batches of a run."""
    goal_envs.Watched.batches.clear()
    run()
    columns = [(b.next_obs[ACHIEVED][:, 0], b.next_obs[DESIRED][:, 0], b.reward) for b in goal_envs.Watched.batches]
    return map(torch.cat, zip(*columns, strict=True))


def test_a_subclass_learns_from_a_prize_and_from_goals_that_no_step_has_shown_and_it_resumes():
    far = "+env.kwargs={goal: 99, prize: 5000, offset: 1e9}"  # float32 would merge all places
    own = "algorithm._target_=goal_envs.Watched", "algorithm.gamma=[[0,0.9],[600,0.8]]"
    runs = lambda: train(*LINE, far, *own, *BRIEF, "run_dir=run"), lambda: rlpipe.resume("run", ["stop.env_steps=600"])
    for run in runs:
        achieved, desired, reward = watched(run)
        assert (desired != 1e9 + 99).double().mean() == pytest.approx(0.8, abs=0.08)
        assert reward.tolist() == torch.where(achieved == desired, 5000, -1).tolist()
    shift = load_checkpoint("run").snapshot.weights["encoder.branches.1.shift"]
    assert shift - 1e9 == pytest.approx([50], abs=5)  # halfway between the desired goal and the achieved ones

    config = yaml.safe_load(Path("run/config.yaml").read_text())
    assert config["replay"].pop("hindsight") is True  # as in a run from before the key existed
    Path("run/config.yaml").write_text(yaml.safe_dump(config))
    _, desired, _ = watched(lambda: rlpipe.resume("run", ["stop.env_steps=900"]))
    assert desired.unique().tolist() == [1e9 + 99]


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ["sac", "apex_dpg"])
def test_continuous_algorithms_value_a_prize_that_only_hindsight_shows(algorithm):
    task = "env=gym", "env._target_=goal_envs.Slide", "+env.kwargs={goal: 9, prize: 10}", "replay.samples_per_insert=16"
    wide = "network.hidden=[128,128]"  # a narrow critic is slow to learn the distance to a goal on both sides
    policy = rlpipe.load_policy(train(*task, wide, f"algorithm={algorithm}", "stop.env_steps=2500").run_dir, "latest")
    for goal in (-1, 1):
        assert policy.act({"achieved_goal": np.zeros(1), "desired_goal": np.full(1, goal)}) * goal > 0
        assert policy.last_value == pytest.approx(10, abs=1)


@pytest.mark.slow
def test_a_learner_on_ray_gets_the_compute_reward_of_a_class_that_it_cannot_import():
    class Local(goal_envs.Line):
        def compute_reward(self, achieved_goal, desired_goal, info):
            return super().compute_reward(achieved_goal, desired_goal, info) + 1

    small = {"logger": "none", "stop.env_steps": 3000, "env.kwargs.goal": 99, "replay.samples_per_insert": 8}
    policy = rlpipe.load_policy(rlpipe.train(small, env=Local, quiet=True).run_dir, "latest")
    policy.act({"achieved_goal": np.zeros(1), "desired_goal": np.ones(1)})
    assert policy.last_value > 0.3  # no real step has paid anything

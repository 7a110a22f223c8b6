"""Batched simulators: every way of resetting and every kind of array gives the true transitions."""

import json
import subprocess
import sys
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from builders import PPO, make_job
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorEnv
from gymnasium.vector.utils import batch_space
from running import COMMAND, PATIENCE_S, train

import rlpipe
from rlpipe.acting.env_runner import EnvRunner
from rlpipe.algorithms.modules import algorithms_of, fresh_weights
from rlpipe.config.compose import compose
from rlpipe.config.preflight import prepare
from rlpipe.runtime.evaluators import make_evaluator
from rlpipe.sources.info import numbers_of, successes
from rlpipe.spec.reports import Counters, EvaluationRequest, Snapshot
from rlpipe.spec.targets import Given

NEXT, SAME, DISABLED = MODES = list(AutoresetMode)
SEEN = spaces.Box(0, np.inf, (3,))  # the copy, its episode, and the step in that


class Clocks(VectorEnv):
    """Copy i's episodes last `lengths[i]` steps, and step t pays t. Even copies terminate, and odd ones are cut.

    It gives the same array at every step, and overwrites it.
    """

    single_observation_space, single_action_space = SEEN, spaces.Discrete(2)

    def __init__(self, num_envs, mode=SAME, lengths=(3, 4, 5), to=np.asarray, has_final=True, declares=True):
        self.num_envs, self.mode, self.to, self.has_final = num_envs, mode, to, has_final
        self.metadata = {"autoreset_mode": mode} if declares else {}
        self.observation_space = batch_space(SEEN, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)
        self.lengths, self.x = np.resize(lengths, num_envs), np.zeros((num_envs, 3), np.float32)
        self.x[:, 0], self.steps = np.arange(num_envs), 0

    def _restart(self, which):
        self.x[which, 1] += 1
        self.x[which, 2] = 0

    def reset(self, *, seed=None, options=None):
        self._restart(np.asarray((options or {}).get("reset_mask", np.ones(self.num_envs, bool))))
        self.done = np.zeros(self.num_envs, bool)
        return self.to(self.x), {}

    def step(self, actions):
        assert type(actions) is type(self.to(self.x))
        self.steps += 1
        self.x[:, 2] += 1
        if self.mode == NEXT:
            self._restart(self.done)
        reward, self.done, is_even = self.x[:, 2].copy(), self.x[:, 2] >= self.lengths, self.x[:, 0] % 2 == 0
        info = {"height": self.to(10 * reward)}
        if self.mode == SAME:
            info |= {"final_obs": self.to(self.x.copy())} if self.has_final else {}
            self._restart(self.done)
        return self.to(self.x), self.to(reward), self.to(self.done & is_even), self.to(self.done & ~is_even), info


class ResetsAll(Clocks):
    def reset(self, *, seed=None, options=None):
        return super().reset()


class Clock(gymnasium.Env):
    observation_space, action_space = SEEN, spaces.Discrete(2)

    def __init__(self, index):
        self.index, self.episode = index, 0

    def reset(self, *, seed=None, options=None):
        self.episode, self.t = self.episode + 1, 0
        return np.float32([self.index, self.episode, 0]), {"height": -1}

    def step(self, action):
        self.t += 1
        done, is_even = self.t == 3 + self.index % 3, self.index % 2 == 0
        obs = np.float32([self.index, self.episode, self.t])
        return obs, self.t, done and is_even, done and not is_even, {"height": 10 * self.t}


def gymnasiums_own(num_envs, mode):
    return SyncVectorEnv([lambda i=i: Clock(i) for i in range(num_envs)], autoreset_mode=mode)


def job_for(target, copies=6, length=8, algorithm=None, **kwargs):
    env = {"id": None, "_target_": Given.of("env._target_", "clocks", target), "kwargs": kwargs}
    return make_job(
        env=env | {"final_info_keys": ["height"]},
        cluster={"num_envs_per_env_runner": copies, "rollout_fragment_length": length},
        evaluation={"episodes": 6, "max_copies": 4},
        **({"algorithm": algorithm} if algorithm else {}),
    )


def joined(fragments):
    columns = {name: np.concatenate([getattr(f, name) for f in fragments]) for name in ("reward", "first", "final")}
    more = {"terminated": [f.terminated for f in fragments], "obs": [f.obs["obs"] for f in fragments]}
    return columns | {name: np.concatenate(arrays) for name, arrays in more.items()}


def steps_in(fragments, lengths):
    """Each real step's copy, episode and time, after a check that the next row shows what that step led to."""
    rows = joined(fragments)
    is_step = ~rows["final"][:-1]
    obs, following = rows["obs"][:-1][is_step], rows["obs"][1:][is_step]
    copy, t = obs[:, 0].astype(int), obs[:, 2]
    is_end = t + 1 == np.resize(lengths, rows["obs"].shape[1])[copy]
    assert (following == obs + np.float32([0, 0, 1])).all()
    assert (rows["reward"][:-1][is_step] == t + 1).all()
    assert (rows["terminated"][:-1][is_step] == (is_end & (copy % 2 == 0))).all()
    assert rows["final"][1:][is_step][is_end].all()
    assert (rows["first"][1:] == rows["final"][:-1]).all()
    assert len(np.unique(obs, axis=0)) == len(obs)
    return obs


KINDS = [(Clocks, {"to": to}) for to in (np.asarray, torch.as_tensor)] + [(gymnasiums_own, {})]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(("target", "kwargs"), KINDS, ids=["numpy", "torch", "gymnasium"])
def test_fragments_hold_each_step_once_with_its_true_next_observation(target, kwargs, mode):
    runner = EnvRunner(job_for(target, mode=mode, **kwargs), 0)
    fragments = [runner.sample() for _ in range(6)]
    steps = steps_in(fragments, (3, 4, 5))
    for copy in range(6):  # nothing is missing from any copy's first five episodes
        assert ((steps[:, 0] == copy) & (steps[:, 1] <= 5)).sum() == 5 * (3 + copy % 3)
    assert {total for fragment in fragments for total in fragment.tally.returns} == {6, 10, 15}
    total, count = fragments[0].tally.sums["env_runners/info/height"]
    assert total == 10 * sum(fragments[0].tally.lengths) and count == len(fragments[0].tally.lengths)


@pytest.mark.parametrize("mode", MODES)
def test_an_evaluation_plays_whole_episodes_and_cuts_long_ones(mode):
    job = job_for(Clocks, mode=mode, lengths=(3, 4, 2000))
    evaluator = make_evaluator(algorithms_of(job), job.config.env, job.config.evaluation)
    evaluator.start(EvaluationRequest(Snapshot(Counters(), fresh_weights(job)), seed=0, episodes=5))
    evaluation = evaluator.advance(np.inf)
    assert evaluation.returns == [6, 10, 500_500, 6, 10]
    assert (evaluation.lengths, evaluation.num_cut) == ([3, 4, 1000, 3, 4], 1)


@pytest.mark.parametrize("mode", [SAME, DISABLED])
def test_short_episodes_beside_an_endless_one_build_no_backlog_and_lose_no_step(mode):
    lengths = (1, 2, 10**6)
    runner = EnvRunner(job_for(Clocks, copies=3, mode=mode, lengths=lengths), 0)
    fragments = [runner.sample() for _ in range(50)]
    steps = steps_in(fragments, lengths)
    endless = np.sort(steps[steps[:, 0] == 2, 2])
    assert (endless == np.arange(len(endless))).all()
    assert runner.source.own_env.steps - len(endless) <= 2 * 8
    assert len(steps) >= 3 * (runner.source.own_env.steps - 2 * 8)
    assert {total for fragment in fragments for total in fragment.tally.returns} == {1, 3}


@pytest.mark.parametrize("mode", MODES)
def test_returns_bootstrap_from_the_final_observation_of_a_cut_episode(mode):
    class Timed(rlpipe.PPO):
        def decide(self, module, inputs):
            made = super().decide(module, inputs)
            return rlpipe.Decision(made.action, 100 * inputs.obs["obs"][:, 2], made.state, made.extras)

    algorithm = PPO | {"_target_": Given.of("algorithm._target_", "Timed", Timed), "gae_lambda": 0}
    runner = EnvRunner(job_for(Clocks, algorithm=algorithm, mode=mode), 0)
    for fragment in [runner.sample() for _ in range(5)]:
        is_step = ~fragment.final
        after = fragment.obs["obs"][..., 2] + 1
        expected = after + 0.5 * 100 * after * ~fragment.terminated
        np.testing.assert_allclose(fragment.notes["return"][is_step], expected[is_step])


def test_episodes_of_one_length_stop_ending_together_where_copies_can_be_reset_apart():
    runner = EnvRunner(job_for(Clocks, copies=20, mode=DISABLED, lengths=(10,)), 0)
    fragments = [runner.sample() for _ in range(6)]
    steps_in(fragments, (10,))
    assert sorted(runner.source.own_env.x[:, 2]) == sorted([*range(10)] * 2)
    assert {total for fragment in fragments for total in fragment.tally.returns} == {55}  # none of those that it cut


def test_a_simulator_that_can_only_reset_all_its_copies_keeps_its_true_transitions():
    runner = EnvRunner(job_for(ResetsAll, copies=20, mode=DISABLED, lengths=(10,)), 0)
    fragments = [runner.sample() for _ in range(6)]
    steps_in(fragments, (10,))
    assert [total for fragment in fragments for total in fragment.tally.returns].count(55) > 60


def test_no_python_runs_for_each_copy():
    def calls_with(copies):
        runner, calls = EnvRunner(job_for(Clocks, copies=copies), 0), []
        runner.sample()
        sys.setprofile(lambda frame, event, argument: calls.append(event))
        try:
            for _ in range(4):
                runner.sample()
        finally:
            sys.setprofile(None)
        return len(calls)

    assert calls_with(3000) < 1.2 * calls_with(30)


def job_of(target, *overrides):
    values, choices = compose(["cluster=inline", "logger=none", "env=gym", "env.id=any", *overrides])
    values["env"] |= {"id": None, "_target_": Given.of("env._target_", "clocks", target)}
    return prepare(values, choices, warn=lambda message: None)


def test_sizes_follow_thousands_of_copies_unless_the_user_has_set_them():
    def points(num_envs):
        return Clocks(num_envs, lengths=(20,))

    config = job_of(points, "cluster.num_envs_per_env_runner=4096").config
    assert (config.cluster.rollout_fragment_length, config.replay.learning_starts) == (8, 20 * 4096)
    assert (config.evaluation.every_env_steps, config.evaluation.episodes) == (65_536, 256)
    config = job_of(points, "+env.kwargs.num_envs=4096", "cluster.rollout_fragment_length=16").config
    assert (config.cluster.num_envs_per_env_runner, config.cluster.rollout_fragment_length) == (4096, 16)


def test_an_object_keeps_its_own_number_of_copies_and_trains():
    result = rlpipe.train(["cluster=inline", "logger=none", "stop.env_steps=500"], env=Clocks(3), quiet=True)
    assert rlpipe.load_policy(result.run_dir).act([0, 1, 0]) in (0, 1)
    assert result.metrics["evaluation/episode_return_mean"] == (7 * 6 + 7 * 10 + 6 * 15) / 20


@pytest.mark.parametrize(
    ("kwargs", "message"),
    [
        ({"has_final": False}, "no final observation for an episode that it cut"),
        ({"declares": False}, "resets a copy within the step"),
        ({"declares": False, "has_final": False}, "resets a copy within the step"),
        ({"to": lambda x: x[:1]}, r"gave an array of shape \[1, 3\] as an observation"),
    ],
)
def test_a_simulator_that_would_give_wrong_transitions_is_refused(kwargs, message):
    with pytest.raises(rlpipe.ConfigError, match=message):
        job_of(lambda num_envs: Clocks(num_envs, **kwargs))


def test_true_ends_need_no_final_observation():
    runner = EnvRunner(job_for(lambda: Clocks(1, has_final=False), copies=1), 0)
    assert runner.sample().terminated[:, 0].tolist() == [False, False, True, False] * 2


def test_vector_wrappers_keep_an_id_batched_and_single_ones_are_refused_on_a_batch():
    clip = "env.wrappers=[{_target_:gymnasium.wrappers.vector.ClipReward,max_reward:0.5}]"
    metrics = train("env=gym", "env.id=CartPole-v1", clip).metrics
    assert metrics["evaluation/episode_return_mean"] == metrics["evaluation/episode_len_mean"] / 2
    with pytest.raises(rlpipe.ConfigError, match="wraps a single environment"):
        job_of(Clocks, "env.wrappers=[gymnasium.wrappers.FlattenObservation]")


def test_a_registered_simulator_that_resets_within_the_step_runs_in_torch(monkeypatch):
    registration = gymnasium.envs.registration.EnvSpec("Clocks-v0", vector_entry_point=Clocks)
    monkeypatch.setitem(gymnasium.registry, "Clocks-v0", registration)
    job = make_job(env={"id": "Clocks-v0", "kwargs": {"to": torch.as_tensor}}, cluster={"num_envs_per_env_runner": 6})
    runner = EnvRunner(job, 0)
    assert len(steps_in([runner.sample() for _ in range(3)], (3, 4, 5))) > 100


JAX = f"""
import sys
sys.path[:0] = [{str(Path(__file__).parent)!r}, {str(Path(__file__).parents[1])!r}]
import jax.numpy as jnp
from test_batched import *
for mode in MODES:
    runner = EnvRunner(job_for(Clocks, mode=mode, to=jnp.array), 0)
    assert len(steps_in([runner.sample() for _ in range(3)], (3, 4, 5))) > 100
assert job_of(lambda num_envs: Clocks(num_envs, to=jnp.array)).config.env.max_copies is None
"""


def test_jax_arrays():
    """In a process of its own, since one that has started JAX cannot fork safely."""
    pytest.importorskip("jaxlib")
    ran = subprocess.run([sys.executable, "-c", JAX], capture_output=True, text=True, timeout=PATIENCE_S)
    assert ran.returncode == 0, ran.stderr


@pytest.mark.slow
def test_envpool_trains_as_it_is_on_ray_and_its_seed_picks_the_episodes():
    pytest.importorskip("envpool")
    env = ["env=gym", "env._target_=envpool.make_gymnasium", "+env.kwargs.task_id=CartPole-v1"]
    rest = ["algorithm=ppo", "logger=none", "run_dir=run", "stop.env_steps=1e5"]
    subprocess.run([*COMMAND, *env, *rest], check=True, timeout=PATIENCE_S)

    def returns(seed):
        command = [*COMMAND, "eval", "run", "--json", f"--seed={seed}", "evaluation.epsilon=1"]
        return json.loads(subprocess.check_output(command))["returns"]

    assert json.loads(Path("run/summary.json").read_text())["score"]["mean"] > 400
    assert returns(0) == returns(0) != returns(1)


@pytest.mark.parametrize(
    ("target", "overrides", "message"),
    [
        (lambda num_envs: ResetsAll(num_envs, DISABLED), [], "the others' observations have changed too"),
        (lambda num_envs: Clocks(2 * num_envs), [], "was asked for num_envs=2, and made 4 copies"),
        (Clocks, ["env.action_mask=method"], r"it has no action_masks\(\)"),
    ],
)
def test_a_simulator_that_does_not_do_as_it_is_asked_is_refused(target, overrides, message):
    with pytest.raises(rlpipe.ConfigError, match=message):
        job_of(target, *overrides)


def test_a_number_of_copies_among_the_arguments_holds_everywhere():
    def only_six(num_envs):
        assert num_envs == 6
        return Clocks(num_envs)

    job = job_of(only_six, "+env.kwargs.num_envs=6")
    assert make_evaluator(algorithms_of(job), job.config.env, job.config.evaluation).source.count == 6


def test_the_masks_of_gymnasiums_own_copies_are_obeyed():
    class Masked(Clock):
        def action_masks(self):
            return np.array([self.t % 2, 1 - self.t % 2])

    job = job_of(lambda: SyncVectorEnv([lambda i=i: Masked(i) for i in range(3)]), "env.action_mask=method")
    fragment = EnvRunner(job, 0).sample()
    assert (fragment.action == 1 - fragment.obs["obs"][..., 2] % 2)[~fragment.final].all()


def test_info_counts_only_for_the_copies_that_gave_it():
    info = {"episode": {"r": np.array([7.0, 0.0]), "_r": np.array([True, False])}, "success": 0.1}
    given, values = numbers_of(info, ["episode.r"], np.ones(2, bool))["episode.r"]
    assert values[given].tolist() == [7]
    assert successes(info, 2) is None

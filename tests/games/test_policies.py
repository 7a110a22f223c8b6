"""Several learning policies in one run, on games whose true values are known."""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from builders import PPO, make_job
from running import SMALL, rows_of, summary_of, train

import rlpipe
from rlpipe.acting.agent import Agent
from rlpipe.acting.env_runner import EnvRunner
from rlpipe.algorithms.modules import set_weights
from rlpipe.cli.commands.eval import main as evaluate
from rlpipe.cli.commands.export import main as export
from rlpipe.cli.main import main
from rlpipe.config.compose import compose
from rlpipe.config.preflight import prepare
from rlpipe.learning.loop import LearnerLoop
from rlpipe.report.page import make_report
from rlpipe.report.runs import load_runs
from rlpipe.runtime.inline import InlineRunners
from rlpipe.runtime.rebuild import algorithm_from
from rlpipe.spec.lineup import SOLE
from rlpipe.spec.spaces import STATE
from rlpipe.store.checkpoints import load_checkpoint, take_over

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:minari")

NAMED = "+env.policies={hunters:[adversary_*],prey:[agent_*]}"
QUICK = ["algorithm.lr=1e-2", "algorithm.gamma=0.1", "cluster.num_envs_per_env_runner=12", "evaluation.episodes=8"]
UNIT = 1000
RETURN, BEST = "evaluation/episode_return_mean", "evaluation/best_return_mean"


def game(name):
    return ["env=pettingzoo", f"env._target_=tiny_games.{name}"]


TAG = [*game("Tag"), NAMED, f"+env.kwargs.unit={UNIT}", *QUICK]


def trained(tmp_path_factory, *overrides):
    return str(train(*overrides, f"run_dir={tmp_path_factory.mktemp('shared') / 'run'}").run_dir)


@pytest.fixture(scope="module")
def tag(tmp_path_factory):
    return trained(tmp_path_factory, *TAG, "stop.env_steps=3000", "evaluation.every_env_steps=1000")


@pytest.fixture(scope="module")
def blindfold(tmp_path_factory):
    return trained(tmp_path_factory, *game("Blindfold"), *QUICK, "algorithm=ppo", "stop.env_steps=3000")


def assert_plays_tag_perfectly(run_dir, checkpoint="best"):
    assert rlpipe.load_policy(run_dir, checkpoint, agent="adversary_1").act(UNIT * np.eye(3)).tolist() == [0, 1, 2]
    assert rlpipe.load_policy(run_dir, checkpoint, agent="agent_0").act(np.eye(2)).tolist() == [0, 1]


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        (game("Tag"), ("adversary", "adversary", "agent")),
        ([*game("Tag"), "env.policies=each"], ("adversary_0", "adversary_1", "agent_0")),
        ([*game("Tag"), NAMED], ("hunters", "hunters", "prey")),
        (game("Squad"), ("", "")),
        ([*game("Squad"), "env.policies=shared"], ("", "")),
    ],
)
def test_the_agents_are_shared_out_among_policies(overrides, expected):
    job = prepare(*compose(overrides), print, on_this_machine=False)
    assert job.lineup.policies == expected and set(job.specs) == set(expected)


@pytest.mark.parametrize(
    ("overrides", "named"),
    [
        ([*game("Tag"), "+env.policies={hunters:[adversary_0],prey:[agent_*]}"], "matches the agent adversary_1"),
        ([*game("Tag"), "+env.policies={all:[a*],prey:[agent_*]}"], "the agent agent_0 more than once"),
        ([*game("Tag"), "+env.policies={one:[adversary_1],two:[*_0]}"], "adversary_0 and agent_0"),
        ([*game("Tag"), "env.policies=shared"], "adversary_0 and agent_0"),
        ([*game("Tag"), "+env.policies={hunters:[ad*],prey:[ag*],owls:[owl*]}"], "env.policies.owls matches no agent"),
        ([*game("Newcomers"), "env.policies=each"], "possible_agents"),
        (game("KeepsTotals"), "do not add up"),
        (game("BareReset"), "reset"),
    ],
)
def test_bad_input_exits_2_with_its_cause_and_cure(overrides, named, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["rlpipe", "cluster=inline", "logger=none", *SMALL, *overrides])
    with pytest.raises(SystemExit) as exit:
        main()
    cause, cure = capsys.readouterr().err.splitlines()
    assert exit.value.code == 2 and named in cause and cure and not Path("outputs").exists()


def test_each_policy_has_its_own_spaces_and_scales(tag):
    """The hunters' observations and rewards are 1,000 times the prey's."""
    assert_plays_tag_perfectly(tag)
    saved = load_checkpoint(tag, "latest")
    hunters, prey = (saved.for_agent(agent).snapshot.weights for agent in ("adversary_0", "agent_0"))
    assert hunters["reward_unit"] / prey["reward_unit"] == pytest.approx(UNIT, rel=0.3)
    # One of three lamps is lit for the hunters, and one of two for the prey.
    assert hunters["encoder.branches.0.shift"] == pytest.approx([UNIT / 3] * 3, rel=0.15)
    assert prey["encoder.branches.0.shift"] == pytest.approx([1 / 2] * 2, rel=0.15)


def test_each_policy_has_its_own_replay_and_metrics(tag):
    row = rows_of(tag)[-1]
    hunters, prey = (row[f"policies/{policy}/replay/size"] for policy in ("hunters", "prey"))
    assert hunters + prey == row["replay/size"] and hunters == pytest.approx(2 * prey, rel=0.3)
    for name in ("num_updates_lifetime", "env_runners/episode_return_mean"):
        assert row[f"policies/hunters/{name}"] and row[f"policies/prey/{name}"]
    assert row[RETURN] == pytest.approx((row[f"policies/hunters/{RETURN}"] + row[f"policies/prey/{RETURN}"]) / 2)
    assert row["policies/hunters/learners/loss"] != row["policies/prey/learners/loss"]
    for policy, best in {"hunters": 4 * UNIT, "prey": 8 / 3}.items():
        assert row[f"policies/{policy}/score/low"] < best < row[f"policies/{policy}/score/high"] < 2 * best


def test_a_resume_keeps_each_replay_and_each_sides_best_policy(tag):
    """An untrained run's weights take the place of the latest ones, so nothing after the resume is as good."""
    shutil.copytree(tag, "run")
    before, saved = rows_of("run")[-1], load_checkpoint("run")
    assert take_over("run", str(train(*TAG, "stop.env_steps=1", "algorithm.lr=1e-12", "seed=1").run_dir), 0)
    after = rlpipe.resume("run", ["stop.env_steps=3600", "algorithm.lr=1e-12"], quiet=True).metrics
    for name in ("replay/size", "num_updates_lifetime"):
        for policy in ("hunters", "prey"):
            assert 1 < after[f"policies/{policy}/{name}"] / before[f"policies/{policy}/{name}"] < 1.5
    # With two lamps, an untrained prey may be perfect by chance. This seed's is not.
    assert all(
        after[f"policies/{side}/{RETURN}"] < after[f"policies/{side}/{BEST}"] - 1 for side in ("hunters", "prey")
    )
    np.testing.assert_equal(load_checkpoint("run").snapshot.weights, saved.snapshot.weights)
    assert all(load_checkpoint("run").counters_of(policy) == saved.counters_of(policy) for policy in saved.specs)


@pytest.mark.slow
def test_a_takeover_brings_every_policy_and_the_pool_and_leaves_every_replay(tag):
    weak = str(train(*TAG, "stop.env_steps=600", "algorithm.lr=1e-12").run_dir)
    before, theirs = (load_checkpoint(run_dir, "latest").snapshot for run_dir in (weak, tag))
    assert take_over(weak, tag, 600)
    after = load_checkpoint(weak, "latest").snapshot
    np.testing.assert_equal((after.weights, after.learner), (theirs.weights, theirs.learner))
    assert (after.counters, after.parts) == (before.counters, before.parts)
    assert [rival.env_steps for rival in after.pool] == [rival.env_steps for rival in theirs.pool] != []
    rlpipe.resume(weak, ["stop.env_steps=1200"], quiet=True)
    assert_plays_tag_perfectly(weak, "latest")
    assert_plays_tag_perfectly(weak)


@pytest.mark.slow
def test_init_from_gives_each_policy_its_own_weights(tag):
    pupil = train(*TAG, f"init_from={tag}", "stop.env_steps=600", "algorithm.lr=1e-12").run_dir
    assert_plays_tag_perfectly(pupil, "latest")


@pytest.mark.parametrize(("agent", "message"), [(None, "several policies: hunters, prey"), ("owl", "the agent owl")])
def test_loading_or_exporting_one_of_several_policies_needs_an_agent_of_the_game(tag, agent, message):
    with pytest.raises(rlpipe.ConfigError, match=message):
        rlpipe.load_policy(tag, agent=agent)
    with pytest.raises(rlpipe.ConfigError, match=message):
        export([tag, "--format=onnx", "--out=policy.onnx", *(["--agent", agent] if agent else [])])


@pytest.mark.parametrize("video", [[], ["--video=game.gif"]])
def test_eval_scores_each_side_against_random_players(tag, video, capsys):
    evaluate([tag, "--json", "--episodes=300", *video])
    result = json.loads(capsys.readouterr().out)
    assert result["policy_returns"] == pytest.approx({"hunters": 4 * UNIT, "prey": 8 / 3}, rel=0.15)
    assert result["agent_returns"]["adversary_0"] == result["policy_returns"]["hunters"] / 2
    if video:
        assert (result["video"]["length"], result["video"]["whole"], Path("game.gif").exists()) == (4, True, True)


def test_the_report_draws_each_policy_and_says_whom_the_sides_met(tag):
    (run,), _ = load_runs([tag])
    report, evaluations = make_report([run]), rows_of(tag, "evaluations")
    for policy in ("hunters", "prey"):
        drawn = run.progress.curves[f"evaluation return of {policy}", "env_steps"].tolist()
        assert drawn == [[row["env_steps"], row["policy_returns"][policy]] for row in evaluations]
        assert f"evaluation return of {policy}" in report.html and f"training return of {policy}" in report.html
    assert "each side was scored by itself against random players" in report.html


@pytest.mark.slow
def test_each_policy_is_exported_as_episodes_and_taught_by_its_own_dataset(tag):
    import minari

    for policy, agent, count in [("hunters", "adversary_0", 2 * 20), ("prey", "agent_0", 20)]:
        export([tag, "--format=minari", f"--agent={agent}", f"--out=shown/{policy}", "--episodes=20"])
        episodes = list(minari.MinariDataset(Path(f"shown/{policy}/data")))
        assert len(episodes) == count and all(episode.terminations.tolist() == [0, 0, 0, 1] for episode in episodes)
        assert all((episode.observations[:-1].argmax(1) == episode.actions).all() for episode in episodes)
    row = train(*TAG, "replay.demonstrations=shown", "stop.env_steps=600").metrics
    assert row["policies/hunters/num_updates_lifetime"] and row["policies/prey/num_updates_lifetime"]
    shutil.rmtree("shown/prey")
    with pytest.raises(rlpipe.ConfigError, match="shown/prey is no Minari dataset"):
        train(*TAG, "replay.demonstrations=shown")
    shutil.copytree("shown/hunters", "shown/prey")
    with pytest.raises(rlpipe.ConfigError, match="shown/prey has other observations"):
        train(*TAG, "replay.demonstrations=shown")


def test_a_game_with_one_policy_is_taught_by_one_dataset():
    import minari

    teacher = train(*game("Squad"), "env.self_play=false", "stop.env_steps=1").run_dir
    export([str(teacher), "--format=minari", "--out=shown", "--episodes=2"])
    dataset = minari.MinariDataset(Path("shown/data"))
    assert sorted(episode.rewards.tolist() for episode in dataset) == [[1], [1], [1, 1, 1], [1, 1, 1]]
    env = {"kind": "pettingzoo", "id": None, "_target_": "tiny_games.Squad"}
    replay = {"demonstrations": "shown", "demonstration_share": 0.5}
    job = make_job(env=env, replay=replay, stop={"env_steps": 64}, cluster={"num_envs_per_env_runner": 2})
    (loop := LearnerLoop(job, InlineRunners(job))).advance(np.inf)
    samples = [loop.trainees[SOLE].feed.sample() for _ in range(30)]
    assert {reward for each in samples for reward in each.batch.reward[each.keys < 0].tolist()} == {1, 1.5, 1.75}


@pytest.mark.slow
def test_agents_that_the_game_does_not_list_are_trained_and_scored_as_a_team():
    assert train(*game("Newcomers"), *QUICK).score.mean == 5


@pytest.mark.slow
def test_a_teams_policies_are_scored_and_chosen_together():
    run_dir = train(*game("Crew"), *QUICK, "evaluation.every_env_steps=500", "stop.env_steps=2000").run_dir
    saved, row = load_checkpoint(run_dir), rows_of(run_dir)[-1]
    assert saved.counters_of("pilot") == saved.counters_of("navigator") and not saved.config["env"]["self_play"]
    assert summary_of(run_dir)["score"]["mean"] == row[RETURN] == 8
    assert row[f"policies/pilot/{RETURN}"] == row[f"policies/navigator/{RETURN}"] == 4


def squads_first_returns(policies):
    """PPO's return at each agent's first step with gamma 0.5, by policy, and the means of the runner's metrics."""
    env = {"kind": "pettingzoo", "id": None, "_target_": "tiny_games.Squad", "policies": policies}
    job = make_job(env=env, algorithm=PPO | {"gae_lambda": 1.0}, cluster={"num_envs_per_env_runner": 2})
    runner, found, means = EnvRunner(job, 0), {}, {}
    for fragment in (runner.sample() for _ in range(8)):
        whole = fragment.first[:4] & ~fragment.final[:4]  # these episodes end within the fragment
        found.setdefault(fragment.policy, set()).update(fragment.notes["return"][:4][whole].round(4).tolist())
        means |= fragment.tally.means()
    return found, means


def test_a_teams_reward_counts_once_for_each_agent():
    found, means = squads_first_returns("shared")
    assert found == {"": {1, 1 + 0.5 + 0.25}} and means["env_runners/episode_return_mean"] == 1 + 3


def test_an_agents_death_ends_neither_its_teammates_episode_nor_the_game():
    found, means = squads_first_returns("each")
    assert found == {"medic": {1}, "scout": {1 + 0.5 + 0.25}} and means["env_runners/episode_len_mean"] == 3
    assert [means[f"policies/{name}/env_runners/episode_return_mean"] for name in ("medic", "scout")] == [1, 3]


def test_the_global_state_reaches_the_critic_and_not_the_actor(blindfold):
    saved = load_checkpoint(blindfold, "latest").for_agent("pilot")
    agent = Agent(algorithm_from(saved.config, saved.spec, saved.snapshot.counters), 3)
    set_weights(agent.module, saved.snapshot.weights)
    state = np.float32(np.c_[np.eye(3), [[1, 0, 1, 0]] * 3])  # each lamp of the pilot, the navigator's, and the seat
    decision = agent.decide({"obs": np.zeros((3, 3), np.float32), STATE: state})
    assert decision.value[0] - decision.value[1:].mean() == pytest.approx(3, abs=0.8)
    assert len(set(decision.action.tolist())) == 1
    # A pilot that saw its lamp would return 2 in training, and a blind one returns 1 + 1/3.
    assert rows_of(blindfold)[-1]["policies/pilot/env_runners/episode_return_mean"] < 1.7
    assert rlpipe.load_policy(blindfold, "latest", agent="pilot").act(np.zeros(3)) == decision.action[0]


@pytest.mark.slow
@pytest.mark.parametrize(("run", "agent", "lamps"), [("tag", "agent_0", 2), ("blindfold", "pilot", 3)])
def test_an_export_is_the_agents_policy_and_takes_no_global_state(run, agent, lamps, request):
    import onnxruntime
    from ray.rllib.core.rl_module import RLModule

    run_dir, obs = request.getfixturevalue(run), np.eye(lamps, dtype=np.float32)
    expected = rlpipe.load_policy(run_dir, agent=agent).act(obs).tolist()
    for kind in ("onnx", "rllib"):
        export([run_dir, f"--format={kind}", f"--agent={agent}", f"--out={kind}"])
    session, module = onnxruntime.InferenceSession("onnx"), RLModule.from_checkpoint(Path("rllib").absolute())
    assert [given.name for given in session.get_inputs()] == ["obs"] and module.observation_space.shape == (lamps,)
    assert session.run(None, {"obs": obs})[0].tolist() == expected
    assert module.forward_inference({"obs": torch.tensor(obs)})["actions"].tolist() == expected


def test_a_ppo_whose_module_knows_no_global_state_plays_without_one(monkeypatch):
    class Blind(rlpipe.PPO):
        def decide(self, module, inputs):
            inputs.obs[STATE] = 0 * inputs.obs[STATE] if STATE in inputs.obs else None
            return super().decide(module, inputs)

    def reads_state(*overrides):
        values, choices = compose(["algorithm=ppo", "cluster=inline", "logger=none", *game("Blindfold"), *overrides])
        return prepare(values, choices, pytest.fail).config.env.global_state

    monkeypatch.setattr(rlpipe, "Blind", Blind, raising=False)
    assert reads_state() and not reads_state("algorithm._target_=rlpipe.Blind")


def test_with_no_lag_allowed_no_runner_begins_a_round_before_all_policies_have_trained():
    class Eager(InlineRunners):
        """As on Ray, a fragment is begun as soon as there is room for it."""

        def receive(self, timeout, current, room):
            begun = vars(self).setdefault("begun", [])
            while len(begun) < min(2, room):
                begun.append(super().receive(timeout, current, room))
            return begun.pop(0)

    settings = ["algorithm=ppo", "cluster=inline", "logger=none", "algorithm.max_policy_lag=0", "stop.env_steps=2000"]
    job = prepare(*compose([*settings, *TAG]), lambda message: None)
    loop, counts = LearnerLoop(job, Eager(job)), {}
    while not counts.get("stopped"):
        progress = loop.advance(1)
        counts |= progress.tally.counts | {"stopped": progress.stop_reason}
    assert "learners/num_stale_fragments" not in counts

"""Whole runs: their score, what chooses their best policy, and what a resume keeps."""

import shutil

import gymnasium
import pytest
from builders import make_experiment
from running import SMALL, rows_of, summary_of

import rlpipe
from rlpipe.api.console import advice
from rlpipe.spec import metrics
from rlpipe.spec.reports import Counters
from rlpipe.store.checkpoints import load_checkpoint, take_over


class Shop(gymnasium.Env):
    """Two steps. Action 1 pays `reward` and costs 1, which `info` adds up. It raises with the chance `risk`."""

    observation_space, action_space = gymnasium.spaces.Discrete(3), gymnasium.spaces.Discrete(2)

    def __init__(self, reward=1.0, noise=0.0, risk=0.0):
        self.reward, self.noise, self.risk = reward, noise, risk

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = self.cost = 0
        return 0, {}

    def step(self, action):
        if self.np_random.random() < self.risk:
            raise RuntimeError("the till jammed")
        self.t, self.cost = self.t + 1, self.cost + int(action)
        reward = self.reward * action + self.noise * self.np_random.normal()
        return self.t, reward, self.t == 2, False, {"cost": self.cost, "t": self.t, "success": self.cost == 2}


def shop(*overrides, quiet=True, **more):
    settings = [*SMALL, "cluster=inline", "logger=none", "run_dir=run", "stop.env_steps=960", "algorithm.lr=0.01"]
    return rlpipe.train([*settings, *overrides], env=Shop, quiet=quiet, **more)


def resume(*overrides):
    return rlpipe.resume("run", list(overrides), env=Shop, quiet=True)


def test_the_score_is_in_the_summary_the_last_row_and_the_last_line_and_repeats_from_the_seed(capsys):
    noisy = ["+env.kwargs.noise=1", "evaluation.every_env_steps=480"]
    result = shop(*noisy, quiet=False)
    score, (*earlier, last) = summary_of("run")["score"], rows_of("run")
    assert result.score == dict(result.score) == score and "low" in result.score
    assert result.score.mean == result.score["mean"]
    assert score["low"] < 2 < score["high"] and score["episodes"] > 20
    assert {name: last[f"score/{name}"] for name in score} == score and not any("score/mean" in row for row in earlier)
    line = capsys.readouterr().out.splitlines()[-1]
    assert f"score {score['mean']:.3g} (95% interval" in line and f"{score['episodes']} fresh episodes" in line
    assert [row["env_steps"] for row in rows_of("run", "evaluations")] == [512, 1024]
    assert summary_of(shop(*noisy, "run_dir=again").run_dir)["score"] == score


def test_no_policy_is_evaluated_twice_at_one_step_and_a_solved_run_resumes_without_a_warning(capsys, monkeypatch):
    class Stop(rlpipe.Callback):
        def on_evaluation(self, run, evaluation):
            run.log({"score/own": 1})
            run.stop()

    monkeypatch.setattr("rlpipe.runtime.diagnosis._FEWEST_STEPS", 0)
    shop("evaluation.every_env_steps=480", callbacks=[Stop()])
    resume("stop.env_steps=600", "algorithm.epsilon_base=1e-9")
    resume()
    assert summary_of("run")["score"] == {"mean": 2, "low": 2, "high": 2, "episodes": 2}
    assert [row["env_steps"] for row in rows_of("run", "evaluations")] == [512, 600]
    assert "no reward" not in capsys.readouterr().err


def test_another_metric_chooses_the_best_policy_and_a_resume_ranks_by_the_new_one():
    keys = ["env.final_info_keys=[cost]", "env.info_keys=[t]"]
    row = shop(*keys, "+env.kwargs.reward=1").metrics
    assert (row["evaluation/info/cost"], row["evaluation/info/t"], row["evaluation/success_rate"]) == (2, 1.5, 1)
    spender = load_checkpoint("run").snapshot.counters.env_steps
    shutil.copytree("run", "saved")
    shop(*keys, "+env.kwargs.reward=-1", "run_dir=thrifty")
    for overrides, keeps_spender, score in [
        ([], True, 2),
        (["evaluation.metric=info/cost", "evaluation.mode=min"], False, 0),
    ]:
        shutil.rmtree("run")
        shutil.copytree("saved", "run")
        assert take_over("run", "thrifty", 0)
        resume("stop.env_steps=1100", "algorithm.lr=1e-9", *overrides)
        assert (load_checkpoint("run").snapshot.counters.env_steps == spender) == keeps_spender
        assert summary_of("run")["score"]["mean"] == score


def test_episodes_in_which_the_environment_raises_are_counted_told_and_lower_the_score(capsys):
    row = shop("+env.kwargs.risk=0.15", "evaluation.episodes=100").metrics
    (record,), score = rows_of("run", "evaluations"), summary_of("run")["score"]
    failed = row["evaluation/num_failed_episodes"]
    assert 10 < failed == record["num_failed_episodes"] == record["returns"].count(0) and len(record["returns"]) == 100
    assert score["low"] < 2 * 0.85**2 < score["high"] < 2
    assert f"in {failed} of 100 evaluation episodes the environment raised" in capsys.readouterr().err


def test_a_run_whose_evaluations_finish_no_episode_fails():
    with pytest.raises(rlpipe.RunError, match="finishes no evaluation episode.*the till jammed"):
        shop("+evaluation.env.kwargs.risk=1", "stop.env_steps=100")
    assert summary_of("run")["score"] is None


def test_a_young_run_saves_long_before_checkpoint_every_s(monkeypatch):
    class UntilSaved(rlpipe.Callback):
        def on_report(self, run, row):
            if load_checkpoint("run", "latest").snapshot.counters.env_steps:
                run.stop()

    monkeypatch.setattr("rlpipe.runtime.trial._FIRST_SAVE_S", 0.1)
    monkeypatch.setattr("rlpipe.runtime.trial.REPORT_EVERY_S", 0.1)
    shop("stop.env_steps=null", "stop.time_s=50", "checkpoint.every_s=60", callbacks=[UntilSaved()])
    assert summary_of("run")["reason"] == "run.stop()"


def test_losses_add_up_and_no_count_goes_back():
    saved = Counters(time_s=5, env_steps=500, trained_steps=50, updates=5, lost_steps=100, lost_s=1)
    assert saved.continued_to(Counters(8, 800, 80, 8)) == Counters(8, 800, 80, 8, lost_steps=400, lost_s=4)
    assert saved.continued_to(Counters(4, 400, 40, 4)) == saved


def test_the_console_never_advises_training_less():
    row = {metrics.UPDATES: 100, metrics.LEARNER_WAIT: 0.0, metrics.RUNNER_WAIT: 0.9}
    config = make_experiment(cluster={"runtime": "ray"}, replay={"samples_per_insert": 4})
    assert advice(config, row) is None
    assert "raise cluster.num_env_runners" in advice(config, row | {metrics.LEARNER_WAIT: 0.95})

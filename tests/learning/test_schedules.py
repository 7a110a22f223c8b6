"""Schedules, and the optimisers that follow them."""

import numpy as np
import pytest
import torch
from builders import PPO, gym_env, make_job
from running import rows_of, train

import rlpipe
from rlpipe.acting.env_runner import EnvRunner
from rlpipe.acting.inference import InferenceServer
from rlpipe.algorithms.modules import algorithm_of
from rlpipe.learning.feeds import make_feed
from rlpipe.learning.learner import Learner
from rlpipe.learning.loop import LearnerLoop
from rlpipe.learning.optimizers import Optimizers
from rlpipe.runtime.inline import InlineRunners
from rlpipe.spec.fragment import Weights
from rlpipe.spec.group import Group
from rlpipe.spec.lineup import SOLE
from rlpipe.spec.metrics import Tally
from rlpipe.spec.reports import Counters, Snapshot
from rlpipe.spec.schedule import Schedule


def test_a_schedule_is_linear_between_its_points_and_constant_outside():
    schedule = Schedule.of([[100, 1], ["2e2", "3"], [400, 2]])
    assert [schedule.at(step) for step in (0, 100, 150, 300, 400, 10**12)] == [1, 1, 2, 2.5, 2, 2]


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("algorithm.lr=[]", "schedule of algorithm.lr is empty"),
        ("algorithm.lr=[[1e5,1e-3],[0,1e-4]]", "schedule of algorithm.lr is not in order: step 0 follows step 100,000"),
        ("algorithm.lr=[[0,1e-3],[0,1e-4]]", "schedule of algorithm.lr is not in order"),
        ("algorithm.lr=[[-5,1e-3]]", "schedule of algorithm.lr begins at a negative step"),
        ("algorithm.lr=[0,1e-3]", "schedule of algorithm.lr has 0 in place of a pair"),
        ("algorithm.lr=[[0,nan]]", "schedule of algorithm.lr has .* in place of a pair of finite numbers"),
        ("algorithm.lr=[[0,1e-3],[9,-1]]", "schedule of algorithm.lr reaches -1, .* greater than 0"),
        ("algorithm.lr=[[0,0],[9,0]]", "schedule of algorithm.lr reaches 0"),
        ("algorithm.epsilon_base=[[0,1.5],[9,0]]", "schedule of algorithm.epsilon_base reaches 1.5"),
        ("replay.beta=[[0,0.4],[9,2]]", "schedule of replay.beta reaches 2"),
        ("replay.alpha=[[0,0.4],[9,1]]", "replay.alpha cannot follow a schedule"),
        ("algorithm.n_step=[[0,5],[9,1]]", "algorithm.n_step cannot follow a schedule"),
        ("algorithm=ppo algorithm.initial_std=[[0,1],[9,2]]", "algorithm.initial_std cannot follow a schedule"),
        ("algorithm=rllib_ppo algorithm.lr=[[0,1],[9,2]]", "follows no schedule"),
        ("algorithm._target_=own_parts.OwnRate algorithm.lr=[[0,1],[9,2]]", "Build them with self.settings.lr"),
        ("algorithm._target_=own_parts.Decaying algorithm.lr=[[0,1],[9,2]]", "has a scheduler"),
        ("algorithm._target_=own_parts.HeadAlone", "0 of HeadAlone's optimisers hold the parameter encoder"),
    ],
)
def test_a_schedule_or_a_class_that_cannot_be_followed_is_refused(override, message):
    with pytest.raises(rlpipe.ConfigError, match=message):
        train(*override.split())


@pytest.mark.parametrize(
    ("settings", "rate"),
    [
        ({"lr": 0.5}, 0.3),
        ({"lr": [[0, 0.4], [1000, 0]]}, 0.2),
        ({"lr": 0.5, "_target_": "own_parts.Decaying"}, 0.3),
        ({"lr": 0.5, "_target_": "own_parts.OwnRate"}, 0.006),
    ],
)
def test_the_factor_scales_every_optimisers_step_unless_the_rate_has_a_schedule(settings, rate):
    algorithm = algorithm_of(make_job(algorithm=settings | {"lr_factor": [[0, 1], [1000, 0.2]]}))
    optimizers = Optimizers(algorithm, module := algorithm.make_module())
    algorithm.run_clock.set(500, 0)
    for parameter in module.parameters():
        parameter.data.zero_()
        parameter.grad = -torch.ones_like(parameter)
    optimizers.step([], 1)
    assert parameter.max().item() == pytest.approx(rate)
    assert list(algorithm.run_clock.scheduled) == ["lr" if isinstance(settings["lr"], list) else "lr_factor"]


def loop_of(**changes):
    job = make_job(**changes)
    return LearnerLoop(job, InlineRunners(job))


def test_exploration_moves_during_the_warm_up_and_the_replay_follows_too():
    loop = loop_of(
        algorithm={"epsilon_base": [[0, 1], [100, 0]], "epsilon_alpha": 0, "gamma": [[0, 0], [100, 1]]},
        replay={"learning_starts": 1000, "beta": [[0, 0.5], [100, 1]]},
        env=gym_env("builders:Bandit-v0", shortest=99, longest=99),
        stop={"env_steps": 40},
    )
    progress = loop.advance(np.inf)
    assert progress.tally.means()["env_runners/ladder/0/epsilon"] == pytest.approx(1 - 0.16)  # at 0, 8, ..., 32
    replay = loop.trainees[SOLE].feed.buffer
    assert (replay.beta, replay.view.gamma) == pytest.approx((0.7, 0.4))
    logged = {name: value for name, value in progress.gauges.items() if name.startswith("schedules/")}
    assert logged == pytest.approx({"schedules/epsilon_base": 0.6, "schedules/gamma": 0.4, "schedules/beta": 0.7})


@pytest.mark.parametrize("settings", [{}, {"optimizer": "rmsprop"}, {"_target_": "own_parts.TwoRates"}, PPO])
def test_weights_move_only_while_the_rate_is_above_zero(settings):
    def weights_at(env_steps):
        rate = {"lr": [[48, 0], [49, 0.01], [96, 0.01], [97, 0]]}
        loop = loop_of(algorithm=settings | rate, env=gym_env("CartPole-v1"), stop={"env_steps": env_steps})
        loop.advance(np.inf)
        module = loop.trainees[SOLE].learner.module
        return torch.cat([p.detach().flatten() for n, p in module.named_parameters() if "encoder" in n])

    first, before, after, last = map(weights_at, (1, 40, 104, 160))
    assert torch.equal(first, before) and not torch.equal(before, after) and torch.equal(after, last)


def rates_of(learner):
    return [group["lr"] for optimizer in learner._optimizers._named.values() for group in optimizer.param_groups]


def learner_of(target, **settings):
    job = make_job(algorithm={"_target_": target} | settings)
    algorithm = algorithm_of(job)
    feed = make_feed(algorithm, job.config, Group(), 0)
    feed.add(EnvRunner(job, 0).sample(), lag=0)
    return Learner(algorithm, 0), feed.sample()


def go_on(learner, sample, updates):
    for _ in range(updates):
        learner.algorithm.run_clock.set(10 * learner.updates, learner.updates)
        learner.update(sample, Tally())
    counters = Counters(env_steps=learner.algorithm.run_clock.env_steps, updates=learner.updates)
    return Snapshot(counters, learner.get_policy(), learner.get_state())


@pytest.mark.parametrize(
    ("target", "lr", "rates"),
    [
        ("own_parts.Decaying", 0.1, [0.001]),
        ("own_parts.DecayingAdam", 0.1, [0.1 * 0.5**12]),
        ("own_parts.TwoRates", [[0, 0.2], [220, 0]], [0.01, 0.1]),
        ("rlpipe.ApexDQN", [[0, 0.2], [220, 0]], [0.1]),
    ],
)
def test_a_restored_learner_goes_on_exactly_as_the_saved_one(target, lr, rates):
    (first, sample), (second, _) = learner_of(target, lr=lr), learner_of(target, lr=lr)
    second.set_state(go_on(first, sample, 6), is_blank=False)
    np.testing.assert_equal(go_on(second, sample, 6).learner, go_on(first, sample, 6).learner)
    assert rates_of(second) == pytest.approx(rates)


def test_a_resume_with_another_rate_uses_it_unless_a_scheduler_holds_the_rate():
    saved = go_on(*learner_of("own_parts.TwoRates", lr=0.1), 2)
    (learner := learner_of("own_parts.TwoRates", lr=0.5)[0]).set_state(saved, is_blank=False)
    assert rates_of(learner) == [0.05, 0.5]
    with pytest.raises(ValueError, match="scheduler"):
        learner_of("own_parts.Decaying", lr=0.5)[0].set_state(go_on(*learner_of("own_parts.Decaying"), 2), False)


def test_a_scheduler_that_the_class_keeps_to_itself_is_named(capsys):
    learner_of("own_parts.DecayingByHand")[0]._optimizers.check()
    assert "Return it from make_scheduler" in capsys.readouterr().err


def test_an_optimiser_that_the_class_keeps_is_the_one_that_trains_and_follows_the_schedule():
    learner, sample = learner_of("own_parts.Keeping", lr=[[0, 0.1], [100, 0]])
    go_on(learner, sample, 3)
    assert learner.algorithm.held.param_groups[0]["lr"] == pytest.approx(0.08)


def test_every_copy_of_a_module_that_holds_the_settings_follows_the_schedule():
    learner, sample = learner_of("own_parts.Holding", weight=[[0, 1], [20, 2]], average_over_updates=5)
    go_on(learner, sample, 3)
    server = InferenceServer(make_job(algorithm={"_target_": "own_parts.Holding", "weight": [[0, 1], [20, 2]]}))
    server.load(Weights(3, learner.get_weights(), env_steps=20))
    served = server.join(SOLE, 0, 0, np.zeros(1)).agent
    holders = (learner.module, learner.target, learner._average, served.module, served.algorithm)
    assert [holder.settings.weight for holder in holders] == [2] * 5


def test_a_schedule_that_a_module_reads_once_gets_a_warning(capsys):
    train("algorithm._target_=own_parts.Baking", "+algorithm.weight=[[0,1],[9,2]]", "stop.env_steps=10")
    assert "Baking.make_module reads algorithm.weight" in capsys.readouterr().err


def test_a_run_logs_its_schedules_and_follows_them_across_a_resume():
    own = ["algorithm._target_=own_parts.Weighed", "+algorithm.weight=[[0,0],[4000,4]]"]
    run_dir = train(*own, "algorithm.lr=[[0,4e-3],[4e3,0]]", "replay.beta=[[0,0],[4e3,1]]").run_dir
    rlpipe.resume(run_dir, ["stop.env_steps=3000"], quiet=True)
    rows = rows_of(run_dir)
    for row in rows:
        share = row["num_env_steps_sampled_lifetime"] / 4000
        found = [row[f"schedules/{name}"] for name in ("lr", "beta", "weight")]
        assert found == pytest.approx([4e-3 * (1 - share), share, 4 * share])
    assert rows[0]["learners/weight"] < 1.6 < rows[-1]["learners/weight"] <= rows[-1]["schedules/weight"]
    assert rlpipe.load_policy(run_dir, "latest")._agent.algorithm.settings.weight == pytest.approx(4 * share)

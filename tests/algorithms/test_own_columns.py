"""An algorithm's own columns, time-major rollouts, and a recurrent core of the user's own."""

import numpy as np
import pytest
import torch
from builders import DPG, PPO, R2D2_SETTINGS, SETTINGS, counter_env, gym_env, make_job, replay_config
from running import train

import rlpipe
from rlpipe.acting.env_runner import EnvRunner
from rlpipe.algorithms.modules import algorithm_of
from rlpipe.learning.feeds import make_feed
from rlpipe.replay.buffer import ReplayBuffer
from rlpipe.replay.sequences import SequenceView
from rlpipe.runtime.redis.validator import Validator
from rlpipe.spec.group import Group
from rlpipe.store.buckets import Store


def fed(base, name, fragments=3, **changes):
    job = make_job(env=counter_env(length=5), cluster={"num_envs_per_env_runner": 3}, **changes)
    config = job.config.model_copy(update={"algorithm": base | {"_target_": name}})
    job = type(job)(config, job.specs, 0)
    algorithm, runner = algorithm_of(job), EnvRunner(job, 0)
    feed = make_feed(algorithm, config, Group(), 0)
    for _ in range(fragments):
        Validator(job).check(fragment := runner.sample())
        feed.add(fragment, lag=0)
    return feed


def test_transitions_carry_the_column_at_both_of_their_ends():
    batch = fed(SETTINGS["algorithm"], "own_parts.NotingDQN").buffer.sample(64).batch
    assert batch.notes["seen"].dtype == torch.int32 and batch.notes["seen"].any()
    assert batch.notes["seen"].tolist() == batch.obs["obs"].tolist()
    assert batch.next_notes["seen"].tolist() == batch.next_obs["obs"].tolist()


def test_sequences_carry_the_column_from_the_first_trained_row_and_so_does_a_saved_replay():
    feed, again = fed(R2D2_SETTINGS, "own_parts.NotingR2D2"), fed(R2D2_SETTINGS, "own_parts.NotingR2D2", 0)
    assert again.load([feed.save(Store("."))], Store("."))
    for batch in (feed.sample().batch, again.sample().batch):
        assert batch.notes["seen"].any()
        assert batch.notes["seen"].tolist() == batch.obs["obs"][R2D2_SETTINGS["burn_in"] :].tolist()


def test_a_replay_that_was_saved_without_the_column_is_gathered_again():
    saved = fed(SETTINGS["algorithm"], "rlpipe.ApexDQN").save(Store("."))
    assert not fed(SETTINGS["algorithm"], "own_parts.NotingDQN", 0).load([saved], Store("."))


def test_steps_carry_the_column_beside_the_annotations():
    batch = fed(PPO, "own_parts.NotingPPO", 1).sample().batch
    assert batch.notes["seen"].tolist() == batch.obs["obs"].tolist() and "advantage" in batch.notes


def test_unrolling_rollouts_from_their_state_gives_what_the_runner_saw():
    feed, trained = fed(PPO | {"num_epochs": 1}, "own_parts.Adding", 2), 0
    while feed.may_train([feed.status()]):
        sample = feed.sample()
        batch, trained = sample.batch, trained + sample.batch.env_steps
        assert batch.action.shape == (8, 1) and sample.weights.shape == (1,)
        state = batch.state[:, 0]
        for t in range(8):
            state = state * ~batch.first[t] + batch.prev_reward[t] + 10 * batch.prev_action[t]
            assert state.tolist() == batch.notes["sum"][t].tolist()
    assert trained == 3 * (16 - 2)


def test_sequences_of_box_actions_have_a_blank_previous_action_at_an_episodes_start():
    job = make_job(algorithm=DPG, env=gym_env("Pendulum-v1", max_episode_steps=3))
    replay, fragment = ReplayBuffer(job.spec, replay_config(), SequenceView(2, 0, 1), 0), EnvRunner(job, 0).sample()
    replay.add(fragment)
    batch = replay.view.gather(replay.storage, np.array([0, 1]), None)
    a, b, c = fragment.action[:3, 0, 0].tolist()
    assert batch.prev_action[..., 0].tolist() == [[0, a], [a, b], [b, c]]


def test_a_core_of_the_users_own_trains_recorded_and_acts_with_its_memory(capsys):
    result = train("algorithm=r2d2", "algorithm.core={_target_:own_parts.Leaky,keep:0.9}", "stop.env_steps=800")
    policy, values = rlpipe.load_policy(result.run_dir), []
    for fresh in (False, False, True):
        fresh and policy.reset()
        policy.act(np.ones(4), reward=0.0)
        values.append(policy.last_value)
    assert values[0] == values[2] != values[1]
    assert result.metrics["num_updates_lifetime"] > 3 and "warning" not in capsys.readouterr().err


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("algorithm._target_=own_parts.Forgetful", "declares the column seen, and its `explore` gives no such note"),
        ("algorithm._target_=own_parts.Misshapen", r"gave q_max as float32 \[3\].*\n.*expects float32 \[3, 2\]"),
        ("algorithm=r2d2 algorithm.core=rnn", "algorithm.core='rnn' is not allowed: it should be lstm, gru, lru, or"),
        ("algorithm=r2d2 algorithm.core={_target_:torch.nn.GRU}", "not a subclass of rlpipe.Core"),
        ("algorithm=r2d2 algorithm.core={_target_:own_parts.Leaky,kep:1}", "raised TypeError.*kep"),
        ("algorithm=r2d2 algorithm.core={_target_:own_parts.Wide}", r"Expected \[\[2, 3, 64\], \[3, 64\]\]"),
        ("algorithm=r2d2 algorithm.core={_target_:own_parts.Cheating}", "other results step by step"),
    ],
)
def test_a_column_or_core_that_does_not_fit_is_refused(overrides, message):
    with pytest.raises(rlpipe.ConfigError, match=message):
        train(*overrides.split())

"""R2D2 from the runner, through the replay, to the loss."""

import copy
import dataclasses

import numpy as np
import pytest
import torch
from builders import R2D2_SETTINGS, agent_of, constant_q, counter_env, make_job, replay_config

from rlpipe.acting.env_runner import EnvRunner
from rlpipe.algorithms.base import Inputs
from rlpipe.algorithms.modules import algorithm_of, get_weights, make_module, set_weights
from rlpipe.algorithms.r2d2 import R2D2
from rlpipe.learning.learner import Learner
from rlpipe.ops.rescaling import rescale, unscale
from rlpipe.replay.buffer import ReplayBuffer
from rlpipe.replay.feed import Sample
from rlpipe.replay.sizes import expected_row_bytes
from rlpipe.spec.fragment import NO_ITEM, Weights
from rlpipe.spec.metrics import Tally


class Watched(R2D2):
    """Notes what it saw and thought at each (episode, step) of a Counter."""

    def decide(self, module, inputs):
        decision = super().decide(module, inputs)
        self.seen[tuple(inputs.obs["obs"][0].int().tolist())] = copy.deepcopy((inputs, decision))
        return decision


class Played:
    """A replay filled by one runner, in episodes of `length` steps that pay 1, 2, 3 and so on."""

    def __init__(self, length=7, fragments=4, q=None, capacity=1000, **settings):
        job = make_job(
            algorithm=R2D2_SETTINGS | settings, env=counter_env(length=length), replay={"capacity": capacity}
        )
        self.algorithm = algorithm_of(job)
        self.module = make_module(self.algorithm, seed=1)
        if q is not None:
            weights = get_weights(self.module)
            set_weights(self.module, constant_q(self.algorithm, q) | {"reward_unit": weights["reward_unit"]})
        runner = EnvRunner(job, 0)
        agent_of(runner).algorithm.__class__, self.seen = Watched, {}
        agent_of(runner).algorithm.seen = self.seen
        agent_of(runner).recorded = None  # it watches from Python
        self.replay = ReplayBuffer(
            job.spec, job.config.replay.model_copy(update={"alpha": 0}), self.algorithm.view(), 0
        )
        self.fragments = [runner.sample(Weights(0, get_weights(self.module))) for _ in range(fragments)]
        for fragment in self.fragments:
            self.replay.add(fragment)
        self.keys = np.unique(self.replay.sample(2048).keys)
        self.batch = self.gather(self.keys)
        self.burn_in = self.algorithm.settings.burn_in
        self.places = self.batch.obs["obs"][self.burn_in :].int()  # [L + n, B, (episode, step)]

    def gather(self, keys):
        slots = keys % self.replay.storage.capacity
        states = np.stack([self.replay.states[slot] for slot in slots]) if self.replay.states else None
        return self.algorithm.view().gather(self.replay.storage, slots, states)

    def loss(self, batch=None, target=None):
        batch = batch or self.batch
        return self.algorithm.loss(self.module, target or self.module, batch, torch.ones(batch.action.shape[1]))


@pytest.mark.parametrize("core", ["lstm", "gru", "lru"])
@pytest.mark.parametrize("burn_in", [0, 1, 3])
@pytest.mark.parametrize("capacity", [1000, 20], ids=["roomy", "wrapped"])
def test_with_equal_weights_the_learners_unroll_gives_the_q_values_that_the_actor_saw(core, burn_in, capacity):
    played = Played(core=core, burn_in=burn_in, capacity=capacity, fragments=5)
    q = played.module.head(played.algorithm.unroll(played.module, played.batch)).detach()
    real = (~played.batch.final).nonzero().tolist()
    assert len(real) > 15
    for t, b in real:
        _, decision = played.seen[tuple(played.places[t, b].tolist())]
        np.testing.assert_allclose(q[t, b], decision.extras["q"][0], atol=1e-5)


def test_without_stored_state_the_unroll_differs_once_the_episodes_start_is_out_of_reach():
    played = Played(stored_state=False)
    assert played.batch.state is None
    q = played.module.head(played.algorithm.unroll(played.module, played.batch)).detach()
    for b, place in enumerate(played.places[0].tolist()):
        same = np.allclose(q[0, b], played.seen[tuple(place)][1].extras["q"][0], atol=1e-6)
        assert same == (place[1] <= 3)


def test_the_state_moves_on_at_every_step_though_every_action_is_random():
    seen = Played().seen
    for step in range(6):
        (before, decision), (after, _) = seen[0, step], seen[0, step + 1]
        assert torch.equal(after.state, decision.state)
        assert not torch.equal(after.state, before.state)


def test_the_stored_state_is_from_before_the_first_burn_in_observation():
    played = Played()
    for b, (episode, step) in enumerate(played.places[0].tolist()):
        inputs, _ = played.seen[episode, max(0, step - 3)]
        assert torch.equal(played.batch.state[b], inputs.state[0])
        assert played.batch.state[b].any() == (step > 3)


def test_the_executed_action_is_fed_back_and_all_memory_is_cleared_at_a_reset():
    played = Played()
    executed = np.concatenate([fragment.action[:, 0] for fragment in played.fragments]).reshape(4, 8)
    greedy = [[played.seen[episode, step][1].action[0] for step in range(8)] for episode in range(4)]
    assert (executed != greedy).any()
    for episode in range(4):
        inputs = [played.seen[episode, step][0] for step in range(8)]
        assert [i.prev_action.item() for i in inputs] == [-1, *executed[episode, :7]]
        assert [i.prev_reward.item() for i in inputs] == [0, 1, 2, 3, 4, 5, 6, 7]
        assert not inputs[0].state.any()


def test_a_sequence_holds_its_own_episode_alone():
    played = Played()
    batch = played.gather(np.array([8, 10, 14]))  # steps 0, 2 and 6 of the second episode
    assert batch.obs["obs"][..., 1].T.tolist() == [
        [0, 0, 0, 0, 1, 2, 3, 4, 5],
        [0, 0, 1, 2, 3, 4, 5, 6, 7],
        [3, 4, 5, 6, 7, 0, 0, 0, 0],
    ]
    assert batch.obs["obs"][..., 0].T.tolist() == [[0] * 3 + [1] * 6, [0] + [1] * 8, [1] * 5 + [0] * 4]
    assert batch.blank_rows.tolist() == [3, 1, 0]
    assert batch.prev_reward.T.tolist() == [
        [0, 0, 0, 0, 1, 2, 3, 4, 5],
        [0, 0, 1, 2, 3, 4, 5, 6, 7],
        [3, 4, 5, 6, 7, 0, 0, 0, 0],
    ]
    assert (batch.prev_action[:4, 0] == -1).all()
    assert batch.env_steps == 4 + 4 + 1


@pytest.mark.parametrize("length", [1, 2, 7, 13])
def test_every_step_is_trained_on_from_an_episodes_first_however_short_it_is(length):
    played = Played(length, fragments=8)
    trained = {tuple(place) for place in played.places[:4][~played.batch.final[:4]].tolist()}
    assert {(episode, step) for episode in range(3) for step in range(length)} <= trained
    assert all(step < length for _, step in trained)


def test_an_episode_of_27000_steps_is_trained_on_from_its_first_step_and_long_before_its_end():
    played = Played(27_000, fragments=2)
    assert played.places[0].tolist() == [[0, 0], [0, 2], [0, 4], [0, 6], [0, 8], [0, 10]]
    learner = Learner(played.algorithm, seed=0)
    assert learner.update(played.replay.sample(4), Tally()).shape == (4,)


def test_overlap_stores_no_step_twice():
    played = Played(overlap=3, stored_state=False)
    assert len(played.keys) > 20
    assert played.replay.nbytes == 32 * expected_row_bytes(played.algorithm.spec, replay_config())


def test_padding_counts_in_neither_the_loss_nor_the_priority_and_cuts_no_other_sequence():
    played = Played(q=[2, 2], value_rescaling=False)
    loss = played.loss(played.gather(np.array([0, 6])))  # four steps, and the one that terminates
    # With gamma 0.5 and n 2, step t's target is (t + 1) + 0.5 (t + 2) + 0.25 * 2; the last step's is 7.
    errors = [0.5, 2, 3.5, 5], [5]
    assert loss.priorities.tolist() == pytest.approx([0.9 * 5 + 0.1 * 2.75, 5])
    assert loss.total.item() == pytest.approx(0.5 * sum(e**2 for part in errors for e in part) / 5)


def test_the_papers_loss_sums_over_time_and_averages_over_sequences():
    played = Played(q=[2, 2], value_rescaling=False, sum_over_time=True)
    assert played.loss(played.gather(np.array([0, 6]))).total.item() == pytest.approx(0.5 * 66.5 / 2)


def test_the_target_is_rescaled_around_the_unscaled_bootstrap():
    played = Played(q=[1.003, 1.003], sequence_length=1, overlap=0)  # h(3)
    # h(1 + 0.5 * 2 + 0.25 * 3) = sqrt(3.75) - 1 + 0.00275
    assert played.loss(played.gather(np.array([0]))).priorities.item() == pytest.approx(1.003 - 0.9392417, abs=1e-5)


def test_no_gradient_reaches_the_burn_in_or_the_bootstrap_rows():
    played = Played(length=13)
    batch = played.gather(np.array([4]))
    obs = batch.obs["obs"].requires_grad_()
    played.loss(batch).total.backward()
    assert obs.grad[:, 0].any(-1).tolist() == [False] * 3 + [True] * 4 + [False] * 2


def test_the_target_network_is_burnt_in_with_its_own_weights():
    played = Played(length=13)
    target, batch = make_module(played.algorithm, seed=2), played.gather(np.array([4]))

    def step_by_step(module):
        state, q = batch.state, []
        for t in range(9):
            inputs = Inputs({"obs": batch.obs["obs"][t]}, batch.prev_action[t], batch.prev_reward[t], state)
            with torch.no_grad():
                decision = played.algorithm.decide(module, inputs)
            state = decision.state
            q.append(decision.extras["q"][0])
        return q[3:]

    online, frozen, reward = step_by_step(played.module), step_by_step(target), batch.reward[:, 0]
    goals = [reward[t] + 0.5 * reward[t + 1] + 0.25 * unscale(frozen[t + 2][online[t + 2].argmax()]) for t in range(4)]
    errors = torch.stack([rescale(goals[t]) - online[t][batch.action[t, 0]] for t in range(4)])
    assert played.loss(batch, target).total.item() == pytest.approx(0.5 * errors.square().mean().item(), rel=1e-5)


@pytest.mark.parametrize("length", [1, 7, 13])
def test_the_runners_first_priorities_equal_the_learners_on_equal_weights(length):
    played = Played(length)
    first = np.concatenate([fragment.priority[fragment.priority != NO_ITEM] for fragment in played.fragments])
    np.testing.assert_allclose(first, played.loss().priorities, rtol=1e-4)


def test_the_reward_unit_is_set_once_by_the_first_batch_with_a_reward():
    played = Played(normalize_rewards=True)
    early = played.gather(np.array([0]))
    (learner := Learner(played.algorithm, 0)).scales.calibrate(dataclasses.replace(early, reward=0 * early.reward))
    assert learner.module.reward_unit == 1 and not learner.scales.is_calibrated
    for batch in (early, played.gather(np.array([6]))):
        learner.update(Sample(np.zeros(1), np.ones(1, np.float32), batch), Tally())
        assert learner.module.reward_unit == learner.target.reward_unit == 6


def test_the_reward_prediction_adds_its_weighted_error_for_the_action_taken():
    played, plain = Played(length=1, reward_prediction=2), Played(length=1)  # each episode is one step that pays 1
    torch.nn.init.zeros_(played.module.reward_head.weight)
    torch.nn.init.constant_(played.module.reward_head.bias, 3)
    added = played.loss().total - plain.loss().total
    assert added.item() == pytest.approx(2 * (3 - (2**0.5 - 1 + 0.001)) ** 2, rel=1e-4)

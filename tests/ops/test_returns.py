import pytest
import torch
from builders import RETURN_VECTORS

from rlpipe.ops.rescaling import rescale, unscale
from rlpipe.ops.returns import double_q_value, lambda_return, n_step_return, pick, v_trace

INPUTS = {
    name: torch.tensor(values, dtype=torch.int64 if name == "action" else torch.float64)
    for name, values in RETURN_VECTORS["inputs"].items()
}
REWARD = torch.tensor([1.0, 2.0, 4.0, 8.0])
VALUE = torch.tensor([10.0, 20.0, 40.0, 80.0, 160.0])
HALF = torch.full((4,), 0.5)


@pytest.mark.parametrize(
    ("n", "expected"), [(1, [11, 22, 44, 88]), (2, [12, 24, 48, 88]), (3, [13, 26, 48, 88]), (9, [14, 26, 48, 88])]
)
def test_a_window_past_the_last_row_bootstraps_from_it(n, expected):
    assert n_step_return(REWARD, HALF, VALUE, n).tolist() == expected


def test_nothing_after_a_termination_counts():
    assert n_step_return(REWARD, torch.tensor([0.5, 0, 0.5, 0.5]), VALUE, 3).tolist() == [2, 2, 48, 88]


def test_a_window_that_meets_a_time_limit_bootstraps_from_the_final_state():
    target = n_step_return(REWARD, HALF, VALUE, 3, final=torch.tensor([False, False, True, False]))
    assert target[[0, 1, 3]].tolist() == [1 + 0.5 * 2 + 0.25 * 40, 2 + 0.5 * 40, 88]


def test_each_column_has_its_own_episode_ends():
    reward, value = torch.stack([REWARD, REWARD], 1), torch.stack([VALUE, VALUE], 1)
    discount = torch.stack([HALF, torch.tensor([0.5, 0, 0.5, 0.5])], 1)
    assert n_step_return(reward, discount, value, 3).T.tolist() == [[13, 26, 48, 88], [2, 2, 48, 88]]


def test_the_online_network_picks_and_the_target_network_prices():
    online, target = torch.tensor([[1.0, 3, 2], [9, 0, 0]]), torch.tensor([[70.0, 10, 90], [-5, 6, 7]])
    assert double_q_value(online, target).tolist() == [10, -5]


@pytest.mark.parametrize(("n", "expected"), RETURN_VECTORS["n_step_return"].items())
def test_n_step_returns_match_rlax(n, expected):
    target = n_step_return(INPUTS["reward"], INPUTS["discount"], INPUTS["value"], int(n))
    assert target.tolist() == pytest.approx(expected, abs=1e-8)


def test_double_q_errors_match_rlax():
    value = double_q_value(INPUTS["q_online"], INPUTS["q_target"])
    target = n_step_return(INPUTS["reward"], INPUTS["discount"], value, 1)
    error = target - pick(INPUTS["q_online"][:-1], INPUTS["action"])
    assert error.tolist() == pytest.approx(RETURN_VECTORS["double_q_td_error"], abs=1e-8)


@pytest.mark.parametrize(("n", "expected"), RETURN_VECTORS["rescaled_n_step_double_q_td_error"].items())
def test_rescaled_n_step_double_q_errors_match_rlax(n, expected):
    value = unscale(double_q_value(INPUTS["q_online"], INPUTS["q_target"]))
    target = rescale(n_step_return(INPUTS["reward"], INPUTS["discount"], value, int(n)))
    error = target - pick(INPUTS["q_online"][:-1], INPUTS["action"])
    assert error.tolist() == pytest.approx(expected, abs=1e-8)


def test_lambda_returns_and_gae_match_the_reference_vectors():
    reward, discount, value = (INPUTS[name] for name in ("reward", "discount", "value"))
    returns, advantages = lambda_return(reward, discount, value, 0.65), lambda_return(reward, discount, value, 0.95)
    assert returns.tolist() == pytest.approx(RETURN_VECTORS["lambda_return"]["0.65"])
    assert (advantages - value[:-1]).tolist() == pytest.approx(RETURN_VECTORS["gae_advantage"]["0.95"])


def test_v_trace_by_hand():
    # The errors are 1, 2, 4 and 8, and the weights 1, 0.5, 1 and 0.25.
    log_ratio = torch.tensor([3, 0.5, 1, 0.25]).log()
    target, advantage = v_trace(REWARD, HALF, VALUE, log_ratio, 1.0)
    assert (target - VALUE[:-1]).tolist() == pytest.approx([1 + 2.25 / 2, (2 + 5 / 2) / 2, 4 + 2 / 2, 8 / 4])
    assert advantage.tolist() == pytest.approx([1 + 2.25 / 2, 2 + 5 / 2, 4 + 2 / 2, 8])


def test_v_trace_is_the_lambda_return_when_the_policy_has_not_moved():
    final = torch.tensor([False, False, True, False])
    target, advantage = v_trace(REWARD, HALF, VALUE, torch.zeros(4), 0.6, final)
    torch.testing.assert_close(target, lambda_return(REWARD, HALF, VALUE, 0.6, final))
    torch.testing.assert_close(advantage, target - VALUE[:-1])

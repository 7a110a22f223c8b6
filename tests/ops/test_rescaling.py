import pytest
import torch
from builders import RETURN_VECTORS

from rlpipe.ops.rescaling import rescale, unscale

RLAX = RETURN_VECTORS["rescale"]


@pytest.mark.parametrize(
    ("x", "h"), [([0, 3, -8, 99], [0, 1.003, -2.008, 9.099]), (RLAX["x"], RLAX["h"])], ids=["own", "rlax"]
)
def test_rescale_and_unscale_give_the_known_values(x, h):
    assert rescale(torch.tensor(x, dtype=torch.float64)).tolist() == pytest.approx(h, abs=1e-9)
    assert unscale(torch.tensor(h, dtype=torch.float64)).tolist() == pytest.approx(x, rel=1e-9, abs=2e-9)


def test_a_float32_round_trip_keeps_six_digits():
    magnitudes = torch.logspace(-6, 6, 2000)
    x = torch.cat([magnitudes, -magnitudes])
    torch.testing.assert_close(unscale(rescale(x)), x, rtol=1e-6, atol=0)

"""Native replays against torch's own kernels and autograd, on random shapes, for three kinds of CPU."""

import itertools
import math
import warnings

import pytest
import torch
import torch.nn.functional as F
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from torch import nn

from rlpipe.compat.fallbacks import Untraceable
from rlpipe.engine.native import compiler
from rlpipe.engine.native.compiler import Vectors
from rlpipe.engine.native.crew import Crew
from rlpipe.engine.tape import Tape
from rlpipe.networks.recurrent import make_core

CPUS = {"AVX2": Vectors(8, 16), "AVX-512": Vectors(16, 32), "NEON": Vectors(4, 32)}
sizes = st.integers(1, 70) | st.sampled_from([96, 97, 130, 300])
random_shapes = settings(max_examples=12, deadline=None, derandomize=True, database=None, phases=[Phase.generate])


@pytest.fixture(scope="module", params=CPUS)
def cpu(request):
    """Kernels are written for that CPU's vectors, and LLVM splits or joins them for this one."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(compiler, "_host_vectors", lambda: CPUS[request.param])
        yield


def assert_replays(function, *inputs, parameters=(), crew=None, left=()):
    """The tape is recorded with other numbers than it is replayed with. It also gives all gradients."""
    torch.manual_seed(0)
    leaves = [*(x.requires_grad_() for x in inputs if x.is_floating_point()), *parameters]

    def run():
        outputs = function(*inputs)
        outputs = list(outputs) if isinstance(outputs, tuple | list) else [outputs]
        total = sum((y * torch.arange(y.numel()).view(y.shape).cos()).sum() for y in outputs if y.requires_grad)
        grads = torch.autograd.grad(total, leaves, allow_unused=True) if torch.is_tensor(total) else []
        return outputs + [grad for grad in grads if grad is not None]

    tape = Tape(run, crew)
    with torch.no_grad():
        for x in leaves:
            x.copy_(x.flatten().roll(1).view(x.shape) * 0.9)
    tape()
    for found, expected in zip(tape(), run(), strict=True):
        largest = (
            expected.abs().nan_to_num(0, 0).max().item() if expected.is_floating_point() and expected.numel() else 0
        )
        torch.testing.assert_close(found, expected, rtol=1e-4, atol=2e-5 * max(largest, 0.1), equal_nan=True)
    assert {call.name for call in tape.left_to_torch} == set(left)
    return tape


@random_shapes
@given(sizes, sizes | st.just(1100), sizes, st.booleans(), st.booleans())
def test_products_of_any_layout(cpu, rows, depth, columns, is_left_turned, is_right_turned):
    a = torch.randn(depth, rows).t() if is_left_turned else torch.randn(rows, depth)
    b = torch.randn(columns, depth).t() if is_right_turned else torch.randn(depth, columns)
    assert_replays(lambda a, b, bias: (a @ b, torch.addmm(bias, a, b)), a, b, torch.randn(columns))


@random_shapes
@given(sizes, st.integers(16, 200), st.integers(1, 8))
def test_narrow_heads(cpu, rows, depth, columns):
    inputs = torch.randn(rows, depth), torch.randn(columns, depth), torch.randn(columns)
    assert_replays(lambda x, weight, bias: (F.linear(x, weight, bias).relu(), F.linear(x, weight)), *inputs)


@random_shapes
@given(sizes, st.integers(32, 200), st.sampled_from([32, 64, 100, 128, 210]), st.booleans())
def test_products_that_skip_zeros(cpu, rows, depth, columns, is_turned):
    a = torch.randn(depth, rows).t() if is_turned else torch.randn(rows, depth)
    b, bias = torch.randn(depth, columns), torch.randn(columns)
    assert_replays(lambda a, b, bias: torch.addmm(bias, (a - 0.5).relu(), b).relu(), a, b, bias)


@random_shapes
@given(sizes, st.lists(sizes, min_size=3, max_size=4), st.booleans(), st.booleans())
def test_dense_stacks(cpu, rows, widths, has_norms, in_place):
    torch.manual_seed(0)
    stack = nn.Sequential()
    for inputs, outputs in itertools.pairwise(widths):
        stack.extend([nn.Linear(inputs, outputs), *[nn.LayerNorm(outputs)] * (has_norms and outputs > 2)])
        stack.append(nn.ReLU(in_place))
    for parameter in stack.parameters():
        nn.init.normal_(parameter, std=0.3)
    assert_replays(stack, torch.randn(rows, widths[0]), parameters=stack.parameters())


@random_shapes
@given(
    st.integers(1, 5),
    st.tuples(st.integers(5, 13), st.integers(5, 13)),
    st.lists(st.integers(1, 20) | st.sampled_from([32, 64, 70]), min_size=3, max_size=3),
    st.tuples(st.integers(1, 3), st.integers(1, 4)),
    st.integers(1, 3),
    st.integers(0, 2),
    st.sampled_from([torch.contiguous_format, torch.channels_last]),
    st.sampled_from([0.05, 1]),
)
def test_convolutions(cpu, size, sides, channels, kernel, stride, padding, layout, density):
    torch.manual_seed(0)
    first = nn.Conv2d(*channels[:2], kernel, stride, padding)
    stack = nn.Sequential(first, nn.ReLU(), nn.Conv2d(*channels[1:], 3, padding=1, bias=False)).to(memory_format=layout)
    x = torch.randn(size, channels[0], *sides).contiguous(memory_format=layout)
    kept = torch.rand_like(x) < density
    assert_replays(lambda x: stack(x * kept), x, parameters=stack.parameters())


@pytest.mark.parametrize("kind", ["lstm", "gru", "lru"])
@settings(random_shapes, max_examples=3)
@given(st.integers(1, 6), st.integers(1, 20), st.integers(1, 40), st.integers(3, 40))
def test_recurrent_cores(cpu, kind, steps, size, inputs, width):
    torch.manual_seed(0)
    core = make_core(kind, inputs, width)
    x, state = torch.randn(steps, size, inputs), torch.randn(size, core.state_size)
    assert_replays(core, x, state, parameters=core.parameters())


def _indices(x):
    return torch.arange(x.numel()).view(x.shape) * 7 % x.shape[1]


def _in_place(x, y):
    x = x.clone()
    x[:, ::2].mul_(y[:, ::2]).add_(1)
    x[1:] += y[:-1]
    return x.t().clone().t_().clamp_(-1, 1)


INDICES = _indices(torch.empty(5, 37))
OPERATORS = {
    "arithmetic": lambda x, y: (
        x * y[0] - y[:, :1] / (2 + x.abs()),
        torch.add(x, y, alpha=3),
        1 - x,
        -x,
        2 / (y * y + 1),
    ),
    "fused": lambda x, y: (torch.addcmul(x, x, y, value=2), torch.addcdiv(x, y, x.exp()), x.lerp(y, 0.3), x.lerp(y, 1)),
    "powers": lambda x, y: (x**2, x**3, x.abs().sqrt(), (1 + y * y).rsqrt(), y.abs().log(), x.abs().log1p(), x.expm1()),
    "waves": lambda x, y: (x.sin(), y.cos(), x.erf(), (3 * x).floor(), x.sign()),
    "activations": lambda x, y: [
        f(3 * x) for f in (F.relu, F.tanh, F.sigmoid, F.softplus, F.silu, F.gelu, F.leaky_relu)
    ],
    "elu": lambda x, y: (F.elu(x), F.elu(y.clone(), 0.5, inplace=True), F.hardtanh(x), F.relu6(9 * y)),
    "extremes": lambda x, y: (torch.maximum(x, y), torch.minimum(x, y), x.clamp(-0.5, 0.7), x.clamp(max=0), x.clamp(y)),
    "tests": lambda x, y: ((x > y) & ~(x >= 0.5) | (y < 0), x <= 0, x == x, (x > 0) != (y > 0), (x > 0) ^ (y > 0)),
    "choices": lambda x, y: (torch.where(x > 0, x, y), x.masked_fill(y[0] > 0, -1e30), x * (y > 0), 0.9 * ~(x > 0)),
    "casts": lambda x, y: ((9 * x).long() * 3 - 1, x.bool(), x.double() * y, (x.abs() * 20).byte() + 250, INDICES / 2),
    "sums": lambda x, y: (
        x.sum(),
        x.sum(0),
        x.sum(-1, keepdim=True),
        x.mean(1),
        x[:, :9].mean(),
        (x > 0).sum(),
        x[0] @ y[1],
    ),
    "largest": lambda x, y: (x.amax(1), x.amin(0), *x.max(1), *x.min(0, True), x.argmax(-1), x.argmin(0), x.max()),
    "truths": lambda x, y: ((x > 1).any(1), (x > -1).all(0, keepdim=True), (x > 9).any(), (x > -9).all()),
    "softmax": lambda x, y: (x.softmax(-1), (30 * y).log_softmax(1), x.log_softmax(0)),
    "losses": lambda x, y: [F.mse_loss(x, y, reduction=how) for how in ("none", "mean", "sum")],
    "joins": lambda x, y: (
        torch.cat([x, y[:, :3]], 1),
        torch.stack([x, y], -1),
        torch.cat([INDICES[:0], y > 0]),
        F.pad(x, (1, 2, 0, 1)),
    ),
    "parts": lambda x, y: (x[-2], x[1:, -9::2], x.flip(0, 1), x.roll(3, 1), *y.chunk(2, 1), x.t().contiguous()),
    "places": lambda x, y: (
        x.gather(1, INDICES[:3, :9]),
        x.scatter(1, INDICES[:, :2], 2.0),
        x.scatter_add(1, INDICES, y),
    ),
    "lookups": lambda x, y: (x.detach()[:, INDICES[0] - 5], x.detach().index_select(0, INDICES[0].clamp(max=4))),
    "constants": lambda x, y: (x + torch.tensor([2.0]), torch.arange(37) + x.new_ones(5, 1), torch.full_like(x, 3)),
    "in place": _in_place,
    "batches": lambda x, y: (
        x.view(5, 1, 37) @ y.view(5, 37, 1),
        F.conv1d(x[None], y[:, :15].reshape(5, 5, 3), stride=2),
    ),
    "norms": lambda x, y: (F.layer_norm(x, [37]), F.layer_norm(x.t(), [37, 5], y.t()), x.detach().norm(dim=1)),
}


@pytest.mark.parametrize("name", OPERATORS)
def test_operators_and_their_gradients(name):
    torch.manual_seed(1)
    assert_replays(OPERATORS[name], torch.randn(5, 37), torch.randn(5, 37))


def test_passes_over_one_large_tensor_are_joined_unless_one_reads_other_entries_of_it():
    def function(x, shift):
        scaled = x.float().sub_(shift).mul_(0.5).clamp_(max=60)
        turned = x.float().mul_(2)
        turned[1:] = turned[:1]
        return scaled, turned

    tape = assert_replays(function, torch.randint(256, (3, 1 << 17), dtype=torch.uint8), torch.arange(1 << 17) % 7)
    assert len(tape._program.steps) == 3


def test_operators_without_a_kernel_run_in_torch_between_native_steps():
    def function(x, y):
        return (
            torch.atan2(x * 2, y).cumsum(1) + x.div(y, rounding_mode="floor") + (x.bfloat16() @ y.bfloat16().t()).sum()
        )

    left = {"atan2", "cumsum", "div", "_to_copy", "mm", "sum", "add"}
    assert_replays(lambda x, y: function(x.detach(), y.detach()), torch.randn(5, 9), torch.randn(5, 9), left=left)


def test_numbers_at_the_edges_come_out_as_in_torch(cpu):
    edges = torch.tensor([math.nan, math.inf, -math.inf, 0, -1e30, 1e30, 88, -87, 89, -120, 1e-20, 1e-4, -3, 17] * 5)
    other = edges.roll(3)

    def run():
        rows = edges.view(-1, 2)
        results = [f(edges) for f in (torch.exp, torch.tanh, torch.sigmoid, torch.relu, torch.sign)]
        results += [torch.maximum(edges, other), edges.clamp(-1, 1), edges.nan_to_num(5, 6, 7), edges != edges]
        results += [*edges.view(2, -1).max(0), *edges.view(5, -1).min(0)]  # NaN and ties, with a result in each lane
        return [*results, rows.amax(1), rows.argmax(1), rows.argmin(1), edges.amax(), torch.zeros(3, 4).argmax(1)]

    for found, expected in zip(Tape(run)(), run(), strict=True):
        torch.testing.assert_close(found, expected, rtol=1e-6, atol=1e-37, equal_nan=True)


def test_a_nan_passes_the_activation_that_a_product_applies():
    x, weight = torch.ones(32, 16), torch.ones(16, 16)
    tape = Tape(lambda: [(x @ weight).relu()])
    x[3, 0] = math.nan
    assert tape()[0].isnan().any(1).tolist() == [row == 3 for row in range(32)]


@pytest.mark.parametrize("rows", [2**20, 2**20 + 1, 1_048_583])
def test_a_long_sum_keeps_its_precision(rows):
    tenths = torch.full((rows, 2), 0.1)
    total, columns = Tape(lambda: [tenths.sum(), tenths.sum(0)])()
    assert [total.item(), *columns.tolist()] == pytest.approx([0.2 * rows, 0.1 * rows, 0.1 * rows], rel=1e-4)


def _in_inference_mode(x):
    with torch.inference_mode():
        return x.t().reshape(-1).double() * 2


@pytest.mark.parametrize(
    "function",
    [
        _in_inference_mode,
        lambda x: (z := x.clone())[:, 1:].add_(z[:, :-1]),
        lambda x: (z := x.clone())[:, :9].sub_(z[:, :1]),
        lambda x: (x + 1e4).sub_(x.double() + 1e4),
        lambda x: (x * torch.full((37,), 1j)).imag,
    ],
)
def test_unusual_code_gives_what_torch_gives(function):
    x = torch.randn(5, 37)
    tape = Tape(lambda: [function(x)])
    x.normal_()
    torch.testing.assert_close(tape()[0], function(x))


def test_a_mask_of_bytes_is_refused_like_one_of_booleans():
    x = torch.randn(5)
    with pytest.raises(Untraceable, match="shape depends on values"), warnings.catch_warnings(action="ignore"):
        Tape(lambda: [x[(x > 0).byte()].sum()])


@pytest.mark.parametrize("index", [3, -1, 2**40])
def test_an_index_out_of_range_raises_and_touches_nothing(index):
    x, place = torch.ones(2, 3), torch.zeros(2, 1, dtype=torch.int64)
    for tape in Tape(lambda: [x.gather(1, place)]), Tape(lambda: [x.scatter(1, place, 5.0)]):
        place[1] = index
        with pytest.raises(IndexError, match="out of range"):
            tape()
        place[1] = 2
        assert tape()[0][1, -1] in (1, 5)


def test_weights_that_change_between_two_products_are_packed_anew():
    x, weight = torch.randn(200, 80), torch.randn(80, 80)

    def run():
        own = weight.clone()
        return [x @ own.t(), x @ own.mul_(2).t()]

    first, second = Tape(run)()
    torch.testing.assert_close(second, 2 * first)


@pytest.mark.parametrize("threads", [2, 3])
def test_threads_give_the_very_numbers_that_one_gives(threads):
    torch.manual_seed(0)
    stack = nn.Sequential(nn.Conv2d(4, 16, 4, 2), nn.ReLU(), nn.Conv2d(16, 32, 3), nn.Flatten(), nn.Linear(800, 99))
    stack.append(nn.LayerNorm(99))
    x = torch.randn(150, 4, 16, 16)

    def run():
        return torch.autograd.grad(stack(x).tanh().sum(), list(stack.parameters()))

    expected, shared = Tape(run)(), Tape(run, crew := Crew(threads))
    for _ in range(10):
        assert all(map(torch.equal, shared(), expected))
    assert crew._board.any()

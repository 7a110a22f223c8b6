"""The rules that the simulated device keeps. On a real GPU, these tests show that they are the true ones."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from on_a_gpu import waits

pytestmark = pytest.mark.gpu

WAITING = {
    "item": lambda x: x.sum().item(),
    "truth": lambda x: bool(x.any()),
    "download": lambda x: x.cpu(),
    "upload": lambda x: torch.ones(3).to("cuda"),
    "numbers": lambda x: torch.tensor([1.0], device="cuda"),
    "mask": lambda x: x[x > 0],
    "host's indices": lambda x: x[torch.tensor([0, 1])],
    "nonzero": lambda x: x.nonzero(),
}


@pytest.mark.parametrize("name", WAITING)
def test_what_makes_the_host_wait(name):
    x = torch.arange(3.0, device="cuda")
    with waits() as lines:
        (x * torch.tensor(2.0) + torch.ones(3).pin_memory().to("cuda", non_blocking=True)).to("cpu", non_blocking=True)
        assert not lines
        WAITING[name](x)
    assert set(lines) == {f"{__file__}:{WAITING[name].__code__.co_firstlineno}"}


def test_devices_do_not_mix():
    x = torch.ones(3, device="cuda")
    with pytest.raises(RuntimeError, match="same device"):
        x + torch.ones(3)
    with pytest.raises(RuntimeError, match="same device"):
        torch.tensor(0.0).add_(x.sum())
    with pytest.raises(TypeError, match="to numpy"):
        x.numpy()


def test_a_graph_reads_the_same_memory_and_keeps_pythons_numbers():
    x, factor, graph = torch.ones(2, device="cuda"), 3, torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = (x * factor).add_(1)
    x.fill_(2)
    factor = 100
    for _ in range(2):
        graph.replay()
        assert y.tolist() == [7, 7]


def test_the_device_has_its_own_generator():
    state = torch.get_rng_state()
    with torch.random.fork_rng([0]):
        first, second = (torch.rand(4, device="cuda").tolist() for _ in range(2))
    assert first != second and torch.rand(4, device="cuda").tolist() == first
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.gpu(only="simulated")  # it would leave a real device unusable
def test_a_capture_refuses_a_wait():
    x = torch.ones((), device="cuda")
    with pytest.raises(RuntimeError, match="stream is capturing"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        x.item()


@pytest.mark.gpu(only="simulated")  # a real device may, and this one always does
def test_a_replay_overwrites_the_results_of_the_other_graphs_in_its_pool():
    x, pool, results = torch.ones((), device="cuda"), torch.cuda.graph_pool_handle(), {}
    for factor in (2, 3):
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), pool):
            results[graph] = x * factor
    for graph in results:
        graph.replay()
    assert [each.item() for each in results.values()] == pytest.approx([torch.nan, 3], nan_ok=True)


@pytest.mark.gpu(only="simulated")  # a real device may, and this one always does
def test_a_copy_that_does_not_block_arrives_only_when_the_host_waits_for_it():
    x, early, late = torch.ones(1, device="cuda"), torch.cuda.Event(), torch.cuda.Event()
    early.record()
    copy = x.to("cpu", non_blocking=True)
    late.record()
    early.synchronize()
    assert copy.isnan()
    late.synchronize()
    assert copy == 1


def test_a_copy_arrives_whole_while_another_thread_waits_too():
    x = torch.ones(50_000, device="cuda")

    def download(_):
        copy, arrived = x.to("cpu", non_blocking=True), torch.cuda.Event()
        arrived.record()
        arrived.synchronize()
        return copy.sum().item()

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(download, range(500))) == {50_000}

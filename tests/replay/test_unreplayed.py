"""Calls that cannot be replayed say so, and captures that would never be used again are not made."""

import threading

import pytest
import torch
from helpers import ints, replays_during, same, warm
from torch import nn

import devabs

devabs_sim = pytest.importorskip("devabs_sim")
pytestmark = [pytest.mark.devabs(capability="capture"), pytest.mark.usefixtures("inference")]


def reported(fast, text):
    return any(note.kind == "no replay" and text in note for note in fast.stats().fallbacks)


def test_new_sizes_between_ones_that_recur(place, no_resizing):
    fast = devabs.compile(lambda x: x * 3 + 1, dynamic=True)
    for size in range(10, 50):
        for x in (ints(size, device=place), ints(4, device=place)):
            same(fast(x), x * 3 + 1)
    assert fast.stats().replays > 30 and reported(fast, "new sizes")


def test_many_sizes_that_each_recur_are_no_fallback(place, no_resizing):
    fast = devabs.compile(lambda x: x.mul_(2), dynamic=True, replay="require")
    for size in range(2, 40):
        warm(fast, ints(size, device=place), calls=2)
    assert fast.stats().replays == 38


def test_a_new_thread_for_each_call(devabs_device, place):
    fast, x = devabs.compile(lambda x: x * 2, device=devabs_device), ints(4, device=place)
    threads, stop, done = [], threading.Event(), threading.Semaphore(0)
    try:
        for _ in range(70):  # they stay, or the next would get the same id
            threads.append(threading.Thread(target=lambda: (fast(x), done.release(), stop.wait())))
            threads[-1].start()
            assert done.acquire(timeout=120)
    finally:
        stop.set()
    assert reported(fast, "new threads")


class Recurrent(nn.Module):
    def __init__(self, place):
        super().__init__()
        self.w = nn.Parameter(torch.eye(4, device=place))
        self.register_buffer("state", torch.zeros(4, 4, device=place))

    def forward(self, x):
        self.state = (self.state @ self.w + x).clamp(-99, 99)
        return self.state


@pytest.mark.parametrize("new_weights", [False, True])
def test_state_that_is_replaced_and_kept(new_weights, place):
    model, twin = Recurrent(place), Recurrent(place)
    fast, kept = devabs.compile(model, replay="require"), []
    for _ in range(60):
        kept.append((fast(x := ints(4, 4, device=place)), twin(x), model.w))
        if new_weights:
            model.w = nn.Parameter(model.w.clone())
    same(*list(zip(*kept))[:2])
    assert fast.stats().captures <= (8 if new_weights else 5) and fast.stats().replays == 59


def test_weights_that_recur_come_to_be_read_in_place(place):
    layers, x = [nn.Linear(4, 4, device=place) for _ in range(12)], ints(4, 4, device=place)
    fast = devabs.compile(lambda layer, x: layer(x))
    for _ in range(40):
        for layer in layers:
            torch.testing.assert_close(fast(layer, x), layer(x))
    assert fast.stats().captures == 1 + len(layers)


@pytest.fixture
def default_limit():
    devabs.set_replay_limit(0)  # which evicts what other tests have left
    devabs.set_replay_limit(None)
    yield
    devabs.set_replay_limit(None)


def test_the_default_limit_follows_the_devices_memory(default_limit, devabs_device, place):
    total = torch.cuda.mem_get_info()[1] if place.type == "cuda" else 64 << 30
    assert devabs.set_replay_limit(5) == total // 8


@pytest.mark.sim
def test_a_forward_that_fills_the_default_limit_does_not_keep_out_its_backward(
    default_limit, devabs_device, monkeypatch
):
    monkeypatch.setattr("devabs_sim.backend.MEMORY", 2 << 20)  # One graph counts for an eighth of that.
    monkeypatch.setattr("devabs.execution.replay.budget.budget._defaults", {})
    fast, x = devabs.compile(lambda x: (x @ x).sum()), ints(8, 8).requires_grad_()
    with torch.enable_grad():
        for _ in range(4):
            same(*(torch.autograd.grad(each, x) for each in (fast(x), (x @ x).sum())))
    assert (fast.stats().captures, fast.stats().replays) == (2, 6)
    assert reported(warm(devabs.compile(lambda x: x @ x), x), "set_replay_limit")


@pytest.mark.sim
def test_a_graph_that_leaves_too_little_free_waits_for_room(default_limit, devabs_device):
    fast, x = devabs.compile(lambda x: x @ x), ints(64, 64)
    with devabs_sim.free_memory(1000):
        for _ in range(6):
            same(fast(x), x @ x)
    assert (fast.stats().captures, fast.stats().replays, fast.stats().bytes_held) == (1, 0, 0)
    assert reported(fast, "short of memory")
    assert replays_during(fast, lambda: same(fast(x), x @ x)) == 1


@pytest.mark.sim
def test_graphs_give_way_to_an_allocation_that_they_crowd_out(default_limit, devabs_device):
    x = ints(64, 64)
    fast, frozen = (warm(devabs.compile(lambda x: x @ x), x) for _ in range(2))
    frozen.freeze()
    with devabs_sim.free_memory(10 * x.nbytes):
        for size, is_kept in ((1 << 40, True), (11 * x.nbytes, False)):
            with pytest.raises(torch.OutOfMemoryError):
                devabs_sim.run_out_of_memory(size)
            same(fast(x), x @ x)
            assert bool(fast.stats().bytes_held) == is_kept and frozen.stats().bytes_held
    assert reported(fast, "short of memory")


@pytest.mark.sim
def test_a_call_that_runs_out_of_memory_drops_graphs_and_runs_again(default_limit, devabs_device):
    @torch.library.custom_op("devabs_tests::hungry", mutates_args=())
    def hungry(x: torch.Tensor) -> torch.Tensor:
        if len(x) > 4 and fast.stats().bytes_held:
            raise torch.OutOfMemoryError("no room")
        return x + 1

    hungry.register_fake(lambda x: torch.empty_like(x))
    devabs.declare_op(hungry, overlap=True, capture=True)
    fast = warm(devabs.compile(lambda x: hungry(x) * 2, dynamic=True), ints(4))
    same(fast(x := ints(9)), x * 2 + 2)
    assert reported(fast, "short of memory")

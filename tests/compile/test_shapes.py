"""Sizes that change between calls, are zero, or depend on data."""

import math
from unittest import mock

import pytest
import torch
from helpers import Branches, can_replay, ints, late, same

import devabs

pytestmark = pytest.mark.usefixtures("inference")


def test_one_plan_serves_all_sizes(devabs_device, place):
    model = Branches().to(place)
    fast = devabs.compile(model, dynamic=True, streams=3)
    for rows in [*range(2, 12), 5, 7, 5]:
        same(fast(x := ints(rows, 16, device=place)), model(x))
    assert fast.stats().graphs == 1 and fast.stats().replays == can_replay(devabs_device) * (
        13 if devabs_device.type == "sim" else 3
    )
    for rows in (0, 0, 0, 1, 1):
        same(fast(x := ints(rows, 16, device=place)), model(x))


class Scaled(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.factor, self.weight = 0.5, torch.nn.Parameter(ints(16, 16))

    def forward(self, x):
        return ((x @ self.weight) * self.factor) @ self.weight


@pytest.mark.parametrize("train", [False, True])
def test_a_float_is_replayed_with_the_rest_and_may_change(train, devabs_device, place):
    model = Scaled().to(place)
    fast = devabs.compile(model, dynamic=True)

    def step(run, x):
        with torch.set_grad_enabled(train):
            return torch.autograd.grad(run(x).sum(), model.weight) if train else run(x)

    for number, model.factor in enumerate([0.5, 2.0, 4.0, 0.25, 8.0, 16.0, 0.5]):
        for _ in range(3):
            same(step(fast, x := ints(5, 16, device=place)), step(model, x))
        if not number and can_replay(devabs_device):
            assert fast.stats().replays
            assert train or (fast.stats().captures == 1 and "no replay" not in str(fast.stats().fallbacks))
    assert fast.stats().graphs == 2 * (1 + train)  # It was a constant until it first changed.


@pytest.fixture
def limit():
    devabs.set_replay_limit(0)  # which also evicts what other tests have left
    yield devabs.set_replay_limit
    devabs.set_replay_limit(None)


@pytest.mark.devabs(capability="capture")
def test_one_limit_bounds_every_functions_graphs(limit, place):
    old, new = (devabs.compile(lambda x: x * 2 + 1, dynamic=False) for _ in range(2))

    def call(fast, size, times):
        for _ in range(times):
            same(fast(x := ints(size, device=place)), x * 2 + 1)

    limit(1)  # room for the one graph that passes it
    for size in (4, 5, 6):
        call(old, size, 3)
    assert (old.stats().captures, old.stats().replays) == (1, 2)
    call(new, 7, 1000)
    assert new.stats().replays == 0 and "set_replay_limit" in new.stats().fallbacks[0]
    call(new, 7, 100)  # by now the idle function's graph has made way
    assert new.stats().replays > 50 and old.stats().bytes_held == 0
    for _ in range(2100):  # a graph that is in use stays
        call(new, 7, 2), call(old, 4, 1)
    assert (old.stats().captures, new.stats().captures) == (1, 1)
    assert limit(0) == 1 and new.stats().bytes_held == 0
    with pytest.raises(devabs.UsageError, match="number of bytes"):
        limit("2GB")


def masked(x):
    return late(x @ x)[x > 2].sum() + x.T @ x


def counted(x):
    count = (x > 2).sum().item()
    return (x @ x) * count + x.new_ones(count, 4).sum(0)


def nonzero(x):
    return (x > 2).nonzero() * 2, late(x @ x)


@pytest.mark.parametrize("fn", [masked, counted, nonzero])
def test_sizes_that_depend_on_data(fn, devabs_device, place):
    fast = devabs.compile(fn, fullgraph=True, streams=3)
    for call in range(6):
        x = ints(4, 4, device=place) * (call != 4)  # once, nothing is selected
        same(fast(x), fn(x))
    assert fast.stats().graphs == 1 and (not can_replay(devabs_device) or fast.stats().replays >= 5)


def test_guards_on_floats_hold_to_the_last_bit_and_make_no_tensor():
    settings, x = {}, torch.full((4,), -1.0, dtype=torch.float64)

    def fn(x):
        return torch.nn.functional.threshold(x, 0, settings["___as_tensor(key).item()"])

    fast = devabs.compile(fn, dynamic=True, replay=False)
    for floor in (0.1, math.nextafter(0.1, 1), 0.1):
        settings["___as_tensor(key).item()"] = floor
        same(fast(x), fn(x))
    with mock.patch.object(torch, "as_tensor", wraps=torch.as_tensor) as made:
        fast(x)
    assert not made.called

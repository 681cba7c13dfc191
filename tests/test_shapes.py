"""Sizes that change between calls, are zero, or depend on data."""

import pytest
import torch
from helpers import Branches, ints, late, same

import devabs


@pytest.fixture(autouse=True)
def inference():
    with torch.no_grad():
        yield


def test_one_plan_serves_all_sizes(devabs_device, place):
    model = Branches().to(place)
    fast = devabs.compile(model, dynamic=True, streams=3)
    for rows in [*range(2, 12), 5, 7, 5]:
        same(fast(x := ints(rows, 16, device=place)), model(x))
    assert fast.stats().graphs == 1 and fast.stats().captures == (0 if devabs_device.type == "cpu" else 2)
    for rows in (0, 0, 0, 1, 1):
        same(fast(x := ints(rows, 16, device=place)), model(x))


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
    assert fast.stats().graphs == 1 and (devabs_device.type == "cpu" or fast.stats().replays >= 5)

"""Subgraphs that always run are planned and replayed with the graph around them."""

import os

import pytest
import torch
from helpers import can_replay, ints, late, same

import devabs

region = torch.compiler.nested_compile_region


@region
def block(x, w):
    return (late(x @ w) + 1) % 5, late(x) @ w


@region
def single(x, w):
    return late(x @ w) % 7


@region
def outer(x, w):
    return single(x + 1, w) - single(x * 2, w)


def repeated(x, w):
    a, b = block(x, w)
    c, d = block(a + b, w)
    return c * d, d, a


def side_by_side(x, w):
    return single(x, w) - single(x + 1, w), single(x[1:] * 2, w.T)


def nested(x, w):
    return outer(outer(x, w), w) + x


def beside_a_branch(x, w):
    return single(torch.cond(x[0, 0] > 1, lambda x: x @ w % 5, lambda x: x + 1, (single(x, w),)), w)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("fn", [repeated, side_by_side, nested])
@pytest.mark.long("cpu")
def test_regions_share_one_plan_and_one_capture(fn, dynamic, devabs_device, place, inference):
    fast, kept = devabs.compile(fn, fullgraph=True, streams=3, dynamic=dynamic), []
    for rows in (6, 6, 6, 6, 9)[: 4 + dynamic]:
        inputs = ints(rows, 4, device=place), ints(4, 4, device=place)
        kept.append((fast(*inputs), fn(*inputs)))
    same(*zip(*kept))
    stats = fast.stats()
    assert stats.graphs == 1 and "host" not in str(stats.fallbacks)
    assert (stats.captures >= 1) == can_replay(devabs_device) and stats.captures <= 1 + dynamic
    assert devabs.explain(fn, *inputs, streams=3, replay=False, dynamic=dynamic).streams > 1


def test_python_state_that_a_region_reads(place, inference, monkeypatch):
    class Layer(torch.nn.Linear):
        def shift(self, x):
            return x + int(os.getenv("DEVABS_TEST_SHIFT", "1"))

        @region
        def forward(self, x):
            return self.shift(super().forward(x).sign())

    model, x = torch.nn.Sequential(Layer(4, 4), Layer(4, 4)).to(place), ints(4, 4, device=place)
    fast = devabs.compile(model, fullgraph=True)
    for call in range(6):
        if call == 2:
            monkeypatch.setenv("DEVABS_TEST_SHIFT", "2")
        elif call == 4:
            Layer.shift = lambda self, x: x * 5
        same(fast(x), model(x))


def test_regions_around_a_branch(place, inference):
    fast = devabs.compile(beside_a_branch, fullgraph=True, streams=3)
    for corner in (0, 2, 2, 0, 2, 0):
        x, w = ints(4, 4, device=place), ints(4, 4, device=place)
        x[0, 0] = corner
        same(fast(x, w), beside_a_branch(x, w))


def test_a_region_whose_sizes_depend_on_data(place, inference):
    @region
    def counted(x):
        return x[x > 1].sum() + x

    def fn(x):
        return counted(counted(x) % 4) * 2

    fast = devabs.compile(fn, fullgraph=True, streams=3)
    for _ in range(4):
        same(fast(x := ints(4, 4, device=place)), fn(x))


def test_gradients_through_regions(place):
    fast = devabs.compile(repeated, fullgraph=True, streams=3)
    for _ in range(4):
        inputs = [ints(4, 4, device=place).requires_grad_() for _ in range(2)]
        got, want = (torch.autograd.grad(sum(run(*inputs)).sum(), inputs) for run in (fast, repeated))
        same(got, want)
    assert fast.stats().graphs == 2 and "host" not in str(fast.stats().fallbacks)


@pytest.mark.cpu
def test_regions_in_the_cpp_wrapper_and_in_an_export(tmp_path, inference):
    devabs.export(repeated, (ints(6, 4), ints(4, 4)), tmp_path / "f", streams=3)
    cpp = devabs.compile(repeated, wrapper="cpp", streams=3, dynamic=True)
    for run in (devabs.load(tmp_path / "f"), cpp) * 2:
        inputs = ints(6, 4), ints(4, 4)
        same(run(*inputs), repeated(*inputs))
    assert "python wrapper" not in str(cpp.stats().fallbacks)

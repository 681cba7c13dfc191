"""``torch.cond`` and ``while_loop``."""

import pytest
import torch
from helpers import can_replay, ints, late, same
from torch._higher_order_ops import while_loop

import devabs


def wide(x):
    return late(x @ x) - (x + 1) @ x


def branching(x, count):
    return torch.cond(count > 1, wide, lambda x: x + 1, (x * 2,)) @ x


def looping(x, count):
    return while_loop(lambda n, x: n < count, lambda n, x: (n + 1, wide(x) % 5), (torch.zeros_like(count), x))[1] + x


def nested(x, count):
    def body(n, x):
        return n + 1, torch.cond(n % 2 == 0, lambda x: wide(x) % 5, lambda x: x + 1, (x,))

    def loop(x):
        return while_loop(lambda n, x: n < count, body, (torch.zeros_like(count), x))[1].clone()

    return torch.cond(count > 1, loop, lambda x: x - 1, (x,))


@pytest.mark.parametrize("replay", ["auto", False])
@pytest.mark.parametrize("fn", [branching, looping, nested])
@pytest.mark.long("cpu")
def test_bodies_run_on_streams_and_are_replayed(fn, replay, devabs_device, place):
    fast, kept = devabs.compile(fn, fullgraph=True, streams=3, replay=replay), []
    with torch.no_grad():
        for count in (3, 0, 2, 1, 4, 3):
            inputs = ints(4, 4, device=place), torch.tensor(count, device=place)
            kept.append((fast(*inputs), fn(*inputs)))
        report = devabs.explain(fn, *inputs, streams=3, replay=replay, own_kernels=False)
    same(*zip(*kept))
    assert report.streams > 1 and not [note for note in report.fallbacks if note.kind in ("one stream", "eager")]
    assert (fast.stats().replays > 2) == (bool(replay) and can_replay(devabs_device))


def forked(x, side):
    main = devabs.current_stream()
    first = late(x @ x)
    side.wait_stream(main)
    with devabs.device_guard(side.device), side:
        second = late(first + 1) @ x
    third = x * 2
    main.wait_stream(side)
    return (second - third) % 5


def streams_in_a_branch(x, count, side):
    return torch.cond(count > 1, lambda x: forked(x, side), lambda x: x + 1, (x * 2,)) @ x


def streams_in_a_nest(x, count, side):
    def body(n, x):
        return n + 1, torch.cond(n % 2 == 0, lambda x: forked(x, side), lambda x: x + 1, (x,))

    return while_loop(lambda n, x: n < count, body, (torch.zeros_like(count), x))[1] + x


def a_join_in_each_branch(x, count, side):
    def joined(h):
        devabs.current_stream().wait_stream(side)
        return h + 1

    side.wait_stream(devabs.current_stream())
    with side:
        h = late(x @ x)
    return torch.cond(count > 1, joined, lambda h: joined(h) * 2, (h,)) + h


@pytest.mark.parametrize("fn", [streams_in_a_branch, streams_in_a_nest, a_join_in_each_branch])
@pytest.mark.long("cpu")
def test_streams_and_guards_inside_bodies(fn, devabs_device, place):
    fast, main = devabs.compile(fn, fullgraph=True), devabs.current_stream()
    for count in (3, 0, 2, 1, 4, 3, 2):
        inputs = ints(4, 4, device=place), torch.tensor(count, device=place)
        with torch.compiler.set_stance("force_eager"):
            want = fn(*inputs, main)
        same(fast(*inputs, devabs.Stream()), want)
    assert devabs.current_stream() == main and (fast.stats().replays > 4) == can_replay(devabs_device)
    assert devabs.explain(fn, *inputs, devabs.Stream(), streams=1).streams > 1


def test_gradients_through_a_branch(place):
    fast = devabs.compile(branching, fullgraph=True, streams=3)
    for count in (2, 0, 2, 0, 2):
        x, count = ints(4, 4, device=place).requires_grad_(), torch.tensor(count, device=place)
        want = (wide(x * 2) if count > 1 else x * 2 + 1) @ x
        same(torch.autograd.grad(fast(x, count).sum(), x), torch.autograd.grad(want.sum(), x))

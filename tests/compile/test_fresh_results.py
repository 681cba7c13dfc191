"""A result that is new in eager is new when compiled, even where the arithmetic does nothing."""

import pytest
import torch
from helpers import ints, same
from torch._inductor.custom_graph_pass import CustomGraphPass

import devabs


def idle(x):
    return x * 1, x + 0, x / 1, x * torch.ones_like(x), x + torch.zeros_like(x), x.double().float()


def viewed(x):
    y = x * torch.ones_like(x)
    return y, y.view(-1), (x.T / 1)[:, 1:], (x + torch.zeros_like(x))[1:].T, (x * 1).split(2)[1], x[0]


def twice(x):
    y, z = x @ x.T, x + 2
    return y, y * torch.ones_like(y), y * 1, z.clone(), z.clone()


def before_a_write(x):
    old = x * torch.ones_like(x), x * 1
    x.add_(1)
    return old


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("fn", [idle, viewed, twice, before_a_write])
@pytest.mark.long("cpu")
def test_a_write_to_a_result_changes_what_it_changes_in_eager(fn, dynamic, place):
    fast = devabs.compile(fn, fullgraph=True, dynamic=dynamic)
    for _ in range(4):
        x = ints(4, 6, device=place)
        ours, eagers = ([given, *run(given)] for run, given in ((fast, x.clone()), (fn, x)))
        assert [t.stride() for t in ours] == [t.stride() for t in eagers]
        for mine, right in zip(ours, eagers):
            mine.add_(100), right.add_(100)
            same(ours, eagers)


def test_a_snapshot_survives_a_write_on_another_stream(place):
    side = devabs.Stream()

    def fn(x):
        old = x * torch.ones_like(x)
        side.wait_stream(devabs.current_stream())
        with side:
            x.add_(1)
        devabs.current_stream().wait_stream(side)
        return x - old

    fast = devabs.compile(fn, fullgraph=True)
    for _ in range(4):
        same(fast(ints(8, device=place)), torch.ones(8, device=place))


def test_in_training(place):
    fast = devabs.compile(lambda w: (w * torch.ones_like(w), w * 1), fullgraph=True)
    for _ in range(4):
        kept = ints(8, device=place)
        a, b = fast(w := kept.clone().requires_grad_())
        (a.mul_(2) + b.mul_(3)).sum().backward()
        same([w.detach(), a.detach(), w.grad], [kept, kept * 2, torch.full_like(kept, 5)])


@pytest.mark.cpu
def test_a_result_that_is_new_anyway_is_not_copied():
    source = devabs.explain(lambda x: ((x @ x) * torch.ones_like(x), x + 2), ints(4, 4)).source
    assert "lift_fresh_copy" not in source
    assert source.count("= empty_strided_cpu(") == 2  # one for each result


class Swap(CustomGraphPass):
    def __init__(self, target):
        self.target = target

    def __call__(self, graph):
        for node in graph.find_nodes(op="call_function", target=torch.ops.aten.sin.default):
            node.target = getattr(torch.ops.aten, self.target).default

    def uuid(self):
        return self.target


@pytest.mark.cpu
@pytest.mark.parametrize("option", ["joint_custom_pre_pass", "joint_custom_post_pass"])
@pytest.mark.parametrize("plain", [False, True])
def test_the_users_own_passes_run_and_stay_apart_in_the_cache(option, plain):
    x = ints(4)
    for target in ("neg", "abs"):
        step = Swap(target).__call__ if plain else Swap(target)
        with torch._inductor.config.patch({option: step}):
            same(devabs.compile(lambda x: x.sin(), check=False)(x), getattr(x, target)())
        torch._dynamo.reset()

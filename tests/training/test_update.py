"""Updates of many tensors, which go to torch's fused kernels, and ``devabs.compile(optimizer.step)``."""

import copy
import functools
import warnings

import pytest
import torch
from helpers import can_replay
from torch import nn, optim

import devabs

pytestmark = pytest.mark.long("cpu")


class Many(nn.Module):
    def __init__(self):
        super().__init__()
        self.parts = nn.ParameterList(torch.randn(2 + number % 3, 4) for number in range(36))

    def forward(self, x):
        return (x @ torch.cat(list(self.parts)).T).sin().mean()


class Tagged(optim.AdamW):
    """A subclass that leaves the step alone."""


class Halving(optim.SGD):
    def step(self, closure=None):
        for group in self.param_groups:
            for weight in group["params"]:
                weight.grad /= 2
        return super().step(closure)


OPTIMIZERS = {
    "a subclass of AdamW": functools.partial(Tagged, lr=0.01),
    "Adam fused": functools.partial(optim.Adam, lr=0.01, fused=True, amsgrad=True, weight_decay=0.1),
    "SGD": functools.partial(optim.SGD, lr=0.05, maximize=True),
    "SGD with momentum": functools.partial(optim.SGD, lr=0.05, momentum=0.9, weight_decay=0.01, nesterov=True),
}


def twins(make, place):
    models = [model := Many().to(place), copy.deepcopy(model)]
    return [(each, make([{"params": each.parts[1:]}, {"params": each.parts[:1], "lr": 0.003}])) for each in models]


def step(model, optimizer, x):
    optimizer.zero_grad()
    (loss := model(x)).backward()
    optimizer.step()
    return loss.detach()


def agree(*pairs):
    seen = [([(w, w.grad) for w in model.parameters()], optimizer.state_dict()["state"]) for model, optimizer in pairs]
    torch.testing.assert_close(*seen, rtol=2e-4, atol=2e-5)


def run(fast, twin, place, count, schedulers=()):
    for x in torch.randn(count, 8, 4, device=place):
        torch.testing.assert_close(fast(x), step(*twin, x), rtol=2e-4, atol=2e-5)
        for scheduler in schedulers:
            scheduler.step()


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_many_tensors_go_to_a_fused_kernel_that_follows_the_rate(name, devabs_device, place):
    ours, twin = twins(OPTIMIZERS[name], place)
    fast, schedulers = (
        devabs.compile(lambda x: step(*ours, x)),
        [optim.lr_scheduler.ExponentialLR(each, 0.9) for _, each in (ours, twin)],
    )
    run(fast, twin, place, 12, schedulers)
    agree(ours, twin)
    assert (fast.stats().graphs, fast.stats().replays) == (1, 11 * can_replay(devabs_device))
    source = devabs.explain(fast, torch.randn(8, 4, device=place)).source
    assert "fused_update" in source and "fused_copy_" not in source


def test_a_decay_that_keeps_changing_costs_one_more_compile(place):
    ours, twin = twins(OPTIMIZERS["SGD with momentum"], place)
    fast = devabs.compile(lambda x: step(*ours, x))
    for number in range(6):
        ours[1].param_groups[0]["weight_decay"] = twin[1].param_groups[0]["weight_decay"] = 0.1 + number / 10
        run(fast, twin, place, 1)
    agree(ours, twin)
    assert fast.stats().graphs == 2


def test_a_subclass_with_a_step_of_its_own_is_run(place):
    ours, twin = twins(functools.partial(Halving, lr=0.1), place)
    run(devabs.compile(lambda x: step(*ours, x)), twin, place, 3)
    agree(ours, twin)


@pytest.mark.parametrize("is_scheduled_first", [False, True])
def test_a_compiled_step_takes_the_place_of_the_method(is_scheduled_first, devabs_device, place):
    ours, twin = twins(functools.partial(optim.AdamW, lr=0.01), place)
    schedule = functools.partial(optim.lr_scheduler.ExponentialLR, gamma=0.9)
    early = [schedule(ours[1])] if is_scheduled_first else []
    ours[1].step = fast = devabs.compile(ours[1].step)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Detected call|Seems like")
        run(functools.partial(step, *ours), twin, place, 10, [*(early or [schedule(ours[1])]), schedule(twin[1])])
    agree(ours, twin)
    assert fast.stats().graphs == 1 and fast.stats().replays >= 7 * can_replay(devabs_device), fast.stats()
    assert not ours[1].param_groups[0]["capturable"] and ours[1].step(lambda: 7) == 7


def test_accelerate_s_wrapper_joins_the_graph(devabs_device, place):
    accelerate = pytest.importorskip("accelerate")
    (model, optimizer), twin = twins(OPTIMIZERS["SGD"], place)
    wrapped = accelerate.Accelerator(cpu=place.type == "cpu").prepare(optimizer)
    run(fast := devabs.compile(lambda x: step(model, wrapped, x)), twin, place, 4)
    agree((model, optimizer), twin)
    assert (fast.stats().graphs, fast.stats().replays) == (1, 3 * can_replay(devabs_device)), fast.stats()


@pytest.mark.skipif(torch.__version__ < "2.13", reason="torch builds each value of the rate in")
def test_another_optimizer_s_step_replays_under_a_scheduler(devabs_device, place):
    pairs = [(model := nn.Linear(8, 8, bias=False, device=place)), copy.deepcopy(model)]
    optimizers = [optim.Muon(each.parameters(), lr=0.01) for each in pairs]
    schedulers, fast = (
        [optim.lr_scheduler.ExponentialLR(each, 0.7) for each in optimizers],
        devabs.compile(optimizers[0].step),
    )
    for gradient in torch.eye(8, device=place).expand(12, 8, 8):
        for each, update, scheduler in zip(pairs, (fast, optimizers[1].step), schedulers):
            each.weight.grad = gradient.clone()
            update(), scheduler.step()
    torch.testing.assert_close(pairs[0].weight, pairs[1].weight, rtol=0, atol=3e-3)  # It computes in bfloat16.
    assert fast.stats().graphs == 2 and fast.stats().replays >= 9 * can_replay(devabs_device)

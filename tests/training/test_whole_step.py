"""A forward, a backward and an update as one graph, held against an eager twin over whole runs."""

import copy
import functools
import re
import warnings

import pytest
import torch
from helpers import can_replay
from torch import nn, optim
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import devabs

pytestmark = pytest.mark.long("cpu")


class Net(nn.Module):
    """With a tied weight, a frozen one, an unused one and statistics."""

    def __init__(self):
        super().__init__()
        self.first, self.norm, self.second = nn.Linear(8, 8, bias=False), nn.BatchNorm1d(8), nn.Linear(8, 8)
        self.last, self.unused = nn.Linear(8, 4), nn.Parameter(torch.ones(3))
        self.second.weight = self.first.weight
        self.last.bias.requires_grad_(False)

    def forward(self, x):
        return self.last(self.second(self.norm(self.first(x)).tanh()).tanh())


class Trainer:
    def __init__(self, place, make, schedule=None, model=Net, dtype=torch.float64):
        torch.manual_seed(0)
        self.model, self.place, self.dtype = model().to(place, dtype), place, dtype
        first, *rest = self.model.parameters()
        self.optimizer = make([{"params": rest}, {"params": [first], "lr": 0.003}])
        self.scheduler = schedule and schedule(self.optimizer)

    def batch(self, rows=16):
        return tuple(torch.randn(rows, width, dtype=self.dtype, device=self.place) for width in (8, 4))

    def step(self, x, y):
        self.optimizer.zero_grad()
        loss = F.mse_loss(self.model(x), y)
        loss.backward()
        nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        self.optimizer.step()
        return loss.detach()

    def seen(self):
        saved = self.optimizer.state_dict()
        state = {number: list(kept.items()) for number, kept in saved["state"].items()}
        keys = {number: [key for key, _ in kept] for number, kept in state.items()}
        tensors = self.model.state_dict(), [weight.grad for weight in self.model.parameters()], saved["state"]
        return tensors, (keys, saved["param_groups"])


def agree(ours, twin, tolerance=1e-7):
    (tensors, rest), (want, wanted_rest) = ours.seen(), twin.seen()
    torch.testing.assert_close(tensors, want, rtol=tolerance, atol=tolerance)
    assert rest == wanted_rest


def train(fast, twin, step, count, between=lambda: None, tolerance=1e-7):
    for _ in range(count):
        batch = twin.batch()
        torch.testing.assert_close(fast(*batch), step(twin, *batch), rtol=tolerance, atol=tolerance)
        between()


def pair(place, *args, step=Trainer.step, **kwargs):
    ours, twin = (Trainer(place, *args, **kwargs) for _ in range(2))
    return ours, twin, devabs.compile(functools.partial(step, ours))


def is_whole(fast, devabs_device):
    stats = fast.stats()
    assert not [note for note in stats.fallbacks if note.kind != "one stream" and "cannot capture" not in note]
    assert stats.graphs == 1 and (
        not can_replay(devabs_device) or (stats.captures, stats.replays) == (1, stats.calls - 1)
    )


OPTIMIZERS = {
    "AdamW": functools.partial(optim.AdamW, lr=0.01),
    "SGD with momentum": functools.partial(optim.SGD, lr=0.05, momentum=0.9, dampening=0.1, weight_decay=0.01),
    "RMSprop centered": functools.partial(optim.RMSprop, lr=0.001, momentum=0.5, centered=True, weight_decay=0.1),
    "Adam fused": functools.partial(optim.Adam, lr=0.01, fused=True, amsgrad=True, weight_decay=0.1),
    "Adam foreach": functools.partial(optim.Adam, lr=0.001, betas=(0.0, 0.9), foreach=True, maximize=True),
    "SGD": functools.partial(optim.SGD, lr=0.05),
    "SGD fused": functools.partial(optim.SGD, lr=0.05, momentum=0.9, nesterov=True, fused=True),
    "RMSprop": functools.partial(optim.RMSprop, lr=0.001),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_200_steps_under_a_scheduler_are_one_replay_each(name, devabs_device, place):
    cycles = name in ("AdamW", "SGD with momentum")
    schedule = functools.partial(optim.lr_scheduler.OneCycleLR, max_lr=0.01, total_steps=201, cycle_momentum=cycles)
    ours, twin, fast = pair(place, OPTIMIZERS[name], schedule)
    tolerance = 1e-4 if "fused" in name else 1e-7  # which counts its steps in float32
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Detected call|Seems like")
        train(fast, twin, Trainer.step, 200, lambda: (ours.scheduler.step(), twin.scheduler.step()), tolerance)
    agree(ours, twin, tolerance)
    is_whole(fast, devabs_device)


def warm_up_and_decay(optimizer):
    from transformers import get_cosine_schedule_with_warmup

    return get_cosine_schedule_with_warmup(optimizer, 3, 20)


SCHEDULES = {
    "a lambda": functools.partial(optim.lr_scheduler.LambdaLR, lr_lambda=lambda epoch: 1 / (1 + epoch)),
    "one cycle": functools.partial(optim.lr_scheduler.OneCycleLR, max_lr=0.01, total_steps=20),
    "Transformers'": warm_up_and_decay,
}


@pytest.mark.parametrize("name", SCHEDULES)
def test_a_scheduler_that_steps_inside(name, devabs_device, place):
    def step(self, x, y):
        loss = self.step(x, y)
        self.scheduler.step()
        return loss

    ours, twin, fast = pair(place, OPTIMIZERS["AdamW"], SCHEDULES[name], step=step)
    train(fast, twin, step, 12)
    agree(ours, twin), is_whole(fast, devabs_device)
    assert ours.scheduler.state_dict() == twin.scheduler.state_dict()


def test_checkpoints_evaluation_a_smaller_batch_and_a_new_optimizer(place):
    ours, twin, fast = pair(place, OPTIMIZERS["AdamW"])
    for source, target in [(twin, ours), (ours, twin)]:
        train(fast, twin, Trainer.step, 3)
        source.step(*source.batch())
        target.model.load_state_dict(source.model.state_dict())
        target.optimizer.load_state_dict(copy.deepcopy(source.optimizer.state_dict()))
        train(fast, twin, Trainer.step, 3)
        agree(ours, twin)
    for each in (ours, twin):
        each.optimizer = OPTIMIZERS["AdamW"]([{"params": group["params"]} for group in each.optimizer.param_groups])
    train(fast, twin, Trainer.step, 3)
    assert fast.stats().graphs == 1
    for rows, mode in [(5, True), (16, False), (16, True)]:
        ours.model.train(mode), twin.model.train(mode)
        torch.testing.assert_close(fast(*(batch := twin.batch(rows))), twin.step(*batch))
    agree(ours, twin)


CHANGES = {
    "a weight is thawed": lambda self: self.model.last.bias.requires_grad_(),
    "a weight is frozen": lambda self: self.model.norm.bias.requires_grad_(False),
    "decay is switched off": lambda self: self.optimizer.param_groups[0].update(weight_decay=0),
    "a rate becomes a tensor": lambda self: self.optimizer.param_groups[0].update(lr=torch.tensor(0.5**6)),
    "some state is dropped": lambda self: self.optimizer.state.pop(self.model.norm.bias),
    "a hook on a gradient": lambda self: self.model.norm.bias.register_hook(torch.neg),
    "a hook after a gradient": lambda self: self.model.norm.bias.register_post_accumulate_grad_hook(_negate_grad),
    "a hook on the optimizer": lambda self: self.optimizer.register_step_pre_hook(_negate_a_grad),
    "the step is replaced": lambda self: setattr(self.optimizer, "step", lambda: None),
}


def _negate_grad(weight):
    weight.grad.neg_()


def _negate_a_grad(optimizer, *_):
    _negate_grad(optimizer.param_groups[0]["params"][1])


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_between_steps_is_seen(name, place):
    ours, twin, fast = pair(place, OPTIMIZERS["AdamW"])
    train(fast, twin, Trainer.step, 3)
    CHANGES[name](ours), CHANGES[name](twin)
    train(fast, twin, Trainer.step, 3, tolerance=1e-6)
    agree(ours, twin, 1e-6)
    assert not re.search(r"torch.optim.\w+\.py|autograd\.py", str(fast.stats().fallbacks))  # whose frames stay eager


def test_a_step_that_is_compiled_by_itself(place):
    ours, twin = (Trainer(place, functools.partial(optim.Adagrad, lr=0.01)) for _ in range(2))
    fast, (x, y) = devabs.compile(ours.optimizer.step), twin.batch()
    for each, step in [(ours, fast), (twin, twin.optimizer.step)]:
        F.mse_loss(each.model(x), y).backward()
        step()
    torch.testing.assert_close(ours.model.state_dict(), twin.model.state_dict(), rtol=1e-6, atol=1e-6)
    assert fast.stats().graphs


@pytest.mark.parametrize("before", [0, 2])
def test_a_hook_on_the_node_that_accumulates_is_run(before, place):
    ours, twin, fast = pair(place, OPTIMIZERS["SGD"])
    train(fast, twin, Trainer.step, before)
    node, calls = torch.autograd.graph.get_gradient_edge(ours.model.norm.bias).node, []
    node.register_hook(torch.compiler.disable(lambda *_: calls.append(1)))
    fast(*ours.batch())
    assert calls == [1] and "has hooks" in str(fast.stats().fallbacks)


def accumulating(self, x, y):
    for part, target in zip(x.chunk(2), y.chunk(2)):
        (loss := F.mse_loss(self.model(part), target) / 2).backward()
    self.optimizer.step()
    self.optimizer.zero_grad(set_to_none=False)
    return loss.detach()


def averaging(self, x, y):
    self.optimizer.zero_grad()
    (loss := F.mse_loss(checkpoint(self.model.last, x.sin(), use_reentrant=False).tanh(), y)).backward()
    self.optimizer.step()
    with torch.no_grad():
        self.model.first.weight[:4].lerp_(self.model.last.weight, 0.1)
    return loss.detach(), self.model.last.weight.sum().detach()


def setting_the_rate(self, x, y):
    self.optimizer.param_groups[0]["lr"] = 0.002 if len(x) else 0.0
    return self.step(x, y)


def reading_the_rate(self, x, y):
    loss = self.step(x, y)
    self.scheduler.step()
    return loss, self.optimizer.param_groups[0]["lr"], self.scheduler.get_last_lr()


def reading_the_state(self, x, y):
    return self.step(x, y), self.optimizer.state[self.model.norm.bias]["exp_avg"] + 0


def twice(self, x, y):
    return self.step(x, y), self.step(x * 2, y)


def returning_the_loss_itself(self, x, y):
    self.model.zero_grad()
    (loss := F.mse_loss(self.model(x), y)).backward()
    self.optimizer.step()
    return loss


def with_a_closure(self, x, y):
    def closure():
        self.optimizer.zero_grad()
        (loss := F.mse_loss(self.model(x), y)).backward()
        return loss

    return self.optimizer.step(closure).detach()


SPELLINGS = [accumulating, averaging, setting_the_rate, reading_the_rate, reading_the_state, twice]


@pytest.mark.parametrize("step", [*SPELLINGS, returning_the_loss_itself, with_a_closure])
def test_other_ways_to_write_a_step(step, place):
    schedule = functools.partial(optim.lr_scheduler.ExponentialLR, gamma=0.9)
    ours, twin, fast = pair(place, OPTIMIZERS["AdamW"], schedule, step=step)
    train(fast, twin, step, 200 if step in (accumulating, averaging) else 5, tolerance=1e-6)
    agree(ours, twin, 1e-6)


def reading_the_loss(self, x, y):
    self.optimizer.zero_grad()
    (loss := F.mse_loss(out := self.model(x), y)).backward()
    self.optimizer.step()
    return loss.item(), loss / 2, out


def test_results_that_are_not_detached_are_as_in_eager(devabs_device, place):
    ours, twin, fast = pair(place, OPTIMIZERS["SGD"], step=reading_the_loss)
    train(fast, twin, reading_the_loss, 4)
    agree(ours, twin)
    assert "backward" not in str(fast.stats().fallbacks)
    for result in (*fast(*twin.batch())[1:], *reading_the_loss(twin, *twin.batch())[1:]):
        assert result.requires_grad and not result.is_leaf
        with pytest.raises(RuntimeError, match="a second time"):
            result.sum().backward()


def test_a_result_with_a_graph_of_its_own_keeps_it(place):
    def step(self, x, y):
        self.optimizer.zero_grad()
        (loss := F.mse_loss(self.model(x), y)).backward()
        return loss * self.model.unused

    ours, twin, fast = pair(place, OPTIMIZERS["SGD"], step=step)
    batch = twin.batch()
    found = (
        torch.autograd.grad(y.sum(), t.model.unused) for y, t in [(fast(*batch), ours), (step(twin, *batch), twin)]
    )
    torch.testing.assert_close(*found)


def test_two_optimizers_that_take_turns(devabs_device, place):
    def build():
        torch.manual_seed(0)
        maker, judge = (nn.Linear(8, width, device=place, dtype=torch.float64) for width in (8, 1))
        makers, judges = optim.Adam(maker.parameters()), optim.RMSprop(judge.parameters())

        def step(real, noise):
            judges.zero_grad(), makers.zero_grad()
            made = maker(noise)
            (F.softplus(-judge(real)) + F.softplus(judge(made.detach()))).mean().backward()
            judges.step()
            (loss := F.softplus(-judge(made)).mean()).backward()
            makers.step()
            return loss.detach()

        return step, [*maker.parameters(), *judge.parameters()]

    (step, ours), (twin, theirs) = build(), build()
    fast = devabs.compile(step)
    for batch in torch.randn(20, 2, 4, 8, device=place, dtype=torch.float64):
        torch.testing.assert_close(fast(*batch), twin(*batch))
    torch.testing.assert_close([(each, each.grad) for each in ours], [(each, each.grad) for each in theirs])
    is_whole(fast, devabs_device)


def test_200_steps_that_accumulate_across_calls_and_keep_an_average(devabs_device, place):
    def step(self, x, y, updates):
        (loss := F.mse_loss(checkpoint(self.model.last, x.sin(), use_reentrant=False), y)).backward()
        if updates:
            self.optimizer.step()
            self.optimizer.zero_grad()
            with torch.no_grad():
                torch._foreach_lerp_(list(self.average.parameters()), list(self.model.parameters()), 0.1)
        return loss.detach()

    ours, twin, fast = pair(place, OPTIMIZERS["AdamW"], step=step)
    ours.average, twin.average = copy.deepcopy(ours.model), copy.deepcopy(twin.model)
    for number in range(200):
        batch = *twin.batch(), number % 3 == 2
        torch.testing.assert_close(fast(*batch), step(twin, *batch))
    agree(ours, twin)
    torch.testing.assert_close(ours.average.state_dict(), twin.average.state_dict())
    stats = fast.stats()
    assert stats.graphs == 3 and (not can_replay(devabs_device) or stats.replays == 197), stats


def test_autocast_and_dropout_with_fresh_draws(devabs_device, place):
    def step(self, x, y):
        self.optimizer.zero_grad()
        with torch.autocast(place.type, torch.bfloat16):
            loss = F.mse_loss(F.dropout(self.model(x), 0.5), y)
        loss.backward()
        self.optimizer.step()
        return loss.detach()

    def losses():
        ours = Trainer(place, functools.partial(optim.SGD, lr=0.0), dtype=torch.float32)
        ours.optimizer.param_groups[1]["lr"] = 0.0
        fast, batch = devabs.compile(functools.partial(step, ours)), ours.batch()
        return [fast(*batch).item() for _ in range(6)], fast.stats()

    found, stats = losses()
    assert len(set(found)) == 6 and losses()[0] == found
    assert stats.graphs == 1 and stats.replays == (5 if can_replay(devabs_device) else 0)


def test_another_optimizer_and_a_scaler_are_right(place):
    ours, twin, fast = pair(place, functools.partial(optim.Adagrad, lr=0.01))
    train(fast, twin, Trainer.step, 4)
    agree(ours, twin)
    assert "only the updates of" in str(fast.stats().fallbacks)

    def scaled(self, x, y):
        self.optimizer.zero_grad()
        with torch.autocast(place.type, torch.float16):
            loss = F.mse_loss(self.model(x), y)
        self.scaler.scale(loss).backward()
        self.scaler.step(self.optimizer), self.scaler.update()
        return loss.detach()

    ours, twin, fast = pair(place, OPTIMIZERS["SGD with momentum"], step=scaled, dtype=torch.float32)
    ours.scaler, twin.scaler = (torch.amp.GradScaler(place.type, 256.0, growth_interval=8) for _ in range(2))
    for factor in [1, torch.inf, *[1] * 8] * 20:
        x, y = twin.batch()
        fast(x, y * factor), scaled(twin, x, y * factor)
    agree(ours, twin, 2e-2)
    assert ours.scaler.state_dict() == twin.scaler.state_dict()

"""Lines that training loops often have: each must leave eager's results, and cost no compile on later calls."""

import copy
import logging
import threading
import types

import numpy
import pytest
import torch
from helpers import can_replay, same
from torch import nn

import devabs

pytestmark = pytest.mark.long("cpu")
BEGIN, END = "optimizer.zero_grad(); loss = model(x).square().mean()", "loss.backward(); optimizer.step()"
SCALED = "scaler.scale(loss).backward()"
CLIPPED = "scaler.unscale_(optimizer); nn.utils.clip_grad_norm_(model.parameters(), 1.0)"
STEPPED = "scaler.step(optimizer); scaler.update()"
EACH_PAIR = "for weight, other in zip(model.parameters(), target.parameters()):"
ONE_GRAPH = {
    "a module's counter": [BEGIN, END, "model.steps += 1"],
    "a global counter": ["global count", BEGIN, END, "count += 1"],
    "a history of tensors": [BEGIN, "history.append(loss.detach())", END, "notes.pairs.append((1, x.sum()))"],
    "a copy through data": [BEGIN, END, f"{EACH_PAIR} other.data.copy_(weight.data / 4 + other.data * 0.75)"],
    "a chain through data": [BEGIN, END, f"{EACH_PAIR} other.data.mul_(0.5).add_(weight.data, alpha=0.5)"],
    "a clamp through data": [f"{EACH_PAIR} weight.data.clamp_(-0.2, 0.2)", BEGIN, END],
    "a logger": [BEGIN, "log.info('the loss is %s', loss)", END],
    "a scaler": [BEGIN, SCALED, CLIPPED, STEPPED],
    "a scaler that is off": [line.replace("scaler", "off") for line in (BEGIN, SCALED, CLIPPED, STEPPED)],
    "micro-batches": [BEGIN, f"for part in x.chunk(2): loss = model(part).mean(); {SCALED}", STEPPED],
}
WITH_BREAKS = {
    "a history of numbers": [BEGIN, END, "history.append(loss.item())"],
    "a number before the backward": [BEGIN, "history.append(loss.item())", END],
    "a running sum": [BEGIN, END, "notes.total += loss.item()"],
    "a counter that decides": [BEGIN, END, "model.steps += 1", "if model.steps % 3 == 0: target.bias.data += 1"],
    "a message": [BEGIN, END, "log.info(f'at {loss.item():.3f}')"],
    "a scaler around a break": [BEGIN, SCALED, CLIPPED, "torch._dynamo.graph_break()", STEPPED],
}


def program(lines, place, fused=False):
    torch.manual_seed(0)
    model = nn.Linear(4, 4, device=place)
    model.steps, scalers = 0, {"scaler": True, "off": False}
    scope = {
        name: torch.amp.GradScaler(place.type, 64.0, growth_interval=3, enabled=on) for name, on in scalers.items()
    }
    scope |= {
        "model": model,
        "target": copy.deepcopy(model),
        "history": [],
        "count": 0,
        "log": logging.getLogger("test"),
    }
    scope |= {"optimizer": torch.optim.AdamW(model.parameters(), 0.01, fused=fused), "torch": torch, "nn": nn}
    scope |= {"notes": types.SimpleNamespace(total=0.0, pairs=[]), "__name__": __name__}
    exec("\n    ".join(["def step(x):", *lines, "return loss.detach()"]), scope)
    return scope


def seen(scope):
    weights = [*scope["model"].parameters(), *scope["target"].parameters()]
    numbers = scope["history"], vars(scope["notes"]), scope["count"], scope["model"].steps, scope["scaler"].state_dict()
    return weights, [each.grad for each in weights], scope["optimizer"].state_dict()["state"], numbers


def train(ours, twin, fast, place, factors):
    for factor in factors:
        x = torch.randn(8, 4, device=place) * factor
        got, want = (fast(x), seen(ours)), (twin["step"](x), seen(twin))
        torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-5, equal_nan=True)


@pytest.mark.parametrize("name", ONE_GRAPH)
def test_it_stays_one_graph(name, devabs_device, place):
    ours, twin = (program(ONE_GRAPH[name], place) for _ in range(2))
    train(ours, twin, fast := devabs.compile(ours["step"]), place, [1] * 12)
    assert (fast.stats().graphs, fast.stats().replays) == (1, 11 * can_replay(devabs_device)), fast.stats()
    assert ours["target"].weight._version == twin["target"].weight._version


@pytest.mark.parametrize("name", WITH_BREAKS)
def test_both_sides_of_a_break_settle(name, devabs_device, place):
    ours, twin = (program(WITH_BREAKS[name], place) for _ in range(2))
    train(ours, twin, fast := devabs.compile(ours["step"]), place, [1] * 7)
    before = fast.stats()
    train(ours, twin, fast, place, [1] * 9)
    after = fast.stats()
    assert after.graphs == before.graphs and not [note for note in after.fallbacks if note.kind == "eager"], after
    assert after.replays - before.replays >= 9 * can_replay(devabs_device)


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize(
    "lines", [[BEGIN, SCALED, STEPPED], [BEGIN, SCALED, CLIPPED, STEPPED]], ids=["plain", "clipped"]
)
def test_an_overflow_skips_the_step_also_the_first(lines, fused, place):
    ours, twin = (program(lines, place, fused) for _ in range(2))
    train(ours, twin, fast := devabs.compile(ours["step"]), place, [torch.inf, 1, 1, torch.nan, *[1] * 5])
    assert fast.stats().graphs == 1


def test_a_list_that_is_also_read_is_as_in_eager(place):
    def fn(x, kept, same_list):
        kept.append(x + 1)
        return same_list[-1] * len(same_list)

    fast, ours, theirs = devabs.compile(fn), [], []
    for _ in range(3):
        same(fast(x := torch.randn(3, device=place), ours, ours), fn(x, theirs, theirs))
    same(ours, theirs)


def test_a_write_through_data_between_a_forward_and_its_backward_is_seen_by_that(place):
    ours, twin = (
        program([BEGIN.replace("model(x)", "model(model(x))"), "model.weight.data *= 2", END], place) for _ in range(2)
    )
    train(ours, twin, devabs.compile(ours["step"]), place, [1] * 3)


def test_a_float_that_varies_is_formatted(place):
    fast, lines = devabs.compile(lambda x, lines: (lines.append(f"{x.sum().item():06.2f}"), x + 1)), []
    for number in range(12):
        fast(torch.full((2,), number / 4, device=place), lines)
    assert lines == [f"{number / 2:06.2f}" for number in range(12)] and fast.stats().graphs <= 3
    assert not {"recompile", "eager"}.intersection(note.kind for note in fast.stats().fallbacks)


@pytest.mark.parametrize(
    "lines",
    [
        ["log.warning('first')", BEGIN, "log.error('%s in %d', loss.detach() > 0, 3)", END],
        ["y = x.sign()", "log.warning('%s', y[0])", "y.neg_()", BEGIN, END],
        ["y = x.sign()", "history.append(f'{y[0]}')", "y.neg_()", BEGIN, END],
        ["y = [x.sign()]", "text = '{}'.format(y)", "y.append(1)", "history.append(text)", BEGIN, END],
        [BEGIN, "history.append(f'{model.bias[0]:.3f}')", END],
    ],
)
def test_text_shows_things_as_they_were(lines, place, caplog):
    found, batches = [], torch.randn(3, 2, 4, device=place)
    for wrap in (devabs.compile, lambda step: step):
        step = wrap((scope := program(lines, place))["step"])
        caplog.clear()
        for x in batches:
            step(x)
        found.append([*scope["history"], *(each.message for each in caplog.records if each.name == "test")])
    assert found[0] == found[1] != []


def test_a_message_that_keeps_changing_compiles_nothing(place, caplog):
    log = logging.getLogger("test")
    fast = devabs.compile(lambda x, name, number: (log.warning("%s %d", name, number), x + 1))
    for number in range(10):
        fast(torch.ones(2, device=place), "a" * number, number)
    assert [each.message for each in caplog.records if each.name == "test"] == [f"{'a' * n} {n}" for n in range(10)]
    assert fast.stats().graphs == 1


def test_a_frame_on_which_dynamo_crashes_runs_in_eager(place, monkeypatch):
    monkeypatch.setattr(torch._dynamo.symbolic_convert.InstructionTranslator, "run", lambda self: 1 / 0)
    with pytest.warns(RuntimeWarning, match="Dynamo failed on .* ZeroDivisionError"):
        same((fast := devabs.compile(lambda x: x + 1))(x := torch.ones(2, device=place)), x + 1)
    assert "eager" in [note.kind for note in fast.stats().fallbacks]
    with pytest.raises(torch._dynamo.exc.InternalTorchDynamoError):
        devabs.compile(lambda x: x + 2, fullgraph=True)(x)


def test_a_clipping_factor_reaches_a_gradient_of_one_element_and_all_others(place):
    def clipped(x, y, limit):
        return torch._foreach_mul([y, x, y + 1], (limit * 2).clamp(max=9))

    fast = devabs.compile(clipped)
    for limit in range(5):
        given = torch.ones(4096, device=place), torch.ones((), device=place), torch.tensor(float(limit), device=place)
        same(fast(*given), clipped(*given))


def test_a_list_may_decide_the_way_after_it_is_appended_to(place):
    def fn(x, lists):
        lists["a"].append(x + 1)
        if lists["a"]:
            x = x * len(lists["a"])
        torch._dynamo.graph_break()
        return x.sin()

    x = torch.randn(3, device=place)
    same(devabs.compile(fn)(x, {"a": []}) > 0, fn(x, {"a": []}) > 0)


def test_numpy_draws_from_its_own_generator(place):
    def fn(x):
        return x + torch.from_numpy(numpy.random.rand(3)).to(x)

    found, x = [], torch.ones(3, device=place)
    for run in (devabs.compile(fn), fn):
        numpy.random.seed(0)
        found.append([run(x) for _ in range(3)])
    same(*found)


def test_a_lock_that_each_call_takes_is_a_break_as_any_other(place):
    lock = threading.Lock()

    def is_held():
        with lock:
            return lock.locked()

    def fn(x):
        return x + 1, is_held()

    fast = devabs.compile(fn)
    for x in torch.randn(4, 3, device=place):
        torch.testing.assert_close(fast(x), fn(x))
    assert fast.stats().graphs and "graph break" in [each.kind for each in fast.stats().fallbacks]

"""Training at sizes that vary. The numbers are small integers, so that gradients equal eager's exactly."""

import copy
import dataclasses
import random

import pytest
import torch
from devabs_sim.backend import SimBackend
from helpers import ints, registered, same
from torch import nn
from torch.nn import functional as F

import devabs

pytestmark = pytest.mark.devabs(capability="resizing")


@pytest.fixture(autouse=True, params=["fixed libraries", "resized libraries"])
def libraries(request, devabs_device, monkeypatch):
    if devabs_device.type != "sim" and request.param == "resized libraries":
        pytest.skip("the backend's libraries choose their kernels by size")
    ops = devabs.overrides.get_backend(devabs_device.type)
    if request.param == "fixed libraries":
        monkeypatch.setattr(ops, "info", dataclasses.replace(ops.info, resizes_library_calls=False))
    return request.param


class Tagger(nn.Module):
    """A lookup, a mask, two layers that share an input, and a slice of what is saved."""

    def __init__(self, words=9):
        super().__init__()
        self.table, self.last = nn.Embedding(words, 16), nn.Linear(16, 8)
        self.first, self.second = nn.Linear(16, 16), nn.Linear(16, 16)
        for parameter in self.parameters():
            parameter.data = ints(*parameter.shape).clamp(-1, 1)

    def forward(self, ids, mask):
        h = self.table(ids) * mask[..., None]
        h = self.first(h).relu() + self.second(h).clamp(-2.5, 2.5)
        return self.last(h).sum() + self.last(h[:, -1]).sum()


def batch(rows, length, place):
    return (ints(rows, length, device=place) + 4).long(), (ints(rows, length, device=place) > -2).float()


def gradients(model, loss):
    model.zero_grad()
    loss.backward()
    return loss.detach(), [parameter.grad for parameter in model.parameters()]


def settled(model, place, largest=(8, 40)):
    fast = devabs.compile(copy.deepcopy(model), dynamic=True)
    for sizes in ((3, 5), largest, largest):
        gradients(fast, fast(*batch(*sizes, place)))
    return fast


@pytest.mark.parametrize("words", [9, 1 << 14], ids=["copied gradients", "a large gradient"])
def test_a_model_replays_at_each_length_the_first_time(words, place):
    model, draw, kept = Tagger(words).to(place), random.Random(0).randint, []
    before = (fast := settled(model, place)).stats()
    for _ in range(30):
        inputs = batch(draw(2, 8), draw(3, 40), place)
        kept.append([gradients(each, each(*inputs)) for each in (fast, model)])
    for got, want in kept:  # Later steps must not have written an earlier gradient.
        same(got, want)
    stats = fast.stats()
    assert (stats.captures, stats.replays - before.replays, stats.fallbacks) == (before.captures, 60, ())


def test_what_a_longer_batch_left_in_the_padding_adds_nothing(place):
    model = nn.Sequential(nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, 16)).to(place)
    for parameter in model.parameters():
        parameter.data = ints(*parameter.shape, device=place)
    fast = devabs.compile(copy.deepcopy(model), dynamic=True)
    for rows in (60, 60, 60, 7, 60, 33, 60, 59):
        x = ints(rows, 16, device=place) * (torch.nan if rows == 60 else 1)
        got, want = (gradients(each, (each(x) * x).sum()) for each in (fast, model))
        if rows != 60:
            same(got, want)
    assert fast.stats().replays == 14


def test_forwards_of_other_lengths_may_be_in_flight(place):
    model = Tagger().to(place)
    fast = settled(model, place)
    for lengths in [(9, 30, 17), (30, 4, 40, 11, 12, 25, 7), (5, 50)] * 2:  # The last outgrows the buffers midway.
        batches, replays = [batch(4 + 5 * (length > 40), length, place) for length in lengths], fast.stats().replays
        same(*(gradients(each, sum(each(*inputs) for inputs in batches)) for each in (fast, model)))
        assert fast.stats().replays == replays + 2 * len(lengths)


def test_a_kept_graph_gives_its_own_gradients_after_other_steps(place):
    model, first = Tagger().to(place), batch(5, 21, place)
    (loss := (fast := settled(model, place))(*first)).backward(retain_graph=True)
    for length in (30, 8, 90):
        gradients(fast, fast(*batch(7, length, place)))
    fast.release()
    same(gradients(fast, loss), gradients(model, model(*first)))


def test_a_whole_step_replays_at_each_length_the_first_time(place):
    def trainer(model):
        optimizer = torch.optim.SGD(model.parameters(), 2**-14)

        def step(ids, mask):
            optimizer.zero_grad()
            (loss := model(ids, mask)).backward()
            optimizer.step()
            return loss.detach()

        return step

    model, draw = Tagger().to(place), random.Random(0).randint
    fast, eager = devabs.compile(trainer(twin := copy.deepcopy(model)), dynamic=True), trainer(model)
    for number, sizes in enumerate([(3, 5), (8, 40), *((draw(2, 8), draw(3, 40)) for _ in range(20))]):
        twin.load_state_dict(start := Tagger().state_dict()), model.load_state_dict(start)
        same(fast(*(inputs := batch(*sizes, place))), eager(*inputs))
        same(*([(each, each.grad) for each in of.parameters()] for of in (twin, model)))
        captures = fast.stats().captures if number < 2 else captures  # noqa: F821
    assert (fast.stats().captures, fast.stats().replays, fast.stats().fallbacks) == (captures, 21, ())


def test_message_passing_replays_on_any_batch_of_graphs(place):
    class Convolution(nn.Module):
        def __init__(self):
            super().__init__()
            self.message, self.update = nn.Linear(32, 16), nn.Linear(16, 4)

        def forward(self, x, edges):
            messages = self.message(torch.cat([x[edges[0]], x[edges[1]]], 1)).relu()
            return self.update(torch.zeros_like(x).index_add(0, edges[1], messages)).sum()

    model, draw = Convolution().to(place), random.Random(0).randint
    for parameter in model.parameters():
        parameter.data = ints(*parameter.shape, device=place)
    fast = devabs.compile(copy.deepcopy(model), dynamic=True)
    for nodes, edges in [(30, 70), (90, 300), *((draw(20, 90), draw(20, 300)) for _ in range(20))]:
        inputs = ints(nodes, 16, device=place), torch.randint(nodes, (2, edges), device=place)
        same(*(gradients(each, each(*inputs)) for each in (fast, model)))
    assert (fast.stats().replays, fast.stats().fallbacks) == (42, ())


@pytest.mark.sim
def test_a_backend_s_own_attention_takes_the_library_s_place():
    def attend(bias, query, key, value, scale):
        return (query @ key.mT * scale + bias).softmax(-1) @ value

    class Attending(SimBackend):
        @devabs.hookimpl
        def describe(self):
            return dataclasses.replace(super().describe(), name="attending")

        @devabs.hookimpl
        def own_kernel(self, operator, options):
            def forward(call):
                call[4].copy_(attend(*call[:4], options["scale"]))

            def backward(call):
                bias, query, key, value, gradient, _, deltas, *results = call
                shares = (query @ key.mT * options["scale"] + bias).softmax(-1)
                of_scores = shares * (gradient @ value.mT - deltas[..., None])
                scaled = of_scores * options["scale"]
                for result, found in zip(
                    results, (scaled @ key, scaled.mT @ query, shares.mT @ gradient, of_scores), strict=True
                ):
                    result.copy_(found)

            return {"attention with statistics": forward, "attention gradients": backward}.get(operator)

    def fn(x, bias):
        return F.scaled_dot_product_attention(x, x * 2, x + 1, bias).square().sum()

    with registered(Attending), devabs.device_guard("attending"):
        fast = devabs.compile(fn)
        for length in (5, 9, 7, 7):
            given = [torch.randn(shape, requires_grad=True) for shape in ((2, 3, length, 8), (3, length, length))]
            torch.testing.assert_close(
                *(torch.autograd.grad(run(*given), given) for run in (fast, fn)), rtol=1e-4, atol=1e-4
            )
        assert "devabs.attention" in devabs.explain(fast, *given).source and fast.stats().replays


def test_a_graph_whose_kernels_outlast_their_launches_is_not_captured(place, monkeypatch):
    monkeypatch.setattr("devabs.execution.training._LARGE", 100_000)
    monkeypatch.setattr("devabs.execution.training._LARGE_LAUNCH", 0)
    model = Tagger().to(place)
    fast, required = settled(model, place), devabs.compile(model, dynamic=True, replay="require")
    for length, replayed in [(4000, 0), (20, 2), (4000, 0)]:
        inputs, replays = batch(8, length, place), fast.stats().replays
        same(*(gradients(each, each(*inputs)) for each in (fast, required)))
        assert fast.stats().replays == replays + replayed
    assert "the device is the bound" in str(fast.stats().fallbacks)
    assert required.stats().replays and required.stats().fallbacks == ()


def test_graphs_for_many_specialized_sizes_do_not_pile_up(libraries, place, monkeypatch):
    if libraries == "resized libraries":
        pytest.skip("no size is specialized")
    monkeypatch.setattr("devabs.execution.replay.cache._FOR_MANY_SIZES", 1 << 20)

    class Running(nn.Linear):
        def forward(self, x):
            return super().forward(x).tanh().sort(1).values.cumsum(1).sin()

    model = Running(16, 64).to(place, torch.float64)
    fast = devabs.compile(copy.deepcopy(model), dynamic=True)
    for length in [*range(500, 520)] * 3:
        x = torch.randn(2, length, 16, device=place, dtype=torch.float64)
        torch.testing.assert_close(*(gradients(each, each(x).sum()) for each in (fast, model)))
    assert fast.stats().captures < 12 and "trains at many sizes" in str(fast.stats().fallbacks), fast.stats()

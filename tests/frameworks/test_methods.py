"""A compiled module's methods reach compiled code when they call the model, and are otherwise the model's."""

import copy
import gc
import inspect
import pickle
import types
from typing import ClassVar

import pytest
import torch
from torch import nn

import devabs

pytestmark = pytest.mark.devabs(capability="capture")


class Base(nn.Linear):
    known: ClassVar = {}
    ended: ClassVar = []

    def __init_subclass__(cls):
        cls.known[cls.__name__] = cls

    def __del__(self):
        self.ended.append(id(self))

    def predict(self, x):
        return self(x).argmax(1)


class Model(Base):
    def predict(self, x: torch.Tensor, twice: bool = False):
        self.count = getattr(self, "count", 0) + 1
        return super().predict(x) * (1 + twice)

    def encode(self, batches):
        for x in batches:
            yield self.forward(x)

    def do(self, action):
        return action(self)


@pytest.fixture
def model(place):
    return Model(4, 4).to(place)


def test_calls_of_the_model_and_of_its_forward_replay(model, place, inference):
    fast, batches = devabs.compile(model, replay="require"), torch.randn(4, 3, 4, device=place)
    torch.testing.assert_close(
        [fast.predict(x, twice=True) for x in batches], [model(x).argmax(1) * 2 for x in batches]
    )
    torch.testing.assert_close(list(fast.encode(batches)), list(model.encode(batches)))
    assert (model.count, fast.stats().graphs, fast.stats().calls, fast.stats().replays) == (4, 1, 8, 7)
    assert inspect.signature(fast.predict) == inspect.signature(model.predict)


def test_forward_goes_round_the_models_hooks_as_in_eager(model, place, inference):
    model.register_forward_hook(lambda _, __, result: -result)
    fast, x = devabs.compile(model), torch.randn(3, 4, device=place)
    torch.testing.assert_close((fast.predict(x), *fast.encode([x])), (model.predict(x), *model.encode([x])))
    assert fast.stats().calls == 2


def test_a_method_sees_the_model_and_leaves_nothing_else_behind(model):
    fast = devabs.compile(model)
    Base.ended.clear()
    assert fast.do(lambda self: self) is model and fast.do(lambda self: {model: 1}[self] and self.__class__ is Model)
    for made in (copy.deepcopy, lambda self: pickle.loads(pickle.dumps(self)), lambda self: type(self)(4, 4)):
        assert type(fast.do(lambda self, made=made: [made(self)])[0]) is Model
    fast.do(lambda self: setattr(self, "again", self.predict) or setattr(self, "forward", self.forward))
    assert model.again == model.predict and model.forward.__self__ is model
    gc.collect()
    Base.ended.clear()
    fast.do(lambda self: None)
    gc.collect()
    assert Base.known["Model"] is Model and not Base.ended


def test_a_method_may_wrap_the_models_forward(model, place, inference):
    def wrap(self):
        old = self.forward
        self.forward = lambda x: old(x) + 1

    fast, x = devabs.compile(model), torch.randn(3, 4, device=place)
    want = model(x) + 1
    fast.do(wrap)
    torch.testing.assert_close([model(x), fast(x), *fast.encode([x])], [want] * 3)


def test_a_method_is_traced_inside_another_function(model, place, inference):
    inner, x = devabs.compile(model), torch.randn(3, 4, device=place)
    outer = devabs.compile(lambda x: inner.do(lambda self: self(x)) * 2, fullgraph=True)
    torch.testing.assert_close(outer(x), model(x) * 2)


class Autoencoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.decoder = (nn.Sequential(nn.Linear(4, 4), kind()) for kind in (nn.ReLU, nn.Tanh))
        self.head = nn.Linear(4, 4)

    def forward(self, x):
        return self.decode(self.encoder(x))

    def decode(self, x):
        return self.head(self.decoder(x))

    def others(self):
        return [name for name, each in self.named_children() if each is not self.decoder]


def test_a_method_that_calls_only_children_replays_from_its_third_call(place):
    model, batches = Autoencoder().to(place), torch.randn(5, 3, 4, device=place)
    fast, found = devabs.compile(copy.deepcopy(model)), []
    for each in (fast, model):
        results = [each.decode(x) for x in batches]
        sum(results).sum().backward()
        found.append((results, [weight.grad for weight in each.parameters()]))
        assert each.others() == each.others() == ["encoder", "head"] and type(each.decoder) is nn.Sequential
    torch.testing.assert_close(*found)
    assert (fast.stats().calls, fast.stats().replayed_calls) == (4, 3)


def test_a_forward_that_a_library_puts_in_place_of_ours_replays(place, inference):
    model, batches = Autoencoder().to(place), torch.randn(5, 3, 4, device=place)
    fast = devabs.compile(model)
    fast.forward = types.MethodType(lambda self, x: self.encoder(x) + 1, fast)
    torch.testing.assert_close([fast(x) for x in batches], [model.encoder(x) + 1 for x in batches])
    assert (fast.stats().calls, fast.stats().replays) == (4, 3) and fast.encoder is model.encoder


def test_a_scripted_child_is_left_as_it_is(place, inference):
    model, x = Autoencoder().to(place), torch.randn(3, 4, device=place)
    model.decoder = torch.jit._script.script(model.decoder)
    fast = devabs.compile(model)
    torch.testing.assert_close([fast.decode(x) for _ in range(3)], [model.decode(x)] * 3)

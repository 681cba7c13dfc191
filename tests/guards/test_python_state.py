"""Python state that changes after a function is warm is seen by its next call."""

import contextlib
import functools
import os
import types

import pytest
import torch
from helpers import ints, same
from torch import nn
from torch.nn import functional as F

import devabs

pytestmark = pytest.mark.devabs(capability="capture")


def build(place):
    """New classes each time, since most cases change one."""

    class Base(nn.Module):
        def shift(self, x):
            return x + 1

        def inherited(self, x):
            return x + 2

    class Config:
        scale, sizes = 1, [1]

    class Helper:
        @staticmethod
        def same(x):
            return x

        def __call__(self, x):
            return self.apply(x)

        def apply(self, x):
            return x + 3

    class Layer(nn.Linear):
        pass

    class Block(Base):
        bias = 1

        def __init__(self):
            super().__init__()
            self.layer, self.helper = Layer(4, 4), Helper()
            self.nested, self.tags, self.holder = (([1], 2), "name"), ({1},), ({"by": 1}, types.SimpleNamespace(by=1))
            self.layer.weight.data, self.layer.bias.data = torch.eye(4), torch.full((4,), 4.0)

        def shift(self, x):
            return super().shift(x) + 1

        @property
        def gain(self):
            return 2

        @staticmethod
        def static(x, by=4):
            return x + by

        @classmethod
        def of_class(cls, x):
            return x + 5

        def forward(self, x):
            x = self.of_class(self.static(self.inherited(self.shift(self.layer(x))))) * self.gain + self.bias
            x = self.helper(x) + sum(self.nested[0][0]) + (2 in self.tags[0]) + self.holder[0]["by"] + self.holder[1].by
            x = Helper().same(x) * Config.scale * Config.sizes[0] * getattr(settings, "scale", 1)
            x = x * int(os.getenv("DEVABS_TEST_SCALE", "1")) * getattr(Helper(), "scale", 1)
            return F.relu6(x / 64) + Helper().apply(x)

    model, settings = nn.Sequential(Block()).to(place), types.ModuleType("settings")
    classes = {cls.__name__: cls for cls in (Base, Block, Config, Helper, Layer)}
    return model, {"block": model[0], "settings": settings, **classes}


def doubled(*args):
    return args[-1] * 2


CHANGES = [
    "Block.forward = doubled",
    "Block.shift = doubled",
    "Base.shift = doubled",
    "Base.inherited = doubled",
    "Block.inherited = doubled",
    "del Block.shift",
    "Base.inherited.__code__ = doubled.__code__",
    "Block.gain = property(lambda self: 3)",
    "Block.static = staticmethod(doubled)",
    "Block.of_class = classmethod(doubled)",
    "Block.bias = 5",
    "Config.scale = 2",
    "Config.sizes[0] = 2",
    "Helper.same = staticmethod(doubled)",
    "settings.scale = 2",
    "Helper.scale = 2",
    "patch.setenv('DEVABS_TEST_SCALE', '2')",
    "Block.static.__defaults__ = (9,)",
    "Layer.forward = doubled",
    "Layer.__call__ = doubled",
    "Helper.apply = doubled",
    "Helper.__call__ = doubled",
    "block.shift = doubled",
    "vars(block)['layer'] = doubled",
    "type(block).layer = staticmethod(doubled)",
    "vars(block.layer)['bias'] = block.layer.bias * 3",
    "block.helper.apply = doubled",
    "patch.setattr(nn.Linear, 'forward', doubled)",
    "patch.setattr(F, 'relu6', doubled)",
    "patch.setattr(F, 'linear', lambda x, *rest: x * 2)",
    "block.nested[0][0].append(4)",
    "block.tags[0].add(2)",
    "block.holder[0]['by'] = 4",
    "block.holder[1].by = 4",
    "block.layer.register_forward_pre_hook(lambda module, args: args[0] * 2)",
    "block.layer.register_forward_pre_hook(lambda m, args, kwargs: ((args[0] * 2,), kwargs), with_kwargs=True)",
    "block.register_forward_hook(doubled, always_call=True)",
    "model.register_forward_hook(doubled)",
    "block.layer._forward_hooks['key'] = doubled",
    "block.layer.register_full_backward_hook(lambda module, given, got: (given[0] * 2,))",
    "block.layer.register_full_backward_pre_hook(lambda module, got: (got[0] * 2,))",
    "block.layer.weight.register_hook(doubled)",
    "undo.enter_context(nn.modules.module.register_module_forward_pre_hook(lambda module, args: args[0] * 2))",
    "undo.enter_context(nn.modules.module.register_module_forward_hook(doubled))",
    "undo.enter_context(nn.modules.module.register_module_full_backward_pre_hook(lambda module, got: (got[0] * 2,)))",
    "undo.enter_context(nn.modules.module.register_module_full_backward_hook(lambda m, given, got: (given[0] * 2,)))",
]


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.long("cpu")
def test_a_change_is_seen(change, place, monkeypatch):
    (model, scope), x = build(place), torch.ones(2, 4, device=place, requires_grad=True)
    is_backward = "backward" in change or "weight" in change

    def outcome(run):
        with torch.set_grad_enabled(is_backward):
            y = run(x)
            return torch.autograd.grad(y.sum(), [x, scope["block"].layer.weight]) if is_backward else (y,)

    fast = devabs.compile(model)
    for _ in range(4):
        same(before := outcome(fast), outcome(model))
    assert fast.stats().replays >= 3
    with contextlib.ExitStack() as undo, monkeypatch.context() as patch, torch.no_grad():
        exec(change, globals(), {**scope, "model": model, "undo": undo, "patch": patch})
        after = outcome(model)
        assert not all(map(torch.equal, after, before))
        for _ in range(3):
            same(outcome(fast), after)


def test_a_list_in_a_tuple_that_the_function_changes(place):
    class Counting(nn.Module):
        def __init__(self):
            super().__init__()
            self.state = ([0],)

        def forward(self, x):
            self.state[0][0] += 1
            return x * self.state[0][0]

    fast, x = devabs.compile(model := Counting()), ints(4, device=place)
    same([fast(x) for _ in range(3)], [x, x * 2, x * 3])
    assert model.state == ([3],)


@pytest.mark.parametrize("dynamic", [None, True])
@pytest.mark.parametrize(
    "use",
    [
        lambda x, s: F.leaky_relu(x, s) * s,
        lambda x, s: 1 / (x * s) + torch.full_like(x, s),
        lambda x, s: torch.add(x, x, alpha=s) * s,
        lambda x, s: x.masked_fill(x > 0, s) * s,
    ],
)
def test_a_float_that_is_both_a_factor_and_a_setting(use, dynamic, place):
    fast, x = devabs.compile(use, dynamic=dynamic), torch.tensor([-2.0, 1, 4], device=place)
    for s in (0.5, 2.0, 4.0, 0.5, 8.0):
        same(fast(x, s), use(x, s))


def test_a_float_that_fills_tensors_is_not_compiled_for_each_value(place, inference):
    def fn(x, time):
        filled = (
            torch.full((len(x),), time, device=x.device),
            x.new_full((2,), fill_value=time),
            torch.full_like(x, time),
        )
        listed = (
            torch.tensor([[time]] * 2, dtype=torch.float64, device=x.device),
            torch.as_tensor(time, device=x.device),
        )
        chosen = x.masked_fill(x > 0, time), torch.where(x > 0, time, x), x.clone().fill_(time)
        return *filled, *listed, x.new_tensor(time), *chosen, x.lerp(x + 1, time)

    def power(x, time):
        return x**time

    fast, other, x = devabs.compile(fn), devabs.compile(power), torch.tensor([-2.0, 1, 4], device=place)
    for time in (2.0, 3.0):  # This function's float is a constant, which must not hold for others of that name.
        other(x, time)
    for time in (0.1, 0.2, 0.0, -999.3, 1e30, 0.7, 0.1):
        got, want = fast(x, time), fn(x, time)
        same(got[:-1], want[:-1])
        torch.testing.assert_close(got[-1], want[-1])
    assert fast.stats().graphs == 2


def test_a_moving_average_follows_its_decay(place, inference):
    def update(averages, weights, decay):
        torch._foreach_lerp_(averages, weights, 1 - decay)
        torch._foreach_mul_(averages, decay)
        torch._foreach_add_(averages, weights, alpha=1 - decay)
        return torch._foreach_div(torch._foreach_sub(averages, weights, alpha=decay), decay)

    fast, weights = devabs.compile(update), [ints(*shape, device=place) for shape in ((4, 3), (5,), ())]
    ours, theirs = ([each + 1 for each in weights] for _ in range(2))
    for decay in (0.1, 0.3, 0.5, 0.9, 0.99):
        torch.testing.assert_close((fast(ours, weights, decay), ours), (update(theirs, weights, decay), theirs))
    assert fast.stats().graphs == 2 or torch.__version__ < "2.16"  # Earlier ones compile for each `1 - decay`.


def test_a_float_that_fills_integers_or_half_precision_is_rounded(place):
    def fn(x, time):
        return [x.new_full((2,), time, dtype=dtype).float() + x[:2] for dtype in (torch.int64, torch.bfloat16)]

    fast, x = devabs.compile(fn), ints(4, device=place)
    for time in (999.3, 501.7, 333.3):
        same(fast(x, time), fn(x, time))


@pytest.mark.sim  # Triton drops the sign of a constant
def test_the_sign_of_a_zero(place):
    fast, x = devabs.compile(lambda x, s: 1 / (x * s)), torch.ones(3, device=place)
    for s in (0.0, -0.0, 0.0):
        same(fast(x, s), 1 / (x * s))


def test_a_float_that_changes_keeps_warm_starts(place):
    def fn(x, factor, slope):
        return F.leaky_relu(x * factor, slope) * slope

    x, counters = ints(7, device=place), torch._dynamo.utils.counters
    for _ in range(2):
        torch._dynamo.reset()
        counters.clear()
        fast = devabs.compile(fn)
        for numbers in ((2.0, 0.5), (4.0, 0.5), (8.0, 0.25), (2.0, 2.0)):
            same(fast(x, *numbers), fn(x, *numbers))
    assert counters["aot_autograd"]["autograd_cache_hit"] >= 2 and not counters["inductor"]["fxgraph_cache_miss"]


def test_the_default_device_and_other_function_modes(place, inference):
    class Watching(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            if func in (torch.Tensor.clone, torch.Tensor.copy_, torch.Tensor.data_ptr, torch.mm):
                raise AssertionError("the program has no such call")
            return func(*args, **(kwargs or {})) * 2 if func is torch.sin else func(*args, **(kwargs or {}))

    def fn(x):
        return torch.sin(x * 0) + torch.cos(x * 0) @ x

    fast = devabs.compile(fn, device=devabs.current_device())
    for mode in (contextlib.nullcontext, Watching, functools.partial(torch.device, place)):
        for _ in range(6):
            x, before = ints(4, 4, device=place), fast.stats().right_guesses
            with mode():
                got, depth = fast(x), len(torch.overrides._get_current_function_mode_stack())
            same(got, fn(x))
        assert fast.stats().right_guesses == before + 1 and depth == (mode is not contextlib.nullcontext)

"""A model that reads Python's state in many ways, and changes to that state, each of which changes its result.

As a script, it runs one copy of the model for each list of changes, and prints what happened.
"""

import contextlib
import importlib
import json
import math
import os
import sys
from pathlib import Path
from unittest import mock

import torch

import devabs

LIBRARY = """
import dataclasses, enum, functools, math, os
import torch
import torch.nn.functional as F
from torch import nn

SCALE, TABLE, NAMES, NOTHING = 2.0, {"shift": 1.0, "other": 4.0}, ("shift",), object()


class Mode(enum.Enum):
    ADD = 1
    SUBTRACT = 2


def helper(x, factor=3.0, *, bias=0.5, marker=NOTHING):
    return x * factor + bias + (marker is NOTHING)


def offset_by(amount):
    def decorate(method):
        @functools.wraps(method)
        def wrapper(self):
            return method(self) + amount

        return wrapper

    return decorate


@dataclasses.dataclass(frozen=True)
class Options:
    gain: float = 1.5


class Box:
    WEIGHT, PARTS, MANY, OPTIONS = 2.0, [1.0, 2.0], list(range(100)), Options()

    def __init__(self, x):
        self.x = x + 7

    @offset_by(1.0)
    def opened(self, extra=0.25):
        return self.x * self.WEIGHT + self.PARTS[1] + self.MANY[70] + self.OPTIONS.gain + extra

    @property
    def half(self):
        return self.x / 2

    @staticmethod
    def fixed(x):
        return x - 3


class Base(nn.Module):
    def last(self, x):
        return x * 5


class Model(Base):
    def __init__(self):
        super().__init__()
        self.layer, self.activation, self.mode, self.repeats = nn.Linear(4, 4), nn.ReLU(), Mode.ADD, 2
        self.function = lambda x: x + 11

    def forward(self, x):
        y = self.activation(self.layer(x)) + F.layer_norm(x, (4,)) + x.norm()
        for name in NAMES:
            y = y + TABLE[name] * SCALE + math.sqrt(4.0) + len(os.environ.get("DEVABS_TEST_WORD", ""))
        y = y + x if self.mode is Mode.ADD else y - x
        box = Box(helper(y) * self.repeats + self.training + hasattr(self, "extra"))
        y = box.opened() + box.half + box.fixed(x) + self.function(x) + max(1, 2)
        y = y + torch.is_grad_enabled() + torch.are_deterministic_algorithms_enabled()
        y = y + torch.distributed.is_initialized() + torch.backends.mkldnn.enabled
        return super().last(y + torch.ones(4, device=x.device).element_size())
"""

# Each is a text of the library and what takes its place.
EDITS = {
    "a helper's code": ("x * factor + bias", "x * factor - bias"),
    "a constructor": ("x + 7", "x + 8"),
    "a decorator's argument": ("offset_by(1.0)", "offset_by(2.0)"),
    "a property": ("self.x / 2", "self.x / 4"),
    "a static method": ("x - 3", "x - 4"),
    "a base's method": ("x * 5", "x * 6"),
    "a lambda": ("x + 11", "x + 12"),
    "the forward": ("y = y + x if", "y = y * x if"),
    "a method's default": ("extra=0.25", "extra=0.75"),
    "a dataclass's default": ("gain: float = 1.5", "gain: float = 2.5"),
}
# Each runs in the library's scope, with the model and with ways to change the process until the case ends.
PATCHES = {
    "a global": "SCALE = 3.0",
    "an item": "TABLE['shift'] = 2.0",
    "a tuple": "NAMES = ('shift', 'other')",
    "a sentinel": "NOTHING = object()",
    "a function": "helper = lambda x: x",
    "a function's code": "helper.__code__ = (lambda x, factor=0, *, bias, marker: x - factor).__code__",
    "a default": "helper.__defaults__ = (4.0,)",
    "a keyword's default": "helper.__kwdefaults__['bias'] = 1.5",
    "a class's constant": "Box.WEIGHT = 3.0",
    "a class's list": "Box.PARTS[1] = 5.0",
    "a class's long list": "Box.MANY[70] = 0",
    "a class's object": "Box.OPTIONS = Options(4.0)",
    "a method": "Box.opened = lambda self: self.x",
    "a class": "Box = type('Box', (Box,), {'half': 9})",
    "an attribute": "model.repeats = 3",
    "a new attribute": "model.extra = None",
    "an enum's member": "model.mode = Mode.SUBTRACT",
    "the mode": "model.train()",
    "a child": "model.activation = nn.Tanh()",
    "a child's forward": "model.activation.forward = torch.sigmoid",
    "a hook": "model.layer.register_forward_hook(lambda module, args, result: result * 2)",
    "a global hook": "enter(nn.modules.module.register_module_forward_hook(lambda module, args, result: result * 2))",
    "a method of torch's": "patch(nn.ReLU, 'forward', lambda self, x: -x)",
    "a function of torch's": "patch(F, 'layer_norm', lambda x, shape: x)",
    "what one calls": "patch(torch, 'layer_norm', lambda x, *rest: x * 3)",
    "a tensor's method": "patch(torch.Tensor, 'norm', lambda x: x.sum())",
    "a tensor's operator": "patch(torch.Tensor, '__truediv__', lambda x, y: x * y)",
    "a function of math": "patch(math, 'sqrt', math.exp)",
    "a builtin": "max = min",
    "the environment": "enter(mock.patch.dict(os.environ, DEVABS_TEST_WORD='word'))",
    "the grad mode": "enter(torch.enable_grad())",
    "determinism": "torch.use_deterministic_algorithms(True); undo(torch.use_deterministic_algorithms, False)",
    "a library's switch": "patch(torch.backends.mkldnn, 'enabled', False)",
    "the default dtype": "torch.set_default_dtype(torch.float16); undo(torch.set_default_dtype, torch.float32)",
    "a process group": "torch.distributed.init_process_group('gloo', store=torch.distributed.HashStore(), rank=0, "
    "world_size=1); undo(torch.distributed.destroy_process_group)",
}
CHANGES = [*EDITS, *PATCHES]


def _patch(stack, owner, name, value):
    stack.callback(setattr, owner, name, getattr(owner, name))
    setattr(owner, name, value)


def run(path, before, after, place, calls=1):
    """Return how the model ran. The changes ``after`` are made once it has been compiled."""
    text = LIBRARY
    for name in EDITS.keys() & before:
        text = text.replace(*EDITS[name])
    path.write_text(text)
    importlib.invalidate_caches()
    library = importlib.import_module(path.stem)
    torch.compiler.reset()  # Dynamo takes equal files for one, when it notes which numbers vary.
    torch.manual_seed(0)
    torch.utils.hooks.RemovableHandle.next_id = 1000  # A hook's key is guarded, and compiling uses up some keys.
    model, x = library.Model().to(place).eval(), torch.randn(3, 4, device=place)
    with torch.no_grad(), contextlib.ExitStack() as stack:
        tools = {"enter": stack.enter_context, "undo": stack.callback, "patch": lambda *args: _patch(stack, *args)}
        vars(library).update(tools, model=model, mock=mock)
        fast, seen = devabs.compile(model, fullgraph=True), {}
        for changes in (before, after):
            for name in filter(changes.__contains__, PATCHES):
                exec(PATCHES[name], vars(library))
            wanted = model(x).sum().item()
            are_right = [math.isclose(fast(x).sum().item(), wanted, rel_tol=1e-5) for _ in range(calls)]
            seen = {
                "eager": wanted,
                "is_right": seen.get("is_right", True) and all(are_right),
                "was": seen.get("eager"),
            }
    return seen | {"loaded": fast.stats().traces_loaded, "uncached": fast.stats().uncached}


if __name__ == "__main__":
    sys.dont_write_bytecode = True
    sys.path.insert(0, folder := sys.argv[1])
    devabs.set_device(os.environ["DEVABS_TEST_DEVICE"])
    cases, place = json.load(sys.stdin), devabs.current_device().torch_device
    print(json.dumps([run(Path(folder, f"library_{n}.py"), *case, place) for n, case in enumerate(cases)]))

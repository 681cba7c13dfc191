"""What compiles functions and modules with one set of settings."""

import inspect
import types
import weakref
from typing import Any

from torch._dynamo import OptimizedModule
from torch._dynamo.eval_frame import DisableContext
from torch.nn import Module

from devabs.errors import UsageError
from devabs.execution.finding import Maker
from devabs.frontend.optim.step import COMPILED_FOR
from devabs.jit.function import CompiledFunction, compiled_function
from devabs.jit.module import CompiledModule, compiled_module, is_bare
from devabs.jit.settings import Settings
from devabs.jit.update import compiled_step, optimizer_of


class Context(Maker):
    """A compiled module's ``dynamo_ctx``. Frameworks compile more with it, and that counts as the module's."""

    def __init__(self, settings: Settings) -> None:
        self.settings, self.states = settings, weakref.WeakSet()

    def __call__(self, fn: Any) -> Any:
        if not callable(fn) or inspect.isclass(fn):
            raise UsageError(f"devabs.compile takes a function or a module instance, not {fn!r:.80}.")
        if isinstance(fn, CompiledFunction) and fn._state in self.states:  # Lightning asks again for each fit and test.
            return fn
        fn = (
            types.MethodType(type(owner).step, owner)
            if isinstance(fn, CompiledFunction) and (owner := vars(fn).get(COMPILED_FOR))
            else fn
        )
        while (inner := _inside(fn)) is not None:
            fn = inner
        if optimizer := optimizer_of(fn):
            return compiled_step(optimizer, lambda step: CompiledFunction(step, self.settings))
        return compiled_module(fn, self) if isinstance(fn, Module) else self.function(fn)

    def function(self, fn: Any, settings: Settings | None = None) -> CompiledFunction:
        compiled = compiled_function(fn, settings or self.settings)
        self.states.add(compiled._state)
        return compiled

    def __reduce__(self) -> Any:
        return Context, (self.settings,)


def _inside(fn: Any) -> Any:
    """Return what has been compiled already, if nothing is lost by compiling that in its place."""
    if isinstance(fn, CompiledFunction):
        return fn._fn
    if not isinstance(fn, OptimizedModule) or isinstance(fn.dynamo_ctx, DisableContext) or not is_bare(fn):
        return None
    return fn._devabs_function._fn if isinstance(fn, CompiledModule) else fn._orig_mod

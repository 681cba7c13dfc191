"""What ``devabs.compile(optimizer.step)`` compiles in that method's place.

torch's own tracing of a step would make the optimizer capturable, and compile again for each learning rate.
"""

import types
from collections.abc import Callable
from typing import Any

from torch.optim import Optimizer

from devabs.frontend.dynamo.training import take_step
from devabs.frontend.optim.step import COMPILED_FOR, is_torchs, rule_of


def optimizer_of(fn: Any) -> Optimizer | None:
    """Return the optimizer whose step this is, also inside a scheduler's wrapper, if devabs knows its update."""
    if is_torchs(fn, "lr_scheduler") and "opt_ref" in fn.__code__.co_freevars:
        optimizer, function = fn.__closure__[fn.__code__.co_freevars.index("opt_ref")].cell_contents(), fn.__wrapped__
    else:
        optimizer, function = getattr(fn, "__self__", None), getattr(fn, "__func__", None)
    is_known = isinstance(optimizer, Optimizer) and rule_of(type(optimizer)) and function is type(optimizer).step
    return optimizer if is_known else None


def compiled_step(optimizer: Optimizer, compile_function: Callable[[Callable[..., Any]], Any]) -> Any:
    """The result may be put in the method's place, before or after a scheduler is made."""

    def step(closure: Any = None) -> Any:
        return take_step(optimizer, closure)

    # With code of its own, each optimizer has Dynamo's limit of compiles to itself.
    compiled = compile_function(
        types.FunctionType(step.__code__.replace(), globals(), "step", (None,), step.__closure__)
    )
    vars(compiled).update({COMPILED_FOR: optimizer, "_wrapped_by_lr_sched": True})
    return compiled

"""Keeps Dynamo out of our own functions, at no cost per call."""

import inspect
from typing import TypeVar

from torch._C._dynamo import eval_frame

T = TypeVar("T")

_SKIP = eval_frame._FrameExecStrategy(eval_frame._FrameAction.SKIP, eval_frame._FrameAction.SKIP)


def never_a_frame(fn: T) -> T:
    """Dynamo may inline this function, but never starts compiling at it or below it."""
    eval_frame.set_code_exec_strategy(fn.__code__, _SKIP)  # type: ignore[attr-defined]
    return fn


def opaque(target: T) -> T:
    """Make a function, or a class's methods, a graph break for any compiler that does not know them."""
    members = vars(target).values() if inspect.isclass(target) else [target]
    for member in members:
        fn = getattr(member, "fget", None) or getattr(member, "__func__", member)
        if inspect.isfunction(fn):
            never_a_frame(fn)._torchdynamo_disable = True  # type: ignore[attr-defined]
    return target

"""Finds the way from a call to its first graph, where it holds none of the user's code."""

import os
import sys
from types import FrameType

import torch
from torch._dynamo import eval_frame
from torch._dynamo.utils import orig_code_map

from devabs.compat import health
from devabs.execution.call import current_call
from devabs.execution.speculation.call_stack import CallStack

_TORCH = os.path.dirname(torch.__file__)
# These only pass the call on. A module that has hooks goes through another function.
_ENTRIES = {"compile_wrapper", "_wrapped_call_impl", "_call_impl"}


def direct_call_stack() -> CallStack | None:
    """Return the call stack of the frame that called the ``Speculator``, which calls this.

    Dynamo's code for a frame calls its graph before anything else, so there must be one such and no other.
    """
    top = current_call.get().frame
    frame: FrameType | None = sys._getframe(2)
    stack = []
    while frame is not None and id(frame) != top:
        stack.append(frame.f_code)
        frame = frame.f_back
    compiled = [position for position, code in enumerate(stack) if code in orig_code_map]
    if frame is None or len(compiled) != 1 or any(code.co_filename.startswith("<devabs") for code in stack):
        return None
    above = stack[compiled[0] + 1 :]
    if (outermost := stack[-1]).co_filename == eval_frame.__file__:
        health.probed("call stack", outermost.co_name not in _ENTRIES and f"Dynamo's wrapper is {outermost.co_name}")
    if all(code.co_name in _ENTRIES and code.co_filename.startswith(_TORCH) for code in above):
        code = stack[compiled[0]]
        has_break = any(name.startswith("__resume_at") for name in code.co_names)
        return CallStack(compiled[0], tuple(stack[compiled[0] :]), None if has_break else code)
    return None

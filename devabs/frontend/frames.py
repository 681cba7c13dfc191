"""Whether any of the user's code can have run between the start of a call and its first graph."""

import os
import sys
from types import CodeType, FrameType

import torch
from torch._dynamo.utils import orig_code_map

_TORCH = os.path.dirname(torch.__file__)
# These only pass the call on. A module that has hooks goes through another function.
_ENTRIES = {"compile_wrapper", "_wrapped_call_impl", "_call_impl"}


def stack_below(top: int) -> tuple[CodeType, ...]:
    """The code of each frame between the one with this id and the caller, innermost first."""
    frame: FrameType | None = sys._getframe(1)
    codes = []
    while frame is not None and id(frame) != top:
        codes.append(frame.f_code)
        frame = frame.f_back
    return tuple(codes)


def goes_straight_to_graph(stack: tuple[CodeType, ...]) -> bool:
    """Dynamo's code for a frame calls its graph before anything else, so there must be one such and no other."""
    compiled = [position for position, code in enumerate(stack) if code in orig_code_map]
    if len(compiled) != 1 or any(code.co_filename.startswith("<devabs") for code in stack):
        return False
    return all(code.co_name in _ENTRIES and code.co_filename.startswith(_TORCH) for code in stack[compiled[0] + 1 :])

"""Leaves a program as eager would after a training step has raised.

One graph stands for many statements, and Dynamo applies their effects only after it. So where the graph has written
nothing, its frame runs again in eager, which does all that comes before the error and then raises it.
"""

import ctypes
import types

import torch
from torch._dynamo.utils import orig_code_map

from devabs.compat import versions
from devabs.jit.signatures import STARRED, argument_names

_MARK = "_devabs_changed_nothing"


def mark_as_harmless(error: BaseException) -> None:
    """Say that the graph which raised this has left everything as it was."""
    vars(error)[_MARK] = True


def raise_as_in_eager(error: BaseException, frame: types.FrameType) -> None:
    """``frame`` runs Dynamo's code, which has called its graph before all else. This returns if it cannot help."""
    if not vars(error).pop(_MARK, False) or frame.f_code not in orig_code_map:
        return
    code, values = orig_code_map[frame.f_code], dict(frame.f_locals)
    names = argument_names(code)
    if not all(name in values for name in names):
        return
    flags = code.co_flags & ~STARRED
    positional = code.replace(co_argcount=len(names), co_posonlyargcount=0, co_kwonlyargcount=0, co_flags=flags)
    cells = tuple(types.CellType(*([values[name]] if name in values else [])) for name in code.co_freevars)
    function = types.FunctionType(positional, frame.f_globals, closure=cells)
    try:
        torch.compiler.disable(function)(*(values[name] for name in names))
    except Exception as eagers:
        raise eagers from None
    finally:
        now = {name: cell.cell_contents for name, cell in zip(code.co_freevars, cells) if cell != types.CellType()}
        frame.f_locals.update({name: value for name, value in now.items() if value is not values.get(name)})
        if versions.LOCALS_ARE_A_SNAPSHOT:
            ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), 0)

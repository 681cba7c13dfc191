"""The generated Triton kernels whose statements can become part of an own kernel."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

import torch
from torch._inductor.codecache import PyCodeCache

from devabs.compat import health
from devabs.ir.operands import Buffer, Operand, View
from devabs.ir.program import Launch
from devabs.ir.statements import TritonCall, variables
from devabs.selection.symbolic import Sizing

_DTYPES = {"*bf16": torch.bfloat16, "*fp16": torch.float16, "*fp32": torch.float32, "*fp64": torch.float64}
_DTYPES |= {"*i1": torch.bool, "*u8": torch.uint8, "*i8": torch.int8, "*i32": torch.int32, "*i64": torch.int64}
_COMPILED_AS_OURS = {"enable_fp_fusion": True, "disable_ftz": False}

T = TypeVar("T")
loaded = functools.cache(PyCodeCache.load)


class NeedsItsGrid(Exception):
    """A kernel does something that cannot be done inside another one."""


class Unparsed(NeedsItsGrid):
    """A kernel holds code that devabs does not know."""


def rewritten(parser: str, kernel: "Generated", rewrite: Callable[[], T]) -> T | None:
    """Return a kernel's new form, or None if it has none. Code that is not understood is reported."""
    try:
        found = rewrite()
    except NeedsItsGrid as refusal:
        health.parsed(parser, kernel.name, isinstance(refusal, Unparsed) and f"`{refusal!s:.80}`")
        return None
    health.parsed(parser, kernel.name)
    return found


class Generated(NamedTuple):
    name: str
    source: str
    pointers: list[str]  # These are its parameters before the counts, sizes too.
    operands: tuple[Operand, ...]  # These are what it is given for those.
    layouts: list[Any]  # These are stand-ins for them, of the same type and alignment.
    counts: tuple[Any, ...]  # It has so many elements, or so many rows of such a length.

    def position_of(self, buffer: str) -> int | None:
        """Return the position of the one argument that lies in a buffer, if it starts at the buffer's start."""
        found = [position for position, operand in enumerate(self.operands) if buffer in variables(operand)]
        return found[0] if len(found) == 1 and start_of(self.operands[found[0]]) == buffer else None


def described(launch: Launch, namespace: Mapping[str, Any], sizing: Sizing | None = None) -> Generated | None:
    if launch.barrier or launch.random or launch.uncapturable or launch.defines or len(launch.code) != 1:
        return None
    run, kernel = launch.code[0], namespace.get(launch.name)
    if not isinstance(run, TritonCall) or kernel is None or getattr(kernel, "custom_kernel", True):
        return None
    meta = kernel.triton_meta
    taken = [name for name in meta["signature"] if name not in ("XBLOCK", "R0_BLOCK")]
    pointers = taken[: taken.index("xnumel")] if "xnumel" in taken else []
    if taken[len(pointers) :] not in (["xnumel"], ["xnumel", "r0_numel"]) or len(run.args) != len(taken):
        return None
    if any(meta.get(option, ours) != ours for option, ours in _COMPILED_AS_OURS.items()):
        return None
    layouts, aligned = list[Any](), meta["configs"][0]
    for position, name in enumerate(pointers):
        if sizing and is_size(name) and meta["signature"][name] == "i64":
            layouts.append(sizing.size(run.args[position]))
        elif dtype := _DTYPES.get(meta["signature"][name]):
            layouts.append(torch.empty(2, dtype=dtype, device="meta")[(position,) not in aligned :])
        else:
            return None
    counts = tuple(sizing.size(count) if sizing else count for count in run.args[len(pointers) :])
    return Generated(launch.name, kernel.fn.src, pointers, run.args[: len(pointers)], layouts, counts)


def is_size(parameter: str) -> bool:
    return parameter.startswith("ks") and parameter[2:].isdigit()


def start_of(operand: Operand) -> str | None:
    """Return the buffer at whose first element an operand starts."""
    match operand:
        case Buffer(name) | View(Buffer(name), _, _, 0):
            return name
    return None

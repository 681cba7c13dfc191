"""Finds the pointwise kernel that takes a library call's result, where a backend's own kernel could do its work too."""

import functools
from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch._inductor.codecache import PyCodeCache

from devabs.ir.operands import Buffer, Operand, View
from devabs.ir.program import Launch, Program
from devabs.ir.statements import TritonCall, variables
from devabs.passes import merge
from devabs.selection.epilogue import functions
from devabs.selection.patterns.layouts import MATMUL, Call
from devabs.selection.symbolic import Sizing

_DTYPES = {"*bf16": torch.bfloat16, "*fp16": torch.float16, "*fp32": torch.float32, "*fp64": torch.float64}
_DTYPES |= {"*i1": torch.bool, "*u8": torch.uint8, "*i8": torch.int8, "*i32": torch.int32, "*i64": torch.int64}
_COMPILED_AS_OURS = {"enable_fp_fusion": True, "disable_ftz": False}


class Epilogue(NamedTuple):
    launch: int
    functions: tuple[Any, Any]  # ``fetch`` and ``finish``
    operands: tuple[Operand, ...]  # their ``more``
    layouts: tuple[Any, ...]


def find(
    program: Program, calls: Mapping[int, Call], namespace: Mapping[str, Any], sizing: Sizing | None = None
) -> dict[int, Epilogue]:
    """The epilogues, by the index of their call."""
    users = Counter(name for launch in program.launches for name in launch.uses.union(launch.defines))
    users.update([*program.inputs, *program.result_uses])
    found, viewed = {}, set[str]().union(*program.aliases.values())
    for index, followers in merge.held_up_by(program, calls).items():
        call, out = calls[index], calls[index].operands[-1]
        if (shape := _as_matrix(call)) and (buffer := _start_of(out)) and buffer not in viewed:
            candidates = (n for n in followers if _can_join(program.launches[index], program.launches[n]))
            epilogues = (
                _epilogue(n, program.launches[n], buffer, shape, users[buffer] > 2, namespace, sizing)
                for n in candidates
            )
            if epilogue := next(filter(None, epilogues), None):
                found[index] = epilogue
    return found


def _as_matrix(call: Call) -> tuple[int, int] | None:
    out = call.tensors[-1]
    if out.dim() < 2 or not isinstance(out.shape[1], int):
        return None
    if call.operator == "convolution" and out.dim() == 4 and out.is_contiguous(memory_format=torch.channels_last):
        return out.numel() // max(out.shape[1], 1), out.shape[1]
    return (out.shape[0], out.shape[1]) if call.operator == MATMUL and out.dim() == 2 and out.is_contiguous() else None


def _start_of(operand: Operand) -> str | None:
    """The buffer at whose first element an operand starts."""
    match operand:
        case Buffer(name) | View(Buffer(name), _, _, 0):
            return name
    return None


def _can_join(first: Launch, second: Launch) -> bool:
    """In one kernel, some tiles end before others begin. So the second may write nothing that either of them uses."""
    if second.barrier or second.random or second.uncapturable or second.defines or len(second.code) != 1:
        return False
    used = *first.reads, *first.writes, *second.reads
    return not any(written.overlaps(region) for written in second.writes for region in used)


def _epilogue(
    index: int,
    launch: Launch,
    buffer: str,
    shape: tuple[int, int],
    keep: bool,
    namespace: Mapping[str, Any],
    sizing: Sizing | None,
) -> Epilogue | None:
    run, kernel = launch.code[0], namespace.get(launch.name)
    if not isinstance(run, TritonCall) or getattr(kernel, "custom_kernel", True):
        return None
    meta, source = kernel.triton_meta, kernel.fn.src  # type: ignore[union-attr]
    *pointers, count = [name for name, kind in meta["signature"].items() if name != "XBLOCK"]
    if count != "xnumel" or len(run.args) != len(pointers) + 1:
        return None
    sizes = {p: sizing.size(run.args[p]) for p, name in enumerate(pointers) if sizing and functions.is_size(name)}
    if (sizing.size(run.args[-1]) if sizing else run.args[-1]) != shape[0] * shape[1]:
        return None
    if any(meta["signature"][pointers[position]] != "i64" for position in sizes):
        return None
    dtypes = {p: _DTYPES.get(meta["signature"][name]) for p, name in enumerate(pointers) if p not in sizes}
    if None in dtypes.values() or any(meta.get(option, ours) != ours for option, ours in _COMPILED_AS_OURS.items()):
        return None
    taken = [position for position, argument in enumerate(run.args) if buffer in variables(argument)]
    if len(taken) != 1 or _start_of(run.args[taken[0]]) != buffer:
        return None
    if not (made := functions.rewrite(source, pointers, taken[0], shape[1], keep)):
        return None
    aligned = meta["configs"][0]
    given = sizes | {p: torch.empty(2, dtype=of, device="meta")[(p,) not in aligned :] for p, of in dtypes.items()}
    layouts = [given[position] for position in made.pointers]
    operands = [run.args[position] for position in made.pointers]
    return Epilogue(index, _loaded(made.text), (*operands, *made.numbers), (*layouts, *made.numbers))


@functools.cache
def _loaded(text: str) -> tuple[Any, Any]:
    module = PyCodeCache.load(text)
    return module.fetch, module.finish

"""Finds the pointwise kernel that takes a library call's result, where a backend's own kernel could do its work too."""

import functools
from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from devabs.ir.operands import Operand
from devabs.ir.program import Launch, Program
from devabs.passes import merge
from devabs.selection import generated
from devabs.selection.epilogue import functions
from devabs.selection.patterns.layouts import MATMULS, Call
from devabs.selection.symbolic import Sizing


class Epilogue(NamedTuple):
    launch: int
    functions: tuple[Any, Any]  # These are ``fetch`` and ``finish``.
    operands: tuple[Operand, ...]  # These are their ``more``.
    layouts: tuple[Any, ...]


def find(
    program: Program, calls: Mapping[int, Call], namespace: Mapping[str, Any], sizing: Sizing | None = None
) -> dict[int, Epilogue]:
    """Return the epilogues, by the index of their call."""
    users = Counter(name for launch in program.launches for name in launch.uses.union(launch.defines))
    users.update([*program.inputs, *program.result_uses])
    found, viewed = {}, set[str]().union(*program.aliases.values())
    for index, followers in merge.held_up_by(program, calls).items():
        call, out = calls[index], calls[index].operands[-1]
        if (shape := _as_matrix(call)) and (buffer := generated.start_of(out)) and buffer not in viewed:
            candidates = (n for n in followers if _can_join(program.launches[index], program.launches[n]))
            epilogues = (
                _epilogue(
                    n, generated.described(program.launches[n], namespace, sizing), buffer, shape, users[buffer] > 2
                )
                for n in candidates
            )
            if epilogue := next(filter(None, epilogues), None):
                found[index] = epilogue
    return found


def _as_matrix(call: Call) -> tuple[int, int] | None:
    out = call.tensors[-1]
    if out.dim() < 2 or not isinstance(out.shape[1], int):
        return None
    if (
        call.operator.endswith("convolution")
        and out.dim() == 4
        and out.is_contiguous(memory_format=torch.channels_last)
    ):
        return out.numel() // max(out.shape[1], 1), out.shape[1]
    return (out.shape[0], out.shape[1]) if call.operator in MATMULS and out.dim() == 2 and out.is_contiguous() else None


def _can_join(first: Launch, second: Launch) -> bool:
    """In one kernel, some tiles end before others begin. So the second may write nothing that either of them uses."""
    used = *first.reads, *first.writes, *second.reads
    return not any(written.overlaps(region) for written in second.writes for region in used)


def _epilogue(
    index: int, kernel: generated.Generated | None, buffer: str, shape: tuple[int, int], keep: bool
) -> Epilogue | None:
    if not kernel or kernel.counts != (shape[0] * shape[1],) or (taken := kernel.position_of(buffer)) is None:
        return None
    rewrite = functools.partial(functions.rewrite, kernel.source, kernel.pointers, taken, shape[1], keep)
    if not (made := generated.rewritten("epilogue", kernel, rewrite)):
        return None
    operands, layouts = ([each[position] for position in made.pointers] for each in (kernel.operands, kernel.layouts))
    module = generated.loaded(made.text)
    return Epilogue(index, (module.fetch, module.finish), (*operands, *made.numbers), (*layouts, *made.numbers))

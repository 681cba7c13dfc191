"""The sum of squares that a gradient's clipping takes."""

import torch

from devabs.ir.operands import Buffer, Global, Items, LibraryCall
from devabs.ir.program import Launch
from devabs.ir.statements import Assign
from devabs.selection.patterns.layouts import Call, Layouts, meta_tensor


def match(launch: Launch, layouts: Layouts) -> Call | None:
    match launch.code[0]:
        case Assign(out, LibraryCall(_, (Items(given), Global(name)))) if launch.name == "devabs::square_sums":
            dtypes = [getattr(torch, name.removeprefix("torch."))] * len(given) + [torch.float32]
        case _:
            return None
    operands = *given, Buffer(out)
    tensors = tuple(meta_tensor(operand, layouts, dtype) for operand, dtype in zip(operands, dtypes))
    if layouts.sizing or any(tensor is None for tensor in tensors):
        return None
    return Call("square sums", operands, tensors, {})

"""The store of a new key or value in a cache, and the padding of a matrix with rows of zeros."""

import torch

from devabs.ir.operands import LibraryCall, View
from devabs.ir.program import Launch
from devabs.ir.sizes import PAD_ROWS
from devabs.selection.patterns.layouts import Call, Layouts, dtype_among, meta_tensor

STORES = "row stores"


def match(launch: Launch, layouts: Layouts) -> Call | None:
    match launch.code:
        case [LibraryCall(_, (cache, index, row, _))] if launch.name == "devabs::store_row":
            dtype, operands = dtype_among([cache], layouts), (index, row, cache)
        case [LibraryCall(_, (View() as source, View() as target))] if launch.name == PAD_ROWS:
            pair = tuple(meta_tensor(each, layouts, dtype_among([target], layouts)) for each in (source, target))
            return (
                Call("padded rows", (source, target), pair, {"in_place": source.base == target.base})
                if layouts.sizing
                else None
            )
        case _:
            return None
    tensors = tuple(meta_tensor(each, layouts, kind) for each, kind in zip(operands, (torch.int64, dtype, dtype)))
    if layouts.sizing or any(tensor is None for tensor in tensors):
        return None
    return Call(STORES, operands, tensors, {})

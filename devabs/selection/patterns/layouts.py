"""The layouts of a library call's operands."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any, NamedTuple, cast

import torch

from devabs.ir.operands import Buffer, Global, Operand, View, base_of
from devabs.ir.program import Program
from devabs.ir.sizes import checked_shapes
from devabs.selection.symbolic import SizedTensor, Sizing

MATMUL, INT8_MATMUL = MATMULS = "product", "int8 product"


class Layout(NamedTuple):
    sizes: tuple[Operand, ...]
    strides: tuple[Operand, ...]
    dtype: torch.dtype | None = None  # The wrapper does not say that of an operator's result.
    offset: Operand = 0


class Layouts(dict[str, Layout]):
    """By variable. Without a ``sizing``, only a tensor of fixed sizes is known."""

    def __init__(self, known: Mapping[str, Layout], sizing: Sizing | None = None) -> None:
        super().__init__(known)
        self.sizing = sizing


@dataclass(frozen=True)
class Call:
    operator: str  # The own_kernel hook calls it this.
    operands: tuple[Operand, ...]  # The outputs come last.
    tensors: tuple[torch.Tensor, ...]
    options: Mapping[str, Any]
    outputs: int = 1


def input_layouts(program: Program, args: Sequence[object]) -> Layouts:
    """Return the layouts that a program's inputs have in every call.

    If it takes sizes, only its own checks tell them.
    """
    layouts = {
        name: Layout(tuple(tensor.shape), tensor.stride(), tensor.dtype)
        for name, tensor in zip(program.inputs, args)
        if isinstance(tensor, torch.Tensor) and tensor.layout == torch.strided
    }
    if program.scalars:
        known = checked_shapes(program.prologue).items()
        layouts = {name: Layout(*shape, layouts[name].dtype) for name, shape in known if name in layouts}
    return Layouts(layouts)


def dtype_among(operands: Sequence[Operand], layouts: Layouts) -> torch.dtype | None:
    """These operators take one dtype, so one operand tells it for those whose own is not known."""
    names = (base.name for base in map(base_of, operands) if isinstance(base, Buffer))
    found = {layouts[name].dtype for name in names if name in layouts} - {None}
    return found.pop() if len(found) == 1 else None


def meta_tensor(operand: Operand, layouts: Layouts, dtype: torch.dtype | None) -> Any:
    """Return None if its layout is not known."""
    if not (dtype and (layout := _layout(operand, layouts))):
        return None
    sizes, strides, _, offset = cast(Any, layout)
    if sizing := layouts.sizing:
        return SizedTensor(map(sizing.size, sizes), map(sizing.size, strides), sizing.size(offset), dtype)
    is_fixed = all(isinstance(number, int) for number in chain(sizes, strides, [offset]))
    return torch.empty(1 << 48, dtype=dtype, device="meta").as_strided(sizes, strides, offset) if is_fixed else None


def _layout(operand: Operand, layouts: Layouts) -> Layout | None:
    match operand:
        case Buffer(name):
            return layouts.get(name)
        case View(Buffer() | Global(), sizes, strides, offset):
            return Layout(sizes, strides, None, offset)
    return None

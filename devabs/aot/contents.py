"""What an exported file describes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from devabs.aot.shared_weights import Group
from devabs.aot.structure import Form
from devabs.ir.operands import Operand
from devabs.ir.program import Program
from devabs.ir.variants import Variants
from devabs.runtime.binaries import Binary

DEVICE = "exported_device"  # This is what a program calls the device that it is loaded on.


class Layout(NamedTuple):
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    on_host: bool  # It is on the CPU, whatever the device.

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "Layout":
        return cls(tensor.dtype, tuple(tensor.shape), tensor.stride(), tensor.is_cpu)


class Weight(NamedTuple):
    """Any tensor that the function reads and is not given."""

    names: list[str]  # These are its keys in a state dict.
    layout: Layout
    variable: str | None = None  # This is the program's global, if it is one of Inductor's constants.


class Dimension(NamedTuple):
    """A size of an input that may vary: ``scale`` times the named size, plus ``shift``. The range is that size's."""

    input: int
    dim: int
    name: str
    scale: int
    shift: int
    least: int
    most: int | None

    @property
    def symbol(self) -> str:
        return f"size{self.input}_{self.dim}"


class Sizing(NamedTuple):
    """Its formulas take the dimensions' symbols."""

    dimensions: tuple[Dimension, ...]  # These are as the user declared them.
    conditions: tuple[Operand, ...]  # The program is right under these.
    numbers: Mapping[str, Operand]  # These are the program's inputs that are sizes.
    variants: Variants  # of the program, which has its own symbols. The last, which it is itself, is left out.


@dataclass(frozen=True)
class Contents:
    """Tensors are numbered in one row: the inputs, the weights, then the program's results."""

    backend: str
    streams: Any
    given: Form  # This describes the pair of args and kwargs.
    returned: Form
    inputs: list[Layout]  # These are the example's.
    weights: list[Weight]
    unused: list[str]  # These are keys of the state dict that the function does not read.
    arguments: list[int | None]  # the program's. It ignores those that are None.
    program: Program
    imports: Mapping[str, str]  # These are the program's globals that come from torch or the standard library.
    operators: list[str]
    libraries: Mapping[str, bytes]  # These are its C++ kernels.
    binaries: Mapping[str, Binary]
    measurements: Mapping[str, Mapping[str, Any]]
    shared: Sequence[Group] = ()
    partly_written: Sequence[int] = ()
    strided: Sequence[int] = ()  # The strides of these inputs matter to it, so no copy can stand for them.
    addressed: Sequence[int] = ()  # For these it also names an offset, which counts from the start of the storage.
    uses_atomics: bool = False
    sizing: Sizing | None = None
    others: Sequence["Contents"] = ()  # for the sizes that fail its conditions. They have the same weights.

    @property
    def returns_flag(self) -> bool:
        return self.program.returns_flag

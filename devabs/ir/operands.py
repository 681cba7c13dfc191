"""What launches take: tensors, sizes and constants."""

from __future__ import annotations

from dataclasses import dataclass

# In text, this stands for the native handle of a launch's stream.
RAW_STREAM = "__raw_stream__"


@dataclass(frozen=True, slots=True)
class Symbol:
    """A variable that holds a number, or a tensor's sizes."""

    name: str


@dataclass(frozen=True, slots=True)
class SizeOp:
    """Python's arithmetic: an operator, ``"neg"``, ``"if"`` (the test comes first), or a function such as ``min``."""

    operator: str
    operands: tuple[Operand, ...]


@dataclass(frozen=True, slots=True)
class Constant:
    """A literal that is no integer."""

    value: object


@dataclass(frozen=True, slots=True)
class Global:
    """Something in the program's namespace, such as ``torch.float32`` or a constant tensor."""

    path: str


@dataclass(frozen=True, slots=True)
class Buffer:
    """A variable that holds a tensor, or the tuple that an operator returned."""

    name: str


@dataclass(frozen=True, slots=True)
class View:
    base: Operand
    sizes: tuple[Operand, ...]
    strides: tuple[Operand, ...]
    offset: Operand  # This counts elements from the base's own offset.


@dataclass(frozen=True, slots=True)
class Bitcast:
    base: Operand
    dtype: Operand


@dataclass(frozen=True, slots=True)
class Items:
    values: tuple[Operand, ...]
    is_list: bool = False


@dataclass(frozen=True, slots=True)
class Item:
    whole: Operand
    index: int


@dataclass(frozen=True, slots=True)
class Empty:
    """New memory."""

    place: str  # This is a device type, or "cpu_pinned".
    sizes: tuple[Operand, ...]
    strides: tuple[Operand, ...]
    dtype: Operand


@dataclass(frozen=True, slots=True)
class LibraryCall:
    """A call of an operator, or of any other function in the namespace."""

    function: str
    args: tuple[Operand, ...]
    kwargs: tuple[tuple[str, Operand], ...] = ()


@dataclass(frozen=True, slots=True)
class MethodCall:
    tensor: Operand
    method: str
    args: tuple[Operand, ...] = ()
    kwargs: tuple[tuple[str, Operand], ...] = ()


@dataclass(frozen=True, slots=True)
class Source:
    """Python that is run as it is, and that no pass looks into.

    Inductor's text changes with each release, and this is how a program survives what the reader does not know.
    """

    text: str
    paths: frozenset[str] = frozenset()  # It reads these variables and globals, such as torch.ops.aten.mm.


Tensor = Buffer | View | Bitcast
Size = int | Symbol | SizeOp
Operand = Tensor | Size | Constant | Global | Items | Item | Empty | LibraryCall | MethodCall | Source


def literal(operand: Operand) -> object:
    """Return the value of a constant or a tuple of them, or ``...`` for anything else."""
    match operand:
        case int():
            return operand
        case Constant(value):
            return value
        case Items(values, False) if ... not in (found := tuple(map(literal, values))):
            return found
    return ...


def base_of(operand: Operand) -> Operand:
    return base_of(operand.base) if isinstance(operand, View) else operand

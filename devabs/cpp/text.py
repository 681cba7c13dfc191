"""A program's own statements in C++: all of a wrapper that is not about streams or the life of memory."""

from collections.abc import Mapping
from dataclasses import dataclass

RAW = "\0"  # where a launch's native stream goes. No other text holds this character.


@dataclass(frozen=True)
class CppText:
    declarations: tuple[str, ...]
    prologue: tuple[str, ...]
    launches: tuple[tuple[str, ...], ...]
    allocations: Mapping[str, str]
    layouts: Mapping[str, str]  # These are each allocation's sizes and strides, as arguments.
    results: tuple[str, ...]


def variable(name: str) -> str:
    """Inductor names a backward's inputs after operators, and ``div`` or ``select`` mean something else in C++."""
    return f"v_{name}"

"""What replay needs to know of the work that it captures: a partition, or a fork-join of the user's streams."""

import sys
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

Run = Callable[[list[Any]], Sequence[Any]]


@dataclass(frozen=True)
class Signature:
    mutated: tuple[int, ...]  # arguments that it changes in place
    partly_mutated: frozenset[int]  # of those, the ones that no copy can stand for
    symbolic: bool  # sizes can differ between calls
    speculable: bool  # it has no effect but its results, whatever its inputs hold
    may_alias: bool  # a mutated argument can overlap another
    static: frozenset[int] = frozenset()  # arguments that are known to stay where they are
    sized: Container[int] = range(sys.maxsize)  # if it is symbolic, the arguments whose layouts can differ
    repeatable: bool = False  # it can be started again after it has failed midway
    returns_flag: bool = False  # its last result is to be asserted, and is not the caller's
    is_backward: bool = False
    trains: bool = False  # a forward that saves, a backward or a step, whose streams each hold much memory
    draws: bool = False  # random numbers, inside its graphs
    runs_host_code: bool = False  # which would notice being recorded twice
    may_draw: bool = False  # It calls a custom operator, which need not say that it uses the generator.
    saved: Callable[[], frozenset[int]] = frozenset  # results that only a backward sees, known after the first call


class Work(Protocol):
    """A function from a list of arguments, which it empties, to a list of results."""

    signature: Signature

    @property
    def streams(self) -> int:
        """How many streams ``record`` needs."""

    def measure(self, args: list[Any]) -> bool:
        """Time its launches for a report, if running them has no effect, and say whether they have run."""

    def fit_streams(self, args: list[Any], pool: Any) -> None:
        """Choose how many streams to use, ahead of a capture."""

    def record(self, args: list[Any], streams: Sequence[Any]) -> Any:
        """Issue the work for capture. Returns the results, or the ``Tasks`` that each replay leaves them in."""


class ResizableWork(Work, Protocol):
    def placed(self, sizes: Mapping[str, int]) -> tuple[dict[str, int], int]:
        """Where buffers of so many bytes lie in one block of memory at its next capture, and that block's size."""


class Direct(Protocol):
    """The same work without replay."""

    def run(self, args: list[Any], /) -> list[Any]:
        """Run it as well as it can be run."""

    def warm(self, args: list[Any], /) -> list[Any]:
        """Run it ahead of a capture, adding no streams, so that kernels are tuned and libraries set up."""

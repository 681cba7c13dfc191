"""What replay needs to know of the work that it captures: a partition, or a fork-join of the user's streams."""

import sys
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch

Run = Callable[[list[Any]], Sequence[Any]]


@dataclass(frozen=True)
class Signature:
    mutated: tuple[int, ...]  # It changes these arguments in place.
    partly_mutated: frozenset[int]  # No copy can stand for these among them.
    symbolic: bool  # Sizes can differ between calls.
    speculable: bool  # Its first stage has no effect but its results, whatever its inputs hold.
    may_alias: bool  # A mutated argument can overlap another.
    static: frozenset[int] = frozenset()  # These arguments are known to stay where they are.
    sized: Container[int] = range(sys.maxsize)  # If it is symbolic, the layouts of these arguments can differ.
    repeatable: bool = False  # It can be started again after it has failed midway.
    returns_flag: bool = False  # Its last result is to be asserted, and is not the caller's.
    is_backward: bool = False
    trains: bool = False  # It is a forward that saves, a backward or a step, whose streams each hold much memory.
    uses_rng: bool = False
    runs_host_code: bool = False  # Such code would notice being recorded twice.
    has_custom_operators: bool = False  # Those need not say that they use the generator.
    fresh: frozenset[int] = frozenset()  # These arguments are new memory for results, which a graph is pointed at.
    saved: Callable[[], frozenset[int]] = frozenset  # Only a backward sees these results. The first call shows which.


class StageWork(Protocol):
    """What one graph captures: a function from a list of arguments, which it empties, to a list of results."""

    uses_rng: bool

    @property
    def used(self) -> Container[int]:
        """Return the positions of the arguments that it touches."""

    @property
    def streams(self) -> int:
        """Return how many streams ``record`` needs."""

    def record(self, args: list[Any], streams: Sequence[Any]) -> Any:
        """Issue the work for capture. Return the results, or the ``Tasks`` that each replay leaves them in."""


class Work(Protocol):
    """One stage, or two. The second takes the arguments, the ``fresh`` buffers and the first one's results."""

    signature: Signature

    @property
    def stages(self) -> Sequence[StageWork]: ...

    def fresh(self) -> list[torch.Tensor]:
        """Allocate the results that get new memory on each call."""

    def measure(self, args: list[Any]) -> bool:
        """Time its launches for a report, if running them has no effect, and say whether they have run."""

    def fit_streams(self, args: list[Any], pool: Any) -> None:
        """Choose how many streams to use, ahead of a capture."""


class ResizableWork(Work, Protocol):
    def placed(self, sizes: Mapping[str, int]) -> tuple[dict[str, int], int]:
        """Return where buffers of so many bytes lie in one block of memory, and that block's size."""


class Direct(Protocol):
    """The same work without replay."""

    def run(self, args: list[Any], /) -> list[Any]:
        """Run it as well as it can be run."""

    def warm(self, args: list[Any], /) -> list[Any]:
        """Run it ahead of a capture, adding no streams, so that kernels are tuned and libraries set up."""

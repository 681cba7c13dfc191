"""A step in two stages: a head that writes no input, and a tail that updates the weights or the state."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from devabs.execution.partition import BoundPartition
from devabs.execution.work import Signature


@dataclass
class Staged:
    """A ``Direct`` for the whole, and a ``Work`` whose recording is the head's."""

    signature: Signature
    head: BoundPartition
    tail: BoundPartition
    new_results: Callable[[], list[torch.Tensor]]  # what the tail takes after the step's inputs
    used: tuple[frozenset[int], frozenset[int]]  # the inputs that each stage touches

    @property
    def streams(self) -> int:
        return self.head.streams

    def measure(self, args: list[Any]) -> bool:
        if not self.signature.draws:
            self.head.measure(args)
            self.tail.measure([*args, *self.new_results(), *self.head.warm(list(args))])
        return False

    def fit_streams(self, args: list[Any], pool: Any) -> None:
        self.head.fit_streams(args, pool)

    def record(self, args: list[Any], streams: Sequence[Any]) -> Any:
        return self.head.record(args, streams)

    def record_whole(self, args: list[Any], streams: Sequence[Any]) -> Any:
        return self.tail.record(self._for_tail(args, self.head.record(list(args), streams)), streams)

    def run(self, args: list[Any]) -> list[Any]:
        return self.tail.run(self._for_tail(args, self.head.run(list(args))))

    def warm(self, args: list[Any]) -> list[Any]:
        return self.tail.warm(self._for_tail(args, self.head.warm(list(args))))

    def _for_tail(self, args: list[Any], passed: list[Any]) -> list[Any]:
        return [*args, *self.new_results(), *passed]

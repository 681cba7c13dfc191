"""One variant of a plan, as one function launches it on one device."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from devabs.execution.partition import BoundPartition
from devabs.execution.work import Signature


@dataclass
class BoundVariant:
    """It is the ``Work`` that is captured, and the ``Direct`` way to run that."""

    signature: Signature
    stages: Sequence[BoundPartition]
    fresh: Callable[[], list[torch.Tensor]]

    def measure(self, args: list[Any]) -> bool:
        first, *later = self.stages
        is_timed = first.measure(args)
        if later and is_timed:
            later[0].measure([*args, *self.fresh(), *first.warm(list(args))])
        return is_timed and not later

    def fit_streams(self, args: list[Any], pool: Any) -> None:
        self.stages[0].fit_streams(args, pool)

    def placed(self, sizes: Mapping[str, int]) -> tuple[dict[str, int], int]:
        """A second stage's buffers lie after the first one's, which hold what it passes on."""
        found, end = dict[str, int](), 0
        for stage in self.stages:
            offsets, size = stage.placed(sizes)
            found |= {name: end + offset for name, offset in offsets.items()}
            end += size
        return found, end

    def run(self, args: list[Any]) -> list[Any]:
        return self._in_turn(BoundPartition.run, args)

    def warm(self, args: list[Any]) -> list[Any]:
        return self._in_turn(BoundPartition.warm, args)

    def record(self, args: list[Any], streams: Sequence[Any]) -> list[Any]:
        """Issue all stages into a capture that encloses them."""
        return self._in_turn(lambda stage, given: stage.record(given, streams), args)

    def _in_turn(self, call: Callable[[BoundPartition, list[Any]], list[Any]], args: list[Any]) -> list[Any]:
        if len(self.stages) > 1:
            passed = call(self.stages[0], list(args))
            args += [*self.fresh(), *passed]
            del passed
        return call(self.stages[-1], args)

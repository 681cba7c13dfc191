"""How the inputs that a graph writes overlap its others."""

from collections.abc import Sequence
from typing import Any

import numpy
import torch

from devabs.compat import addresses
from devabs.compat.tensors import is_plain, span


class Overlap:
    """For one graph, whose inputs' types are guarded. Unless it is ``symbolic``, their layouts are too."""

    def __init__(self, mutated: frozenset[int], symbolic: bool) -> None:
        self._mutated, self._symbolic = mutated, symbolic
        # This has what reads their addresses, and their positions and bytes.
        self._tensors: tuple[Any, list[int], Any] | None = None
        self._known: dict[bytes, tuple[Any, ...]] = {}

    def __call__(self, args: Sequence[Any]) -> tuple[Any, ...]:
        """Return nothing if no mutated input overlaps another.

        Otherwise, all that code compiled for the overlap depends on.
        """
        if self._tensors is None or self._symbolic:
            positions = [position for position, value in enumerate(args) if is_plain(value) and value.numel()]
            spans = numpy.array([span(args[position]) * args[position].itemsize for position in positions])
            self._tensors = tensors = addresses.reader(positions), positions, spans
        else:
            tensors = self._tensors
        starts = tensors[0](args)
        if self._symbolic or (found := self._known.get(starts)) is None:
            if len(self._known) > 64:
                self._known.clear()
            self._known[starts] = found = self._find(args, starts, *tensors[1:])
        return found

    def _find(self, args: Sequence[Any], places: bytes, positions: list[int], spans: Any) -> Any:
        starts = numpy.frombuffer(places, numpy.int64)
        order = starts.argsort(kind="stable")
        starts, ends = starts[order], (starts + spans)[order]
        pairs = []
        for later in numpy.flatnonzero(starts[1:] < numpy.maximum.accumulate(ends)[:-1]) + 1:
            for earlier in numpy.flatnonzero(ends[:later] > starts[later]):
                pair = positions[order[earlier]], positions[order[later]]
                if self._mutated.intersection(pair):
                    pairs.append((*pair, int(starts[later] - starts[earlier])))
        if not pairs:
            return ()
        offsets = tuple(args[position].storage_offset() for pair in pairs for position in pair[:2])
        return tuple(pairs), offsets, tuple((a.shape, a.stride()) if is_plain(a) else repr(a) for a in args)


def overlaps_a_mutated(args: list[Any], mutated: tuple[int, ...]) -> bool:
    """Say whether a mutated tensor's memory interleaves with another argument's. Copies would lose that."""
    ranges = {
        position: (a.data_ptr(), a.data_ptr() + span(a) * a.element_size())
        for position, a in enumerate(args)
        if isinstance(a, torch.Tensor)
    }
    return any(
        position != other and start < ranges[position][1] and ranges[position][0] < end
        for position in mutated
        if position in ranges
        for other, (start, end) in ranges.items()
    )

"""How the inputs that a graph writes overlap its others."""

from collections.abc import Collection, Sequence
from typing import Any

import numpy
import torch

from devabs.compat import addresses
from devabs.compat.tensors import is_plain, span


class Overlap:
    """For one graph, whose inputs' types are guarded. So are their layouts, but for those at ``varying`` positions."""

    def __init__(self, mutated: frozenset[int], varying: Collection[int]) -> None:
        self._mutated, self._varying = mutated, varying
        # This has what reads their addresses, and their positions and bytes.
        self._tensors: tuple[Any, list[int], Any] | None = None
        self._known: dict[bytes, tuple[Any, ...]] = {}

    def __call__(self, args: Sequence[Any]) -> tuple[Any, ...]:
        """Return nothing if no mutated input overlaps another.

        Otherwise, all that code compiled for the overlap depends on.
        """
        if self._tensors is None:
            plain = (position for position, value in enumerate(args) if is_plain(value))
            positions = [position for position in plain if position in self._varying or args[position].numel()]
            self._tensors = addresses.reader(positions), positions, numpy.array([_bytes(args[p]) for p in positions])
        read, positions, spans = self._tensors
        starts = read(args)
        if self._varying:
            spans = numpy.array(
                [_bytes(args[p]) if p in self._varying else n for p, n in zip(positions, spans.tolist())]
            )
            return self._find(args, starts, positions, spans)
        if (found := self._known.get(starts)) is None:
            if len(self._known) > 64:
                self._known.clear()
            self._known[starts] = found = self._find(args, starts, positions, spans)
        return found

    def _find(self, args: Sequence[Any], places: bytes, positions: list[int], spans: Any) -> Any:
        starts = numpy.frombuffer(places, numpy.int64)
        order = starts.argsort(kind="stable")
        starts, ends = starts[order], (starts + spans)[order]
        pairs = []
        for later in numpy.flatnonzero(starts[1:] < numpy.maximum.accumulate(ends)[:-1]) + 1:
            for earlier in numpy.flatnonzero(ends[:later] > starts[later]):
                pair = positions[order[earlier]], positions[order[later]]
                if self._mutated.intersection(pair) and spans[order[later]]:
                    pairs.append((*pair, int(starts[later] - starts[earlier])))
        if not pairs:
            return ()
        offsets = tuple(args[position].storage_offset() for pair in pairs for position in pair[:2])
        return tuple(pairs), offsets, tuple((a.shape, a.stride()) if is_plain(a) else repr(a) for a in args)


def _bytes(tensor: torch.Tensor) -> int:
    return span(tensor) * tensor.itemsize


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

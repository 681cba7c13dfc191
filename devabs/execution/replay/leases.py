"""Lets a backward read what its forward saved where the forward's graph left it.

Such a graph's memory is leased for as long as anything else refers to it. A later capture in a pool keeps clear of an
earlier one's results, but its own may lie in the earlier one's scratch. So a lease holds up its graph and all that were
captured before it. Steps that repeat never notice, and any other call gets a new capture.
"""

import weakref
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from devabs.compat.addresses import reference_counter
from devabs.compat.tensors import reinterpret

MAX_LEASES = 4  # So many graphs of one key have saved tensors of their own. Further forwards in flight get copies.

leased_storages: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()


class Lease:
    """The results that one graph leaves in place, by position. Whatever is made from them holds the lease."""

    def __init__(self, saved: Mapping[int, torch.Tensor]) -> None:
        self._tensors = {position: reinterpret(t, tuple(t.shape), t.stride(), 0) for position, t in saved.items()}
        self._references = reference_counter(list(self._tensors.values()))
        self._at_rest = self._references()
        leased_storages.update(tensor.untyped_storage() for tensor in saved.values())

    def put_into(self, results: list[Any]) -> None:
        for position, tensor in self._tensors.items():
            results[position] = tensor

    def is_held(self) -> bool:
        return self._references() > self._at_rest


class SavedBlock:
    """Holds all that a resizable forward saves. Its graphs for all buckets share it, and take turns by its lease."""

    def __init__(self, layout: "BlockLayout", place: torch.device) -> None:
        self.layout = layout
        with torch.inference_mode(False):
            self.memory = torch.empty(0, dtype=torch.uint8, device=place).set_(
                torch.UntypedStorage(layout.size, device=place)
            )
            self.buffers = {
                name: self.memory[at.start : at.stop].view(dtype) for name, (at, dtype) in layout.parts.items()
            }
        leased_storages.add(self.memory.untyped_storage())
        self._references = reference_counter([self.memory])
        self._at_rest = self._references()

    def is_held(self) -> bool:
        return self._references() > self._at_rest


class BlockLayout(NamedTuple):
    parts: Mapping[str, tuple[range, torch.dtype]]  # These are the bytes of each buffer.
    size: int


def is_leased(value: object) -> bool:
    return type(value) is torch.Tensor and torch._C._has_storage(value) and value.untyped_storage() in leased_storages

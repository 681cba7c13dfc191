"""Makes a graph of host functions behave as a GPU's does, so that all else about replay is the same for both.

Such a graph runs its operators again at each replay, and they allocate anew. So each launch waits for it, and then
copies its results into memory that stays where it is.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map

from devabs.compat.tensors import device_tensors, is_plain
from devabs.execution.replay.outputs import InputStorages, input_storages
from devabs.overrides import BoundGraph
from devabs.runtime.tasks import Tasks


class QueuedGraph(BoundGraph):
    """Its first launch fills ``results``, and brings ``storages`` up to date with the inputs that those may view."""

    def __init__(
        self, inner: BoundGraph, tasks: Tasks, inputs: list[Any], storages: InputStorages, as_view: Callable[[Any], Any]
    ) -> None:
        self._inner, self._tasks, self._inputs, self._storages = inner, tasks, inputs, storages
        self._as_view = as_view
        self.ops, self.index, self.why_not_moved = inner.ops, inner.index, inner.why_not_moved
        self.results: list[Any] = []
        self._kept: dict[int, torch.Tensor] | None = None  # These are the copies, by their places among the leaves.

    def launch(self, stream: Any, inputs: Sequence[Any], values: Sequence[Any], speculative: bool) -> bool:
        ops, index = self.ops, self.index
        if ops.current_device() != index or ops.current_stream(index) != stream or ops.is_capturing(stream):
            return False
        ops.drain(stream, index)
        if not self._inner.launch(stream, inputs, values, speculative):
            return False
        ops.drain(stream, index)
        made = list(self._tasks.check())
        self._tasks.results.clear()
        with torch.inference_mode(False), torch.no_grad():
            self._keep(made)
        return True

    def _keep(self, made: list[Any]) -> None:
        if self._kept is None:
            self._allocate(made)
        assert self._kept is not None
        leaves = tree_leaves(made)
        for place, kept in self._kept.items():
            new, storage = leaves[place], kept.untyped_storage()
            if (size := new.untyped_storage().nbytes()) > storage.nbytes():  # A library's result follows its sizes.
                storage.resize_(size)
            storage[:size].copy_(new.untyped_storage())
            if (kept.shape, kept.stride()) != (new.shape, new.stride()):
                kept.set_(storage, new.storage_offset(), new.shape, new.stride())
        if "observe" in self.ops.capabilities:
            self.ops.observe("replay", device_tensors(made), list(self._kept.values()), False)

    def _allocate(self, made: list[Any]) -> None:
        self._storages.clear()
        self._storages.update(input_storages(self._inputs))
        self._inputs = []
        storages: dict[torch.UntypedStorage, torch.UntypedStorage] = {}

        def like(value: Any) -> Any:
            if not (is_plain(value) and value.numel()):
                return value
            if (old := value.untyped_storage()).data_ptr() in self._storages:
                return self._as_view(value)
            new = storages.setdefault(old, torch.UntypedStorage(old.nbytes(), device=value.device))
            return value.new_empty(0).set_(new, value.storage_offset(), value.shape, value.stride())

        self.results += tree_map(like, made)
        own = set(storages.values())
        leaves = enumerate(tree_leaves(self.results))
        self._kept = {place: each for place, each in leaves if is_plain(each) and each.untyped_storage() in own}

    def commit_rng(self) -> bool:
        return self._inner.commit_rng()

    def move(self, stream: Any, tensors: Sequence[Any]) -> None:
        self._inner.move(stream, tensors)

"""The two lists that a resizable wrapper takes after its inputs."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from devabs.compat.tensors import at_address
from devabs.execution.replay.buckets import Sizes
from devabs.execution.replay.leases import SavedBlock
from devabs.overrides import DeviceOpOverrides, KernelUpdate


class Slots(list[Any]):
    """The wrapper reads its sizes from this, and notes here each kernel that takes them."""

    def __init__(self, values: Sequence[Any], ops: DeviceOpOverrides, index: int) -> None:
        super().__init__(values)
        self._ops, self._index = ops, index
        self.kernels: list[KernelUpdate] = []

    def follow(self, grid: tuple[int, ...], *fields: tuple[Any, ...]) -> None:
        parameters = []
        for position, slot, *tensor in fields:
            scale = tensor[0].element_size() if tensor else 1
            parameters.append((position, tensor[0].data_ptr() - scale * self[slot] if tensor else 0, scale, slot))
        node = self._ops.last_kernel(self._ops.current_stream(self._index))
        self.kernels.append(KernelUpdate(node, grid, parameters))


class Bounds(list[int]):
    """The wrapper reads its bounds from this, and takes from it the buffers whose sizes vary."""

    def __init__(self, sizes: Sizes, arena: torch.Tensor, offsets: Mapping[Any, int], block: SavedBlock | None) -> None:
        super().__init__(sizes.bounds)
        self.sizes, self._arena, self._offsets = sizes, arena, offsets
        self._saved = block.buffers if block else {}
        self._capacities: dict[Any, int] = {**sizes.formulas.resizable.capacities, **sizes.formulas.sized_inputs}

    def __bool__(self) -> bool:
        return True  # It has no items if only a number varies.

    def buffer(self, key: Any, dtype: torch.dtype) -> torch.Tensor:
        """Return a buffer by its name, or an input's by its position. Its own storage tells it from the others."""
        if (part := self._saved.get(key)) is None:
            part = self._arena[self._offsets[key] :][: self[self._capacities[key]] * dtype.itemsize].view(dtype)
        return at_address(part, part.data_ptr())

"""A captured graph that is told its sizes at each replay."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from devabs.compat.tensors import at_address, flat, not_owning
from devabs.errors import DeviceError
from devabs.execution.replay.graph import CapturedGraph
from devabs.execution.replay.outputs import NotReplayable, Outputs, input_storages
from devabs.execution.replay.pools import Pool
from devabs.execution.replay.sizes import Sized
from devabs.overrides import DeviceOpOverrides
from devabs.runtime.tasks import Tasks


class _Sizes(list[Any]):
    """What the wrapper reads its sizes from, and notes the kernels in that take them."""

    def __init__(self, values: Sequence[Any], ops: DeviceOpOverrides, index: int) -> None:
        super().__init__(values)
        self._ops, self._index = ops, index
        self.kernels: list[tuple[Any, tuple[int, ...], list[tuple[int, int, int, int]]]] = []

    def follow(self, grid: tuple[int, ...], *fields: tuple[Any, ...]) -> None:
        parameters = []
        for position, slot, *tensor in fields:
            scale = tensor[0].element_size() if tensor else 1
            parameters.append((position, tensor[0].data_ptr() - scale * self[slot] if tensor else 0, scale, slot))
        self.kernels.append((self._ops.last_kernel(self._ops.current_stream(self._index)), grid, parameters))


class _Bounds(list[int]):
    """What the wrapper reads its bounds from, and takes its buffers from."""

    def __init__(self, work: Sized, arena: torch.Tensor, offsets: Mapping[Any, int]) -> None:
        super().__init__(work.bounds)
        self._capacities: dict[Any, int] = {**work.formulas.resizable.capacities, **work.formulas.sized_inputs}
        self._arena, self._offsets = arena, offsets

    def buffer(self, key: Any, dtype: torch.dtype) -> torch.Tensor:
        """With a storage of its own, by which a result is told from the others."""
        part = self._arena[self._offsets[key] :][: self[self._capacities[key]] * dtype.itemsize].view(dtype)
        return at_address(part, part.data_ptr())


class ResizableGraph(CapturedGraph):
    """Buffers whose sizes vary lie in its pool's arena. It holds no memory to itself, so all rungs use the same."""

    _work: Sized

    def __init__(self, work: Sized, args: list[Any], static: Any, copied: Any, pool: Pool, *rest: Any) -> None:
        offsets, size = work.placed(args)
        self.arena = pool.arena_of(max(size, work.arena_bytes))
        self._bounds = _Bounds(work, self.arena, offsets)
        super().__init__(work, args, static, copied, pool, *rest)
        formulas, ops = work.formulas, self._ops
        if any(target.device.index not in (None, self._index) for target in self._targets):
            raise NotReplayable("it takes a tensor on another device")
        if not ops.queues_on_host:
            self._buffers = {position: _unowned(buffer) for position, buffer in self._buffers.items()}
            self._results, self._changed = _unowned(self._results), [self._buffers[p] for p in self._mutated]
            self._targets = list(self._buffers.values())
            self._outputs_of(self._results, args, work)  # which refuses what no replay could hand out
        extents = {position: formulas.resizable.extents[number] for position, number in formulas.sized_inputs.items()}
        targets = [(flat(buffer), extents.get(position)) for position, buffer in self._buffers.items()]
        self.bound = ops.bind_sizes(self._graph, self._sizes, self._sizes.kernels, targets, self._index)

    def _input(self, position: int, like: torch.Tensor) -> torch.Tensor:
        if position not in self._work.formulas.sized_inputs:
            return super()._input(position, like)
        self._buffers[position] = self._bounds.buffer(position, like.dtype)
        return self._buffers[position]

    def _given(self, inputs: list[Any]) -> list[Any]:
        self._sizes = _Sizes(self._work.values, self._ops, self._index)
        return [*inputs, self._sizes, self._bounds]

    def _why_fixed(self) -> str | None:
        has_offsets = any(base for _, _, parameters in self._sizes.kernels for _, base, _, _ in parameters)
        return "a kernel's addresses follow its sizes" if has_offsets else None

    def _first_outputs(self) -> None:
        return None

    def bind(self) -> None:
        """It is bound from the start."""

    def start(self, inputs: list[torch.Tensor], stream: Any, sized: Any) -> None:
        assert self.bound
        if not self.bound(stream, [tensor.data_ptr() for tensor in inputs], sized.values):
            raise DeviceError(f"The {self._ops.name} backend's bind_sizes refused a replay on the current stream.")

    def _made(self, args: list[Any], sized: Any) -> tuple[Any, Outputs]:
        if isinstance(self._results, Tasks):
            made = self._results.check()
            return self._outputs_of(made, args, sized)
        if not sized.outputs or sized.outputs[0] != self.serial:
            self._flag, outputs = self._outputs_of(self._results, args, sized)
            sized.outputs = self.serial, outputs
        return self._flag, sized.outputs[1]

    def _outputs_of(self, made: list[Any], args: list[Any], sized: Sized) -> tuple[Any, Outputs]:
        formulas, values = sized.formulas, sized.values
        results = list(formulas.results([*made, values]))
        flag = results.pop() if sized.signature.returns_flag else None
        storages = input_storages(self._moved_inputs) if self._moved_inputs else dict(self._storages)
        for position in self.copied:
            if position in formulas.sized_inputs:
                like, buffer = args[position], self._buffers[position]
                storages[buffer.data_ptr()] = [(0, position, (tuple(like.shape), like.stride(), like.dtype))]
        live = {made[n].data_ptr(): values[slot] * made[n].element_size() for n, slot in formulas.sized_results}
        return flag, Outputs(results, storages, self._ops.info.torch_device, (), False, (), live)

    def drop(self) -> None:
        if self._homes and not self._ops.queues_on_host:
            self._ops.record_stream(self.arena, self.pool.stream)
        super().drop()

    def own_bytes(self) -> int:
        if not self._ops.queues_on_host:
            return 0
        results = self._results.results if isinstance(self._results, Tasks) else self._results
        storages = {t.data_ptr(): t.untyped_storage() for t in (*self._targets, *results) if torch.is_tensor(t)}
        inputs = {each.address for each in self.static_inputs.values()}
        return sum(storage.nbytes() for address, storage in storages.items() if address not in inputs)


def _unowned(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_unowned(item) for item in value] if isinstance(value, list) else tuple(map(_unowned, value))
    return (
        not_owning(value)
        if isinstance(value, torch.Tensor) and value.numel() and torch._C._has_storage(value)
        else value
    )

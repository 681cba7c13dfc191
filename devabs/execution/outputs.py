"""Copies a replay's results out of the graph's memory, so that the caller owns them."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from devabs.frontend.tensors import copier, device_tensors, is_dense, reinterpret, span

# For each storage among a graph's inputs, the arguments in it: first byte, position and layout.
InputStorages = dict[int, list[tuple[int, int, object]]]


class NotReplayable(Exception):
    """The work was recorded, but replaying it would not give its result."""


def input_storages(inputs: Sequence[Any]) -> InputStorages:
    found: InputStorages = {}
    for position, t in enumerate(inputs):
        if isinstance(t, torch.Tensor) and t.numel():
            entry = (int(t.storage_offset()) * t.element_size(), position, (tuple(t.shape), t.stride(), t.dtype))
            found.setdefault(t.untyped_storage().data_ptr(), []).append(entry)
    return found


class Outputs:
    """Rebuilds results in new memory. Those that share a storage still do, and views of inputs view the caller's."""

    def __init__(self, results: Sequence[Any], inputs: InputStorages, device_type: str) -> None:
        self._inputs, self._device_type = inputs, device_type
        self.sources: list[torch.Tensor] = []
        self._copied: dict[int, int] = {}
        self._builders = [self._builder(result) for result in results]
        self._copy = copier(self.sources)
        self._is_one_tensor = len(results) == len(self.sources) == 1 and _is_alike(results[0], self.sources[0])
        self._copies_at = [
            position
            for position, result in enumerate(results)
            if all(t.untyped_storage().data_ptr() in self._copied for t in device_tensors(result))
        ]

    def __call__(self, args: Sequence[Any]) -> list[Any]:
        if self._is_one_tensor:
            return [self.sources[0].clone()]
        if len(self.sources) == 1:
            copies = [self.sources[0].clone()]
        elif copies := list(map(torch.empty_like, self.sources)):
            self._copy(copies, self.sources)
        return [build(args, copies) for build in self._builders]

    def owned(self, results: list[Any]) -> list[torch.Tensor]:
        """Those of a call's results that are copies, as opposed to views of its inputs."""
        return device_tensors([results[position] for position in self._copies_at])

    def _builder(self, value: Any) -> Callable[[Sequence[Any], list[torch.Tensor]], Any]:
        if isinstance(value, list | tuple):
            kind, parts = list if isinstance(value, list) else tuple, [self._builder(item) for item in value]
            return lambda args, copies: kind(part(args, copies) for part in parts)
        if isinstance(value, int | float | torch.dtype | torch.device | None):
            return lambda args, copies: value
        if type(value) not in (torch.Tensor, torch.nn.Parameter) or value.layout != torch.strided:
            raise NotReplayable(f"it returns a {type(value).__name__}, which is no plain tensor")
        shape, strides, dtype, device = tuple(value.shape), value.stride(), value.dtype, value.device
        if not value.numel():
            return lambda args, copies: torch.empty_strided(shape, strides, dtype=dtype, device=device)
        if value.is_conj() or value.is_neg():
            raise NotReplayable("it returns a lazily conjugated or negated view")
        storage, start = value.untyped_storage(), value.storage_offset() * value.element_size()
        if storage.data_ptr() in self._inputs:
            sharing = self._inputs[storage.data_ptr()]
            base, position, layout = min(sharing, key=lambda entry: (entry[0] > start, abs(start - entry[0])))
            if (base, layout) == (start, (shape, strides, dtype)):
                return lambda args, copies: args[position]
            return lambda args, copies: _view(args[position], shape, strides, start - base, dtype)
        if device.type != self._device_type:
            raise NotReplayable(f"it returns a tensor on {device}, which a replay would not compute")
        is_first = storage.data_ptr() not in self._copied
        slot = self._copied.setdefault(storage.data_ptr(), len(self.sources))
        if is_first and is_dense(value) and span(value) * value.element_size() == storage.nbytes():
            self.sources.append(reinterpret(value, shape, strides, 0))
            return lambda args, copies: copies[slot]
        if is_first:
            self.sources.append(torch.empty(0, dtype=dtype, device=device).set_(storage))
        return lambda args, copies: _view(copies[slot], shape, strides, start, dtype)


def _is_alike(result: Any, source: torch.Tensor) -> bool:
    return isinstance(result, torch.Tensor) and result.is_set_to(source) and result.dtype == source.dtype


def _view(base: torch.Tensor, shape: tuple[int, ...], strides: tuple[int, ...], skip: int, dtype: Any) -> torch.Tensor:
    """A tensor that starts ``skip`` bytes after ``base`` does."""
    if base.dtype == dtype:
        return reinterpret(base, shape, strides, skip // dtype.itemsize)
    offset = (base.storage_offset() * base.element_size() + skip) // dtype.itemsize
    return torch.empty(0, dtype=dtype, device=base.device).set_(base.untyped_storage(), offset, shape, strides)

"""Copies a replay's results out of the graph's memory, so that the caller owns them."""

from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from devabs.compat.tensors import cloner, device_tensors, is_dense, is_plain, reinterpret, span, what_is
from devabs.errors import UsageError

# For each storage among a graph's inputs, the arguments in it: first byte, position and layout.
InputStorages = dict[int, list[tuple[int, int, object]]]
Build = Callable[[Sequence[Any], list[torch.Tensor]], Any]  # It makes a result from a call's arguments and copies.
_CONSTANT = int | float | torch.dtype | torch.device | None


class NotReplayable(Exception):
    """The work was recorded, but replaying it would not give its result."""


def why_not_rebuilt(value: Any) -> str | None:
    """Return why a replay could not hand out a result like this, or None."""
    if isinstance(value, list | tuple):
        return next(filter(None, map(why_not_rebuilt, value)), None)
    if isinstance(value, _CONSTANT):
        return None
    if not is_plain(value):
        return f"it returns {what_is(value)}"
    is_lazy = value.numel() and (value.is_conj() or value.is_neg())
    return "it returns a lazily conjugated or negated view" if is_lazy else None


def input_storages(inputs: Sequence[Any]) -> InputStorages:
    found: InputStorages = {}
    for position, t in enumerate(inputs):
        if isinstance(t, torch.Tensor) and t.numel():
            entry = (int(t.storage_offset()) * t.element_size(), position, _layout(t))
            found.setdefault(t.untyped_storage().data_ptr(), []).append(entry)
    return found


def with_layouts_of(args: Sequence[Any], inputs: InputStorages, sized: Container[int]) -> InputStorages:
    """Return the same storages for a call at other sizes."""
    return {
        at: [(start, p, _layout(args[p]) if p in sized else old) for start, p, old in sharing]
        for at, sharing in inputs.items()
    }


def _layout(tensor: torch.Tensor) -> object:
    return tuple(tensor.shape), tensor.stride(), tensor.dtype


def check_memory(tensor: torch.Tensor) -> None:
    if tensor.numel() and not tensor.untyped_storage().nbytes():
        raise UsageError(
            f"An input of shape {tuple(tensor.shape)} has no memory: its storage was resized to 0. "
            "Restore it before the call."
        )


class Outputs:
    """Rebuilds results in new memory. Those that share a storage still do, and views of inputs view the caller's.

    Results at ``saved`` positions stay where they are, unless they share a storage with another kind. That goes
    for views of the graph's copies of the ``copied`` inputs too. ``live`` has, by address, the bytes that count of
    storages that have room for more.
    """

    def __init__(
        self,
        results: Sequence[Any],
        inputs: InputStorages,
        device_type: str,
        saved: Container[int],
        numbers: bool,
        copied: Container[int],
        live: Mapping[int, int],
    ) -> None:
        self._inputs, self._device_type, self._live = inputs, device_type, live
        self.sources: list[torch.Tensor] = []
        self._copied: dict[int, int] = {}
        builders = {p: self._builder(result) for p, result in enumerate(results) if p not in saved}
        self.leased: dict[int, torch.Tensor] = {}  # The caller puts these in.
        for position, result in enumerate(results):
            if position not in builders:
                if self._is_own(result, copied):
                    self.leased[position] = result
                else:
                    builders[position] = self._builder(result)
        # Most results are an argument or a copy as it is, and one call picks all of those.
        self._built = [(position, build) for position, build in builders.items() if callable(build)]
        first_copy, first_argument = 1, 1 + len(self.sources)
        picks = [0] * len(results)
        for position, build in builders.items():
            if isinstance(build, _Item):
                picks[position] = build.position + (first_copy if build.is_copy else first_argument)
        self._only_copies = not self._built and picks == list(range(first_copy, first_argument))
        self._picks = picks
        self.copy = cloner(self.sources, numbers)
        self._own_at = [
            position
            for position, result in enumerate(results)
            if not any(t.untyped_storage().data_ptr() in inputs for t in device_tensors(result))
        ]

    def __call__(self, args: Sequence[Any], copies: list[torch.Tensor]) -> list[Any]:
        """Put a call's results together from its arguments and what ``copy`` gave."""
        if self._only_copies:
            return copies
        results = list(map([None, *copies, *args].__getitem__, self._picks))
        for position, build in self._built:
            results[position] = build(args, copies)
        return results

    def owned(self, results: list[Any]) -> list[torch.Tensor]:
        """Return those of a call's results that are no views of its inputs."""
        return device_tensors([results[position] for position in self._own_at])

    def _is_own(self, value: Any, copied: Container[int]) -> bool:
        if type(value) is not torch.Tensor or value.layout != torch.strided or value.device.type != self._device_type:
            return False
        address = value.untyped_storage().data_ptr()
        if sharing := self._inputs.get(address):  # The input itself stays the caller's, whose version autograd checks.
            (_, position, layout), *_ = sharing
            return bool(value.numel()) and position in copied and layout != (value.shape, value.stride(), value.dtype)
        return bool(value.numel()) and address not in self._copied

    def _builder(self, value: Any) -> "_Item | Build":
        if isinstance(value, list | tuple):
            kind, parts = list if isinstance(value, list) else tuple, [self._builder(item) for item in value]
            return lambda args, copies: kind(_build(part, args, copies) for part in parts)
        if isinstance(value, _CONSTANT):
            return lambda args, copies: value
        if reason := why_not_rebuilt(value):
            raise NotReplayable(reason)
        shape, strides, dtype, device = tuple(value.shape), value.stride(), value.dtype, value.device
        if not value.numel():
            return lambda args, copies: torch.empty_strided(shape, strides, dtype=dtype, device=device)
        storage, start = value.untyped_storage(), value.storage_offset() * value.element_size()
        if storage.data_ptr() in self._inputs:
            sharing = self._inputs[storage.data_ptr()]
            base, position, layout = min(sharing, key=lambda entry: (entry[0] > start, abs(start - entry[0])))
            if (base, layout) == (start, (shape, strides, dtype)):
                return _Item(False, position)
            return lambda args, copies: _view(args[position], shape, strides, start - base, dtype)
        if device.type != self._device_type:
            raise NotReplayable(f"it returns a tensor on {device}, which a replay would not compute")
        is_first = storage.data_ptr() not in self._copied
        slot = self._copied.setdefault(storage.data_ptr(), len(self.sources))
        nbytes = self._live.get(storage.data_ptr(), storage.nbytes())
        if is_first and is_dense(value) and span(value) * value.element_size() == nbytes:
            self.sources.append(reinterpret(value, shape, strides, 0))
            return _Item(True, slot)
        if is_first:
            self.sources.append(torch.empty(0, dtype=dtype, device=device).set_(storage)[: nbytes // dtype.itemsize])
        return lambda args, copies: _view(copies[slot], shape, strides, start, dtype)


class _Item(NamedTuple):
    """A result that is one of the copies or one of the arguments."""

    is_copy: bool
    position: int


def _build(part: _Item | Build, args: Sequence[Any], copies: list[torch.Tensor]) -> Any:
    return part(args, copies) if callable(part) else (copies if part.is_copy else args)[part.position]


def _view(base: torch.Tensor, shape: tuple[int, ...], strides: tuple[int, ...], skip: int, dtype: Any) -> torch.Tensor:
    """Return a tensor that starts ``skip`` bytes after ``base`` does."""
    if base.dtype == dtype:
        return reinterpret(base, shape, strides, skip // dtype.itemsize)
    offset = (base.storage_offset() * base.element_size() + skip) // dtype.itemsize
    return torch.empty(0, dtype=dtype, device=base.device).set_(base.untyped_storage(), offset, shape, strides)

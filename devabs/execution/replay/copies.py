"""The buffers that a graph reads in place of the inputs that do not stay where they are."""

from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any

import torch

from devabs.compat.tensors import copier, flat, is_dense, is_lazy, layout_check, not_owning, reinterpret, unfilled_like


class InputCopies:
    """``buffers`` go by their inputs' positions. One that has a slot is flat, and that slot has its input's extent."""

    def __init__(self, buffers: Mapping[int, torch.Tensor], slots: Mapping[int, int], mutated: Container[int]) -> None:
        self.positions, self._slots = list(buffers), slots
        self.written = [position for position in buffers if position in mutated]
        self._copy_in = copier(list(buffers.values()))
        self._copy_back = copier([buffers[position] for position in self.written])
        self._is_plain = not slots and all(map(is_dense, buffers.values()))
        self._have_layouts: Callable[..., bool] = lambda *inputs: not inputs
        self._use(buffers)

    def _use(self, buffers: Mapping[int, torch.Tensor]) -> None:
        self.buffers = buffers
        self._dense = [each if is_dense(each) else flat(each) for each in buffers.values()]

    def targets(self) -> list[tuple[torch.Tensor, int | None]]:
        return list(zip(self._dense, map(self._slots.get, self.positions)))

    def disown(self) -> None:
        """Keep the buffers' addresses, and let their memory go."""
        self._use({position: not_owning(each) for position, each in self.buffers.items()})

    def of(self, args: Sequence[Any]) -> list[torch.Tensor]:
        """Return a call's inputs in the buffers' layouts, since a backend may copy their bytes.

        Guards see to that for most, but a hook can give a backward what its forward saved in any layout.
        """
        inputs = list(map(args.__getitem__, self.positions))
        if self._slots or self._have_layouts(*inputs):
            return inputs
        found = list(map(_conformed, inputs, self.buffers.values()))
        if all(new is old for new, old in zip(found, inputs)):
            self._have_layouts = layout_check(inputs)
        return found

    def copy_in(self, inputs: Sequence[torch.Tensor], values: Sequence[Any]) -> None:
        if torch.is_grad_enabled():
            inputs = [tensor.detach() if tensor.requires_grad else tensor for tensor in inputs]
        if self._is_plain:
            return self._copy_in(self._dense, inputs)
        sources = list(map(flat, inputs))
        self._copy_in([reinterpret(each, tuple(of.shape), (1,), 0) for each, of in zip(self._dense, sources)], sources)

    def copy_back(self, args: Sequence[Any]) -> None:
        """This goes through ``.data``, since whoever compiled the write has counted it in the tensor's version."""
        targets = [args[position].data for position in self.written]
        sources = [self.buffers[position] for position in self.written]
        if not self._is_plain:
            targets = list(map(_unexpanded, targets))
            sources = [reinterpret(each, tuple(of.shape), of.stride(), 0) for each, of in zip(sources, targets)]
        self._copy_back(targets, sources)


def _conformed(tensor: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    has_strides = all(size == 1 or a == b for size, a, b in zip(like.shape, like.stride(), tensor.stride()))
    is_alike = (tensor.shape, tensor.dtype, tensor.device) == (like.shape, like.dtype, like.device)
    if has_strides and is_alike and not (is_lazy(tensor) or tensor.is_conj()):
        return tensor
    copy = unfilled_like(like)
    once = tuple(slice(None) if stride else slice(1) for stride in like.stride())
    copy[once].copy_(tensor.detach().expand(like.shape)[once])
    return copy


def _unexpanded(tensor: torch.Tensor) -> torch.Tensor:
    sizes = tuple(size if stride else 1 for size, stride in zip(tensor.shape, tensor.stride()))
    return reinterpret(tensor, sizes, tensor.stride(), 0)

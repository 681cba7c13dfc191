"""Weights that lie in the same memory, as a view of a parameter does, and must go on doing so once loaded."""

from collections.abc import Sequence

import torch

from devabs.compat.tensors import ALIGNMENT, flat, is_plain, span

Group = list[list[int]]  # A group has the number and the first byte of each of its weights.


def _extent(tensor: torch.Tensor) -> tuple[int, int]:
    return tensor.data_ptr(), tensor.data_ptr() + span(tensor) * tensor.itemsize


def groups(tensors: Sequence[torch.Tensor]) -> list[Group]:
    """Group the tensors that overlap, directly or through others. Each keeps its alignment."""
    found: list[Group] = []
    start = end = 0
    numbers = [number for number, tensor in enumerate(tensors) if is_plain(tensor) and tensor.data_ptr()]
    for number in sorted(numbers, key=lambda number: _extent(tensors[number])):
        first, last = _extent(tensors[number])
        if first >= end:
            start = first - first % ALIGNMENT
            found.append([])
        found[-1].append([number, first - start])
        end = max(end, last)
    return [group for group in found if len(group) > 1]


def join(weights: list[torch.Tensor], group: Group) -> None:
    """Move these weights, which are apart, into one piece of memory."""
    size = max(first + span(weights[number]) * weights[number].itemsize for number, first in group)
    if size > sum(flat(weights[number]).nbytes for number, _ in group) + ALIGNMENT:
        raise ValueError("weights that overlap lie further apart than they are long")
    memory = torch.UntypedStorage(size, device=weights[group[0][0]].device)
    for number, first in group:
        apart = weights[number]
        weights[number] = apart.new_empty(0).set_(memory, first // apart.itemsize, apart.shape, apart.stride())
        flat(weights[number]).copy_(flat(apart))

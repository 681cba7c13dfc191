"""Moves a result that views the copy of an input onto the input itself, where eager's lies."""

from typing import Any

import torch


def rebased(result: Any, copy: torch.Tensor, given: torch.Tensor) -> Any:
    """A view that the input's strides cannot give stays where it is: eager's ``reshape`` would have copied too."""
    if not isinstance(result, torch.Tensor) or result.untyped_storage() is not copy.untyped_storage():
        return result
    if result.dtype != copy.dtype:
        if copy.is_complex() and not result.is_complex():
            copy, given = torch.view_as_real(copy), torch.view_as_real(given.resolve_conj())
        if result.element_size() != copy.element_size():
            return result
    runs = _runs(copy, given)
    places = _split(int(result.storage_offset()), runs)
    steps = [_split(stride * (size > 1), runs) for size, stride in zip(result.shape, result.stride())]
    for number, (length, _, _) in enumerate(runs):
        if places[number] + sum((size - 1) * step[number] for size, step in zip(result.shape, steps)) >= length:
            return result
    offset, *strides = (sum(n * theirs for n, (_, _, theirs) in zip(each, runs)) for each in (places, *steps))
    view = given.detach().as_strided(result.shape, strides, given.storage_offset() + offset)
    view = view.conj() if result.is_conj() else view
    return view if view.dtype == result.dtype else view.view(result.dtype)


def _runs(copy: torch.Tensor, given: torch.Tensor) -> list[tuple[int, int, int]]:
    """Return the dimensions from the outermost, as a size and both strides.

    Those that are one run in both are joined.
    """
    runs: list[tuple[int, int, int]] = []
    for ours, theirs, size in sorted(zip(copy.stride(), given.stride(), copy.shape), reverse=True):
        if runs and runs[-1][1:] == (ours * size, theirs * size):
            runs[-1] = runs[-1][0] * size, ours, theirs
        elif size > 1:
            runs.append((size, ours, theirs))
    return runs


def _split(distance: int, runs: list[tuple[int, int, int]]) -> list[int]:
    """Return a distance in the copy, as so many steps along each run."""
    steps = []
    for _, stride, _ in runs:
        count, distance = divmod(distance, stride)
        steps.append(count)
    return steps

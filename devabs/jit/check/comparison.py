"""Says whether a compiled graph's values differ from eager's by more than rounding explains."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from devabs.compat.tensors import is_plain

# Up to these relative errors, by the bytes of an element, no measurement is needed.
_NEGLIGIBLE = {1: 2.0**-2, 2: 2.0**-7, 4: 2.0**-14, 8: 2.0**-30}
# Runs of eager with so many units of noise follow, until one has moved a value at least 1 / _MARGIN as far. Several are
# needed where a tie decides. With random numbers, each run is also one more sample.
_UNITS, _MARGIN, _RANDOM_SAMPLES = (1, 1, 2, 2, 4, 4), 2, 24


def find_difference(
    got: Sequence[Any], want: Sequence[Any], noisy: Callable[[int], Sequence[Any]], is_random: bool
) -> tuple[int, str] | None:
    """Return the position of a value that differs, and how. ``noisy`` runs eager again with so many units of noise."""
    left = {}
    for position, (ours, theirs) in enumerate(zip(got, want, strict=True)):
        if isinstance(theirs, int) and ours != theirs and not is_random:
            return position, f"is {ours}, where eager's is {theirs}"
        if not (is_plain(ours) and is_plain(theirs)):
            continue
        if ours.dtype != theirs.dtype or (ours.shape != theirs.shape and not is_random):
            return position, f"is {ours.dtype} of {tuple(ours.shape)}, not {theirs.dtype} of {tuple(theirs.shape)}"
        if error := distance(ours, theirs):
            left[position] = error
    spread = dict.fromkeys(left, 0.0)
    for units in _UNITS + (1,) * _RANDOM_SAMPLES * is_random:
        if not left:
            break
        others = noisy(units)
        spread = {position: max(spread[position], distance(others[position], want[position])) for position in left}
        left = {
            position: error for position, error in left.items() if error > _MARGIN * spread[position] * (1 + is_random)
        }
    for position, error in left.items():
        if not _is_continuous(want[position]):
            return position, f"differs in {error:.0f} of {want[position].numel()} elements"
        return position, f"is off by up to {error:.3g}, where rounding explains {spread[position]:.3g}"
    return None


def _is_continuous(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def distance(got: Any, want: torch.Tensor) -> float:
    """Return the largest error that is not negligible, or the count of integers that differ.

    Where eager's value is not finite, a kernel that works in more precision may do better.
    """
    if not is_plain(got) or got.shape != want.shape:
        return math.inf
    if not want.numel():
        return 0.0
    if not _is_continuous(want):
        return float((got != want).sum())
    info, negligible = torch.finfo(want.dtype), _NEGLIGIBLE[want.real.itemsize]
    got, want = (each.float() if each.itemsize < 4 else each for each in (got, want))
    is_known = want.isfinite()
    size = want.abs().where(is_known, 0)
    error = (got - want).abs().nan_to_num(math.inf, math.inf).where(is_known, 0)
    is_off = error > negligible * (size + (size / size.numel()).sum()) + info.tiny
    return float(error.where(is_off, 0).max())


def aliasing(values: Sequence[Any]) -> list[int]:
    """Return, for each value, the position of the first that shares its storage."""
    first: dict[object, int] = {}
    return [
        first.setdefault(value.untyped_storage(), position) if is_plain(value) and value.numel() else position
        for position, value in enumerate(values)
    ]

"""Work that keeps a device busy for a known time."""

import functools
import time
from collections.abc import Callable

import torch

_LARGEST, _MOST = 4096, 200  # a matrix's side; and products, past which a full queue could block the host
_TIMED = 4  # products in a row


def _seconds(matrix: torch.Tensor) -> float:
    def once() -> float:
        start = time.perf_counter()
        [torch.mm(matrix, matrix) for _ in range(_TIMED)][-1][0, 0].item()
        return time.perf_counter() - start

    return min(once() for _ in range(3)) / _TIMED


@functools.cache
def _product(place: torch.device) -> tuple[torch.Tensor, float]:
    """The smallest matrix whose square takes milliseconds, and far longer than that of half its side."""
    side, before = 128, _seconds(torch.zeros(64, 64, device=place))
    while (seconds := _seconds(matrix := torch.zeros(side, side, device=place))) < max(2e-3, 4 * before):
        if side == _LARGEST or seconds > 0.1:
            break
        side, before = 2 * side, seconds
    return matrix, seconds


def load(place: torch.device, seconds: float) -> Callable[[], object]:
    """The first call for a device times it."""
    if place.type == "cpu":
        return lambda: time.sleep(seconds)
    matrix, each = _product(place)
    return lambda: [torch.mm(matrix, matrix).shape for _ in range(max(1, min(_MOST, round(seconds / each))))]

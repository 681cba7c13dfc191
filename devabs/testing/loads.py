"""Work that keeps a device busy for a known time."""

import functools
import time
from collections.abc import Callable

import torch

_SIDES = [64 << power for power in range(7)]
_MOST = 200  # With more products than these, a full queue could block the host.
_TIMED = 4  # So many products are timed in a row.


def _seconds(matrix: torch.Tensor) -> float:
    def once() -> float:
        start = time.perf_counter()
        [torch.mm(matrix, matrix) for _ in range(_TIMED)][-1][0, 0].item()
        return time.perf_counter() - start

    return min(once() for _ in range(3)) / _TIMED


@functools.cache
def _product(place: torch.device) -> tuple[torch.Tensor, float]:
    """Return the smallest matrix whose square takes milliseconds of work.

    A busy host's delays do not grow with the side.
    """
    times: list[float] = []
    for side in _SIDES:
        times.append(_seconds(matrix := torch.zeros(side, side, device=place)))
        grows = len(times) > 2 and times[-1] > max(3 * times[-2], 8 * times[-3])
        if times[-1] > (2e-3 if grows else 0.1):
            break
    return matrix, times[-1]


def load(place: torch.device, seconds: float) -> Callable[[], object]:
    """The first call for a device times it."""
    if place.type == "cpu":
        return lambda: time.sleep(seconds)
    matrix, each = _product(place)
    return lambda: [torch.mm(matrix, matrix).shape for _ in range(max(1, min(_MOST, round(seconds / each))))]

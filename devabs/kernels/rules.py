"""What the kernels' rules of use share. Each kernel's ``choose`` says whether it pays, and in which tiles.

The limits were fitted on an H100 and an H200, to where ours stopped being faster. They are rules, not timings at run
time, so that every process computes the same bits. Tilings go by the device's count of multiprocessors, and each fits
the 99 KiB of shared memory that all devices since Ampere give a block.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from devabs.kernels.tiles import Tiling

Tensors = Sequence[torch.Tensor]
Launcher = Callable[..., None]

HALF = torch.bfloat16, torch.float16
FLOATS = *HALF, torch.float32
MB = 1e6
# By the bytes of an element, the operations past which a library's speed is worth a capture for each size.
LONG = {2: 8e9, 4: 1e9}
# At half this depth, Triton 3.8 and later put all rows of a split tile in the same banks of shared memory.
SPLIT = Tiling(16, 16, 128, 4, 4, 3)
THIN, SQUARE = Tiling(16, 32, 128, 1, 4, 5), Tiling(64, 64, 64, 1, 4, 3)
ONE_ROW = Tiling(1, 8, 1024, 1, 8, 1)
_SAVED_BY_AN_EPILOGUE = 24 * MB  # This comes on top of each limit, for the launch that it saves.


class Offer(NamedTuple):
    """What the ``own_kernel`` hook was asked, on a device with ``units`` multiprocessors."""

    calls: Sequence[Tensors]
    options: Mapping[str, Any]
    units: int
    is_sized: bool

    @property
    def is_needed(self) -> bool:
        """Say whether the library's call would take a capture for each size."""
        return not self.options.get("pads", True)

    @property
    def saved(self) -> float:
        return _SAVED_BY_AN_EPILOGUE * ("tail" in self.options)


def power_of_two(count: int, least: int = 16) -> int:
    return max(least, 1 << (count - 1).bit_length())


def fits_a_grid(*counts: int) -> bool:
    """Say whether each count of blocks fits a grid's second or third axis.

    Where sizes vary, each call is checked too.
    """
    return all(int(count) < 1 << 16 for count in counts)


def tiles(tiling: Tiling, m: int, widths: Sequence[int]) -> int:
    return -(-m // tiling.rows) * sum(-(-n // tiling.columns) for n in widths)


def traffic(tiling: Tiling, m: int, widths: Sequence[int], k: int) -> int:
    """Return the bytes that all blocks move in half precision. Small tiles read their operands many times."""
    return 2 * tiles(tiling, m, widths) * ((tiling.rows + tiling.columns) * k + tiling.rows * tiling.columns)


def is_channels_last(offer: Offer, *tensors: torch.Tensor) -> bool:
    """Say whether it is one convolution over a plane, and these lie that way."""
    if len(offer.calls) > 1 or not len(offer.options["stride"]) == len(offer.options["padding"]) == 2:
        return False
    return all(t.dim() == 4 and t.is_contiguous(memory_format=torch.channels_last) for t in tensors)

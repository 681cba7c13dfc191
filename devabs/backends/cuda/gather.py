"""The kernels with which a graph copies its own inputs in, so that a call is one launch.

Their addresses are set in those kernels' parameters. To read them from pinned memory was no faster, and would need a
bound on the calls in flight.
"""

import ctypes
import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from devabs.backends.cuda import driver

_COPIES, _VECTOR = 8, 16  # These are as in gather.ptx.
_THREADS, _MOST_BLOCKS = 256, 1024


@functools.cache
def kernel(name: str, index: int) -> Any:
    with driver.bound_to(index):
        return driver.load_function(Path(__file__).with_name(f"{name}.ptx").read_bytes(), name)


class Gather:
    """``table`` has a source, a target and a size for each copy, and the ``launches`` take their parameters from it."""

    def __init__(self, copied: Sequence[tuple[torch.Tensor, int | None]], index: int) -> None:
        targets = [target for target, _ in copied]
        self.table: Any = (ctypes.c_uint64 * (3 * (len(targets) + _COPIES)))()
        for position, target in enumerate(targets):
            self.table[3 * position : 3 * position + 3] = [target.data_ptr(), target.data_ptr(), target.nbytes]
        start, self.launches = ctypes.addressof(self.table), []
        self._parameters = (ctypes.c_void_p * len(targets))(*(start + 24 * n for n in range(len(targets))))
        for first in range(0, len(targets), _COPIES):
            sizes = [target.nbytes for target in targets[first : first + _COPIES]]
            grid = min(max(sizes) // (_THREADS * _VECTOR) + 1, _MOST_BLOCKS), len(sizes)
            parameters = ctypes.addressof(self._parameters) + 8 * first
            self.launches.append(driver.kernel_launch(kernel("gather", index), grid, _THREADS, parameters))
        self.sources = slice(0, 3 * len(targets), 3)
        # For each size that varies: its place in the table, its slot, and the bytes of an element.
        self.lengths = [(3 * n + 2, slot, of.itemsize) for n, (of, slot) in enumerate(copied) if slot is not None]

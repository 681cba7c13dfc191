"""A graph whose first kernel sets the grids and the parameters of the others, from numbers that it is launched with.

That adds about 10 µs to a replay of 150 kernels on an H200. To set them from the host added 340.
"""

import ctypes
import struct
from collections.abc import Sequence
from typing import Any

import torch

from devabs.backends.cuda import driver, gather
from devabs.overrides import KernelUpdate

_VALUES, _ROW = 256, struct.Struct("QQIIIIII")  # These are as in resize.ptx.
_THREADS = 32


class Resizer:
    """The ``launch`` of that kernel, and the ``nodes`` that it updates."""

    def __init__(self, kernels: Sequence[KernelUpdate], index: int) -> None:
        self.nodes, self._slots = {int(kernel.node) for kernel in kernels}, dict[int, int]()
        rows = _rows(kernels, self._slots)
        if (count := len(self._slots)) > _VALUES:
            raise NotImplementedError(f"its kernels take {count} different sizes, and a launch holds {_VALUES}")
        on_host = torch.frombuffer(bytearray(b"".join(rows)), dtype=torch.uint8)
        self._table, self._streams = on_host.to(f"cuda:{index}", non_blocking=True), set[int]()
        self._numbers, self._pack = (ctypes.c_int64 * _VALUES)(), struct.Struct(f"{count}q").pack_into
        self._arguments = ctypes.c_uint64(self._table.data_ptr()), ctypes.c_uint32(len(rows)), self._numbers
        self._pointers = (ctypes.c_void_p * 3)(*map(ctypes.addressof, self._arguments))
        function, grid = gather.kernel("resize", index), (-(-len(rows) // _THREADS), 1)
        self.launch = driver.kernel_launch(function, grid, _THREADS, ctypes.addressof(self._pointers))

    def set(self, values: Sequence[Any], stream: torch.cuda.Stream) -> None:
        self._pack(self._numbers, 0, *map(values.__getitem__, self._slots))
        if stream.cuda_stream not in self._streams:
            self._streams.add(stream.cuda_stream)
            self._table.record_stream(stream)


def _rows(kernels: Sequence[KernelUpdate], slots: dict[int, int]) -> list[bytes]:
    """Return the table of resize.ptx. ``slots`` gets the place among its values of each slot that is used."""
    api, layouts, grids, parameters = driver.api(), dict[int, Any](), [], []
    attribute = api.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_DEVICE_UPDATABLE_KERNEL_NODE
    for node, grid, fields in kernels:
        wanted = api.CUkernelNodeAttrValue()
        wanted.deviceUpdatableKernelNode.deviceUpdatable = 1
        driver.call("cuGraphKernelNodeSetAttribute", node, attribute, wanted)
        # Each has a name, since the bindings' fields point into their structure without keeping it alive.
        granted = driver.call("cuGraphKernelNodeGetAttribute", node, attribute)
        launch = driver.call("cuGraphKernelNodeGetParams", node)
        handle, function = int(granted.deviceUpdatableKernelNode.devNode), int(launch.func)
        if function not in layouts:
            layouts[function] = driver.parameter_layout(function)
        grids.append(_ROW.pack(handle, 0, 0, 0, *(slots.setdefault(slot, len(slots)) for slot in grid), 0))
        for position, base, scale, slot in fields:
            place = layouts[function][position]
            parameters.append(_ROW.pack(handle, base, *place, slots.setdefault(slot, len(slots)), 0, 0, scale))
    return grids + parameters

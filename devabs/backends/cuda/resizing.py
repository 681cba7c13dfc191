"""A graph whose first kernel sets the grids and the parameters of the others, from numbers that it is launched with.

That adds about 10 µs to a replay of 150 kernels on an H200. To set them from the host added 340.
"""

import ctypes
import struct
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch

from devabs.backends.cuda import bound_replay, driver

_VALUES, _ROW = 256, struct.Struct("QQIIIIII")  # as in resize.ptx
_THREADS = 32

# By graph, the nodes that its first kernel updates.
updated_on_device: weakref.WeakKeyDictionary[Any, set[int]] = weakref.WeakKeyDictionary()


def bind(
    graph: Any, kernels: Sequence[Any], targets: Sequence[tuple[torch.Tensor, int | None]], index: int
) -> Callable[[Any, list[int], Sequence[Any]], bool]:
    """Return what ``bind_sizes`` does."""
    gather, slots = bound_replay.Gather([target for target, _ in targets], index), dict[int, int]()
    rows = _rows(kernels, slots)
    if len(slots) > _VALUES:
        raise NotImplementedError(f"its kernels take {len(slots)} different sizes, and a launch holds {_VALUES}")
    launches, numbers = list(gather.launches), (ctypes.c_int64 * _VALUES)()
    if rows:
        table = torch.frombuffer(bytearray(b"".join(rows)), dtype=torch.uint8).to(f"cuda:{index}", non_blocking=True)
        given = ctypes.c_uint64(table.data_ptr()), ctypes.c_uint32(len(rows)), numbers
        parameters = (ctypes.c_void_p * 3)(*map(ctypes.addressof, given))
        function, grid = bound_replay.kernel("resize", index), (-(-len(rows) // _THREADS), 1)
        launches.append(driver.kernel_launch(function, grid, _THREADS, ctypes.addressof(parameters)))
    nodes = driver.put_first(graph.raw_cuda_graph(), launches)
    graph.instantiate()  # A graph with device-updatable nodes may have one executable only. This replaces its own.
    updated_on_device[graph] = {int(node) for node, _, _ in kernels}
    launch = bound_replay.launcher(driver.executable_of(graph), list(zip(nodes, launches)), gather, index)
    upload(graph, index)
    counts = [(3 * n + 2, slot, target.element_size()) for n, (target, slot) in enumerate(targets) if slot is not None]
    pack, copies, streams = struct.Struct(f"{len(slots)}q").pack_into, gather.table, set[int]()

    def replay(stream: torch.cuda.Stream, addresses: list[int], values: Sequence[Any]) -> bool:
        pack(numbers, 0, *map(values.__getitem__, slots))
        for place, slot, size in counts:
            copies[place] = values[slot] * size
        if not launch(stream, addresses):
            return False
        if rows and stream.cuda_stream not in streams:
            streams.add(stream.cuda_stream)
            table.record_stream(stream)
        return True

    replay.held = graph, gather, rows and (given, parameters)  # type: ignore[attr-defined]
    return replay


def upload(graph: Any, index: int) -> None:
    """The driver asks for that before the first launch, and after each change from the host."""
    stream = torch._C._cuda_getCurrentRawStream(index) or driver.LEGACY_STREAM
    driver.call("cuGraphUpload", driver.executable_of(graph), stream)


def _rows(kernels: Sequence[Any], slots: dict[int, int]) -> list[bytes]:
    """The table of resize.ptx. ``slots`` gets the place among its values of each slot that is used."""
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

"""A graph that copies its own inputs in, so that a call is one launch.

Their addresses are set in its first kernel. To read them from pinned memory was no faster, and would need a bound on
the calls in flight.
"""

import ctypes
import functools
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from devabs.backends.cuda import driver

_COPIES, _VECTOR = 8, 16  # as in gather.ptx
_THREADS, _MOST_BLOCKS = 256, 1024


@functools.cache
def kernel(name: str, index: int) -> Any:
    with driver.bound_to(index):
        return driver.load_function(Path(__file__).with_name(f"{name}.ptx").read_bytes(), name)


class Gather:
    """The launches that copy a graph's inputs in. ``table`` has a source, a target and a size for each."""

    def __init__(self, targets: Sequence[torch.Tensor], index: int) -> None:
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


def bind(graph: int, targets: Sequence[torch.Tensor], index: int) -> Callable[[Any, list[int]], bool]:
    """Put the copies ahead of a graph's kernels, and return what ``bind_replay`` does. The graph must outlive that."""
    gather = Gather(targets, index)
    nodes, executable = driver.put_first(graph, gather.launches), driver.call("cuGraphInstantiate", graph, 0)
    replay = launcher(executable, list(zip(nodes, gather.launches)), gather, index)
    weakref.finalize(replay, _destroy, executable, gather).atexit = False
    return replay


def launcher(executable: Any, nodes: Sequence[tuple[Any, Any]], gather: Gather, index: int) -> Callable[..., bool]:
    """Return what sets the parameters of an executable's first nodes, each from its launch, and launches it."""
    api, handle = driver.api(), ctypes.c_void_p()
    current = api.CUstream(_ptr=ctypes.addressof(handle))
    set_parameters, run = api.cuGraphExecKernelNodeSetParams, api.cuGraphLaunch
    table, sources = gather.table, gather.sources
    current_device, current_stream = torch._C._cuda_getDevice, torch._C._cuda_getCurrentRawStream
    is_capturing = torch._C._cuda_isCurrentStreamCapturing  # it also binds the device's context to a new thread

    def replay(stream: torch.cuda.Stream, addresses: list[int]) -> bool:
        raw = current_stream(index)
        if raw != stream.cuda_stream or current_device() != index or is_capturing():
            return False
        table[sources], handle.value = addresses, raw or driver.LEGACY_STREAM
        for node, launch in nodes:
            if status := set_parameters(executable, node, launch)[0]:
                raise driver.error("cuGraphExecKernelNodeSetParams", status)
        if status := run(executable, current)[0]:
            raise driver.error("cuGraphLaunch", status)
        return True

    return replay


def _destroy(executable: Any, _gather: Gather) -> None:
    """The launches point into the tables, which are held until now."""
    driver.call("cuGraphExecDestroy", executable)

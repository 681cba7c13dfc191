"""Points a captured graph at other tensors, by setting their addresses in its nodes' parameters.

A library's parameters are opaque, so which words are addresses is found by comparing recordings: one more at the
graph's own addresses, two at others and one at a third set. A word that follows the tensors in any other way refuses
the graph. The rest that differ are padding, or memory of the pool.
"""

import bisect
import ctypes
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy
import torch

from devabs.backends.cuda import driver, resizing
from devabs.compat.tensors import span

_MEMCPY_WORDS, _MEMSET_WORDS = 25, 5  # the sizes of their structures


class _Node(NamedTuple):
    """A copy of a node's parameters, and the driver's function that sets them, with its arguments after the node."""

    handle: Any
    kind: object
    words: Any
    setter: tuple[Any, ...]
    held: object = None


def bind(
    graph: Any, tensors: Sequence[torch.Tensor], trials: Sequence[tuple[Any, Sequence[int]]], pool: Sequence[range]
) -> Callable[[Any, list[torch.Tensor]], None]:
    """Return what ``bind_addresses`` does. ``pool`` is the memory that the recordings have allocated from."""
    now = [tensor.data_ptr() for tensor in tensors]
    places = _Places(now, [span(tensor) * tensor.element_size() for tensor in tensors], trials[1][1], pool)
    recordings = [_nodes(each) for each in (graph, *(trial for trial, _ in trials))]
    if len({tuple(node.kind for node in nodes) for nodes in recordings}) > 1:
        raise NotImplementedError("its kernels differ from one recording to the next")
    changes = []
    for node, *others in zip(*recordings):
        if (found := places.addresses_in(node.words, *(other.words for other in others))) is None:
            name = (
                driver.call("cuFuncGetName", node.setter[1].func).decode()
                if isinstance(node.kind, tuple)
                else node.kind
            )
            raise NotImplementedError(f"{name!s:.80} takes an address in a form that devabs does not know")
        if found:
            changes.append((node, found))

    def move(stream: Any, moved: list[torch.Tensor]) -> None:
        new = [tensor.data_ptr() for tensor in moved]
        before, now[:] = list(now), [0] * len(now)  # after an error, the next move sets them all
        executable, on_device = driver.executable_of(graph), resizing.updated_on_device.get(graph)
        stale = [(node, found) for node, found in changes if any(new[t] != before[t] for _, t, _ in found)]
        if on_device and any(int(node.handle) in on_device for node, _ in stale):
            stream.synchronize()  # The host may not set a node while a replay is updating it.
        for node, found in stale:
            for word, tensor, offset in found:
                node.words[word] = new[tensor] + offset
            driver.call(node.setter[0], executable, node.handle, *node.setter[1:])
        if on_device is not None:
            resizing.upload(graph, stream.device_index)
        now[:] = new

    now[:] = [0] * len(now)
    move(None, list(tensors))  # so that a node which the driver cannot update refuses now
    return move


class _Places:
    def __init__(self, starts: Sequence[int], spans: Sequence[int], others: Sequence[int], pool: Sequence[range]):
        self._sorted = sorted((start, number) for number, start in enumerate(starts))
        self._sizes, self._others, self._pool = spans, others, pool

    def addresses_in(
        self, real: Any, same: Any, other: Any, again: Any, third: Any
    ) -> list[tuple[int, int, int]] | None:
        """The words that are addresses, each with the number of its tensor and its offset in that. None if in doubt."""
        found = []
        for word in numpy.flatnonzero(real != other).tolist():
            here, there = int(real[word]), int(other[word])
            if place := self._place(here, there):
                found.append((word, *place))
            elif here == same[word] and there == again[word] and int(third[word]) not in (here, there):
                if not all(any(address in segment for segment in self._pool) for address in (here, there)):
                    return None
        return found

    def _place(self, here: int, there: int) -> tuple[int, int] | None:
        """One tensor's end can be the next one's start. It is the start unless it has moved with the first."""
        after = bisect.bisect(self._sorted, (here, len(self._sorted)))
        for start, number in reversed(self._sorted[max(after - 2, 0) : after]):
            if here - start <= self._sizes[number] and there - self._others[number] == here - start:
                return number, here - start
        return None


def _nodes(graph: Any) -> list[_Node]:
    return [node for handle in driver.nodes(graph.raw_cuda_graph()) if (node := _read(handle))]


def _read(handle: Any) -> _Node | None:
    kind = driver.call("cuGraphNodeGetType", handle).name.removeprefix("CU_GRAPH_NODE_TYPE_").title()
    if kind in ("Kernel", "Empty"):
        return _kernel(handle) if kind == "Kernel" else None
    if kind not in ("Memcpy", "Memset"):
        raise NotImplementedError(f"it holds a node of the type {kind}, whose addresses cannot be set")
    given = driver.call(f"cuGraph{kind}NodeGetParams", handle)
    on_host = driver.api().CUmemorytype.CU_MEMORYTYPE_HOST
    if kind == "Memcpy" and on_host in (given.srcMemoryType, given.dstMemoryType):
        raise NotImplementedError("it copies from or to the host's memory, which could hold addresses")
    words = (ctypes.c_uint64 * (_MEMCPY_WORDS if kind == "Memcpy" else _MEMSET_WORDS)).from_address(given.getPtr())
    setter = f"cuGraphExec{kind}NodeSetParams", given, driver.call("cuCtxGetCurrent")
    return _Node(handle, kind, numpy.ctypeslib.as_array(words), setter)


def _kernel(handle: Any) -> _Node:
    launch = driver.call("cuGraphKernelNodeGetParams", handle)
    layout = driver.parameter_layout(launch.func)
    words = numpy.zeros(-(-max((offset + size for offset, size in layout), default=0) // 8), numpy.uint64)
    start, pointers = words.ctypes.data, ctypes.c_void_p * len(layout)
    if launch.kernelParams:
        for source, (offset, size) in zip(pointers.from_address(launch.kernelParams), layout):
            ctypes.memmove(start + offset, source, size)
    elif layout:
        address, size = _packed(launch.extra)
        ctypes.memmove(start, address, min(size, words.nbytes))
    parameters = pointers(*(start + offset for offset, _ in layout))
    launch.kernelParams, launch.extra = ctypes.addressof(parameters), 0
    kind = int(launch.func), launch.gridDimX, launch.gridDimY, launch.gridDimZ, launch.blockDimX, launch.sharedMemBytes
    return _Node(handle, kind, words, ("cuGraphExecKernelNodeSetParams", launch), parameters)


def _packed(extra: int) -> tuple[int, int]:
    """The address and the size of the parameters of a kernel that was given them as one buffer."""
    api, items, given, at = driver.api(), ctypes.cast(extra, ctypes.POINTER(ctypes.c_void_p)), {}, 0
    while extra and (key := items[at]):
        given[key], at = items[at + 1], at + 2
    buffer, size = api.CU_LAUNCH_PARAM_BUFFER_POINTER_AS_INT, api.CU_LAUNCH_PARAM_BUFFER_SIZE_AS_INT
    if given.keys() != {buffer, size}:
        raise NotImplementedError("the driver does not show a kernel's parameters")
    return given[buffer], ctypes.c_size_t.from_address(given[size]).value

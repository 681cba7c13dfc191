"""AMD's GPUs. Not run on AMD hardware."""

import ctypes
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch

from devabs.backends.cuda import graphs, rng, workspaces
from devabs.backends.cuda.common import TorchCuda
from devabs.compat import versions
from devabs.errors import DeviceError
from devabs.overrides import Bindings, DeviceOpOverrides, hookimpl

_NON_BLOCKING = 1
_thread = threading.local()


class Rocm(TorchCuda):
    binds = ("draws",)

    def new_raw_stream(self, index: int) -> int:
        """torch's own binding takes no flags. Its library leads to the copy of HIP that it has loaded."""
        stream = ctypes.c_void_p()
        with torch.cuda.device(index):
            status = workspaces.torch_library().hipStreamCreateWithFlags(ctypes.byref(stream), _NON_BLOCKING)
        if status or not stream.value:
            raise DeviceError(f"HIP made no stream on cuda:{index}, with status {status}.")
        return stream.value

    @hookimpl
    def capture(
        self, fn: Callable[[], object], streams: Sequence[Any], index: int, pool: graphs.Pool, uses_rng: bool
    ) -> Any:
        _make_handles(streams)
        if uses_rng:
            return rng.capture(fn, streams, index, pool)
        if versions.CUDA_GRAPH_HOLDS_THE_GENERATOR:  # So it is given a generator of its own.
            return rng.capture(fn, streams, index, pool).graph
        return graphs.capture(fn, streams, pool, through_torch=True)

    @hookimpl
    def bind_graph(self, ops: DeviceOpOverrides, graph: Any, bindings: Bindings, index: int) -> rng.TorchBoundGraph:
        graph.instantiate()
        return rng.TorchBoundGraph(ops, graph, bindings, index)


def _make_handles(streams: Sequence[Any]) -> None:
    """hipBLASLt has a handle for each thread and stream, and to make one during a capture ends the process."""
    made = vars(_thread).setdefault("streams", set())
    for stream in (stream for stream in streams if stream.cuda_stream not in made):
        with torch.cuda.stream(stream), torch.no_grad():
            square = torch.zeros(16, 16, dtype=torch.float16, device=stream.device)
            torch.addmm(square[0], square, square)  # With a bias, this goes through hipBLASLt.
            torch.mm(square, square)
        stream.synchronize()
        made.add(stream.cuda_stream)

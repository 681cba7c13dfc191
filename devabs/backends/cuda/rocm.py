"""AMD's GPUs. Not run on AMD hardware."""

import ctypes
from collections.abc import Callable, Sequence
from typing import Any

import torch

from devabs.backends.cuda import graphs, workspaces
from devabs.backends.cuda.common import TorchCuda
from devabs.compat import versions
from devabs.errors import DeviceError
from devabs.overrides import hookimpl

_NON_BLOCKING = 1


class Rocm(TorchCuda):
    def new_raw_stream(self, index: int) -> int:
        """torch's own binding takes no flags. Its library leads to the copy of HIP that it has loaded."""
        stream = ctypes.c_void_p()
        with torch.cuda.device(index):
            status = workspaces.torch_library().hipStreamCreateWithFlags(ctypes.byref(stream), _NON_BLOCKING)
        if status or not stream.value:
            raise DeviceError(f"HIP made no stream on cuda:{index}, with status {status}.")
        return stream.value

    @hookimpl
    def capture(self, fn: Callable[[], object], streams: Sequence[Any], index: int, pool: graphs.Pool) -> Any:
        if versions.CUDA_GRAPH_HOLDS_THE_GENERATOR:  # so it is given one of its own
            return self.capture_draws(fn, streams, index, pool).graph
        return graphs.capture(fn, streams, pool, through_torch=True)

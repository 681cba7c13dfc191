"""NVIDIA's GPUs: what takes their driver, and our own kernels."""

import contextlib
import functools
import os
from collections.abc import Callable, Sequence
from typing import Any

import torch

from devabs.backends.cuda import driver, graphs, rng, synchronizes, workspaces
from devabs.backends.cuda.bound_graph import NvidiaBoundGraph
from devabs.backends.cuda.common import TorchCuda
from devabs.compat import ptxas
from devabs.overrides import Bindings, DeviceOpOverrides, hookimpl


class Nvidia(TorchCuda):
    binds = "draws", "relocation", "resizing"
    new_raw_stream = staticmethod(driver.new_stream)

    @hookimpl
    def capture(
        self, fn: Callable[[], object], streams: Sequence[Any], index: int, pool: graphs.Pool, uses_rng: bool
    ) -> Any:
        return rng.capture(fn, streams, index, pool) if uses_rng else graphs.capture(fn, streams, pool)

    @hookimpl
    def bind_graph(self, ops: DeviceOpOverrides, graph: Any, bindings: Bindings, index: int) -> NvidiaBoundGraph:
        return NvidiaBoundGraph(ops, graph, bindings, index)

    @hookimpl
    def last_kernel(self, stream: torch.cuda.Stream) -> int:
        (node,) = driver.last_nodes(stream.cuda_stream)
        return node

    @hookimpl
    def load_kernel(self, image: bytes, name: str, sizes: Sequence[int], shared: int, index: int) -> tuple[int, int]:
        synchronizes.watch()  # This is the first that a backend hears of a loaded export.
        with driver.bound_to(index):
            return driver.load_kernel(image, name, sizes, shared)

    @hookimpl
    def binary_format(self) -> tuple[str, int]:
        return "cubin", 32

    @hookimpl
    def kernel_prologue(self, index: int) -> str:
        workspaces.start_building()  # This is the first that a backend hears of a compile.
        synchronizes.watch()
        return "tl.extra.cuda.gdc_wait()\ntl.extra.cuda.gdc_launch_dependents()" if _is_hopper(index) else ""

    @hookimpl
    def start_early(self, stream: torch.cuda.Stream) -> contextlib.AbstractContextManager[None]:
        return graphs.start_early(stream.cuda_stream)

    @hookimpl
    def own_kernel(self, operator: str, calls: Any, options: Any, index: int) -> Callable[..., None] | None:
        if (device := torch.cuda.get_device_properties(index)).major < 8:  # Before Ampere, Triton has no bfloat16.
            return None
        from torch._inductor.runtime.cache_dir_utils import triton_cache_dir

        from devabs.kernels.choice import choose  # It imports Triton.

        # Inductor sets this only where it builds a kernel, so a process that loads its traces would build ours again.
        os.environ.setdefault("TRITON_CACHE_DIR", triton_cache_dir(index))
        ptxas.install()
        return choose(operator, calls, options, device.multi_processor_count)


@functools.cache
def _is_hopper(index: int) -> bool:
    """Earlier devices have no programmatic launch, and on later ones nothing has been measured."""
    return torch.cuda.get_device_capability(index)[0] == 9 and driver.has_edge_data()

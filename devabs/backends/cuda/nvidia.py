"""NVIDIA's GPUs: what takes their driver, and our own kernels."""

import contextlib
import functools
import logging
from collections.abc import Callable, Sequence
from typing import Any

import torch

from devabs.backends.cuda import addresses, bound_replay, driver, graphs, resizing, synchronizes, workspaces
from devabs.backends.cuda.common import TorchCuda
from devabs.compat import ptxas
from devabs.overrides import hookimpl


class Nvidia(TorchCuda):
    new_raw_stream = staticmethod(driver.new_stream)

    @hookimpl
    def capture(self, fn: Callable[[], object], streams: Sequence[Any], pool: graphs.Pool) -> Any:
        return graphs.capture(fn, streams, pool)

    @hookimpl
    def bind_replay(self, graph: Any, targets: Sequence[torch.Tensor], index: int) -> Callable[..., bool] | None:
        try:
            return bound_replay.bind(graph.raw_cuda_graph(), targets, index)
        except RuntimeError as error:  # say, a library allocated inside the graph, which then has one executable only
            logging.getLogger("devabs").warning("a graph's inputs will be copied by launches of their own: %s", error)
            return None

    @hookimpl
    def bind_addresses(self, graph: Any, tensors: Any, trials: Any, pool: graphs.Pool) -> Callable[..., None]:
        return addresses.bind(graph, tensors, trials, pool.ranges())

    @hookimpl
    def bind_sizes(self, graph: Any, kernels: Any, targets: Any, index: int) -> Callable[..., bool]:
        return resizing.bind(graph, kernels, targets, index)

    @hookimpl
    def last_kernel(self, stream: torch.cuda.Stream) -> int:
        (node,) = driver.last_nodes(stream.cuda_stream)
        return node

    @hookimpl
    def load_kernel(self, image: bytes, name: str, sizes: Sequence[int], shared: int, index: int) -> tuple[int, int]:
        synchronizes.watch()  # and this of a loaded export
        with driver.bound_to(index):
            return driver.load_kernel(image, name, sizes, shared)

    @hookimpl
    def binary_format(self) -> tuple[str, int]:
        return "cubin", 32

    @hookimpl
    def kernel_prologue(self, index: int) -> str:
        workspaces.start_building()  # this is the first that a backend hears of a compile
        synchronizes.watch()
        return "tl.extra.cuda.gdc_wait()\ntl.extra.cuda.gdc_launch_dependents()" if _is_hopper(index) else ""

    @hookimpl
    def start_early(self, stream: torch.cuda.Stream) -> contextlib.AbstractContextManager[None]:
        return graphs.start_early(stream.cuda_stream)

    @hookimpl
    def own_kernel(self, operator: str, calls: Any, options: Any, index: int) -> Callable[..., None] | None:
        if (device := torch.cuda.get_device_properties(index)).major < 8:  # before Ampere, Triton has no bfloat16
            return None
        from devabs.kernels.choice import choose  # it imports Triton

        ptxas.install()
        return choose(operator, calls, options, device.multi_processor_count)


@functools.cache
def _is_hopper(index: int) -> bool:
    """Earlier devices have no programmatic launch, and on later ones nothing has been measured."""
    return torch.cuda.get_device_capability(index)[0] == 9 and driver.has_edge_data()

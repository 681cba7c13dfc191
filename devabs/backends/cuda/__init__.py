"""NVIDIA GPUs."""

import contextlib
import functools
import logging
import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch

from devabs.backends.cuda import addresses, bound_replay, draws, driver, graphs, resizing, synchronizes, workspaces
from devabs.backends.torch_device import TorchDeviceBackend
from devabs.overrides import BackendInfo, BackendUnavailable, hookimpl


class CudaBackend(TorchDeviceBackend):
    name = "cuda"

    def __init__(self) -> None:
        self._known: dict[tuple[int, int, int], torch.cuda.Stream] = {}
        self._spare: dict[int, list[int]] = defaultdict(list)

    @hookimpl
    def describe(self) -> BackendInfo:
        return BackendInfo("cuda", torch_device="cuda", contract=1, multi_stream_capture=True)

    @hookimpl
    def device_count(self) -> int:
        if torch.version.hip:
            raise BackendUnavailable("this torch is built for ROCm, and the backend calls NVIDIA's driver")
        return super().device_count()

    @hookimpl
    def current_device(self) -> int:
        return torch._C._cuda_getDevice() if self._known else torch.cuda.current_device()

    @hookimpl
    def current_stream(self, index: int) -> torch.cuda.Stream:
        # Building torch's object costs several times the look-up.
        if not self._known:
            torch.cuda.init()
        key = torch._C._cuda_getCurrentStream(index)
        if key not in self._known:
            self._known[key] = torch.cuda.current_stream(index)
        return self._known[key]

    @hookimpl
    def record_event(self, event: Any, stream: torch.cuda.Stream) -> None:
        if type(event) is super:  # a devabs.Event: going round torch's Python layer pays for ours
            torch._C._CudaEventBase.record(event.__self__, stream)  # type: ignore[attr-defined]
        else:
            event.record(stream)

    @hookimpl
    def wait_event(self, stream: torch.cuda.Stream, event: Any) -> None:
        if type(event) is super:
            torch._C._CudaEventBase.wait(event.__self__, stream)  # type: ignore[attr-defined]
        else:
            event.wait(stream)

    @hookimpl
    def default_stream(self, index: int) -> torch.cuda.Stream:
        return torch.cuda.default_stream(index)

    @hookimpl
    def priority_range(self) -> tuple[int, int]:
        torch.cuda.init()
        return torch.cuda.Stream.priority_range()  # type: ignore[call-arg]

    @hookimpl
    def native_handle(self, stream: torch.cuda.Stream) -> int:
        return stream.cuda_stream

    @hookimpl
    def codegen_native_handle(self, stream: str) -> str:
        return f"{stream}.cuda_stream"

    @hookimpl
    def side_stream(self, index: int) -> torch.cuda.Stream:
        # torch deals its streams out of a pool of 32, so one of those would be the user's under another name.
        # Ours are recycled and never destroyed, since torch's allocator remembers the streams that it has seen.
        spare = self._spare[index]
        raw = spare.pop() if spare else driver.new_stream(index)
        stream = torch.cuda.ExternalStream(raw, index)
        stream.lease = lease = _Lease()  # type: ignore[attr-defined]
        weakref.finalize(lease, spare.append, raw)
        return stream

    @hookimpl
    def auto_streams(self, replayed: bool) -> int:
        # Each stream that multiplies matrices takes a cuBLAS workspace, 32 MiB on Hopper. Without replay the
        # host is the bottleneck, and events only add to its work.
        return 8 if replayed else 1

    @hookimpl
    def new_pool(self, index: int) -> graphs.Pool:
        return graphs.Pool(index)

    @hookimpl
    def pool_bytes(self, pool: graphs.Pool) -> int:
        return pool.size()

    @hookimpl
    def memory_info(self, index: int) -> tuple[int, int]:
        free, total = torch.cuda.mem_get_info(index)
        if torch.cuda.get_allocator_backend() == "native":
            total = int(total * torch.cuda.get_per_process_memory_fraction(index))
        return min(free + torch.cuda.memory_reserved(index), total) - torch.cuda.memory_allocated(index), total

    @hookimpl
    def watch_memory(self, index: int, failed: Callable[[int], None]) -> None:
        def observer(device: int, size: int, *_: int) -> None:
            if device == index and not torch.cuda.is_current_stream_capturing():
                failed(size)

        if torch.cuda.get_allocator_backend() == "native":
            torch._C._cuda_attach_out_of_memory_observer(observer)  # type: ignore[attr-defined]

    @hookimpl
    def capture(self, fn: Callable[[], object], streams: Sequence[Any], pool: graphs.Pool) -> Any:
        return graphs.capture(fn, streams, pool)

    @hookimpl
    def replay(self, graph: Any) -> None:
        graph.replay()

    @hookimpl
    def capture_draws(self, fn: Callable[[], object], streams: Sequence[Any], index: int, pool: graphs.Pool) -> Any:
        with (drawing := draws.DrawingGraph(index)).capturing():
            drawing.graph = graphs.capture(fn, streams, pool, draws=True)
        return drawing

    @hookimpl
    def replay_ahead(self, graph: draws.DrawingGraph) -> Callable[[], bool]:
        return graph.replay_ahead()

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
    def is_capturing(self) -> bool:
        return torch._C._cuda_isCurrentStreamCapturing()

    @hookimpl
    def abi_table(self) -> int | None:
        torch.cuda.init()
        return self.torch_table

    @hookimpl
    def cpp_preamble(self) -> str:
        return ""  # the defaults call the native table

    @hookimpl
    def load_kernel(self, image: bytes, name: str, sizes: Sequence[int], shared: int, index: int) -> tuple[int, int]:
        synchronizes.watch()  # and this of a loaded export
        with driver.bound_to(index):
            return driver.load_kernel(image, name, sizes, shared)

    @hookimpl
    def occupy(self, seconds: float) -> None:
        torch.cuda._sleep(int(seconds * 2e9))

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
        from devabs.backends.cuda import own_kernels  # it imports Triton

        return own_kernels.choose(operator, calls, options, device.multi_processor_count)


@functools.cache
def _is_hopper(index: int) -> bool:
    """Earlier devices have no programmatic launch, and on later ones nothing has been measured."""
    return torch.cuda.get_device_capability(index)[0] == 9 and driver.has_edge_data()


class _Lease:
    """Lives as long as one use of a raw stream."""

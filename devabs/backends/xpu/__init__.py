"""Intel GPUs, through torch's native ``torch.xpu``. Not run on Intel hardware."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from devabs.backends.c10_cpp import C10Cpp
from devabs.backends.other_threads import SHARED_STREAMS, refuse_beside_threads
from devabs.backends.torch_device import TorchDeviceBackend, capture_with, pool_segments
from devabs.overrides import hookimpl


class XpuStreams(TorchDeviceBackend):
    """What every supported torch offers. There is no default stream: ``torch.xpu`` does not expose one."""

    name = "xpu"

    @hookimpl
    def priority_range(self) -> tuple[int, int]:
        return (1, -1)

    @hookimpl
    def native_handle(self, stream: Any) -> int:
        return stream.sycl_queue

    @hookimpl
    def codegen_native_handle(self, stream: str) -> str:
        return f"{stream}.sycl_queue"

    @hookimpl
    def abi_table(self) -> int | None:
        torch.xpu.init()
        return self.torch_table if torch.version.xpu else None


class Pool:
    """Not a ``MemPool``, whose destructor aborts the process if a graph outlives it, as one can at exit."""

    def __init__(self) -> None:
        self.id = torch.xpu.graph_pool_handle()
        self.holder: Any = None  # This is the first graph, since torch refuses to use a pool again once none holds it.


class _Capture:
    """An ``XPUGraph`` puts the default generator's state into capture mode, and other threads' draws then raise.

    We capture no draws, so it is shown a copy of that state.
    """

    def __init__(self, pool: Pool, index: int) -> None:
        self.graph, self._pool, self._generator = torch.xpu.XPUGraph(), pool, torch.xpu.default_generators[index]

    def capture_begin(self) -> None:
        state = self._generator.graphsafe_get_state()
        self._generator.graphsafe_set_state(self._generator.clone_state())
        try:
            self.graph.capture_begin(pool=self._pool.id)
        finally:
            self._generator.graphsafe_set_state(state)

    def capture_end(self) -> None:
        self.graph.capture_end()
        self._pool.holder = self._pool.holder or self.graph


class XpuGraphs(XpuStreams):
    """Adds ``XPUGraph``. Its pool covers the capturing queue alone, so a capture stays on one stream."""

    @hookimpl
    def new_pool(self) -> Pool:
        return Pool()

    @hookimpl
    def pool_bytes(self, pool: Pool) -> int:
        return sum(segment["total_size"] for segment in pool_segments(torch.xpu, pool.id))

    @hookimpl
    def memory_info(self, index: int) -> tuple[int, int]:
        total = torch.xpu.get_device_properties(index).total_memory  # Not every device can say what is free.
        return total - torch.xpu.memory_allocated(index), total

    @hookimpl
    def capture(self, fn: Callable[[], object], streams: Sequence[Any], index: int, pool: Pool) -> Any:
        refuse_beside_threads(SHARED_STREAMS)
        return capture_with(_Capture(pool, index), torch.xpu, fn, streams).graph

    @hookimpl
    def replay(self, graph: Any) -> None:
        graph.replay()

    @hookimpl
    def is_capturing(self) -> bool:
        return torch.xpu.is_current_stream_capturing()


class XpuBackend(XpuGraphs if hasattr(torch.xpu, "XPUGraph") else XpuStreams, C10Cpp):  # type: ignore[misc]
    """The backend for the installed torch."""

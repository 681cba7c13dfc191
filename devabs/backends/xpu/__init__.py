"""Intel GPUs, through torch's native ``torch.xpu``. Not run on Intel hardware."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from devabs.backends.c10_cpp import C10Cpp
from devabs.backends.torch_device import TorchDeviceBackend, capture_with, segment_bytes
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


class XpuGraphs(XpuStreams):
    """Adds ``XPUGraph``. Its pool covers the capturing queue alone, so a capture stays on one stream."""

    @hookimpl
    def new_pool(self) -> Any:
        return torch.xpu.MemPool()

    @hookimpl
    def pool_bytes(self, pool: Any) -> int:
        return segment_bytes(torch.xpu, pool.id)

    @hookimpl
    def capture(self, fn: Callable[[], object], streams: Sequence[Any], pool: Any) -> Any:
        return capture_with(torch.xpu.XPUGraph(), torch.xpu, fn, streams, pool=pool.id)

    @hookimpl
    def replay(self, graph: Any) -> None:
        graph.replay()

    @hookimpl
    def is_capturing(self) -> bool:
        return torch.xpu.is_current_stream_capturing()


class XpuBackend(XpuGraphs if hasattr(torch.xpu, "XPUGraph") else XpuStreams, C10Cpp):  # type: ignore[misc]
    """The backend for the installed torch."""

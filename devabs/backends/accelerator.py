"""The backend of whichever device ``torch.accelerator`` drives, if no plugin is there for it."""

import functools
import logging
from collections.abc import Callable, Sequence
from typing import Any

import torch

from devabs.backends.c10_cpp import C10Cpp
from devabs.backends.other_threads import SHARED_STREAMS, refuse_beside_threads
from devabs.backends.torch_device import TorchDeviceBackend, capture_with
from devabs.overrides import BackendInfo, hookimpl
from devabs.overrides.hooks.streams import StreamHooks


class Streams(TorchDeviceBackend, C10Cpp):
    @hookimpl
    def abi_table(self) -> int | None:
        self.current_stream(self.current_device())  # This sets the device up.
        return self.torch_table


class Pool:
    first: Any = None  # This is the graph that made it, which must live as long as others are to be captured into it.


class Graphs(Streams):
    """Adds ``torch.accelerator.Graph``, which does not promise that a capture can fork."""

    @functools.cached_property
    def _deals_from_a_pool(self) -> bool:
        """torch's own pools have 32 streams."""
        first = self.new_stream(index := self.current_device(), 0)
        return any(self.new_stream(index, 0) == first for _ in range(64))

    @hookimpl
    def new_pool(self) -> Pool:
        return Pool()

    @hookimpl
    def capture(self, fn: Callable[[], object], streams: Sequence[Any], pool: Pool) -> Any:
        if self._deals_from_a_pool:
            refuse_beside_threads(SHARED_STREAMS)
        graph = torch.accelerator.Graph(pool=pool.first and pool.first.pool(), capture_error_mode="thread_local")
        capture_with(graph, self.module, fn, streams)
        pool.first = pool.first or graph
        return graph

    @hookimpl
    def replay(self, graph: Any) -> None:
        graph.replay()

    @hookimpl
    def is_capturing(self, stream: Any) -> bool:
        return stream.is_capturing()

    @hookimpl
    def trim_memory(self) -> None:
        torch.accelerator.empty_cache()


class OneStream(TorchDeviceBackend):
    """For a device on which each new stream is the default one. torch cannot query or synchronize that by itself."""

    @hookimpl
    def describe(self) -> BackendInfo:
        return BackendInfo(self.name, torch_device=self.device_type, contract=1, one_stream=True)

    @hookimpl
    def default_stream(self, index: int) -> Any:
        return self.current_stream(index)

    @hookimpl
    def query_stream(self, ops: Any, stream: Any, index: int) -> bool:  # type: ignore[override]
        return StreamHooks.query_stream(ops, stream, index)

    @hookimpl
    def synchronize_stream(self, index: int) -> None:  # type: ignore[override]
        self.synchronize_device(index)

    @hookimpl
    def record_stream(self) -> None:  # type: ignore[override]
        """Memory is reused in the stream's order."""

    @hookimpl
    def codegen_record_stream(self) -> str:  # type: ignore[override]
        return "None"


def device_type() -> str | None:
    device = torch.accelerator.current_accelerator(check_available=True)
    return device.type if device else None


def backend_for(name: str) -> TorchDeviceBackend | None:
    """Return None if the device has no streams or no events."""
    base = base_for(name)
    return base and type(base.__name__, (base,), {"name": name})()


def base_for(name: str) -> Any:
    """Try what the device offers. ``torch.accelerator.Graph`` may exist and yet raise, as it does for CUDA."""
    try:
        stream = torch.Stream(name)
        stream.record_event().synchronize()
    except RuntimeError as error:
        logging.getLogger("devabs").info("no backend drives %s, which lacks streams or events: %s", name, error)
        return None
    if stream == torch.accelerator.current_stream():
        return OneStream
    try:
        torch.accelerator.Graph()
    except (AttributeError, RuntimeError) as error:
        logging.getLogger("devabs").info("torch.accelerator cannot capture graphs on %s: %s", name, error)
        return Streams
    return Graphs

"""The base of every backend that torch itself drives, through a device module or ``torch.accelerator``."""

import ctypes
import functools
import logging
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from devabs.backends.generic import GenericModule, has_cuda_spelling
from devabs.building import shared_library, torch_flags
from devabs.errors import DeviceError
from devabs.overrides import BackendInfo, BackendUnavailable, hookimpl


class TorchDeviceBackend:
    """Streams, events and guards for a torch accelerator. A subclass sets ``name`` to its torch device type."""

    name: str

    @functools.cached_property
    def device_type(self) -> str:
        """This is the name of torch's device type and module. Set it where that differs from ``name``."""
        return self.name

    @functools.cached_property
    def module(self) -> Any:
        """Return the device's own module if it is spelled like ``torch.cuda``, or else torch's generic API,
        so spelled.
        """
        own = getattr(torch, self.device_type)
        return own if has_cuda_spelling(own) else GenericModule(self.device_type)

    def _spelled(self, name: str) -> str:
        """Return the module's function, in a generated wrapper."""
        return (
            f"ops.plugin.module.{name}"
            if isinstance(self.module, GenericModule)
            else f"torch.{self.device_type}.{name}"
        )

    @functools.cached_property
    def torch_table(self) -> int | None:
        """Return what ``abi_table`` can return, if the device's streams and events are registered with c10 in C++."""
        try:
            path = shared_library(Path(__file__).with_name("torch_abi.cpp"), torch_flags("c10"), torch.__version__)
            make = ctypes.CDLL(str(path)).devabs_torch_table
        except OSError as error:
            logging.getLogger("devabs").warning("the C ABI will take the GIL for %s: %s", self.name, error)
            return None
        make.restype = ctypes.c_void_p
        return make(self.name.encode(), self.device_type.encode())

    @hookimpl
    def describe(self) -> BackendInfo:
        return BackendInfo(self.name, torch_device=self.device_type, contract=1)

    @hookimpl
    def device_count(self) -> int:
        if not hasattr(torch, self.device_type):
            raise BackendUnavailable(f"there is no torch.{self.device_type}; import the vendor's package first")
        if not getattr(torch, self.device_type).is_available():
            raise BackendUnavailable(
                f"torch {torch.__version__} finds no {self.device_type} device; "
                f"that takes the hardware, its driver and a build of torch for {self.device_type}"
            )
        is_accelerator = str(torch.accelerator.current_accelerator()) == self.device_type
        if not (is_accelerator or has_cuda_spelling(getattr(torch, self.device_type))):
            raise BackendUnavailable(
                f"torch.{self.device_type} has no streams, and torch.accelerator is another device"
            )
        return getattr(torch, self.device_type).device_count()

    @hookimpl
    def current_device(self) -> int:
        return self.module.current_device()

    @hookimpl
    def set_device(self, index: int) -> None:
        self.module.set_device(index)

    @hookimpl
    def native_types(self) -> tuple[type, type]:
        return (torch.Stream if isinstance(self.module, GenericModule) else self.module.Stream), self.module.Event

    @hookimpl
    def new_stream(self, index: int, priority: int) -> Any:
        return self.module.Stream(index, priority=priority)

    @hookimpl
    def current_stream(self, index: int) -> Any:
        return self.module.current_stream(index)

    @hookimpl
    def set_stream(self, stream: Any) -> None:
        self.module.set_stream(stream)

    @hookimpl
    def query_stream(self, stream: Any) -> bool:
        return stream.query()

    @hookimpl
    def synchronize_stream(self, stream: Any) -> None:
        stream.synchronize()

    @hookimpl
    def synchronize_device(self, index: int) -> None:
        self.module.synchronize(index)

    @hookimpl
    def native_handle(self, stream: Any) -> int:
        try:
            return stream.native_handle if (own := getattr(stream, f"{self.device_type}_stream", None)) is None else own
        except (AttributeError, RuntimeError) as error:
            raise DeviceError(
                f"torch has no handle for a {self.device_type} stream: {error} Implement native_handle."
            ) from error

    @hookimpl
    def new_event(self, enable_timing: bool) -> Any:
        return self.module.Event(enable_timing=enable_timing)

    @hookimpl
    def record_event(self, event: Any, stream: Any) -> None:
        if self.module.Event is torch.Event and (ours := _owner(event)) and ours.enable_timing:
            ours._twin = _twin(event) or torch.Event(enable_timing=True)
            ours._twin.record(stream)
        event.record(stream)

    @hookimpl
    def wait_event(self, stream: Any, event: Any) -> None:
        event.wait(stream)

    @hookimpl
    def query_event(self, event: Any) -> bool:
        return event.query()

    @hookimpl
    def synchronize_event(self, event: Any) -> None:
        event.synchronize()

    @hookimpl
    def elapsed_time(self, start: Any, end: Any) -> float:
        return (_twin(start) or start).elapsed_time(_twin(end) or _owner(end) or end)

    @hookimpl
    def record_stream(self, tensor: torch.Tensor, stream: Any) -> None:
        try:
            tensor.record_stream(stream)
        except NotImplementedError:
            _warn_of_waits(self.name)
            weakref.finalize(tensor.untyped_storage(), stream.synchronize).atexit = False

    @hookimpl
    def trim_memory(self) -> None:
        if hasattr(self.module, "empty_cache"):
            self.module.empty_cache()

    @hookimpl
    def codegen_device_guard(self, index: str) -> str:
        return f"{self._spelled('device')}({index})" if hasattr(self.module, "device") else f"ops.device_guard({index})"

    @hookimpl
    def codegen_current_stream(self, index: str) -> str:
        return f"{self._spelled('current_stream')}({index})"

    @hookimpl
    def codegen_set_stream(self, stream: str) -> str:
        return f"{self._spelled('set_stream')}({stream})"

    @hookimpl
    def codegen_new_event(self, enable_timing: str) -> str:
        return f"{self._spelled('Event')}(enable_timing={enable_timing})"

    @hookimpl
    def codegen_record_event(self, event: str, stream: str) -> str:
        return (
            f"ops.record_event({event}, {stream})" if self.module.Event is torch.Event else f"{event}.record({stream})"
        )

    @hookimpl
    def codegen_wait_event(self, stream: str, event: str) -> str:
        return f"{event}.wait({stream})"

    @hookimpl
    def codegen_record_stream(self, tensor: str, stream: str) -> str:
        is_generic = isinstance(self.module, GenericModule)
        return f"ops.record_stream({tensor}, {stream})" if is_generic else f"{tensor}.record_stream({stream})"


@functools.cache
def _warn_of_waits(name: str) -> None:
    text = "%s has no record_stream, so the host waits for a stream before it frees memory that the stream has used"
    logging.getLogger("devabs").warning(text, name)


def _owner(event: Any) -> Any:
    """A ``devabs.Event`` arrives as a proxy for its torch half, which torch takes as a receiver only."""
    return event.__self__ if type(event) is super else None  # type: ignore[attr-defined]


def _twin(event: Any) -> Any:
    """``torch.Event.elapsed_time`` takes no subclass, so a plain event is recorded beside such a one of ours."""
    return getattr(_owner(event), "_twin", None)


def capture_with(graph: Any, module: Any, fn: Callable[[], object], streams: Sequence[Any], **begin: Any) -> Any:
    """Record ``fn`` into a graph object with torch's ``capture_begin`` and ``capture_end``, and return it."""
    with module.stream(streams[0]):
        graph.capture_begin(**begin)
        try:
            fn()
        except BaseException as error:
            try:
                module.set_stream(streams[0])  # fn may have failed on a side stream.
                graph.capture_end()
            except RuntimeError as consequence:
                error.add_note(f"Ending the capture then raised: {consequence}")
            raise
        graph.capture_end()
    return graph


def pool_segments(module: Any, pool_id: tuple[int, int]) -> list[dict[str, Any]]:
    """Return the allocator's segments that belong to one private pool."""
    return [segment for segment in module.memory_snapshot() if tuple(segment["segment_pool_id"]) == tuple(pool_id)]

"""The CPU: each stream is a worker thread."""

from collections.abc import Callable

from devabs.backends.cpu.cpp import CpuCpp
from devabs.backends.cpu.threads import ThreadEvent, ThreadStream, local, streams
from devabs.overrides import BackendInfo, hookimpl


class CpuBackend(CpuCpp):
    def __init__(self) -> None:
        self._default = ThreadStream()

    @hookimpl
    def describe(self) -> BackendInfo:
        return BackendInfo("cpu", torch_device="cpu", contract=1)

    @hookimpl
    def device_count(self) -> int:
        return 1

    @hookimpl
    def new_stream(self) -> ThreadStream:
        return ThreadStream()

    @hookimpl
    def default_stream(self) -> ThreadStream:
        return self._default

    @hookimpl
    def current_stream(self) -> ThreadStream:
        return local.current or self._default

    @hookimpl
    def set_stream(self, stream: ThreadStream) -> None:
        local.current = stream

    @hookimpl
    def launch(self, stream: ThreadStream, fn: Callable[[], object]) -> None:
        stream.launch(fn)

    @hookimpl
    def new_event(self) -> ThreadEvent:
        return ThreadEvent()

    @hookimpl
    def record_event(self, event: ThreadEvent, stream: ThreadStream) -> None:
        event.mark = stream.mark()

    @hookimpl
    def wait_event(self, stream: ThreadStream, event: ThreadEvent) -> None:
        if event.mark is not None:
            stream.wait(event.mark)

    @hookimpl
    def query_event(self, event: ThreadEvent) -> bool:
        return event.query()

    @hookimpl
    def query_stream(self, stream: ThreadStream) -> bool:
        return ThreadEvent(stream.mark()).query()

    @hookimpl
    def synchronize_event(self, event: ThreadEvent) -> None:
        event.synchronize()

    @hookimpl
    def elapsed_time(self, start: ThreadEvent, end: ThreadEvent) -> float:
        return (end.time() - start.time()) * 1000

    @hookimpl
    def synchronize_device(self) -> None:
        events = [ThreadEvent(stream.mark()) for stream in streams()]
        for event in events:
            event.finish()
        for event in events:
            event.synchronize()

    @hookimpl
    def auto_streams(self) -> int:
        # Inductor's C++ kernels hold the GIL and already spread over the cores with OpenMP.
        return 1

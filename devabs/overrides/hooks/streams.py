"""The hooks for devices, streams and events."""

import contextlib
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from devabs.errors import DeviceError
from devabs.overrides.contract import BackendInfo, hookspec


class StreamHooks:
    name: str
    info: BackendInfo
    queues_on_host: bool  # Whether it has ``launch``.

    @staticmethod
    @hookspec
    def describe() -> BackendInfo:
        """Say what the backend is. It must not initialise a device."""
        raise NotImplementedError

    @hookspec
    def device_count(self) -> int:
        """Count the usable devices, or raise ``BackendUnavailable`` with the reason why there are none."""
        raise NotImplementedError

    @hookspec
    def new_stream(self, index: int, priority: int) -> Any:
        """Make a stream on a device. Two objects for one stream must compare and hash equal."""
        raise NotImplementedError

    @hookspec
    def current_stream(self, index: int) -> Any:
        """Return this thread's current stream on a device. A new thread starts on the default stream."""
        raise NotImplementedError

    @hookspec
    def set_stream(self, stream: Any) -> None:
        """Make a stream this thread's current one on its device. Other threads are not affected."""
        raise NotImplementedError

    @hookspec
    def new_event(self, index: int, enable_timing: bool) -> Any:
        """Make an event. Until it is recorded it counts as complete."""
        raise NotImplementedError

    @hookspec
    def record_event(self, event: Any, stream: Any) -> None:
        """Make the event stand for all work queued on the stream so far, in place of any earlier record."""
        raise NotImplementedError

    @hookspec
    def wait_event(self, stream: Any, event: Any) -> None:
        """Hold the stream's later work until the event's latest record completes. Later records do not count."""
        raise NotImplementedError

    @hookspec
    def synchronize_event(self, event: Any) -> None:
        """Block the host until the event is complete."""
        raise NotImplementedError

    @hookspec
    def synchronize_device(self, index: int) -> None:
        """Block the host until every stream of the device is idle."""
        raise NotImplementedError

    @hookspec
    def query_event(self, event: Any) -> bool:
        """Say, without blocking, whether the event is complete. The default blocks and answers True."""
        self.synchronize_event(event)
        return True

    @hookspec
    def synchronize_stream(self, stream: Any, index: int) -> None:
        """Block the host until the stream is idle. The default records an event and waits for it."""
        event = self.new_event(index, False)
        self.record_event(event, stream)
        self.synchronize_event(event)

    @hookspec
    def query_stream(self, stream: Any, index: int) -> bool:
        """Say whether the stream is idle. The default records an event, and gives that a millisecond to complete."""
        event = self.new_event(index, False)
        self.record_event(event, stream)
        if self.query_event(event):
            return True
        time.sleep(0.001)  # An idle queue takes a moment too.
        return self.query_event(event)

    @hookspec
    def current_device(self) -> int:
        """Return the index of this thread's current device. The default is for backends with one device."""
        return 0

    @hookspec
    def set_device(self, index: int) -> None:
        """Make a device this thread's current one. The default is for backends with one device."""

    @hookspec
    def device_guard(self, index: int) -> contextlib.AbstractContextManager[Any]:
        """Return a context that makes a device current, and restores the previous one however it is left."""
        return self._guard(index)

    @hookspec
    def default_stream(self, index: int) -> Any:
        """Return the stream that every thread starts on."""
        raise self._lacks("default_stream", "default stream (use current_stream)")

    @hookspec
    def elapsed_time(self, start: Any, end: Any) -> float:
        """Return the milliseconds between two complete timing events."""
        raise self._lacks("elapsed_time", "event timing (time on the host instead)")

    @hookspec
    def priority_range(self) -> tuple[int, int]:
        """Return the least and the most urgent priority. Requests outside them are clamped."""
        return (0, 0)

    @hookspec
    def native_handle(self, stream: Any) -> int:
        """Return the integer by which kernels name the stream, such as a ``cudaStream_t`` or a ``sycl::queue*``.

        The default is 0 where tensors are on the host. On a device, where 0 may mean another stream, it raises.
        """
        if self.info.torch_device != "cpu":
            raise self._lacks("native_handle", "handle for its streams")
        return 0

    @hookspec
    def native_types(self) -> tuple[type, type] | None:
        """Return torch's stream and event classes for this device, if the backend's own objects are of them."""
        return None

    @hookspec
    def record_stream(self, tensor: Any, stream: Any) -> None:
        """Once the tensor is freed, keep its memory from reuse until the stream has done what it holds by then."""

    @hookspec
    def side_stream(self, index: int) -> Any:
        """Make a stream for the compiler's own use, which no user can be handed. The default is ``new_stream``."""
        return self.new_stream(index, 0)

    @hookspec
    def auto_streams(self, replayed: bool) -> int:
        """Return how many streams ``streams="auto"`` may use, with or without replay. The default is 4."""
        return 4

    @hookspec
    def library_streams(self, index: int) -> int | None:
        """Return how many of a graph's streams may call a BLAS library, if each of those takes a workspace.

        ``streams="auto"`` keeps to that, and to half in training and where sizes vary. The default, None, is no limit.
        """
        return None

    @hookspec
    def launch(self, stream: Any, fn: Callable[[], object]) -> None:
        """Queue ``fn`` to run in stream order, with the stream and its device current.

        For backends whose kernels run on the host. An exception must be raised by the next host wait that depends on
        it. Without this hook, devabs makes the stream current and calls ``fn``, which is right when torch's operators
        queue their own work.

        ``fn`` may call any hook, also while other threads wait for it. On its own stream, a launch, a record or a wait
        happens at once. On another, it is queued as from any thread, and ``fn`` may wait for that.
        """
        raise NotImplementedError

    @hookspec
    def drain(self, stream: Any, index: int) -> None:
        """Finish the stream's launches, since host code is about to run as its next work.

        Only used with ``launch``. It orders nothing for other streams. The default is ``synchronize_stream``.
        """
        self.synchronize_stream(stream, index)

    @hookspec
    def observe(self, name: str, reads: Sequence[Any], writes: Sequence[Any], waits: bool) -> None:
        """Learn which tensors a launch has just touched on the current stream. For checking tools.

        ``waits`` says that the host has waited for the stream to read a result, as ``Tensor.item`` does.
        """

    @hookspec
    def occupy(self, stream: Any, seconds: float) -> None:
        """Keep the stream, which is the current one, busy for about so long, and return at once.

        Kernels that are queued behind it are timed without the host's gaps. The default does nothing.
        """

    @hookspec
    def abi_table(self) -> int | None:
        """Return the address of a native ``DevabsBackend`` table, as ``devabs/abi.h`` declares it, that is never freed.

        It must agree with the Python hooks. With None, the C ABI calls those, and takes the GIL.
        """
        return None

    @contextlib.contextmanager
    def _guard(self, index: int) -> Iterator[None]:
        previous = self.current_device()
        self.set_device(index)
        try:
            yield
        finally:
            self.set_device(previous)

    def _lacks(self, hook: str, what: str) -> DeviceError:
        return DeviceError(f"The {self.name!r} backend has no {what}: it does not implement the {hook} hook.")

"""The C++ codegen hooks: the text that stands for a runtime hook in a wrapper of ``wrapper="cpp"``.

Arguments are C++ expressions as strings, and so is the result. ``backend``, a ``devabs::Backend``, is in scope, and
so is ``guard``, the value of ``cpp_device_guard``. Each default calls the C ABI.
"""

from devabs.overrides.contract import hookspec


class CppHooks:
    @hookspec
    def cpp_preamble(self) -> str:
        """Return the includes that the backend's other C++ needs, which may be none. torch's headers can be included.

        A backend with ``launch`` must also write ``cpp_launch`` and ``cpp_drain``.
        """
        return ""

    @hookspec
    def cpp_device_guard(self, index: str) -> str:
        """Write an object that makes a device current until it is destroyed."""
        return f"devabs::DeviceGuard({index}, backend)"

    @hookspec
    def cpp_current_stream(self, index: str) -> str:
        """Write ``current_stream``."""
        return f"devabs::getCurrentStream({index}, backend)"

    @hookspec
    def cpp_side_stream(self, index: str, stream_id: str) -> str:
        """Write the stream that ``side_stream`` made, given its ``stream_id``."""
        return f"devabs::getStreamFromId({index}, {stream_id}, backend)"

    @hookspec
    def cpp_set_stream(self, stream: str) -> str:
        """Write ``set_stream``."""
        return f"devabs::setCurrentStream({stream})"

    @hookspec
    def cpp_native_handle(self, stream: str) -> str:
        """Write ``native_handle``, as a ``void*``."""
        return f"{stream}.native_handle()"

    @hookspec
    def cpp_new_event(self, index: str) -> str:
        """Write ``new_event``."""
        return "devabs::Event()"

    @hookspec
    def cpp_record_event(self, event: str, stream: str) -> str:
        """Write ``record_event``."""
        return f"{event}.record({stream})"

    @hookspec
    def cpp_wait_event(self, stream: str, event: str) -> str:
        """Write ``wait_event``."""
        return f"{event}.wait({stream})"

    @hookspec
    def cpp_record_stream(self, tensor: str, stream: str) -> str:
        """Write ``record_stream``. The default tells torch's allocator."""
        return f"frame.record_stream({tensor}, {stream}.id())"

    @hookspec
    def cpp_launch(self, stream: str, fn: str) -> str:
        """Write ``launch``. ``fn`` can be copied, and never throws."""
        return ""

    @hookspec
    def cpp_drain(self, stream: str) -> str:
        """Write ``drain``."""
        return ""

"""The codegen hooks: the text that stands for a runtime hook in a generated wrapper.

Arguments are Python expressions as strings, and so is the result. In a wrapper, ``ops`` and ``torch`` are in
scope. Each default calls the runtime hook, so a backend works before it writes any of these.
"""

from devabs.overrides.contract import hookspec


class CodegenHooks:
    @hookspec
    def codegen_imports(self) -> str:
        """Return the import lines that the backend's other generated text needs."""
        return ""

    @hookspec
    def codegen_device_guard(self, index: str) -> str:
        """Write ``device_guard``."""
        return f"ops.device_guard({index})"

    @hookspec
    def codegen_set_device(self, index: str) -> str:
        """Write ``set_device``."""
        return f"ops.set_device({index})"

    @hookspec
    def codegen_new_stream(self, index: str, priority: str) -> str:
        """Write ``new_stream``."""
        return f"ops.new_stream({index}, {priority})"

    @hookspec
    def codegen_current_stream(self, index: str) -> str:
        """Write ``current_stream``."""
        return f"ops.current_stream({index})"

    @hookspec
    def codegen_set_stream(self, stream: str) -> str:
        """Write ``set_stream``."""
        return f"ops.set_stream({stream})"

    @hookspec
    def codegen_native_handle(self, stream: str) -> str:
        """Write ``native_handle``."""
        return f"ops.native_handle({stream})"

    @hookspec
    def codegen_new_event(self, index: str, enable_timing: str) -> str:
        """Write ``new_event``."""
        return f"ops.new_event({index}, {enable_timing})"

    @hookspec
    def codegen_record_event(self, event: str, stream: str) -> str:
        """Write ``record_event``."""
        return f"ops.record_event({event}, {stream})"

    @hookspec
    def codegen_wait_event(self, stream: str, event: str) -> str:
        """Write ``wait_event``."""
        return f"ops.wait_event({stream}, {event})"

    @hookspec
    def codegen_query_event(self, event: str) -> str:
        """Write ``query_event``."""
        return f"ops.query_event({event})"

    @hookspec
    def codegen_query_stream(self, stream: str, index: str) -> str:
        """Write ``query_stream``."""
        return f"ops.query_stream({stream}, {index})"

    @hookspec
    def codegen_synchronize_event(self, event: str) -> str:
        """Write ``synchronize_event``."""
        return f"ops.synchronize_event({event})"

    @hookspec
    def codegen_synchronize_stream(self, stream: str, index: str) -> str:
        """Write ``synchronize_stream``."""
        return f"ops.synchronize_stream({stream}, {index})"

    @hookspec
    def codegen_synchronize_device(self, index: str) -> str:
        """Write ``synchronize_device``."""
        return f"ops.synchronize_device({index})"

    @hookspec
    def codegen_elapsed_time(self, start: str, end: str) -> str:
        """Write ``elapsed_time``."""
        return f"ops.elapsed_time({start}, {end})"

    @hookspec
    def codegen_record_stream(self, tensor: str, stream: str) -> str:
        """Write ``record_stream``."""
        return f"ops.record_stream({tensor}, {stream})"

    @hookspec
    def codegen_launch(self, stream: str, fn: str) -> str:
        """Write ``launch``."""
        return f"ops.launch({stream}, {fn})"

    @hookspec
    def codegen_drain(self, stream: str, index: str) -> str:
        """Write ``drain``."""
        return f"ops.drain({stream}, {index})"

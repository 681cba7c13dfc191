"""The CPU's text for a C++ wrapper. Its streams there are native threads, so that none needs the GIL."""

from devabs.overrides import hookimpl


class CpuCpp:
    @hookimpl
    def cpp_preamble(self) -> str:
        return "#include <devabs/backends/cpu/streams.hpp>"

    @hookimpl
    def cpp_device_guard(self) -> str:
        return "devabs::cpu::Device()"

    @hookimpl
    def cpp_current_stream(self) -> str:
        return "guard.stream()"  # Python's current stream never holds queued work.

    @hookimpl
    def cpp_side_stream(self) -> str:
        return "guard.stream()"

    @hookimpl
    def cpp_new_event(self) -> str:
        return "guard.event()"

    @hookimpl
    def cpp_record_event(self, event: str, stream: str) -> str:
        return f"{stream}->record({event})"

    @hookimpl
    def cpp_wait_event(self, stream: str, event: str) -> str:
        return f"{stream}->wait({event})"

    @hookimpl
    def cpp_launch(self, stream: str, fn: str) -> str:
        return f"{stream}->launch({fn})"

    @hookimpl
    def cpp_drain(self, stream: str) -> str:
        return f"guard.drain({stream})"

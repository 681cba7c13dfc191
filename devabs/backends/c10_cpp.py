"""Text for a C++ wrapper over c10's own guards, streams and events, which need none of a vendor's headers."""

from typing import Any

import torch

from devabs.overrides import hookimpl


class C10Cpp:
    """Mixed into a ``TorchDeviceBackend`` whose device is registered with c10 in C++."""

    device_type: Any

    @hookimpl
    def cpp_preamble(self) -> str:
        is_renamed = self.device_type == torch._C._get_privateuse1_backend_name()
        return (
            "#include <c10/core/DeviceGuard.h>\n#include <c10/core/Event.h>\n"
            f"constexpr auto kind = c10::DeviceType::{'PrivateUse1' if is_renamed else self.device_type.upper()};"
        )

    @hookimpl
    def cpp_device_guard(self, index: str) -> str:
        return f"c10::DeviceGuard(c10::Device(kind, {index}))"

    @hookimpl
    def cpp_current_stream(self, index: str) -> str:
        return f"c10::impl::getDeviceGuardImpl(kind)->getStream(c10::Device(kind, {index}))"

    @hookimpl
    def cpp_side_stream(self, index: str, stream_id: str) -> str:
        return f"c10::Stream::unpack3({stream_id}, {index}, kind)"

    @hookimpl
    def cpp_set_stream(self, stream: str) -> str:
        return f"c10::impl::getDeviceGuardImpl(kind)->exchangeStream({stream})"

    @hookimpl
    def cpp_new_event(self) -> str:
        return "c10::Event(kind)"

    @hookimpl
    def cpp_wait_event(self, stream: str, event: str) -> str:
        return f"{event}.block({stream})"

"""torch's generic API for accelerators, in the spelling of ``torch.cuda``."""

from typing import Any

import torch

from devabs.compat import versions

_NAMES = "Stream", "Event", "current_stream", "set_stream", "current_device", "set_device", "synchronize"


def has_cuda_spelling(module: object) -> bool:
    return all(hasattr(module, name) for name in _NAMES) and module.Stream is not torch.Stream  # type: ignore[attr-defined]


class GenericModule:
    Event = torch.Event

    def __init__(self, device_type: str) -> None:
        generic: Any = torch.accelerator
        if versions.SYNCHRONIZE_NEEDS_LAZY_INIT and device_type == torch._C._get_privateuse1_backend_name():
            vars(getattr(torch, device_type)).setdefault("_lazy_init", lambda: None)
            torch.empty(0, device=device_type)  # This calls that.
        self._type, self.device, self.synchronize = device_type, generic.device_index, generic.synchronize
        self.current_device, self.set_device = generic.current_device_index, generic.set_device_index
        self.current_stream, self.set_stream = generic.current_stream, generic.set_stream

    def Stream(self, index: int, priority: int) -> torch.Stream:
        return torch.Stream(torch.device(self._type, index), priority=priority)

    def stream(self, stream: torch.Stream) -> Any:
        """Return a context. The stream's own cannot be entered again, or by two threads."""
        return torch.Stream(stream.stream_id, stream.device_index, stream.device_type)  # type: ignore[call-overload]

"""Launches a tuned Triton kernel without the Python that Inductor puts before each launch, before torch 2.13."""

from collections.abc import Callable, Mapping
from typing import Any

from torch.autograd import profiler


def shortened(namespace: Mapping[str, Any]) -> dict[str, Any]:
    """Return a wrapper's globals, with stand-ins for such kernels."""
    return {name: _Kernel(value) if _is_slow(value) else value for name, value in namespace.items()}


def _is_slow(value: object) -> bool:
    return type(value).__name__ == "CachingAutotuner" and not hasattr(value, "_cached_launcher")


class _Kernel:
    def __init__(self, kernel: Any) -> None:
        self._kernel = kernel
        self._launcher: Callable[..., object] | None = None

    def run(self, *args: Any, stream: int, **kwargs: Any) -> None:
        if self._launcher and not profiler._is_profiler_enabled:
            self._launcher(*args, stream=stream, **kwargs)
            return
        kernel = self._kernel
        kernel.run(*args, stream=stream, **kwargs)
        # Inductor's own launcher takes only kernels that need no allocator and no hooks.
        if len(kernel.launchers) == 1 and getattr(kernel.launchers[0], "_is_static", False):
            self._launcher = None if kernel.dump_launch_params else kernel.launchers[0]

    def __getattr__(self, name: str) -> Any:
        return getattr(self._kernel, name)

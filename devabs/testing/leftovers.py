"""Finishes the work that a test has left on a backend's devices. Imports no torch."""

from collections.abc import Iterator

from devabs.overrides import DeviceOpOverrides

STUCK = 20  # After so many errors in a row, a device counts as lost.


def in_use(ops: DeviceOpOverrides) -> list[int]:
    """Asking about a real device can make a context on it, so of those only the current one counts."""
    return list(range(ops.device_count())) if ops.info.torch_device == "cpu" else [ops.current_device()]


def leftovers(ops: DeviceOpOverrides) -> Iterator[Exception]:
    """Wait for them, and yield each error that this raises."""
    for _ in range(STUCK):
        try:
            for index in in_use(ops):
                ops.synchronize_device(index)
            return
        except Exception as error:
            yield error

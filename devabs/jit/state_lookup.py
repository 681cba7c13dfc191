"""Finds the function that a graph runs for."""

import weakref

from devabs.execution.call import current_call
from devabs.execution.options import Options
from devabs.execution.state import FunctionState
from devabs.overrides import DeviceOpOverrides
from devabs.runtime.device import chosen_backend


def surviving(state: weakref.ref[FunctionState]) -> FunctionState:
    """A backward can outlive its compiled function. It then runs without replay."""
    return state() or FunctionState(Options(replay=False))


class StateLookup:
    """For the graphs that came from one Dynamo graph."""

    def __init__(self, options: Options | None) -> None:
        # torch.compile(backend="devabs") has no function of ours to own a state, so the graph does.
        self._own = FunctionState(options or Options())
        self._always_own = options is not None
        self._forward: tuple[weakref.ref[FunctionState], DeviceOpOverrides | None] = weakref.ref(self._own), None

    def __reduce__(self) -> tuple[type, tuple[Options | None]]:
        return StateLookup, (self._own.options if self._always_own else None,)

    def for_forward(self) -> tuple[FunctionState, DeviceOpOverrides | None]:
        """Return the state, and the backend that the caller has made current, if any."""
        state, chosen = (None if self._always_own else current_call.get().state) or self._own, chosen_backend.get()
        self._forward = weakref.ref(state), chosen
        return state, chosen

    def for_backward(self) -> tuple[FunctionState, DeviceOpOverrides | None]:
        """Return the same for the last forward, since a backward runs after its call, often on another thread."""
        state, chosen = self._forward
        return surviving(state), chosen

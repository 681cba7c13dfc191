"""All that lives as long as one call."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import Any

from devabs.compat.patches import holding


class Call:
    """Of a compiled or loaded function. The defaults are the class's, since the device is idle while this is made."""

    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    frame: int  # This is the id of the frame that holds it.
    speculates = False
    is_trial = False  # If so, it is a check beside eager, which runs each wrapper as it is and leaves no trace.
    graphs = 0  # It has reached so many, if it speculates.
    # This is a speculable graph that it has just replayed, with the arguments and the sizes.
    replayed: tuple[Any, list[Any], Any] | None = None
    launched: Any = None  # This is what the Speculator has launched for it.
    confirm: Any = None  # The native call has this take a launch's results, given the call, an entry and its arguments.
    learnt: Callable[[], None] | None = None  # This is what the Speculator has left for its end.
    # Set inside a fork-join that is being warmed or recorded, where nothing may replay by itself.
    is_enclosed = False
    sides: Mapping[Any, list[Any]] | None = None  # While it is recorded, these are the streams that each may fork to.

    def __init__(self, state: Any) -> None:
        self.state = state  # This is its function's.

    @property
    def is_at_first_graph(self) -> bool:
        """Say whether later calls could launch the graph that it has reached ahead of their guards."""
        return self.speculates and self.graphs == 1


_NO_CALL = Call(None)
current_call: ContextVar[Call] = ContextVar("devabs_call", default=_NO_CALL)


def enclosed(sides: Mapping[Any, list[Any]] | None = None) -> AbstractContextManager[None]:
    """Return a call of its own, since launches that are queued in here keep the context for each replay."""
    inner = Call(current_call.get().state)
    inner.is_enclosed, inner.sides = True, sides
    return holding(current_call, inner)

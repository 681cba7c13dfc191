"""Launches the graph that the last calls ran before Dynamo has checked its guards, so the two overlap.

The results are used only if the call then comes straight to that graph with those inputs. A wrong guess costs
device time and has no other effect: the graph writes only its own memory, draws no random numbers, holds no
check that data could trip, and is launched only while all that it reads is alive.
"""

from __future__ import annotations

import operator
import weakref
from contextvars import ContextVar
from dataclasses import dataclass, field
from types import CodeType
from typing import TYPE_CHECKING, Any

from devabs.frontend.frames import goes_straight_to_graph, stack_below
from devabs.frontend.tensors import layout_check, same_addresses

if TYPE_CHECKING:
    from devabs.execution.capture import Capture

_MAX_PATIENCE = 1024  # calls


@dataclass(slots=True, eq=False)
class Call:
    """One call of a compiled function."""

    frame: int  # the id of its frame, which holds this object
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    token: object = field(default_factory=object)  # stands for the call without holding its arguments
    graphs: int = 0  # how many it has reached
    launched: list[Any] | None = None  # the inputs that a guess copied in
    confirmed: bool = False

    def argument(self, key: int | str) -> Any:
        return self.kwargs.get(key) if isinstance(key, str) else self.args[key] if key < len(self.args) else None


current_call: ContextVar[Call | None] = ContextVar("devabs_call", default=None)


class _Guess:
    """Holds no tensor and no graph alive."""

    def __init__(self, capture: Capture, keys: list[int | str], call: Call, args: list[Any]) -> None:
        self.capture, self._keys = weakref.ref(capture), keys
        self._has_layout = layout_check([call.argument(key) for key in keys])
        self._weights = [weakref.ref(args[position]) for position in capture.pinned]
        self._addresses = [capture.addresses[position] for position in capture.pinned]
        self._positions = list(range(len(self._weights)))

    def launch(self, call: Call) -> None:
        capture, inputs = self.capture(), [call.argument(key) for key in self._keys]
        if capture is None or not self._has_layout(*inputs) or not all(tensor.data_ptr() for tensor in inputs):
            return
        weights = list(map(operator.call, self._weights))
        if type(None) in map(type, weights) or not same_addresses(weights, self._addresses, self._positions):
            return
        if capture.start_early(inputs, call.token):
            call.launched = inputs


class Speculation:
    """One session's guess. The session's lock guards it."""

    def __init__(self) -> None:
        self.guess: _Guess | None = None
        self.hits = self.misses = 0
        self._last: weakref.ref[Capture] | None = None
        self._streak = 0
        self._patience = 1
        self._straight: tuple[CodeType, ...] = ()

    def confirms(self, capture: Capture, args: list[Any]) -> bool:
        """Say whether this replay of a harmless graph is already under way, and learn from it for the next call."""
        call = current_call.get()
        if call is None or call.graphs != 1:
            return False
        stack = stack_below(call.frame)
        if stack != self._straight and not goes_straight_to_graph(stack):
            return False
        self._straight = stack
        staged = [args[position] for position in capture.staged]
        if call.launched is not None:
            call.confirmed = capture.lane.started == (id(capture), call.token) and all(
                map(operator.is_, staged, call.launched)
            )
            return call.confirmed
        self._streak = self._streak + 1 if self._last and self._last() is capture else 0
        self._last, self.guess = weakref.ref(capture), None
        keys: dict[int, Any] = {id(value): key for key, value in (*enumerate(call.args), *call.kwargs.items())}
        if self._streak >= self._patience and all(id(tensor) in keys for tensor in staged):
            self.guess = _Guess(capture, [keys[id(tensor)] for tensor in staged], call, args)
        return False

    def settle(self, call: Call) -> None:
        """Count a call that launched a guess. Each wrong one doubles the run of equal calls that the next needs."""
        if call.confirmed:
            self.hits += 1
            self._patience = max(1, self._patience - 1)
        else:
            self.misses += 1
            self.guess, self._streak, self._patience = None, 0, min(2 * self._patience, _MAX_PATIENCE)

"""Launches the graph that the last calls ran before Dynamo has checked its guards, so the two overlap.

The results are used only if the call then comes straight to that graph with those inputs. A wrong guess costs
device time and has no other effect: the graph writes only its own memory, draws no random numbers, holds no
check that data could trip, and is launched only while all that it reads is alive.
"""

from __future__ import annotations

import operator
import threading
import weakref
from contextvars import ContextVar
from types import FrameType, NoneType
from typing import TYPE_CHECKING, Any

from devabs.frontend.frames import Route, straight_route
from devabs.frontend.tensors import layout_check, same_addresses
from devabs.runtime.device import chosen_backend

if TYPE_CHECKING:
    from devabs.execution.capture import Capture

_MAX_PATIENCE = 1024  # calls


class Call:
    """One call of a compiled function."""

    graphs = 0  # how many it has reached
    replayed: tuple[Capture, list[Any]] | None = None  # a harmless graph that it has just replayed, and its arguments
    guess: Guess | None = None  # what was launched for it
    confirmed = False
    inputs: list[Any]  # those that the guess copied in

    def __init__(self, frame: int, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.frame = frame  # the id of its frame, which holds this object
        self.args, self.kwargs = args, kwargs

    def end(self) -> None:
        """Let go of the arguments. A copy of the context may hold this on, and no graph is then its first."""
        self.__dict__ = {"graphs": 1}


current_call: ContextVar[Call | None] = ContextVar("devabs_call", default=None)


class Guess:
    """Holds no tensor and no graph alive. ``launch`` and ``results`` are on every call's critical path."""

    def __init__(self, capture: Capture, route: Route, keys: list[int | str], args: list[Any], lock: Any) -> None:
        self._capture, self._route, self._keys, self._lock = weakref.ref(capture), route, keys, lock
        self._backend = chosen_backend.get()
        self._has_layout = layout_check([args[position] for position in capture.staged])
        self._weights = [weakref.ref(args[position]) for position in capture.pinned]
        self._addresses = [capture.addresses[position] for position in capture.pinned]
        self._positions = list(range(len(self._weights)))
        self._sizes = {position: value for position, value in enumerate(args) if isinstance(value, int | float)}
        self._weights_fit = layout_check([args[position] for position in capture.pinned]) if self._sizes else None

    def launch(self, call: Call) -> None:
        inputs = []
        for key in self._keys:
            try:
                inputs.append(call.args[key] if type(key) is int else call.kwargs[key])  # type: ignore[index]
            except LookupError:  # it is spelled differently
                return
        if chosen_backend.get() is not self._backend or not self._has_layout(*inputs):
            return
        for tensor in inputs:
            if not tensor.data_ptr():
                return
        with self._lock:
            capture, weights = self._capture(), list(map(operator.call, self._weights))
            if capture is None or NoneType in map(type, weights):
                return
            if same_addresses(weights, self._addresses, self._positions) and capture.start_early(inputs, call):
                call.guess, call.inputs = self, inputs

    def results(self, call: Call, args: list[Any]) -> list[Any] | None:
        """Return the results of the launch, if it was what the call's first graph is now asked for."""
        if not self._route.is_taken(call.frame):  # the route names the graph, and no stream has changed on it
            return None
        with self._lock:
            capture = self._capture()
            if capture is None or capture.lane.started is not call or not capture.fits(args):
                return None
            for position, tensor in zip(capture.staged, call.inputs):
                if args[position] is not tensor:
                    return None
            if self._weights_fit and not (
                all(args[position] == size for position, size in self._sizes.items())
                and self._weights_fit(*(args[position] for position in capture.pinned))
            ):
                return None
            call.confirmed = True
            return capture.finish_early(args)

    def abandon(self, call: Call) -> None:
        with self._lock:
            if (capture := self._capture()) and capture.lane.started is call:
                capture.lane.mark_done()


class Speculation:
    """One session's guess."""

    def __init__(self, lock: threading.RLock) -> None:
        self.guess: Guess | None = None
        self.hits = self.misses = 0
        self._lock = lock
        self._last: weakref.ref[Capture] | None = None
        self._streak = 0
        self._patience = 1

    def learn(self, call: Call, capture: Capture, args: list[Any], runner: FrameType) -> None:
        """Note that a call's first graph was a harmless replay."""
        with self._lock:
            self._streak = self._streak + 1 if self._last and self._last() is capture else 0
            self._last, self.guess = weakref.ref(capture), None
            if self._streak < self._patience:
                return
            keys: dict[int, Any] = {id(value): key for key, value in (*enumerate(call.args), *call.kwargs.items())}
            staged = [keys.get(id(args[position])) for position in capture.staged]
            if None not in staged and (route := straight_route(runner, call.frame)):
                self.guess = Guess(capture, route, staged, args, self._lock)  # type: ignore[arg-type]
            else:  # that is unlikely to change, and finding out costs time
                self._streak = -_MAX_PATIENCE

    def settle(self, call: Call) -> None:
        """Count a call that launched a guess. Each wrong one doubles the run of equal calls that the next needs."""
        if call.confirmed:
            self.hits += 1
            if self._patience > 1:
                self._patience -= 1
        elif call.guess:
            call.guess.abandon(call)
            self.misses += 1
            self.guess, self._streak, self._patience = None, 0, min(2 * self._patience, _MAX_PATIENCE)

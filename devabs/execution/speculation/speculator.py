"""Launches the graph that the last calls ran before Dynamo has checked its guards, so the two overlap.

The results are used only if the call then comes straight to that graph with those inputs. A wrong prediction costs
device time and has no other effect: the graph writes only its own memory, moves no generator, holds no check that
data could trip, and is launched only while all that it reads is alive.

A function calls ``begin`` and ``end``. In between, each graph calls ``confirm`` and, if it had to run, ``observe``.
"""

import functools
import operator
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from devabs.compat.tensors import device_tensors, is_plain, versions_of
from devabs.execution.call import Call
from devabs.execution.replay.buckets import REMEMBERED
from devabs.execution.replay.graph import Replay
from devabs.execution.speculation.call_stack import CallStack
from devabs.execution.speculation.joins import Joins
from devabs.execution.speculation.prediction import (
    Launched,
    Prediction,
    Shortcut,
    arguments_at,
    count_writes_at,
    places_in,
)

_MAX_PATIENCE = 1024  # A prediction never waits for more equal calls than these.
_NUMBERS = int, float, bool
_TENSORS = torch.Tensor, torch.nn.Parameter

SAVES = (
    "it saves tensors for a backward. For inference, call it under torch.no_grad(). To train, compile the whole step"
)
_HAS_EFFECTS = "its first graph is not one replay, or has a write or an operator that a wrong guess could not take back"
_FROM_ELSEWHERE = "its graph reads a tensor that changes and is not among the call's arguments. Pass it as one"
_AFTER_PYTHON = "some of the function runs in Python before its first graph. Compile the function that holds the graph"
_WRONG = "calls take turns between graphs, so that the guesses are wrong"


class Speculator:
    """Predicts which graph a compiled function will replay, and launches it before the guards run.

    It has a prediction for each set of sizes that has been through the guards, and so one at fixed sizes. A new size is
    not launched ahead, since only the guards know whether the kernels are right for it.
    """

    def __init__(self, lock: threading.RLock) -> None:
        self.hits = self.misses = 0
        self.obstacle: str | None = None  # This is the latest reason that a call could not be predicted.
        self._lock = lock
        self._predictions: dict[object, Prediction] = {}
        self._of_graph = weakref.WeakKeyDictionary[Replay, Prediction]()
        self._sizes_at: list[Any] = []  # Once sizes vary, these arguments of a call say which prediction is its own.
        self._is_predicting = self._has_observed = self._is_on_accelerator = False
        self._last: weakref.ref[Replay] | None = None
        self._streak = 0
        self._patience = 1

    def begin(
        self, call: Call, args: Sequence[Any], kwargs: Mapping[str, Any], backend: object, is_set_up: bool
    ) -> None:
        """Launch the prediction. One that waits for the user's streams needs the call's device to be current."""
        call.args, call.kwargs, call.speculates = args, kwargs, True
        if self._is_predicting:
            prediction = self._predictions.get(self._key(args, kwargs) if self._sizes_at else ())
            if prediction and (is_set_up or not prediction.joins):
                prediction.launch(call, backend)

    def _key(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> object:
        key = []
        for value in arguments_at(args, kwargs, self._sizes_at) or ():
            if type(value) in _TENSORS and not value.is_nested:
                key.append(value.shape or (value.item() if self._is_passed_by_value(value) else ()))
            elif type(value) in _NUMBERS:
                key.append(value)
        return tuple(key)

    def _is_passed_by_value(self, value: Any) -> bool:
        """A kernel on an accelerator takes the host's scalar tensor as it takes a number."""
        is_a_scalar = self._is_on_accelerator and is_plain(value) and value.is_cpu and not value.dim()
        return is_a_scalar and torch._C._has_storage(value)  # Inside vmap it has none.

    @staticmethod
    def confirm(call: Call, site: object, args: Any) -> Any:
        """Count a graph that the call has reached, and return its results if it is what was launched.

        ``site`` must call this itself, since a ``CallStack`` counts frames.
        """
        if not call.speculates:
            return None
        call.graphs += 1
        if not call.launched or call.graphs > 1 or (prediction := call.launched.prediction).site != id(site):
            return None
        if prediction.stack and not prediction.stack.is_taken(call.frame):  # It names the graph, and changes no stream.
            return None
        if (joins := prediction.joins) is None:
            return prediction.results(call, args)
        results = None if (taken := joins.arguments(args)) is None else prediction.results(call, taken)
        return None if results is None else tuple(map(results.__getitem__, joins.whole.results))

    @staticmethod
    def confirm_at_entry(call: Call, entry: object, args: list[Any]) -> list[Any] | None:
        """This is ``confirm`` for a call's first graph after a launch, without a trip through AOTAutograd's
        wrappers.
        """
        shortcut = (prediction := call.launched.prediction).entrance.shortcut
        if not shortcut or shortcut.entry is not entry or not shortcut.stack.is_taken(call.frame):
            return None
        if (results := prediction.results(call, args)) is not None:
            call.graphs = 1
            if shortcut.written:
                count_writes_at(shortcut.written, args)
        return results

    @staticmethod
    def observe_entry(
        call: Call,
        entry: object,
        args: list[Any],
        before: list[int],
        results: Any,
        stack: Callable[[], CallStack | None],
    ) -> None:
        """If those wrappers passed all straight through, and the results are new, later calls go round them.

        ``before`` has the arguments' versions.
        """
        launched: Launched = call.launched
        if not (launched.passed and (entrance := launched.prediction.entrance).may_shorten):
            return
        entrance.may_shorten = False
        if not (_same(args, launched.passed[0]) and _same(results, launched.passed[1])):
            return
        taken = {tensor.untyped_storage() for tensor in device_tensors(args)}
        are_new = all(
            type(t) is torch.Tensor and not t.requires_grad and t.untyped_storage() not in taken for t in results
        )
        if are_new and (found := stack()):
            written = [position for position, now in enumerate(versions_of(args)) if now != before[position]]
            entrance.shortcut = Shortcut(entry, found, written)

    def observe(
        self,
        call: Call,
        site: object,
        stack: Callable[[], CallStack | None] | None,
        joins: Callable[[], Joins] | None = None,
    ) -> None:
        """Learn from a graph that has run. ``stack`` is None if the call holds none of the user's code."""
        if call.graphs > 1 or call.launched:
            return
        if not call.replayed:
            self.obstacle = _HAS_EFFECTS
            return
        graph, args, sizes = call.replayed
        with self._lock:
            varies = not joins and (self._sizes_at or sizes or any(isinstance(value, int | float) for value in args))
            self._streak = self._streak + 1 if varies or (self._last and self._last() is graph) else 0
            self._last, self._is_predicting = weakref.ref(graph), False
            if self._streak < self._patience:
                if self._streak >= 0:
                    self.obstacle = _WRONG if self.misses or self._has_observed else None
                self._has_observed = True
                return
            prediction, copied = self._of_graph.get(graph) if varies else None, graph.first.copies.positions
            if not (prediction and prediction.serves(call, site, args)):
                places, found = places_in(call), stack() if stack else None
                keys = [places.get(id(args[position])) for position in copied]
                if None in keys or (stack and not found):  # That is unlikely to change, and finding out costs time.
                    self._streak, self.obstacle = (
                        -_MAX_PATIENCE,
                        _FROM_ELSEWHERE if found or not stack else _AFTER_PYTHON,
                    )
                    return
                prediction = Prediction(graph, site, found, keys, args, self._lock, joins() if joins else None)
                self._of_graph[graph] = prediction
            if not (varies and self._sizes_at and set(prediction.keys) <= set(self._sizes_at)):
                given = (*enumerate(call.args), *call.kwargs.items())
                self._is_on_accelerator = graph.pool.device[0].info.torch_device != "cpu"
                numbers = (key for key, value in given if type(value) in _NUMBERS or self._is_passed_by_value(value))
                self._sizes_at, self._predictions = [*prediction.keys, *numbers] if varies else [], {}
            inputs, self.obstacle = [args[position] for position in copied], _WRONG if self.misses else None
            key = self._key(call.args, call.kwargs)
            call.learnt = functools.partial(self._predict, prediction.at(args, sizes), inputs, key)

    def _predict(self, prediction: Prediction, inputs: list[Any], key: object) -> None:
        """This runs at the call's end, where the dispatch modes are the caller's again, as they will be at a launch."""
        if not prediction.expect(inputs):
            return
        with self._lock:
            if len(self._predictions) >= REMEMBERED:
                del self._predictions[next(iter(self._predictions))]
            self._predictions[key], self._is_predicting = prediction, True

    def end(self, call: Call) -> bool:
        """Say whether a launch was confirmed."""
        launched: Launched | None = call.launched
        learnt = call.learnt
        call.__dict__ = {"state": call.state}  # Queued launches may hold it on, in a copy of the context.
        if launched is None:
            if learnt:
                learnt()
            return False
        self.settle(launched.prediction, call, launched.confirmed)
        return launched.confirmed

    def settle(self, prediction: Prediction, call: Call, is_confirmed: bool) -> None:
        """Each launch that is not confirmed doubles the run of equal calls that the next needs."""
        if is_confirmed:
            self.hits += 1
            if self._patience > 1:
                self._patience -= 1
        else:
            prediction.abandon(call)
            self.misses += 1
            with self._lock:  # The call has gone elsewhere, or through other frames.
                self._is_predicting, self._streak, self._patience = False, 0, min(2 * self._patience, _MAX_PATIENCE)
                site = prediction.site
                self._predictions = {key: each for key, each in self._predictions.items() if each.site != site}
                self._of_graph.clear()


def _same(first: Any, second: list[Any]) -> bool:
    return isinstance(first, list | tuple) and len(first) == len(second) and all(map(operator.is_, first, second))

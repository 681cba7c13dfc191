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

from devabs.compat.tensors import count_writes, device_tensors, versions_of
from devabs.execution.call import Call
from devabs.execution.replay.graph import CapturedGraph
from devabs.execution.speculation.by_size import BySize
from devabs.execution.speculation.joins import Joins
from devabs.execution.speculation.prediction import Launched, Prediction, Shortcut, places_in
from devabs.execution.speculation.route import Route

_MAX_PATIENCE = 1024  # calls


class Speculator:
    """One function's."""

    def __init__(self, lock: threading.RLock) -> None:
        self.hits = self.misses = 0
        self._prediction: Prediction | BySize | None = None
        self._by_size: BySize | None = None
        self._lock = lock
        self._last: weakref.ref[CapturedGraph] | None = None
        self._streak = 0
        self._patience = 1

    def begin(
        self, call: Call, args: Sequence[Any], kwargs: Mapping[str, Any], backend: object, is_set_up: bool
    ) -> None:
        """Launch the prediction. Until the call has made its device current, only one that needs nothing of that."""
        call.args, call.kwargs, call.speculates = args, kwargs, True
        if (prediction := self._prediction) and (is_set_up or prediction.goes_first):
            prediction.launch(call, backend)

    @staticmethod
    def confirm(call: Call, site: object, args: Any) -> Any:
        """Count a graph that the call has reached, and return its results if it is what was launched.

        ``site`` must call this itself, since a route counts frames.
        """
        if not call.speculates:
            return None
        call.graphs += 1
        if not call.launched or call.graphs > 1 or (prediction := call.launched.prediction).site != id(site):
            return None
        if prediction.route and not prediction.route.is_taken(call.frame):  # it names the graph, and changes no stream
            return None
        if (joins := prediction.joins) is None:
            return prediction.results(call, args)
        results = None if (taken := joins.arguments(args)) is None else prediction.results(call, taken)
        return None if results is None else tuple(map(results.__getitem__, joins.whole.results))

    @staticmethod
    def confirm_at_entry(call: Call, entry: object, args: list[Any]) -> list[Any] | None:
        """``confirm`` for a call's first graph after a launch, without a trip through AOTAutograd's wrappers."""
        shortcut = (prediction := call.launched.prediction).entrance.shortcut
        if not shortcut or shortcut.entry is not entry or not shortcut.route.is_taken(call.frame):
            return None
        if (results := prediction.results(call, args)) is not None:
            call.graphs = 1
            if shortcut.written:
                count_writes(list(map(args.__getitem__, shortcut.written)))
        return results

    @staticmethod
    def observe_entry(
        call: Call, entry: object, args: list[Any], before: list[int], results: Any, route: Callable[[], Route | None]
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
        if are_new and (found := route()):
            written = [position for position, now in enumerate(versions_of(args)) if now != before[position]]
            entrance.shortcut = Shortcut(entry, found, written)

    def observe(
        self,
        call: Call,
        site: object,
        route: Callable[[], Route | None] | None,
        joins: Callable[[], Joins] | None = None,
    ) -> None:
        """Learn from a graph that has run. ``route`` is None if the call holds none of the user's code."""
        if not call.replayed or call.graphs > 1 or call.launched:
            return
        graph, args, sized = call.replayed
        with self._lock:
            by_size = self._by_size if not joins else None
            varies = by_size or (not joins and (sized or any(isinstance(value, int | float) for value in args)))
            self._streak = self._streak + 1 if varies or (self._last and self._last() is graph) else 0
            self._last, self._prediction = weakref.ref(graph), None
            if self._streak < self._patience:
                return
            prediction = by_size.of_graph.get(graph) if by_size else None
            if not (prediction and prediction.serves(call, site, args)):
                keys = places_in(call)
                copied, found = [keys.get(id(args[p])) for p in graph.copied], route() if route else None
                if None in copied or (route and not found):  # that is unlikely to change, and finding out costs time
                    self._streak = -_MAX_PATIENCE
                    return
                prediction = Prediction(graph, site, found, copied, args, self._lock, joins() if joins else None)
            if varies and not (by_size and set(prediction.keys) <= set(by_size.keys)):
                self._by_size = by_size = BySize(call, prediction.keys)
            if by_size:
                by_size.of_graph[graph] = prediction
            inputs, key = [args[position] for position in graph.copied], by_size and by_size.key_of(call)
            call.learnt = functools.partial(self._predict, prediction.at(args, sized), inputs, by_size, key)

    def _predict(self, prediction: Prediction, inputs: Any, by_size: BySize | None, key: object) -> None:
        """At the call's end, where the dispatch modes are the caller's again, as they will be at a launch."""
        if not prediction.expect(inputs):
            return
        with self._lock:
            if by_size:
                by_size.learn(key, prediction)
            self._prediction = by_size or prediction

    def end(self, call: Call) -> bool:
        """Say whether a launch was confirmed. Each that is not doubles the run of equal calls that the next needs."""
        launched: Launched | None = call.launched
        learnt = call.learnt
        call.__dict__ = {"state": call.state}  # queued launches may hold it on, in a copy of the context
        if launched is None:
            if learnt:
                learnt()
            return False
        if launched.confirmed:
            self.hits += 1
            if self._patience > 1:
                self._patience -= 1
        else:
            launched.prediction.abandon(call)
            self.misses += 1
            self._prediction, self._streak, self._patience = None, 0, min(2 * self._patience, _MAX_PATIENCE)
            if self._by_size:
                with self._lock:
                    self._by_size.forget(launched.prediction.site)
        return launched.confirmed


def _same(first: Any, second: list[Any]) -> bool:
    return isinstance(first, list | tuple) and len(first) == len(second) and all(map(operator.is_, first, second))

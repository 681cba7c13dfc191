"""The graph that the next call is expected to replay: its launch, and the checks that it was the right one."""

import copy
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from devabs.compat import settings
from devabs.compat.addresses import still_there
from devabs.compat.tensors import layout_check
from devabs.execution.call import Call
from devabs.execution.replay.graph import CapturedGraph
from devabs.execution.replay.lifeline import Lifeline
from devabs.execution.replay.pools import Pool
from devabs.execution.replay.sizes import key_of
from devabs.execution.speculation.joins import Joins
from devabs.execution.speculation.route import Route
from devabs.runtime.device import chosen_backend

_CONTAINERS = tuple, list, dict
_DEPTH, _WIDTH = 3, 256  # of the containers that are searched for a graph's inputs


class Shortcut(NamedTuple):
    """How the graph's entry is reached, above AOTAutograd's wrappers."""

    entry: object
    route: Route
    written: list[int]  # the arguments whose versions they count up


@dataclass
class Entrance:
    """What a graph's predictions have learnt, at any of its sizes."""

    may_shorten: bool
    shortcut: Shortcut | None = None


class Launched:
    """One speculative launch."""

    __slots__ = ("confirmed", "inputs", "others", "passed", "prediction")

    def __init__(self, prediction: "Prediction", inputs: list[Any], others: Sequence[Any]) -> None:
        self.prediction = prediction
        self.inputs = inputs  # those that it copied in
        self.others = others  # the user's streams that it waited for
        self.confirmed = False
        self.passed: tuple[list[Any], list[Any]] | None = None  # once confirmed, the graph's arguments and results


class Prediction:
    """Holds no tensor and no graph alive. ``launch`` and ``results`` are on every call's critical path."""

    _has_layout: Callable[..., bool]
    _sized: Any
    _values: tuple[Any, ...]
    _expected: list[object]
    _layouts: list[object] | None

    def __init__(
        self,
        graph: CapturedGraph,
        site: object,
        route: Route | None,
        keys: list[Any],
        args: list[Any],
        lock: Any,
        joins: Joins | None,
    ) -> None:
        """``site`` ran the graph on ``args``, and ``keys`` say which of the call's own it copied in."""
        self.site, self.route, self.joins = id(site), route, joins
        self.goes_first = graph.bound is not None and not joins  # it then needs nothing that a call sets up
        self._graph, self.keys, self._lock = weakref.ref(graph), keys, lock
        self._backend, self._settings = chosen_backend.get(), settings.current()
        static = [args[position] for position in graph.static]
        if not graph.lifeline.is_whole:
            graph.lifeline = Lifeline(static)
        self._ops, self._index = graph.pool.device
        self._lifeline, self._wait = graph.lifeline, None if self._ops.queues_on_host else _waiter(graph.pool)
        self._is_readable = still_there(static)
        self._numbers = [position for position, value in enumerate(args) if isinstance(value, int | float)]
        self._varying = [p for p in graph.static if graph.signature.symbolic and p in graph.signature.sized]
        self._weights_fit = layout_check([args[position] for position in self._varying])
        self.entrance = Entrance(may_shorten=not joins)

    def serves(self, call: Call, site: object, args: list[Any]) -> bool:
        """Whether it would be made the same again, for a later call that has replayed its graph."""
        graph = self._graph()
        if not graph or (self.site, self._backend, self._lifeline) != (id(site), chosen_backend.get(), graph.lifeline):
            return False
        found = arguments_at(call, self.keys)
        is_spelled_alike = found is not None and all(args[p] is tensor for p, tensor in zip(graph.copied, found))
        return is_spelled_alike and self._is_readable() and not self.joins

    def at(self, args: list[Any], sized: Any) -> "Prediction":
        """A copy for calls of this one's sizes, which can be launched once it has been told to ``expect`` them."""
        found, graph = copy.copy(self), self._graph()
        found._sized, found._values = sized, (sized.values,) if sized else ()
        found._expected = [key_of(args[position]) for position in self._numbers]
        found._layouts = [_layout(args[position]) for position in graph.copied] if graph else None
        return found

    def expect(self, inputs: list[Any]) -> bool:
        """Under the caller's autocast mode. False if the rest of the call has changed an input's layout."""
        self._has_layout = layout_check(inputs)
        return list(map(_layout, inputs)) == self._layouts

    def launch(self, call: Call, backend: object) -> None:
        """Launch it if the call's arguments fit. ``backend`` is the one that the call has chosen, or is about to."""
        inputs, addresses = [], []
        for key in self.keys:  # as ``arguments_at``, less two frames
            try:
                inputs.append(
                    call.args[key] if type(key) is int else call.kwargs[key] if type(key) is str else _at(call, key)
                )
            except LookupError:
                return
            if getattr(inputs[-1], "is_nested", True):
                return
        if backend is not self._backend or not self._has_layout(*inputs):
            return
        for tensor in inputs:
            addresses.append(tensor.data_ptr())
        if 0 in addresses or (others := self.joins.handles() if self.joins else ()) is None:
            return
        ops = self._ops
        with self._lock, (lifeline := self._lifeline).lock:
            # A graph that has followed its state elsewhere has another lifeline.
            if not ((graph := self._graph()) and graph.lifeline is lifeline and self._is_readable()):
                return
            pool = graph.pool
            if pool.leased and not pool.allows(graph):
                return
            if graph.bound and not ops.replay_is_wrapped:
                if (others and not self._wait_for(pool, others)) or not graph.bound(
                    pool.stream, addresses, *self._values
                ):
                    return
            elif not self._sized and self._wait_for(pool, others):
                self._launch_unbound(graph, inputs, pool.stream)
            else:
                return
            if ops.queues_on_host:  # the host must not run on beside it, since the call may come to free its inputs
                ops.drain(pool.stream, self._index)
            pool.speculating, lifeline.wait_for_launch = call, self._wait
            call.launched = Launched(self, inputs, others)

    def _wait_for(self, pool: Pool, others: Sequence[Any]) -> bool:
        """Queue the pool's stream behind the others, if it is current and nobody captures it."""
        ops, index = self._ops, self._index
        if ops.current_device() != index:
            return False
        stream = ops.current_stream(index)
        if (stream is not pool.stream and stream != pool.stream) or ops.is_capturing(stream):
            return False
        for other in others:
            ops.record_event(pool.joined, other)
            ops.wait_event(stream, pool.joined)
        return True

    def _launch_unbound(self, graph: CapturedGraph, inputs: list[torch.Tensor], stream: Any) -> None:
        if torch.is_grad_enabled():
            inputs = [tensor.detach() if tensor.requires_grad else tensor for tensor in inputs]
        if self._ops.queues_on_host:
            self._ops.launch(stream, lambda: graph.start_ahead(inputs, stream))
        else:
            graph.start_ahead(inputs, stream)

    def results(self, call: Call, args: list[Any]) -> list[Any] | None:
        """Return the results of the launch, if it was with these arguments. Its stream is still current."""
        launched: Launched = call.launched
        with self._lock:
            graph = self._graph()
            if graph is None or graph.pool.speculating is not call or not graph.fits(args):
                return None
            for position, tensor in zip(graph.copied, launched.inputs):
                if args[position] is not tensor:
                    return None
            if settings.current() != self._settings:
                return None
            if self._numbers and [_number(args[position]) for position in self._numbers] != self._expected:
                return None
            if self._varying and not self._weights_fit(*map(args.__getitem__, self._varying)):
                return None
            if graph.signature.draws and not graph.take_draws():
                return None
            launched.confirmed, self._lifeline.wait_for_launch = True, None
            graph.replays += 1
            try:
                results = graph.finish(args, self._sized)
            finally:
                graph.pool.mark_done()
                for other in launched.others:
                    self._ops.wait_event(other, graph.pool.done)
            if self.entrance.may_shorten:
                launched.passed = list(args), list(results)
            return results

    def abandon(self, call: Call) -> None:
        with self._lock:
            if (graph := self._graph()) and graph.pool.speculating is call:
                graph.pool.mark_done()


def _layout(tensor: torch.Tensor) -> object:
    return key_of(tensor), tensor.dtype, tensor.device


def _number(value: Any) -> object:
    """A float may come in a tensor on the host, which the graph took by value."""
    return key_of(value.item() if isinstance(value, torch.Tensor) else value)


def arguments_at(call: Call, keys: Sequence[Any]) -> list[Any] | None:
    """None if the call is spelled differently."""
    try:
        return [call.args[k] if type(k) is int else call.kwargs[k] if type(k) is str else _at(call, k) for k in keys]
    except LookupError:
        return None


def places_in(call: Call) -> dict[int, Any]:
    """By the id of each argument, its position or keyword. One inside a plain container has a path of those."""
    found: dict[int, Any] = {}
    level: list[Any] = [((key,), value) for key, value in (*enumerate(call.args), *call.kwargs.items())]
    for _ in range(_DEPTH):
        found = {id(value): path if len(path) > 1 else path[0] for path, value in level} | found
        containers = [(path, value) for path, value in level if type(value) in _CONTAINERS and len(value) <= _WIDTH]
        pairs = ((path, value.items() if type(value) is dict else enumerate(value)) for path, value in containers)
        level = [((*path, key), item) for path, items in pairs for key, item in items if type(key) in (int, str)]
    return found


def _at(call: Call, path: tuple[Any, ...]) -> Any:
    """It runs none of the user's code."""
    value = call.args[path[0]] if type(path[0]) is int else call.kwargs[path[0]]
    for key in path[1:]:
        if type(value) not in _CONTAINERS or (type(key) is str and type(value) is not dict):
            raise LookupError(key)
        value = value[key]
    return value


def _waiter(pool: Pool) -> Any:
    """What blocks until a speculative launch has finished, unless that would break the thread's own capture."""
    (ops, index), reference = pool.device, weakref.ref(pool)

    def wait() -> None:
        if (found := reference()) and not ops.is_capturing(ops.current_stream(index)):
            ops.synchronize_stream(found.stream, index)

    return wait

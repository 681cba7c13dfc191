"""The graph that the next call is expected to replay: its launch, and the checks that it was the right one."""

import copy
import functools
import itertools
import types
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from devabs.compat import settings
from devabs.compat.addresses import still_there
from devabs.compat.tensors import count_writes, layout_check
from devabs.execution.call import Call
from devabs.execution.replay.buckets import Sizes, key_of
from devabs.execution.replay.graph import Replay
from devabs.execution.replay.pools import Pool
from devabs.execution.replay.storage_guard import StorageGuard
from devabs.execution.speculation.call_stack import CallStack
from devabs.execution.speculation.joins import Joins
from devabs.runtime.device import chosen_backend

_DEPTH, _WIDTH, _MOST = 5, 256, 4096  # These bound the containers that are searched for a graph's inputs.
_NOT_DATA = torch.Tensor, torch.nn.Module, type, types.ModuleType, types.FunctionType
_NATIVE_GETTERS = types.GetSetDescriptorType, types.MemberDescriptorType
_ATTRIBUTES = None  # This step of a path goes from an object to its ``__dict__``.


class Shortcut(NamedTuple):
    """How the graph's entry is reached, above AOTAutograd's wrappers."""

    entry: object
    stack: CallStack
    written: list[int]  # These are the arguments whose versions they count up.


@dataclass
class Entrance:
    """What a graph's predictions have learnt, at any of its sizes."""

    may_shorten: bool
    shortcut: Shortcut | None = None


class Plan(list[Any]):
    """All that ``jit/steady.cpp`` needs to do as ``launch`` and ``results`` do. It goes with its graph."""


class Launched:
    """One speculative launch."""

    __slots__ = ("confirmed", "inputs", "others", "passed", "prediction")

    def __init__(self, prediction: "Prediction", inputs: list[Any], others: Sequence[Any]) -> None:
        self.prediction = prediction
        self.inputs = inputs  # These are those that it copied in.
        self.others = others  # These are the user's streams that it waited for.
        self.confirmed = False
        # Once it is confirmed, these are the graph's arguments and results.
        self.passed: tuple[list[Any], list[Any]] | None = None


class Prediction:
    """It holds no tensor and no graph alive. ``jit/steady.cpp`` has twins of ``launch`` and ``results``."""

    _has_layout: Callable[..., bool]
    _sizes: Sizes | None
    _values: Sequence[Any]
    _numbers: list[object]
    _shapes: list[object]
    _layouts: list[object]
    plan: Callable[[], "Plan | None"] = type(None)  # This is a weak reference, once there is one.

    def __init__(
        self,
        graph: Replay,
        site: object,
        stack: CallStack | None,
        keys: list[Any],
        args: list[Any],
        lock: Any,
        joins: Joins | None,
    ) -> None:
        """``site`` ran the graph on ``args``, and ``keys`` say which of the call's own its first stage copied in."""
        self.site, self.stack, self.joins, self.keys = id(site), stack, joins, keys
        self.entrance = Entrance(may_shorten=not joins)
        self.code = stack.whole if stack and keys else None  # A launch has checked the modes only if it has an input.
        self._graph, self._lock, self._copied = weakref.ref(graph), lock, graph.first.copies.positions
        self._ops, self._index = graph.pool.device
        self._backend = chosen_backend.get()
        self._settings = settings.current(), self._ops.settings_key()
        static = [args[position] for position in graph.static]
        if not graph.guard.is_whole:
            graph.guard = StorageGuard(static)
        self._guard, self._wait, self._is_readable = graph.guard, _waiter(graph.pool), still_there(static)
        self._numbers_at = [position for position, value in enumerate(args) if isinstance(value, int | float)]
        others = (p for p in (*graph.static, *graph.copied) if p not in self._copied)
        self._shapes_at = [p for p in others if graph.signature.symbolic and p in graph.signature.sized]

    def serves(self, call: Call, site: object, args: list[Any]) -> bool:
        """Say whether it would be made the same again, for a later call that has replayed its graph."""
        graph = self._graph()
        if not graph or (self.site, self._backend, self._guard) != (id(site), chosen_backend.get(), graph.guard):
            return False
        found = arguments_at(call.args, call.kwargs, self.keys)
        is_spelled_alike = found is not None and all(args[p] is tensor for p, tensor in zip(self._copied, found))
        return is_spelled_alike and self._is_readable() and not self.joins

    def at(self, args: list[Any], sizes: Sizes | None) -> "Prediction":
        """Return a copy for calls of this one's sizes. It can be launched once it has been told to ``expect`` them."""
        found = copy.copy(self)
        found._sizes, found._values = sizes, sizes.values if sizes else ()
        found._numbers = [key_of(args[position]) for position in self._numbers_at]
        found._shapes = [key_of(args[position]) for position in self._shapes_at]
        found._layouts = [_layout(args[position]) for position in self._copied]
        return found

    def expect(self, inputs: list[Any]) -> bool:
        """Call this under the caller's autocast mode. It is false if the rest of the call has changed a layout."""
        self._has_layout = layout_check(inputs)
        return list(map(_layout, inputs)) == self._layouts

    def launch(self, call: Call, backend: object) -> None:
        """Launch it if the call's arguments fit. ``backend`` is the one that the call has chosen, or is about to."""
        if (inputs := arguments_at(call.args, call.kwargs, self.keys)) is None:
            return
        for each in inputs:
            if getattr(each, "is_nested", True):
                return
        if backend is not self._backend or not self._has_layout(*inputs):
            return
        if (others := self.joins.handles() if self.joins else ()) is None:
            return
        with self._lock, (guard := self._guard).lock:
            # A graph that has followed its state elsewhere has another guard.
            if not ((graph := self._graph()) and graph.guard is guard and self._is_readable()):
                return
            pool = graph.pool
            if (pool.leased and not pool.allows(graph)) or (others and not self._wait_for(pool, others)):
                return
            if graph.begin(inputs, self._values, call):
                guard.wait_for_launch = self._wait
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

    def results(self, call: Call, args: list[Any]) -> list[Any] | None:
        """Return the results of the launch, if it was with these arguments. Its stream is still current."""
        launched: Launched = call.launched
        with self._lock:
            graph = self._graph()
            if graph is None or graph.pool.speculating is not call or not graph.fits(args):
                return None
            for position, tensor in zip(self._copied, launched.inputs):
                if args[position] is not tensor:
                    return None
            if (settings.current(), self._ops.settings_key()) != self._settings or not self.commit(graph, args):
                return None
            launched.confirmed, self._guard.wait_for_launch = True, None
            try:
                results = graph.finish(args, self._sizes)
            finally:
                for other in launched.others:
                    self._ops.wait_event(other, graph.pool.done)
            if self.entrance.may_shorten:
                launched.passed = list(args), list(results)
            return results

    def commit(self, graph: Replay, args: list[Any]) -> bool:
        """Say whether the launch had this call's numbers, sizes and random state. If so, move the generator on."""
        if self._numbers_at and [_number(args[position]) for position in self._numbers_at] != self._numbers:
            return False
        if self._shapes_at and [key_of(args[position]) for position in self._shapes_at] != self._shapes:
            return False
        return not graph.first.uses_rng or graph.first.bound.commit_rng()

    def planned(self, index: int | None) -> bool:
        """Make its ``plan`` if it can have one, for a function that is compiled for this device or for any."""
        graph, shortcut = self._graph(), self.entrance.shortcut
        if not (graph and shortcut and self.code) or index not in (None, self._index):
            return False
        if self.plan() is None:
            fields = {  # These have the names and the order of the struct's.
                "keys": self.keys,
                "backend": self._backend,
                "has_layout": self._has_layout,
                "lock": (self._lock.acquire, self._lock.release),
                "guard": self._guard,
                "guard_lock": (self._guard.lock.acquire, self._guard.lock.release),
                "graph": self._graph,
                "is_readable": self._is_readable,
                "pool": graph.pool,
                "launch": graph.first.bound.launch,
                "values": self._values,
                "wait": self._wait,
                "code": self.code,
                "entry": id(shortcut.entry),
                "copied": self._copied,
                "places": graph.places,
                "settings": self._settings[0],
                "settings_key": self._ops.settings_key,
                "key": self._settings[1],
                "has_more": bool(self._numbers_at or self._shapes_at or graph.first.uses_rng),
                "sizes": self._sizes,
                "written": functools.partial(count_writes_at, shortcut.written) if shortcut.written else None,
            }
            plan = graph.plans[self] = Plan(fields.values())
            self.plan = weakref.ref(plan)
        return True

    def abandon(self, call: Call) -> None:
        with self._lock:
            if (graph := self._graph()) and graph.pool.speculating is call:
                graph.pool.mark_done()


def _layout(tensor: torch.Tensor) -> object:
    return key_of(tensor), tensor.dtype, tensor.device


def _number(value: Any) -> object:
    """A float may come in a tensor on the host, which the graph took by value."""
    return key_of(value.item() if isinstance(value, torch.Tensor) else value)


def count_writes_at(positions: list[int], args: list[Any]) -> None:
    count_writes(list(map(args.__getitem__, positions)))


def arguments_at(args: Sequence[Any], kwargs: Mapping[str, Any], keys: Sequence[Any]) -> list[Any] | None:
    """Return None if the call is spelled differently."""
    try:
        return [args[k] if type(k) is int else kwargs[k] if type(k) is str else _at(args, kwargs, k) for k in keys]
    except LookupError:
        return None


def places_in(call: Call) -> dict[int, Any]:
    """Return each argument's position or keyword, by its id. One inside a container or an object has a path."""
    found: dict[int, Any] = {}
    level: list[Any] = [((key,), value) for key, value in (*enumerate(call.args), *call.kwargs.items())]
    for _ in range(_DEPTH):
        found = {id(value): path if len(path) > 1 else path[0] for path, value in level} | found
        inner = (((*path, key), item) for path, value in level for key, item in _parts(value))
        level = list(itertools.islice(inner, _MOST))
    return found


def _parts(value: Any) -> list[tuple[Any, Any]]:
    kind = type(value)
    if issubclass(kind, dict):
        items = list(dict.items(value)) if dict.__len__(value) <= _WIDTH else []
        return [(key, item) for key, item in items if type(key) in (int, str)]
    if kind is list or issubclass(kind, tuple):
        return list(enumerate(value if kind is list else tuple.__iter__(value))) if len(value) <= _WIDTH else []
    getter = next((vars(base)["__dict__"] for base in kind.__mro__ if "__dict__" in vars(base)), None)
    is_data = isinstance(getter, _NATIVE_GETTERS) and not issubclass(kind, _NOT_DATA)
    return [(_ATTRIBUTES, object.__getattribute__(value, "__dict__"))] if is_data else []


def _at(args: Sequence[Any], kwargs: Mapping[str, Any], path: tuple[Any, ...]) -> Any:
    """It runs none of the user's code."""
    value = args[path[0]] if type(path[0]) is int else kwargs[path[0]]
    try:
        for key in path[1:]:
            if key is _ATTRIBUTES:
                value = object.__getattribute__(value, "__dict__")
            elif issubclass(kind := type(value), dict):
                value = dict.get(value, key)
            else:
                value = (list if kind is list else tuple).__getitem__(value, key)  # type: ignore[arg-type]
    except (AttributeError, TypeError):
        raise LookupError(path) from None
    return value


def _waiter(pool: Pool) -> Any:
    """Return what blocks until a speculative launch has finished, unless that would break the thread's own capture."""
    (ops, index), reference = pool.device, weakref.ref(pool)

    def wait() -> None:
        if (found := reference()) and not ops.is_capturing(ops.current_stream(index)):
            ops.synchronize_stream(found.stream, index)

    return wait

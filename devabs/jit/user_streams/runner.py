"""Runs a function that places work on streams itself, planned for the streams and events of each call."""

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

from devabs.compat import settings
from devabs.compat.tensors import leaving_transforms
from devabs.errors import StreamRaceError, StreamRaceWarning
from devabs.execution.call import current_call
from devabs.execution.speculation.joins import Joins
from devabs.execution.speculation.speculator import Speculator
from devabs.execution.state import FunctionState
from devabs.execution.status import Status
from devabs.frontend.fx.segments import Segmented
from devabs.ir.trace import DeviceKey, Marker, Placed, Work
from devabs.jit.call_stack import direct_call_stack
from devabs.jit.segment import Segment
from devabs.jit.state_lookup import StateLookup
from devabs.jit.user_streams.fork_join import ForkJoin
from devabs.overrides import DeviceOpOverrides, get_backend, registry
from devabs.passes.user_streams import races
from devabs.passes.user_streams.fork_join import WholeCall, whole_call
from devabs.passes.user_streams.place import Binding, device_key
from devabs.pipeline.loader import load
from devabs.pipeline.user_streams import Request, plan_user_streams
from devabs.report.report import Shown
from devabs.runtime import device, streams
from devabs.runtime.accesses import observing

Run = Callable[[list[Any], list[Any], list[Any]], Any]


class StreamRunner:
    def __init__(self, segmented: Segmented, states: StateLookup) -> None:
        self._segmented, self._trace, self._states = segmented, segmented.trace, states
        position = {name: number for number, name in enumerate(self._trace.inputs)}
        self._streams = [position[name] for name in self._trace.streams]
        self._events = [position[name] for name in self._trace.events]
        self._devices: dict[object, list[tuple[DeviceOpOverrides, int]]] = {}
        self._has_run = False

    def __call__(self, *args: Any) -> Any:
        if (results := Speculator.confirm(call := current_call.get(), self, args)) is not None:
            return results
        state, chosen = self._states.for_forward()
        state.status.runs += 1
        caller = (chosen.name, chosen.current_device()) if chosen else None
        if caller not in self._devices:
            self._devices[caller] = [(get_backend(name), index) for name, index in self._devices_used(caller)]
        found = [(ops, index, ops.current_stream(index)) for ops, index in self._devices[caller]]
        found += [streams.locate(args[position]) for position in self._streams]
        distinct: dict[tuple[DeviceOpOverrides, int, Any], int] = {}
        events: dict[int, Any] = {id(args[position]): args[position] for position in self._events}
        # Equal streams order their work, so the plan depends on which are. Dynamo's graph and the kernels do not.
        pattern = (
            caller,
            tuple([distinct.setdefault(stream, len(distinct)) for stream in found]),
            tuple([list(events).index(id(args[position])) for position in self._events]),
            tuple(map(streams.is_timed, events.values())),
            settings.current(),
        )
        bound = state.bound.setdefault(self, {})
        run, event_devices, whole = bound.get(pattern) or self._bind(state, pattern, list(distinct))
        handles = [streams.event_handle(e, *on) if on else None for e, on in zip(events.values(), event_devices)]
        results = run(list(args), [stream[2] for stream in distinct], handles)
        self._has_run = True
        if whole:
            state.speculator.observe(call, self, direct_call_stack, functools.partial(Joins, whole, args, found[0][2]))
        return results

    def _devices_used(self, caller: DeviceKey | None) -> list[DeviceKey]:
        operands = [operand for item in self._trace.items if isinstance(item, Marker) for operand in item.operands]
        named = [device_key(name) for name in [*self._trace.streams.values(), *operands] if ":" in name]
        works = [item for item in self._trace.items if isinstance(item, Work)]
        kinds = dict.fromkeys(kind for work in works for kind in (work.device, *work.peers) if kind)
        implied = [_runs_on(kind, chosen, caller) for kind in kinds for chosen in (None, *named)]
        return list(dict.fromkeys(key for key in [*implied, *named] if key))

    def _bind(
        self, state: FunctionState, pattern: tuple[Any, ...], found: list[Any]
    ) -> tuple[Run, list[Any], WholeCall | None]:
        caller, stream_numbers, event_numbers, timed, _ = pattern
        ambient = [(ops.name, index) for ops, index in self._devices[caller]]
        binding = Binding(
            streams=dict(zip(self._trace.streams, stream_numbers[len(ambient) :])),
            events=dict(zip(self._trace.events, event_numbers)),
            ambient=dict(zip(ambient, stream_numbers)),
            devices=tuple((ops.name, index) for ops, index, _ in found),
            runs_on=lambda kind, chosen: _runs_on(kind, chosen, caller),
        )
        backends = {ops.name: ops for ops, _, _ in found}
        timed_events = {number for number, is_timed in enumerate(timed) if is_timed}
        request = Request(binding, backends, timed_events, bool(state.options.replay), self._is_detachable)
        placed, source = plan_user_streams(self._trace, request)
        self._report_races(placed, binding, state.status)
        for reason in self._segmented.eager_reasons:
            state.status.fall_back("eager op", reason)
        if state.options.wrapper == "cpp":
            state.status.fall_back(
                "python wrapper", "the function's own stream operations lie between its C++ wrappers"
            )
        event_devices: list[Any] = [None] * placed.events
        for op in placed.all_ops():
            if op.stream is not None and op.event is not None and op.event < placed.events:
                on = found[op.stream][:2]
                streams.check_one_backend(event_devices[op.event] or on, on)
                event_devices[op.event] = on

        scope = {**self._segmented.functions, **_HELPERS, "backends": backends}
        whole = whole_call(placed)
        if whole and not all(self._is_speculable(op.work) for op in placed.ops[0].ops if op.work):
            whole = None
        made = {
            f"fork_join{position}": ForkJoin(placed, position, scope, state, self._written(), whole is not None)
            for position, op in enumerate(placed.ops)
            if op.operation == "fork_join"
        }
        in_use = {op.stream for op in placed.all_ops() if op.work and op.stream is not None}
        sources = [source, *(fork_join.source for fork_join in made.values())]
        state.shown[id(self), pattern] = functools.partial(Shown, "\n".join(sources), user_streams=len(in_use))
        call = load(source, scope, **made)
        in_transform = any(op.work and op.work.label.endswith("_nesting") for op in placed.ops)
        result = leaving_transforms(call) if in_transform else call, event_devices, whole
        if self._has_run:
            state.bound[self][pattern] = result
        return result

    def _is_speculable(self, work: Work) -> bool:
        if isinstance(fn := self._segmented.functions[work.name], Segment):
            return not (fn.written or fn.why_eager) and all(runner.is_speculable for runner in fn.runners)
        return work.only_views

    def _written(self) -> dict[str, frozenset[int]]:
        return {name: fn.written for name, fn in self._segmented.functions.items() if isinstance(fn, Segment)}

    def _is_detachable(self, work: Work, captured: bool) -> bool:
        """What a segment launches is known once it has run, so the first call runs each by itself, in order."""
        fn = self._segmented.functions[work.name]
        return self._has_run and (fn.can_be_detached(captured) if isinstance(fn, Segment) else work.is_plain)

    def _report_races(self, placed: Placed, binding: Binding, status: Status) -> None:
        names = dict.fromkeys(placed.ambient.values(), "the current stream")
        names = {n: self._segmented.stream_names[name] for name, n in binding.streams.items()} | names
        policy = status.options.on_race
        for race in placed.races:
            message = races.describe(race, names)
            is_new = message not in status.races
            status.races[message] = None
            if status.explaining:
                continue
            if policy == "raise" or (policy == "auto" and not race.reads_fresh_result):
                raise StreamRaceError(f'{message} Or pass on_race="repair" to run the two in source order.')
            if is_new:
                warnings.warn(f"{message} devabs has added that wait.", StreamRaceWarning, stacklevel=2)


def _runs_on(kind: tuple[str, int | None], chosen: DeviceKey | None, caller: DeviceKey | None) -> DeviceKey | None:
    """Return the device for tensors of a torch device: the current one if they can be its, else torch's own."""
    current = chosen or caller
    if current and get_backend(current[0]).info.torch_device == kind[0]:
        return current[0], current[1] if kind[1] is None else kind[1]
    ops = registry.backend_of(kind[0])
    return (ops.name, kind[1] or 0) if ops else None


def _enter(ops: DeviceOpOverrides, index: int, handle: Any) -> None:
    if handle is None:
        device.enter_device(ops, index)
    else:
        streams.wrap_stream(ops, index, handle).__enter__()


def _ask_event(method: str, event: Any, *others: Sequence[Any]) -> Any:
    """Call the library's method. An override of it has been traced already."""
    owner = next(cls for cls in type(event).__mro__ if cls is streams.Event or cls.__module__.startswith("torch"))
    return getattr(owner, method)(event, *others)


_HELPERS = {
    "choosing": device.choosing,
    "enter": _enter,
    "ask_event": _ask_event,
    "observing": observing,
    "set_device": device.set_device,
}

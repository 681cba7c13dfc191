"""What runs in place of one of Inductor's wrappers."""

import functools
import sys
from collections.abc import Sequence
from typing import Any

import torch

from devabs.execution.backward import as_forward
from devabs.execution.binding import Graph, Run, bind
from devabs.execution.loans import Saved, loan_among
from devabs.execution.report import Shown
from devabs.execution.session import Home, Session
from devabs.execution.speculation import current_call
from devabs.frontend import declarations, index_checks
from devabs.frontend.expressions import Unreadable
from devabs.frontend.inductor import Lowered
from devabs.frontend.own_kernels import input_layouts
from devabs.frontend.tensors import ALIGNMENT
from devabs.graph.overlap import delay_waits
from devabs.overrides import DeviceOpOverrides
from devabs.runtime.device import backend_running


class GraphRunner:
    def __init__(self, lowered: Lowered, home: Home) -> None:
        self.lowered, self._home = lowered, home
        self.saved = Saved()
        self._graph: Graph | None = None
        self._declared: object = None

    def __call__(self, args: list[Any]) -> Sequence[Any]:
        call = current_call.get()
        if call:
            call.graphs += 1
            if call.guess and call.graphs == 1 and (guessed := call.guess.results(call, args)) is not None:
                return guessed
        if self.lowered.is_backward:
            _loan = loan_among(args)  # held to the end, though its tensor may go sooner
            with as_forward(self._home.for_backward()) as (session, chosen):
                return self._run(args, session, chosen)
        session, chosen = self._home.for_forward()
        if self.saved.count:
            return self.saved.lending(lambda: self._run(args, session, chosen))
        results = self._run(args, session, chosen)
        if call and call.replayed and call.graphs == 1 and not call.guess:
            session.speculation.learn(call, *call.replayed, sys._getframe())
        return results

    def _run(self, args: list[Any], session: Session, chosen: DeviceOpOverrides | None) -> Sequence[Any]:
        session.runs += 1
        # A backend that shares its torch device with others is told apart by the thread's current device.
        key = chosen and (chosen, chosen.current_device())
        bound = session.bound.get(self)
        run = bound and bound.get(key)
        if not run:
            run = session.bound.setdefault(self, {}).setdefault(key, self._bind(session, chosen, args))
        return run(args, session)

    @property
    def is_capturable(self) -> bool:
        """Whether one graph can hold all of it. Known once it has run."""
        launches = self._graph.program.launches if self._graph else None
        return launches is not None and not any(launch.uncapturable or launch.random for launch in launches)

    @property
    def is_harmless(self) -> bool:
        """Whether it has no effect but its results, whatever its inputs hold. Known once it has run."""
        return self._graph is not None and self._graph.program.is_harmless() and not self._graph.returns_flag

    def read(self, args: list[Any]) -> Graph:
        if self._graph is None or self._declared != declarations.current():
            lowered, self._declared = self.lowered, declarations.current()
            reading = lowered.read(args)
            aligned = frozenset(
                name
                for position, (name, value) in enumerate(zip(reading.program.inputs, args))
                if isinstance(value, torch.Tensor) and value.device.type != "cpu" and value.layout == torch.strided
                if position in lowered.realigned or name in reading.realigned or not value.data_ptr() % ALIGNMENT
            )
            program, returns_flag = index_checks.without_check(delay_waits(reading.program))
            namespace = {**(lowered.namespace or {}), **self._bodies(reading.calls)}
            layouts = input_layouts(program, args)
            self._graph = Graph(
                *(lowered.source, program, namespace, lowered.device(args), aligned, layouts, returns_flag),
                *(self.saved, lowered.persistent, lowered.is_backward),
            )
        return self._graph

    def _bodies(self, names: frozenset[str]) -> dict[str, "GraphRunner"]:
        return {name: GraphRunner(self.lowered.body(name), self._home) for name in names}

    def _bind(self, session: Session, chosen: DeviceOpOverrides | None, args: list[Any]) -> Run:
        session.graphs.add(self)
        try:
            graph = self.read(args)
        except Unreadable as reason:
            return self._stock(session, f"Inductor's own wrapper runs, because {reason}")
        kind = graph.device.type
        if ops := backend_running(kind, chosen):
            return bind(graph, session, ops)
        return self._stock(session, f"Inductor's own wrapper runs, because no backend drives {kind} devices")

    def _stock(self, session: Session, reason: str) -> Run:
        session.fall_back("one stream", reason)
        if session.options.wrapper == "cpp":
            session.fall_back("python wrapper", reason)
        if session.options.replay:
            session.fall_back("no replay", reason)
        session.shown[id(self)] = functools.partial(Shown, self.lowered.source)
        stock, self._graph = self.lowered.stock, None
        return lambda args, session: stock(args)

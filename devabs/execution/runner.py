"""What runs in place of one of Inductor's wrappers."""

import functools
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from devabs.execution.backward import as_forward
from devabs.execution.job import enclosing
from devabs.execution.loans import Saved, loan_among
from devabs.execution.program_job import ProgramJob, Wrapper
from devabs.execution.replay import Replayer
from devabs.execution.report import Shown
from devabs.execution.session import Home, Session
from devabs.execution.speculation import current_call
from devabs.frontend import declarations, index_checks
from devabs.frontend.expressions import Unreadable
from devabs.frontend.inductor import Lowered
from devabs.frontend.tensors import ALIGNMENT
from devabs.graph.dependences import has_branches
from devabs.graph.overlap import delay_waits
from devabs.graph.pieces import Piece, split
from devabs.graph.program import Program
from devabs.overrides import DeviceOpOverrides
from devabs.runtime.device import backend_running

Run = Callable[[list[Any], Session], Sequence[Any]]


@dataclass(frozen=True)
class _Read:
    program: Program
    device: torch.device
    aligned: frozenset[str]
    declared: object
    returns_flag: bool  # its last result says whether its indices were in range


class GraphRunner:
    def __init__(self, lowered: Lowered, home: Home) -> None:
        self.lowered, self._home = lowered, home
        self.saved = Saved()
        self._read: _Read | None = None
        self._wrappers: dict[tuple[Any, ...], Wrapper] = {}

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

    @functools.cached_property
    def _namespace(self) -> dict[str, Any]:
        bodies = {name: GraphRunner(body, self._home) for name, body in self.lowered.bodies().items()}
        return {**(self.lowered.namespace or {}), **bodies}

    @property
    def is_capturable(self) -> bool:
        """Whether one graph can hold all of it. Known once it has run."""
        launches = self._read.program.launches if self._read else None
        return launches is not None and not any(launch.uncapturable or launch.random for launch in launches)

    def _reading(self, args: list[Any]) -> _Read:
        if self._read is None or self._read.declared != declarations.current():
            reading, device = self.lowered.read(args), self.lowered.device(args)
            aligned = {
                name
                for position, (name, value) in enumerate(zip(reading.program.inputs, args))
                if isinstance(value, torch.Tensor) and value.device.type != "cpu" and value.layout == torch.strided
                if position in self.lowered.realigned or name in reading.realigned or not value.data_ptr() % ALIGNMENT
            }
            program, returns_flag = index_checks.without_check(delay_waits(reading.program))
            self._read = _Read(program, device, frozenset(aligned), declarations.current(), returns_flag)
            self._wrappers = {}
        return self._read

    def _bind(self, session: Session, chosen: DeviceOpOverrides | None, args: list[Any]) -> Run:
        session.graphs.add(self)
        try:
            read = self._reading(args)
        except Unreadable as reason:
            return self._stock(session, f"Inductor's own wrapper runs, because {reason}")
        kind = read.device.type
        ops = backend_running(kind, chosen)
        if ops is None:
            return self._stock(session, f"Inductor's own wrapper runs, because no backend drives {kind} devices")
        index = ops.current_device() if read.device.index is None else read.device.index
        replayed = self._can_replay(session, ops, read.program)
        pieces = split(read.program) if replayed else [Piece(read.program, False)]
        runs = [self._bind_piece(session, ops, index, read, piece, number) for number, piece in enumerate(pieces)]
        run = runs[0] if len(runs) == 1 else _in_turn(read.program, pieces, runs)
        return _checked(run, len(read.program.results)) if read.returns_flag else run

    def _stock(self, session: Session, reason: str) -> Run:
        session.fall_back("one stream", reason)
        if session.options.replay:
            session.fall_back("no replay", reason)
        session.shown[id(self)] = Shown(self.lowered.source)
        stock, self._read = self.lowered.stock, None
        return lambda args, session: stock(args)

    def _can_replay(self, session: Session, ops: DeviceOpOverrides, program: Program) -> bool:
        if not session.options.replay or not program.launches:
            return False
        if "capture" not in ops.capabilities:
            session.fall_back("no replay", f"the {ops.name} backend cannot capture graphs")
            return False
        for reason in dict.fromkeys(launch.uncapturable for launch in program.launches):
            if reason:
                session.fall_back("no replay", f"{reason}, so it is left out of the captured graphs")
        return True

    def _bind_piece(
        self, session: Session, ops: DeviceOpOverrides, index: int, read: _Read, piece: Piece, number: int
    ) -> Run:
        program, options = piece.program, session.options
        limits = [options.stream_limit(ops, False), options.stream_limit(ops, True)]
        if piece.capturable and "multi_stream_capture" not in ops.capabilities:
            why, limits[1] = f"the {ops.name} backend captures one stream only", 1
        else:
            when = "" if piece.capturable or ops.queues_on_host else " without replay"
            why = f"more streams do not pay on {ops.name}{when}; pass a number as streams= to use them anyway"
        if limits[piece.capturable] == 1 and options.streams != 1 and has_branches(program):
            session.fall_back("one stream", why)

        is_whole = program is read.program
        wrapper = functools.partial(_wrapper, self._wrappers, (ops, is_whole, number), program, self._namespace)
        persistent = {read.program.inputs[position] for position in self.lowered.persistent}
        job = ProgramJob(
            program,
            wrapper,
            ops,
            index,
            (limits[0], limits[1]),
            aligned=[position for position, name in enumerate(program.inputs) if name in read.aligned],
            persistent=frozenset(position for position, name in enumerate(program.inputs) if name in persistent),
            is_whole=is_whole,
            flagged=is_whole and read.returns_flag,
            # Where launches are queued, each replay runs the operators again, and they allocate anew.
            lendable=functools.partial(self.saved.lendable, read.program, program, ops.queues_on_host),
            gradients=self.lowered.is_backward,
        )
        if program.launches or is_whole:
            session.shown[id(self), number] = (job.captured if piece.capturable else job.direct).shown
        return _replayed(job, ops, index) if piece.capturable else lambda args, session: job.run(args)


def _wrapper(
    cache: dict[Any, Wrapper], key: tuple[Any, ...], program: Program, namespace: Any, limit: int, captured: bool
) -> Wrapper:
    ops = key[0]
    if (full := (*key, ops.generation, limit, captured)) not in cache:
        cache[full] = Wrapper(program, namespace, ops, limit, captured)
    return cache[full]


def _replayed(job: ProgramJob, ops: DeviceOpOverrides, index: int) -> Run:
    replayer = Replayer(ops, index)

    def run(args: list[Any], session: Session) -> Sequence[Any]:
        scope = enclosing.get()
        if scope is None:
            return replayer(job, job, args, session)
        if scope.sides is None:
            return job.warm(args)
        if ops.queues_on_host:  # the enclosing graph holds this whole call as one launch, which is running now
            return job.run(args)
        stream = ops.current_stream(index)
        return job.record(args, [stream, *scope.sides[stream]])

    return run


def _checked(unchecked: Run, count: int) -> Run:
    def run(args: list[Any], session: Session) -> Sequence[Any]:
        results = unchecked(args, session)
        if len(results) == count:  # a replay has asserted it already, in the graph's own memory
            index_checks.check(results[-1])
            return results[:-1]
        return results

    return run


def _in_turn(whole: Program, pieces: list[Piece], runs: list[Run]) -> Run:
    """Run pieces one after another, holding each variable no longer than it is needed."""
    last_use = {name: number for number, piece in enumerate(pieces) for name in piece.program.inputs}

    def run(args: list[Any], session: Session) -> Sequence[Any]:
        values = dict(zip(whole.inputs, args))
        args.clear()
        for number, (piece, run_piece) in enumerate(zip(pieces, runs)):
            taken = [values.pop(name) if last_use[name] == number else values[name] for name in piece.program.inputs]
            results = run_piece(taken, session)
            values.update(zip(piece.program.results, results))
        return results

    return run

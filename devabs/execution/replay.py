"""Runs a job by capture and replay: warm it on the first call, capture it when the sizes recur."""

import threading
from collections import OrderedDict
from typing import Any

import torch

from devabs.errors import UsageError
from devabs.execution.budget import budget
from devabs.execution.capture import Capture
from devabs.execution.job import Job, Plain
from devabs.execution.loans import MAX_LENDERS, current_loan
from devabs.execution.outputs import NotReplayable, why_not_rebuilt
from devabs.execution.placement import MAX_CAPTURES, Placement, overlaps_a_written
from devabs.execution.report import Kind
from devabs.execution.session import Session
from devabs.execution.speculation import Call, current_call
from devabs.overrides import DeviceOpOverrides
from devabs.runtime.tasks import Tasks

MAX_SHAPES = 1024
_FULL = "captured graphs hold all the memory that devabs.set_replay_limit allows"
_MAX_REFUSALS = 3  # some causes pass: memory was short, or an input had not yet been made by a replay


def _key_of(value: Any) -> object:
    if isinstance(value, torch.Tensor):
        return value.shape, value.stride()
    return value.hex() if isinstance(value, float) else value  # 0.0 equals -0.0, and NaN nothing


def _may_be_guessed(job: Job) -> Call | None:
    """The call under way, if later ones could launch this job ahead of their guards."""
    return call if job.harmless and (call := current_call.get()) and call.graphs == 1 else None


class _Shape:
    def __init__(self, job: Job) -> None:
        self.captures: list[Capture] = []  # the latest first
        self.placement = Placement(job)
        self.warmed: set[int] = set()  # libraries set themselves up per thread, which a capture forbids
        self.refusals = 0
        self.refusal = ""


class Replayer:
    """Serves one job in one session. Both are passed in, since they hold the replayer."""

    def __init__(self, ops: DeviceOpOverrides, index: int, refusal: Kind = "no replay") -> None:
        self._ops, self._index, self._refusal = ops, index, refusal
        self._shapes: OrderedDict[object, _Shape] = OrderedDict()

    def __call__(self, job: Job, plain: Plain, args: list[Any], session: Session) -> list[Any]:
        ops = self._ops
        if ops.current_device() != self._index:
            with ops.device_guard(self._index):
                return self(job, plain, args, session)
        stream = ops.current_stream(self._index)
        if ops.is_capturing(stream):
            session.fall_back("one stream", "the call is being recorded into the caller's own graph")
            return plain.warm(args)
        if job.may_alias and job.written and overlaps_a_written(args, job.written):
            session.fall_back(self._refusal, "an input that is written in place overlaps another")
            return plain.run(args)
        with session.lock:
            shape = self._shape(job, args)
            capture = self._find(job, shape, args, stream, session)
            replayed = capture and self._replay(job, capture, args, stream, session)
        if isinstance(replayed, Tasks):
            ops.drain(stream, self._index)
            return replayed.check()
        if replayed is not None:
            return replayed  # type: ignore[return-value]
        if session.frozen or shape.refusals or threading.get_ident() in shape.warmed:
            return plain.run(args)
        return self._warm(job, plain, shape, args, stream, session)

    def _shape(self, job: Job, args: list[Any]) -> _Shape:
        key = tuple(map(_key_of, args)) if job.symbolic else ()
        shape = self._shapes.get(key)
        if shape is None:
            shape = self._shapes[key] = _Shape(job)
            if len(self._shapes) > MAX_SHAPES:
                for capture in list(self._shapes.popitem(last=False)[1].captures):
                    capture.drop()
        self._shapes.move_to_end(key)
        return shape

    def _warm(self, job: Job, plain: Plain, shape: _Shape, args: list[Any], stream: Any, session: Session) -> list[Any]:
        shape.placement.watch(args)
        kept = list(args) if session.probing else None
        # Tuning runs the job, so it must see the inputs as they are before the call writes them.
        results = None if kept is not None and job.measure(args) else plain.warm(args)
        if self._ops.queues_on_host and (reason := why_not_rebuilt(results)):  # its captures have no results to check
            shape.refusals, shape.refusal = _MAX_REFUSALS, reason
        shape.warmed.add(threading.get_ident())
        if kept is not None:
            with session.lock:
                self._find(job, shape, kept, stream, session)
        return plain.warm(args) if results is None else results

    def _find(self, job: Job, shape: _Shape, args: list[Any], stream: Any, session: Session) -> Capture | None:
        """Return a capture for this call, making one if it is time to."""
        lanes = session.lanes(self._ops, self._index)
        can_capture = not session.frozen and shape.refusals < _MAX_REFUSALS
        alike = [capture for capture in shape.captures if capture.fits(args)]
        may_lend = current_loan() is not None
        fitting = [c for c in alike if (may_lend or not c.lendable) and c.lane.allows(c)]
        if len(fitting) > 1:  # the fewest copies, then the earliest, since a loan holds up those before it
            fitting.sort(key=lambda capture: (not capture.lendable, len(capture.staged), capture.serial))
        if capture := lanes.usable(fitting, stream):
            return capture
        if can_capture and threading.get_ident() not in shape.warmed:
            return None
        if can_capture and not budget.admits():
            can_capture, shape.refusal = False, _FULL
            fitting = [capture for capture in fitting if capture in shape.captures]  # it may have evicted them
        lane = lanes.room_for(stream, session) if can_capture else None
        if lane is None and fitting and (taken := lanes.take_over(stream, [capture.lane for capture in fitting])):
            return next(capture for capture in fitting if capture.lane is taken)
        if session.frozen:
            shape.refusal = "the function is frozen, and no captured graph fits these inputs"
        elif can_capture and not (lane := lane or lanes.take_over(stream)):
            shape.refusal = "forwards on too many other streams have not had their backwards yet"
        if lane is None:
            session.fall_back(self._refusal, shape.refusal)
            return None
        lends = may_lend and sum(bool(capture.lendable) for capture in alike) < MAX_LENDERS
        try:
            earlier = [] if alike else shape.captures
            pinned, staged = shape.placement.decide(args, earlier, self._ops.info.torch_device)
            if reason := job.tune(args, lane.pool):
                session.fall_back("one stream", reason)
            capture = Capture(
                job, args, pinned, staged, self._ops, self._index, lane, job.lendable() if lends else frozenset()
            )
            if _may_be_guessed(job):
                capture.prepare_for_guesses()
        except UsageError:
            raise
        except Exception as error:
            shape.refusals += 1
            shape.refusal = str(error).strip().partition("\n")[0]
            if not isinstance(error, NotReplayable):
                shape.refusal = f"the capture failed with {type(error).__name__}: {shape.refusal}"
            session.fall_back(self._refusal, shape.refusal)
            return None
        else:
            capture.file_in(shape.captures, lane.captures)
            lane.measure()
        finally:
            lanes.discard_if_empty(lane)
        if len(shape.captures) > MAX_CAPTURES:
            shape.captures[-1].drop()
        session.captures += 1
        return capture

    def _replay(self, job: Job, capture: Capture, args: list[Any], stream: Any, session: Session) -> list[Any] | Tasks:
        if call := _may_be_guessed(job):
            call.replayed = capture, args
        capture.lane.started = None
        if capture.lendable and (loan := current_loan()):
            capture.lane.lend(capture, loan)
        results: list[Any] | Tasks
        if self._ops.queues_on_host:
            # One launch, so that nothing comes between the copies and the replay, and no wait under the lock.
            results = tasks = Tasks()
            self._ops.launch(stream, tasks(lambda: tasks.results.extend(capture.run(args, stream))))
        else:
            results = capture.run(args, stream)
        self._ops.record_event(capture.lane.done, stream)
        capture.replays += 1
        session.replays += 1
        return results

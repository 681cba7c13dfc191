"""Tells a function's status what Dynamo does with its frames."""

import inspect
from collections import Counter
from traceback import FrameSummary
from typing import Any

from torch.nn import Module

from devabs.errors import CompileError
from devabs.execution.status import Status
from devabs.frontend.dynamo.reasons import Change, line_of
from devabs.report.fallbacks import EXPECTED, Advice, Fallback

_AGAIN_AND_AGAIN = 3  # A variable that changes less often may be a size or a number that Dynamo is learning to vary.


def introduce(status: Status, fn: Any) -> None:
    """Give the status a name and a source line for its messages."""
    status.clock.name = (
        status.name or (getattr(fn, "__name__", None) if inspect.isroutine(fn) else None) or type(fn).__name__
    )
    function = inspect.unwrap(inspect.getattr_static(type(fn), "forward")) if isinstance(fn, Module) else fn
    if code := inspect.isroutine(function) and getattr(function, "__code__", None):
        status.place = line_of([FrameSummary(code.co_filename, code.co_firstlineno, code.co_name, line="")])


class Watcher:
    """``notes`` are shared with other functions of the same code."""

    def __init__(self, status: Status, fullgraph: bool, notes: dict[Fallback, None]) -> None:
        self._status, self._fullgraph, self._notes = status, fullgraph, notes
        self.clock, self._changes, self._has_warned = status.clock, Counter[tuple[str, str]](), False
        self._has_waited = False

    def may_compile(self, where: str) -> bool:
        if not self._status.frozen:
            return True
        reason = f"the function is frozen, and nothing compiled fits this call of {where}"
        if self._fullgraph:
            raise CompileError(f"With fullgraph=True nothing may run in eager, but {reason}. Warm up before freeze().")
        self._status.fall_back("eager", reason, Advice("Warm up with such a call before freeze()."))
        return False

    def may_give_up(self) -> bool:
        return not self._fullgraph

    def may_wait(self) -> bool:
        return not (self._fullgraph or self._has_waited)

    def waited(self, where: str) -> None:
        self._has_waited = True
        self._status.runs += 1
        self._status.note("eager", f"one call of {where} took a lock, as set-up does, and was not traced", EXPECTED)

    def gave_up(self, reason: str, advice: Advice) -> None:
        self._notes[Fallback("eager", reason, advice)] = None
        self._status.fall_back("eager", reason, advice)

    def broke(self, reason: str, advice: Advice) -> None:
        self._notes[Fallback("graph break", reason, advice)] = None
        self._status.fall_back("graph break", reason, advice)

    def recompiled(self, where: str, change: Change, advice: Advice) -> None:
        self._changes[where, change.subject] += 1
        if self._changes[where, change.subject] == _AGAIN_AND_AGAIN:
            self._status.note("recompile", reason := f"{change.subject} keeps changing", advice)
            if not self._has_warned:
                self._has_warned = True
                self._status.warn("keeps compiling", Fallback("recompile", reason, advice))

"""Counts the time that compiling takes, and shows a long compile's stage: on one line of a terminal, or in the log."""

import contextlib
import gc
import logging
import os
import shutil
import sys
import threading
import time
from collections.abc import Iterator
from contextvars import ContextVar

_QUIET, _TICK, _PAUSE = 2.0, 0.25, 1.0  # These are seconds. Stages that follow within a pause are one compile.
_WORTH_COLLECTING = 5.0  # So many seconds of compiling leave enough objects to bring a full collection near.
_uncollected = 0.0

log = logging.getLogger("devabs")


class Clock:
    """The seconds that one function has spent compiling."""

    def __init__(self, name: str) -> None:
        self.name, self.seconds = name, 0.0
        self.began = self.ended = -_PAUSE  # These are of its latest compile.
        self.logged = ""


class _Display(threading.Thread):
    """It lives for one outermost stage, so that the user's code never runs, prints or forks beside it."""

    def __init__(self, clock: Clock) -> None:
        super().__init__(name="devabs progress", daemon=True)
        self.clock, self.stages, self.is_over = clock, list[str](), threading.Event()

    def run(self) -> None:
        clock, width = self.clock, 0
        while not self.is_over.wait(max(_TICK, clock.began + _QUIET - time.monotonic())):
            text = f"devabs is compiling {clock.name!r}: {self.stages[-1]}"
            if "ipykernel" in sys.modules or (sys.stderr and sys.stderr.isatty()):
                line = f"{text}, {time.monotonic() - clock.began:.0f} s"[: shutil.get_terminal_size().columns - 1]
                print(f"\r{line:{(width := max(width, len(line)))}}", end="", file=sys.stderr, flush=True)
            elif text != clock.logged:
                clock.logged = text
                log.info("%s", text)
        if width:
            print(f"\r{'':{width}}\r", end="", file=sys.stderr, flush=True)


_display: ContextVar[_Display | None] = ContextVar("devabs_progress", default=None)


def current_clock() -> Clock | None:
    return display.clock if (display := _display.get()) else None


def collect_garbage() -> None:
    """Python would otherwise do that in some later call, which would stall for up to a second."""
    global _uncollected
    if _uncollected > _WORTH_COLLECTING and gc.isenabled():
        _uncollected = 0.0
        gc.collect()


@contextlib.contextmanager
def stage(name: str, clock: Clock | None = None) -> Iterator[None]:
    """A stage inside another is on that one's clock."""
    global _uncollected
    if (display := _display.get()) and not display.is_over.is_set():
        display.stages.append(name)
        try:
            yield
        finally:
            display.stages.pop()
        return
    clock, start = clock or Clock("a graph"), time.monotonic()
    if start - clock.ended > _PAUSE:
        clock.began, clock.logged = start, ""
    (display := _Display(clock)).stages.append(name)
    # Python may refuse new threads once the main one has ended.
    if is_shown := os.environ.get("DEVABS_PROGRESS") != "0" and threading.main_thread().is_alive():
        display.start()
    token = _display.set(display)
    try:
        yield
    finally:
        _display.reset(token)
        display.is_over.set()
        clock.ended = time.monotonic()
        clock.seconds += clock.ended - start
        _uncollected += clock.ended - start
        if is_shown:
            display.join()

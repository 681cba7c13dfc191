"""Makes other threads' device-wide synchronizes take turns with our captures.

CUDA refuses one while any stream of the device is being captured, whatever the capture's mode, and the capture then
fails too. The program did not ask for the capture, so it must not see that.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

from devabs.compat import patches

_changed = threading.Condition()
_capturing: set[int] = set()  # These are the ids of threads.
_synchronizing: set[int] = set()


def watch() -> None:
    """Call this well before the first capture, which cannot wait for a synchronize that began earlier."""
    patches.install(synchronize=_between_captures)


def _between_captures(original: Callable[..., None], *args: Any) -> None:
    thread = threading.get_ident()
    try:
        with _changed:
            _changed.wait_for(lambda: not _capturing or thread in _capturing)
            _synchronizing.add(thread)
        original(*args)
    finally:
        with _changed:
            _synchronizing.discard(thread)
            _changed.notify_all()


@contextlib.contextmanager
def held_back() -> Iterator[None]:
    """Let those that have begun finish, and start no others until the end of the block."""
    watch()
    thread = threading.get_ident()
    try:
        with _changed:
            _capturing.add(thread)
            _changed.wait_for(lambda: not _synchronizing)
        yield
    finally:
        with _changed:
            _capturing.discard(thread)
            _changed.notify_all()

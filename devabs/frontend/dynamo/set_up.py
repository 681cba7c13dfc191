"""Runs a call in eager if it takes a lock, as libraries do around what they set up on first use.

Dynamo would break the graph there for good, though no later call comes that way.
"""

import threading
from contextvars import ContextVar

may_wait: ContextVar[bool] = ContextVar("devabs_may_wait_for_set_up", default=False)
_LOCKS = type(threading.Lock()), type(threading.RLock())


class TakesLock(Exception):
    """This ends the trace, and leaves the frame to be traced at its next call."""


def check_context(value: object) -> None:
    if type(value) in _LOCKS and may_wait.get():
        raise TakesLock

"""Keeps the memory that a graph reads in place from being given back just as the graph is launched.

Nothing holds that memory between calls, and holding it for each launch would cost a pass over every weight. So it is
the thread that frees some of it that waits. Until it is done, that thread cannot empty the allocator's cache.
"""

import threading
import weakref
from collections.abc import Callable, Iterable

import torch


class StorageGuard:
    """A launch holds ``lock``, and may go ahead while ``is_whole``."""

    def __init__(self, tensors: Iterable[torch.Tensor]) -> None:
        self.lock, self.is_whole = threading.RLock(), True
        # Set while a speculative launch may be running, by which the program orders nothing.
        self.wait_for_launch: Callable[[], None] | None = None
        this = weakref.ref(self)

        def freed(_: object) -> None:
            if guard := this():
                guard._cut()

        self._storages = [weakref.ref(tensor.untyped_storage(), freed) for tensor in tensors]

    def _cut(self) -> None:
        with self.lock:
            self.is_whole = False
            wait, self.wait_for_launch = self.wait_for_launch, None
        if wait:
            wait()

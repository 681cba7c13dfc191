"""Graphs that draw random numbers.

Each has a generator of its own, which is set to the default one before a replay. The default one is then free to
move on when the replay's results are taken, and a failed capture cannot leave it in capture mode.
"""

import contextlib
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from devabs.compat import versions

# Packages whose threads run none of the program's code.
_IDLE = (
    *("torch._inductor", "torch.utils.data", "devabs.building", "multiprocessing.queues", "concurrent.futures.process"),
    *("logging", "tqdm", "wandb", "tensorboard", "ipykernel", "IPython", "zmq", "execnet"),
)


class DrawingGraph:
    def __init__(self, index: int) -> None:
        self._default = torch.cuda.default_generators[index]
        self._own = self._default.clone_state()
        self._increment: int | None = None  # known after a replay
        self.graph: Any = None

    @contextlib.contextmanager
    def capturing(self) -> Iterator[None]:
        if versions.CUDA_GRAPH_HOLDS_THE_GENERATOR and (other := _may_draw()):
            raise NotImplementedError(f"before torch 2.13, a draw on the thread {other!r} would raise during a capture")
        state = self._default.graphsafe_get_state()
        self._default.graphsafe_set_state(self._own)
        try:
            yield
        finally:
            self._default.graphsafe_set_state(state)
            if not versions.CUDA_GRAPH_HOLDS_THE_GENERATOR:  # other threads may have drawn
                self._default.set_state(self._own.get_state())

    def replay(self) -> None:
        default, is_known = self._default, self._increment is not None
        seed, offset = default.initial_seed(), default.get_offset()
        default.set_offset(offset + (self._increment or 0))  # first, since other threads run during the launch
        increment = self._replay_at(seed, offset)
        if not is_known:
            default.set_offset(default.get_offset() + increment)

    def replay_ahead(self) -> Callable[[], bool]:
        default = self._default
        seed, offset = default.initial_seed(), default.get_offset()
        increment = self._replay_at(seed, offset)

        def take() -> bool:
            if is_unmoved := (default.initial_seed(), default.get_offset()) == (seed, offset):
                default.set_offset(offset + increment)
            return is_unmoved

        return take

    def _replay_at(self, seed: int, offset: int) -> int:
        self._own.manual_seed(seed).set_offset(offset)
        self.graph.replay()
        self._increment = increment = self._own.get_offset() - offset
        return increment

    def raw_cuda_graph(self) -> int:
        return int(self.graph.raw_cuda_graph())

    def raw_cuda_graph_exec(self) -> int:
        return int(self.graph.raw_cuda_graph_exec())


def _may_draw() -> str | None:
    """The name of another thread that may run the program's code."""
    compiler = getattr(sys.modules.get("torch._inductor.async_compile"), "AsyncCompile", None)
    compilers = compiler.pool()._threads if compiler and compiler.pool.cache_info().currsize else ()
    for thread in threading.enumerate():
        module = getattr(getattr(thread, "_target", None), "__module__", None) or type(thread).__module__
        is_idle = thread in compilers or any(f"{module}.".startswith(f"{package}.") for package in _IDLE)
        if not (is_idle or thread is threading.current_thread() or _is_autograds(thread) or _joins_us(thread)):
            return thread.name
    return None


def _joins_us(thread: threading.Thread) -> bool:
    top = sys._current_frames().get(thread.ident or 0)
    joins = (frame for frame, _ in traceback.walk_stack(top) if frame.f_code is threading.Thread.join.__code__)
    return top is not None and any(frame.f_locals["self"] is threading.current_thread() for frame in joins)


def _is_autograds(thread: threading.Thread) -> bool:
    """It works only while another thread waits for a backward."""
    return any(path.read_bytes().startswith(b"pt_autograd") for path in Path(f"/proc/{thread.native_id}").glob("comm"))

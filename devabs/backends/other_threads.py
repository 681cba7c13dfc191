"""Whether another thread could disturb a capture."""

import sys
import threading
import traceback
from pathlib import Path

from devabs.backends.cpu.threads import idle_workers

# The threads of these packages run none of the program's code.
_IDLE = (
    *("torch._inductor", "torch.utils.data", "devabs.building", "multiprocessing.queues", "concurrent.futures.process"),
    *("devabs.report.progress", "logging", "tqdm", "wandb", "tensorboard", "ipykernel", "IPython", "zmq", "execnet"),
)
SHARED_STREAMS = "torch may have dealt it the stream that would be captured"


def refuse_beside_threads(risk: str) -> None:
    """Raise what makes a capture fall back, if another thread may run the program's code."""
    if other := _other_thread():
        raise NotImplementedError(f"the thread {other!r} is alive, and {risk}. Warm up before starting it")


def _other_thread() -> str | None:
    compiler = getattr(sys.modules.get("torch._inductor.async_compile"), "AsyncCompile", None)
    workers = [*idle_workers(), *(compiler.pool()._threads if compiler and compiler.pool.cache_info().currsize else ())]
    for thread in threading.enumerate():
        module = getattr(getattr(thread, "_target", None), "__module__", None) or type(thread).__module__
        is_idle = thread in workers or any(f"{module}.".startswith(f"{package}.") for package in _IDLE)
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

"""Intel's SYCL runtime for the CPU, as pip installs it, with Python functions as host tasks."""

import ctypes
import functools
import itertools
import os
import threading
import time
from collections.abc import Callable
from importlib import metadata
from pathlib import Path
from typing import Any

from devabs import BackendUnavailable, DeviceError, shared_library

_POOL = "SYCL_QUEUE_THREAD_POOL_SIZE"


def installed(distribution: str, name: str) -> Path:
    try:
        return next(Path(file.locate()).resolve() for file in metadata.files(distribution) or () if file.name == name)
    except metadata.PackageNotFoundError:
        raise BackendUnavailable(f"{distribution} is not installed. Intel builds it for Linux on x86-64") from None


def prepare() -> list[str]:
    """Set what SYCL reads when it starts, and return the flags that build against it."""
    os.environ.setdefault("OCL_ICD_FILENAMES", str(installed("intel-opencl-rt", "libintelocl.so")))
    os.environ.setdefault(_POOL, "32")  # With SYCL's one thread for host tasks, all queues take turns.
    folder = installed("intel-sycl-rt", "libsycl.so").parent
    return ["-w", f"-I{folder.parent / 'include'}", f"-L{folder}", "-lsycl", f"-Wl,-rpath,{folder}"]


class Runtime:
    def __init__(self) -> None:
        flags = prepare()
        import dpctl  # It is imported only now, since devabs loads every plugin to list it.

        try:
            device = dpctl.select_cpu_device()
            source = Path(__file__).with_name("host_task.cpp")
            self._submit = ctypes.CDLL(str(shared_library(source, flags, metadata.version("intel-sycl-rt")))).submit
        except (dpctl.SyclDeviceCreationError, OSError) as error:
            raise BackendUnavailable(f"SYCL cannot run host tasks on the CPU: {error}") from error
        self.new_queue = functools.partial(dpctl.SyclQueue, device, property="in_order")
        self._complete, self._process = dpctl.event_status_type.complete, os.getpid()
        self._tasks: dict[int, Callable[[], None]] = {}
        self._numbers, self._may_wait = itertools.count(), threading.Semaphore(int(os.environ[_POOL]) - 1)
        self._run = ctypes.CFUNCTYPE(None, ctypes.c_int64)(lambda number: self._tasks.pop(number)())
        self._submit.argtypes, self._submit.restype = [ctypes.c_void_p, type(self._run), ctypes.c_int64], ctypes.c_bool

    def submit(self, queue: Any, task: Callable[[], None]) -> None:
        if os.getpid() != self._process:
            raise DeviceError("SYCL does not survive a fork. Start the process with multiprocessing's 'spawn'.")
        self._tasks[number := next(self._numbers)] = task
        if not self._submit(queue.addressof_ref(), self._run, number):
            raise DeviceError(f"SYCL refused the host task {self._tasks.pop(number)!r}.")

    def is_complete(self, event: Any) -> bool:
        return event is None or event.execution_status == self._complete

    def wait(self, event: Any, in_task: bool) -> None:
        """Do this by polling: while a thread is in SYCL's own wait, a host task that submits more work hangs."""
        if in_task and not self._may_wait.acquire(blocking=False):
            raise DeviceError(f"All of SYCL's threads would be waiting inside launches. Raise {_POOL}.")
        try:
            pause = 1e-5
            while not self.is_complete(event):
                time.sleep(pause := min(1.5 * pause, 1e-3))
        finally:
            if in_task:
                self._may_wait.release()

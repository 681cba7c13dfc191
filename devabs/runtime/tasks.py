"""Host functions that are queued on a stream, for backends whose kernels run on the host."""

import contextlib
import contextvars
from collections.abc import Callable

import torch


def carried(fn: Callable[[], object]) -> Callable[[], None]:
    """Return ``fn`` with the caller's grad, inference and autocast modes and devabs context, for any thread."""
    context = contextvars.copy_context()
    grad, inference = torch.is_grad_enabled(), torch.is_inference_mode_enabled()
    casting, dtype = torch.is_autocast_enabled("cpu"), torch.get_autocast_dtype("cpu")

    def run() -> None:
        same = casting == torch.is_autocast_enabled("cpu") and not casting
        autocast = contextlib.nullcontext() if same else torch.autocast("cpu", dtype, casting)
        with torch.inference_mode(inference), torch.set_grad_enabled(grad), autocast:
            context.copy().run(fn)

    return run


class Tasks:
    """The queued launches of one wrapper call.

    A failure stays with its call: the rest of that call is skipped, and others that share the streams go on.
    """

    def __init__(self) -> None:
        self.results: list[object] = []
        self._error: BaseException | None = None

    def __call__(self, fn: Callable[[], object]) -> Callable[[], None]:
        run = carried(fn)

        def task() -> None:
            if self._error is None:
                try:
                    run()
                except BaseException as error:
                    self._error = error

        return task

    def check(self) -> list[object]:
        """Once the streams are drained, raise the first failure or return the call's results."""
        error, self._error = self._error, None
        if error is not None:
            raise error
        return self.results

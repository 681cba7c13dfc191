"""Builds a backend's own Triton kernels without launching them, by calling them on tensors without memory."""

import importlib.util
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from typing import Any, NamedTuple

from torch._inductor.async_compile import get_compile_threads

from devabs.compat import patches
from devabs.selection.own_kernels import OwnKernel
from devabs.selection.symbolic import for_triton


class Built(NamedTuple):
    compiled: Any
    grid: Any
    arguments: dict[str, Any]


_watched: ContextVar[list[Built] | None] = ContextVar("devabs_triton_launches", default=None)


def _run(original: Any, kernel: Any, /, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Any:
    watched = _watched.get()
    if watched is None:
        return original(kernel, *args, grid=grid, warmup=warmup, **kwargs)
    compiled = original(kernel, *for_triton(args), grid=grid, warmup=True, **kwargs)
    watched.append(Built(compiled, grid, dict(zip(kernel.arg_names, args)) | kwargs))
    return compiled


def build(kernel: OwnKernel) -> list[Built]:
    """Return the Triton launches that it would make, or none if they cannot be watched."""
    patches.install(watch_launches=_run)
    if not patches.is_made("watch_launches"):
        return []
    with patches.holding(_watched, watched := list[Built]()):
        kernel.function(*kernel.calls)
    return watched


def build_together(kernels: Collection[OwnKernel]) -> None:
    """Build the kernels on as many threads as Inductor compiles on.

    Otherwise each is built at its first launch, one after another.
    """
    if len(kernels) < 2 or get_compile_threads() < 2 or not importlib.util.find_spec("triton"):
        return
    from triton import AsyncCompileMode

    with ThreadPoolExecutor(get_compile_threads()) as pool, AsyncCompileMode(pool):
        for kernel in kernels:
            build(kernel)

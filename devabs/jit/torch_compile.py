"""``torch.compile(fn, backend="devabs")``, which compiles as ``devabs.compile`` does."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch._dynamo import OptimizedModule

from devabs.compat import patches
from devabs.compat.versions import why_untested
from devabs.errors import CompileError, UsageError
from devabs.execution.options import Options
from devabs.frontend.inductor.options import checked_options
from devabs.jit.backend import Backend
from devabs.jit.context import Context
from devabs.jit.function import reset
from devabs.jit.settings import Settings


def dynamo_backend(
    module: torch.fx.GraphModule, inputs: list[Any], mode: str | None = None, options: Mapping[str, Any] | None = None
) -> Callable[..., Any]:
    """Compile a graph that comes with no function of ours around it, as under ``set_stance(force_backend=...)``."""
    if reason := why_untested():
        raise CompileError(f"{reason}.")
    return Backend(*_split(mode, options))(module, inputs)


dynamo_backend.traces_devabs_streams = True  # type: ignore[attr-defined]


def _split(mode: str | None = None, options: Mapping[str, Any] | None = None) -> tuple[dict[str, Any], Options]:
    """``options`` holds devabs's own beside Inductor's."""
    given = dict(options or {})
    if "device" in given:
        raise UsageError("torch.compile follows the inputs. Call it inside devabs.device_guard, or use devabs.compile.")
    ours = {field.name: given.pop(field.name) for field in dataclasses.fields(Options) if field.name in given}
    return checked_options(given, mode), Options(**ours)


def _optimize(original: Any, *args: Any, **keywords: Any) -> Any:
    """``torch.compile`` has looked the backend up, and so imported this file, before it calls that."""
    wrapper: Any = keywords.get("backend")
    backend = getattr(wrapper, "compiler_fn", None)
    if isinstance(backend, Context):
        return backend
    if backend is not dynamo_backend or args or keywords.get("disable") or why_untested():
        return original(*args, **keywords)
    inductor, options = _split(**wrapper.kwargs)
    dynamo = {key: value for key, value in keywords.items() if key not in ("backend", "disable")}
    context = Context(Settings(None, options, inductor, dynamo))
    return functools.partial(_compiled, context, functools.partial(original, **keywords))


def _compiled(context: Context, stock: Callable[[], Any], fn: Any) -> Any:
    """A module gets torch's own wrapper, with the keys that its callers expect."""
    if inspect.isclass(fn):
        return stock()(fn)
    if not isinstance(fn, torch.nn.Module) or isinstance(fn, OptimizedModule):
        return context(fn)
    wrapper = OptimizedModule(fn, context)
    wrapper._torchdynamo_orig_callable, wrapper._torchdynamo_wrapper_id = fn.forward, id(wrapper)
    return wrapper


def _reset(original: Any) -> None:
    original()
    reset()


if not why_untested():  # Compiling then reports that.
    patches.install(optimize=_optimize, reset=_reset)

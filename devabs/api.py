"""The compiler's public functions. The compiler is imported on first use."""

from __future__ import annotations

import inspect
import os
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, Literal

import torch

from devabs.compat.versions import why_untested
from devabs.errors import CompileError, UsageError
from devabs.execution.finding import Maker, freeze, release, stats  # noqa: F401
from devabs.execution.options import Options
from devabs.execution.replay.budget import budget, default_limit
from devabs.execution.warming import warm_up  # noqa: F401
from devabs.runtime import declarations
from devabs.runtime.device import DeviceLike, is_torchs_alone, parse, resolve

if TYPE_CHECKING:
    from devabs.aot.load.loaded import Loaded
    from devabs.report.report import Report


def compile(
    fn: Callable[..., Any] | None = None,
    *,
    device: DeviceLike = None,
    streams: Literal["auto"] | int = "auto",
    replay: Literal["auto", "require", False] = "auto",
    on_race: Literal["auto", "repair", "raise"] = "auto",
    speculate: bool = True,
    own_kernels: bool = True,
    wrapper: Literal["python", "cpp"] = "python",
    capture_collectives: bool = False,
    check: bool = True,
    fullgraph: bool = False,
    dynamic: bool | None = None,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
    backend: str | None = None,
    name: str | None = None,
    disable: bool = False,
    **keywords: Any,
) -> Any:
    """Compile a function or a module. Without one, return a decorator.

    Args:
        device: ``"name"``, ``"name:index"`` or a ``torch.device``. None follows the inputs.
        streams: ``"auto"``, or the most streams to spread over. 1 adds none to the function's own.
        replay: ``"auto"`` captures and replays where it can, ``"require"`` raises where it cannot, False never does.
        on_race: ``"auto"`` repairs an unordered read of a fresh result and raises on a racing in-place write.
            ``"repair"`` puts both in source order, and ``"raise"`` raises on both.
        speculate: Launch the graph that the last calls ran while the guards are checked, where a miss has no effect.
        own_kernels: Let the backend's own kernels do small matmuls and convolutions, which may round differently.
        wrapper: ``"cpp"`` launches whatever is not replayed from generated C++, without the GIL.
        capture_collectives: Put collectives inside graphs, DDP's too. All ranks must then make the same calls.
        check: Hold each graph to eager on its first call and its first backward, and use eager's kernels if it differs.
        backend: ``"inductor"`` or ``"devabs"`` for Inductor's kernels, or ``"aot_eager"`` for eager's own.
        name: What the log and ``explain`` call it.
        fullgraph, dynamic, mode, options, disable, keywords: As in the installed ``torch.compile``.

    The result is called like ``fn``. ``devabs.stats``, ``devabs.freeze`` and ``devabs.release`` take it.
    """
    fn = keywords.pop("model", None) if fn is None else fn  # That is what torch.compile calls it.
    if disable:
        return (lambda fn: fn) if fn is None else fn
    if isinstance(backend, Maker):  # A framework compiles again, with what a compiled module has told it.
        return backend if fn is None else backend(fn)
    if backend not in (None, "inductor", "devabs", "aot_eager"):
        raise UsageError(
            f"devabs schedules Inductor's kernels or eager's, so it cannot run backend={backend!r}. "
            "Leave backend out, pass 'aot_eager', or call torch.compile for that one."
        )
    ops, index = (None, None) if device is None or is_torchs_alone(device) else parse(device)
    if reason := why_untested():
        raise CompileError(f"{reason}. Streams, events and guards work without the compiler.")
    if not isinstance(fullgraph, bool) or not isinstance(dynamic, bool | None):
        raise UsageError(f"fullgraph={fullgraph!r}, dynamic={dynamic!r}: pass True or False, or None for dynamic.")
    import devabs.jit.torch_compile  # noqa: F401  (frameworks hand what this returns to torch.compile)
    from devabs.cpp.build import check_backend
    from devabs.frontend.dynamo import convert
    from devabs.frontend.inductor.options import checked_options
    from devabs.jit.context import Context
    from devabs.jit.settings import Settings

    if unknown := keywords.keys() - convert.keywords():
        known = dict.fromkeys([*[*inspect.signature(compile).parameters][1:-1], *sorted(convert.keywords())])
        raise UsageError(f"devabs.compile has no option {min(unknown)!r}. Use one of {', '.join(known)}.")
    if ops and wrapper == "cpp":
        check_backend(ops)
    if isinstance(options, Mapping) and "guard_filter_fn" in options:
        options = dict(options)
        keywords["guard_filter_fn"] = options.pop("guard_filter_fn")
    if backend == "aot_eager" and (options or mode not in (None, "default")):
        raise UsageError("mode and options are Inductor's, which backend='aot_eager' does not use. Leave them out.")
    settings = Settings(
        None if ops is None else ops.name if index is None else f"{ops.name}:{index}",
        Options(streams, replay, on_race, speculate, own_kernels, wrapper, capture_collectives, check),
        None if backend == "aot_eager" else checked_options(options, mode),
        {"nopython": fullgraph, "dynamic": dynamic, **keywords},
        name,
    )
    return (lambda fn: Context(settings)(fn)) if fn is None else Context(settings)(fn)


def _function_of(compiled: Any) -> Any:
    return compiled._devabs_function if isinstance(compiled, torch.nn.Module) else compiled


def explain(
    fn: Callable[..., Any], *args: Any, kwargs: Mapping[str, Any] | None = None, calls: int = 1, **options: Any
) -> Report:
    """Compile ``fn`` with ``compile``'s options, call it, and report how it runs.

    Each call has its usual effects. ``kwargs`` are its keyword arguments. Races are listed and repaired, not raised.
    With ten or more ``calls``, the report also divides a steady call's time between the host and the device.
    """
    from devabs.jit.explain import explain_call

    if type(calls) is not int or calls < 1:
        raise UsageError(f"calls counts the calls to make, so it is 1 or more, not {calls!r}.")
    if options.get("disable"):
        raise UsageError("With disable=True nothing is compiled, so there is nothing to explain. Leave it out.")
    compiled = compile(fn, **options)
    return explain_call(_function_of(compiled), args, dict(kwargs or {}), calls)


def export(
    fn: Callable[..., Any],
    args: tuple[Any, ...],
    path: str | os.PathLike[str],
    *,
    kwargs: Mapping[str, Any] | None = None,
    dynamic_shapes: Any = None,
    device: DeviceLike = None,
    streams: Literal["auto"] | int = "auto",
    own_kernels: bool = True,
    check: bool = True,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> None:
    """Compile ``fn`` for inference on arguments like these, and write its kernels, plan and weights to one file.

    ``dynamic_shapes`` says which sizes may vary, as in ``torch.export``. The other options are ``compile``'s. Tensors
    stay as they are, and a file at ``path`` is replaced whole or not at all.
    """
    if not isinstance(args, tuple):
        raise UsageError(f"args is a tuple of the function's arguments, such as (x,), not a {type(args).__name__}.")
    compiled = compile(
        fn, device=device, streams=streams, own_kernels=own_kernels, check=check, mode=mode, options=options
    )
    from devabs.aot.write.exporting import export_call

    export_call(_function_of(compiled), args, dict(kwargs or {}), path, dynamic_shapes)


def load(
    path: str | os.PathLike[str],
    device: DeviceLike = None,
    *,
    replay: Literal["auto", "require", False] = "auto",
    speculate: bool = True,
) -> Loaded:
    """Return the function in a file of ``export``. The file holds code that this runs, so load only what you trust.

    ``device`` is any whose tensors are of the kind that it was exported for. None is the current one of that kind.
    """
    from devabs.aot.load.loaded import load_file

    return load_file(path, device, Options(replay=replay, speculate=speculate))


def set_replay_limit(size: int | None) -> int:
    """Bound the bytes that all captured graphs in this process hold, and return the previous bound.

    None restores the default: an eighth of the memory of the devices that hold graphs, and half of it for training.
    """
    if size is not None and (type(size) is not int or size < 0):
        raise UsageError(f"The limit is a whole number of bytes, such as 2 << 30, not {size!r}.")
    previous = budget.set_limit(size)
    return default_limit(resolve(None)) if previous is None else previous


def declare_op(op: Any, *, overlap: bool = False, capture: bool | None = None) -> Any:
    """Say what the compiler may do with a custom operator, before compiling, and return the operator.

    Args:
        overlap: It touches only its arguments, so it may run beside other custom operators.
        capture: True if replaying the kernels that it launched once stands for every call, and False if not.
            With None, an operator written in C++ is captured, and one with a Python body runs on every call.
    """
    declarations.declare(op, declarations.Declaration(bool(overlap), None if capture is None else bool(capture)))
    return op

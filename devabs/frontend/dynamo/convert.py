"""Starts Dynamo, and watches what it compiles and what it gives up on."""

import atexit
import contextlib
import inspect
import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping
from traceback import FrameSummary
from types import CodeType
from typing import Any, Protocol

import torch
from torch._dynamo import eval_frame, trace_rules
from torch._dynamo.convert_frame import compile_lock, has_tensor_in_frame
from torch._dynamo.exc import (
    InternalTorchDynamoError,
    ShortenTraceback,
    TorchDynamoException,
    Unsupported,
    exceptions_allowed_to_be_fallback,
)
from torch._dynamo.external_utils import wrap_inline
from torch._dynamo.symbolic_convert import SpeculationLogDivergence, TensorifyState
from torch._dynamo.types import ConvertFrameReturn, FrameAction, FrameExecStrategy
from torch._dynamo.utils import CleanupManager, counters, graph_break_reasons, guard_failures
from torch._inductor.exc import InvalidCxxCompiler

from devabs.compat import native, patches
from devabs.errors import CompileError, DevabsError, ExportError
from devabs.frontend.dynamo import bookkeeping, set_up
from devabs.frontend.dynamo.reasons import Change, advice_on, advice_on_frame, change_in, headline, line_of
from devabs.frontend.dynamo.reporters import is_a_reporter
from devabs.report import progress
from devabs.report.fallbacks import EXPECTED, Advice

# Modules whose frames follow a graph break at backward() or step(). Tracing an optimizer's would make it capturable.
_UNTRACED = (
    "torch.optim.",
    "torch.amp.grad_scaler",
    "torch._native.",  # Its routers run inside eager's operators.
    "devabs.compat.patches",
    "devabs.frontend.dynamo.",
    "devabs.frontend.inductor.",
    "devabs.jit.autograd.",
    "devabs.jit.check.",
    "devabs.jit.second_order",
)
_CRASHES = InternalTorchDynamoError, SpeculationLogDivergence
_IN_EAGER = ConvertFrameReturn(FrameExecStrategy(FrameAction.SKIP, FrameAction.SKIP), apply_to_code=False)
_ALONE_IN_EAGER = ConvertFrameReturn(FrameExecStrategy(FrameAction.SKIP, FrameAction.DEFAULT))
# Dynamo's profiler marks cost every call, and its weak references make swap_tensors refuse the weights.
_SETTINGS = {"record_runtime_overhead": False, "invalidate_compile_context_weakrefs": True}
_SETTINGS |= {"allow_rnn": True, "skip_guards_on_constant_func_defaults": False}
_SETTINGS |= {"use_numpy_random_stream": True}  # Otherwise torch's generator draws in the place of NumPy's.
_BY_DYNAMIC: dict[bool | None, dict[str, bool]] = {
    None: {},
    True: {"assume_static_by_default": False},
    False: {"assume_static_by_default": True, "automatic_dynamic_shapes": False},
}

# Code that we hold can outlive Dynamo's globals, and its hooks would then print an error as Python exits.
atexit.register(CleanupManager.instance.clear)

given_up: dict[CodeType, tuple[str, Advice]] = {}  # These frames run in eager until Dynamo is reset.
_specialized_floats = weakref.WeakKeyDictionary[CodeType, set[str]]()


class Watcher(Protocol):
    clock: progress.Clock

    def may_compile(self, where: str) -> bool:
        """Called before a frame is traced. If it answers False, the frame runs in eager."""

    def may_give_up(self) -> bool:
        """Say whether a frame on which Dynamo has crashed may run in eager."""

    def may_wait(self) -> bool:
        """Say whether a call that takes a lock may run in eager, and leave the trace to the next."""

    def waited(self, where: str) -> None:
        """It is called when one does."""

    def gave_up(self, reason: str, advice: Advice) -> None:
        """It is called when a frame will run in eager."""

    def broke(self, reason: str, advice: Advice) -> None:
        """It is called for a graph break."""

    def recompiled(self, where: str, change: Change, advice: Advice) -> None:
        """It is called when a frame's guards have all failed."""


def keywords() -> set[str]:
    """Return the keywords that the installed ``torch.compile`` hands on to Dynamo under the same name."""
    internal = {"rebuild_ctx", "nopython", "package", "error_on_graph_break", "guard_export_fn", "guard_fail_fn"}
    return inspect.signature(eval_frame._optimize).parameters.keys() - internal


def optimize(
    fn: Any, module: torch.nn.Module | None, backend: Any, settings: Mapping[str, Any], watcher: Watcher
) -> Callable[..., Any]:
    """Do what ``torch.compile`` does, with a watcher. ``module`` is the one that ``fn`` is or calls, if any."""
    patches.install(delayed_compile=_delayed_compile)
    # torch would patch its settings for ``dynamic`` around each call, which threads can undo in the wrong order.
    dynamic = None if settings.get("dynamic_shapes") is not None else settings.get("dynamic")
    context = eval_frame.optimize(backend, **(settings if dynamic is None else {**settings, "dynamic": None}))
    if not hasattr(context, "callback"):
        watcher.gave_up("Dynamo is switched off by TORCHDYNAMO_DISABLE", EXPECTED)
        return fn
    is_asked_for = getattr(fn, "__globals__", {}).get("__name__", "").startswith(_UNTRACED)
    context.callback = _Gate(context.callback, watcher, () if is_asked_for else _UNTRACED, dynamic)
    if isinstance(fn, eval_frame.OptimizedModule):  # Dynamo would go round its hooks.
        return context(wrap_inline(fn.__call__))
    if fn is module:
        return context(fn).forward
    # Dynamo starts no frame in torch's own modules, so Module.compile would leave a Sequential in eager.
    is_skipped = module is not None and inspect.ismethod(fn) and trace_rules.check(type(module).forward)
    return context(wrap_inline(fn) if is_skipped else fn)


def why_switched_off() -> str | None:
    """Return how the user has told torch to compile less than it would, or None."""
    stance = eval_frame._stance
    if torch._dynamo.config.disable:
        return "compiling is switched off by TORCH_COMPILE_DISABLE"
    if stance.stance != "default" or stance.backend is not None:
        return f"torch.compiler.set_stance has chosen {stance.backend or stance.stance}"
    return None


def _delayed_compile(original: Any, callback: Any, stance: str) -> Any:
    if not isinstance(callback, _Gate):
        return original(callback, stance)
    delayed = original(callback._torchdynamo_orig_backend, stance)
    return _Gate(delayed, callback._watcher, callback._untraced, callback._dynamic)


def whole(fn: Callable[..., Any], backend: Any) -> Callable[..., Any]:
    """Return ``fn`` as one graph, whose sizes are fixed unless marked.

    It has a frame of its own, and so a cache too.
    """
    optimized = torch._dynamo.optimize(backend, nopython=True, dynamic=False)(
        eval("lambda fn: lambda *args, **kwargs: fn(*args, **kwargs)", {"__name__": "exported"})(fn)
    )

    def run(*args: Any, **kwargs: Any) -> Any:
        try:
            return optimized(*args, **kwargs)
        except Unsupported as error:
            problem = f"This function cannot be exported as one graph: {headline(str(error))}"
            raise ExportError(f"{problem}. Make it compile with fullgraph=True.") from error
        except Exception as error:
            if (ours := _ours(error)) is error:
                raise
            raise ours from ours.__cause__

    return run


class _Gate:
    """Dynamo calls this for each frame that it has no code for."""

    def __init__(self, convert: Any, watcher: Watcher, untraced: tuple[str, ...], dynamic: bool | None) -> None:
        self._dynamic = dynamic
        self._torchdynamo_orig_backend, self._watcher, self._untraced = convert, watcher, untraced

    def __call__(self, frame: Any, *args: Any, **kwargs: Any) -> Any:
        code = frame.f_code
        if str(frame.f_globals.get("__name__")).startswith(self._untraced) or is_a_reporter(frame.f_globals, code):
            return _IN_EAGER
        if trace_rules.check(code) or torch._dynamo.config.disable:
            return self._torchdynamo_orig_backend(frame, *args, **kwargs)
        where = f"{code.co_name} ({code.co_filename}:{code.co_firstlineno})"
        if not self._watcher.may_compile(where):
            return _IN_EAGER
        native.start_building()
        unfinished, breaks = _unfinished_frames(), dict(counters["graph_break"])
        refusals, ends, failed = (
            dict(counters["unimplemented"]),
            len(graph_break_reasons),
            len(guard_failures.get(code, ())),
        )
        start = [FrameSummary(code.co_filename, code.co_firstlineno, code.co_name)]
        try:
            with (
                compile_lock,
                progress.stage("tracing", self._watcher.clock),
                torch._dynamo.config.patch(_SETTINGS | _BY_DYNAMIC[self._dynamic]),
                bookkeeping.for_one_frame(),
                _specializing_floats_of(code),
                patches.holding(set_up.may_wait, self._watcher.may_wait()),
            ):
                result = self._torchdynamo_orig_backend(frame, *args, **kwargs)
        except Exception as error:
            if isinstance(error.__context__, set_up.TakesLock):  # Dynamo has wrapped it.
                self._watcher.waited(where)
                return _IN_EAGER
            if (ours := _ours(error)) is not error:
                raise ours from ours.__cause__
            if type(error) not in _CRASHES or not self._watcher.may_give_up():
                raise
            reason = f"Dynamo failed on {where} with {headline(str(error))}"
            self._give_up(code, reason, advice_on_frame(reason, *start))
            warnings.warn(f"devabs runs a frame in eager, because {reason}", RuntimeWarning, stacklevel=1)
            return _ALONE_IN_EAGER
        if failures := guard_failures.get(code, [])[failed:]:  # The first is of the code that ran last.
            change = change_in(str(failures[0]))
            self._watcher.recompiled(where, change, Advice(change.remedy, line_of(start)))
        # Dynamo does not count a branch on a tensor among its breaks.
        end = graph_break_reasons[-1] if graph_break_reasons[ends:] and result.guarded_code else None
        for reason in _new(breaks, "graph_break") or [headline(each.reason) for each in [end] if each]:
            self._watcher.broke(f"{reason}, in {where}", advice_on(reason, (end and end.user_stack) or start))
        # A frame that Dynamo gave up on for another function is skipped without a word, when a break leads into it.
        inner = {(each.filename, each.lineno) for each in end.user_stack[1:]} if end else set()
        for other, note in list(given_up.items()) if inner else ():
            if any((other.co_filename, line) in inner for _, _, line in other.co_lines()):
                self._watcher.gave_up(*note)
        if result.guarded_code is None and _unfinished_frames() > unfinished and has_tensor_in_frame(frame):
            reasons = _new(refusals, "unimplemented") or _new(breaks, "graph_break")
            reason = reasons[0] if reasons else "see its warning"
            self._give_up(code, f"Dynamo gave up on {where}: {reason}", advice_on_frame(reason, *start))
        return result

    def _give_up(self, code: CodeType, reason: str, advice: Advice) -> None:
        given_up[code] = reason, advice
        self._watcher.gave_up(reason, advice)


@contextlib.contextmanager
def _specializing_floats_of(code: CodeType) -> Iterator[None]:
    """torch has one set for the process, of names that it hashes, so other frames' floats would be constants too."""
    theirs = TensorifyState.force_specializations
    TensorifyState.force_specializations = _specialized_floats.setdefault(code, set())
    try:
        yield
    finally:
        TensorifyState.force_specializations = theirs


def _unfinished_frames() -> int:
    return counters["frames"]["total"] - counters["frames"]["ok"]


def _new(before: dict[str, int], counter: str) -> list[str]:
    return [headline(reason) for reason, count in counters[counter].items() if count > before.get(reason, 0)]


def why_not_compiled(error: Exception) -> str | None:
    """Return the reason to run a graph in eager after an error of its compiler.

    None if Dynamo or the user must see that.
    """
    is_dynamos = isinstance(error, TorchDynamoException) and not isinstance(error, ShortenTraceback)
    if is_dynamos or isinstance(error, (*exceptions_allowed_to_be_fallback, torch.OutOfMemoryError)):
        return None
    if isinstance(_ours(error), DevabsError):
        return None
    return f"torch's compiler failed on it with {type(error).__name__}: {headline(str(error))}"


def _ours(error: BaseException) -> BaseException:
    """Dynamo wraps whatever a backend raises. Return the devabs error inside, or the error as it is."""
    inner: BaseException | None = error
    while inner is not None:
        if isinstance(inner, DevabsError):
            return inner
        if isinstance(inner, InvalidCxxCompiler) or "Failed to find C compiler" in str(inner)[:200]:
            missing = CompileError(
                "No working C++ compiler was found, and Inductor needs one to build kernels. "
                "Install g++ or clang++, or set the CXX environment variable to one."
            )
            missing.__cause__ = inner
            return missing
        inner = getattr(inner, "inner_exception", None) or inner.__cause__
    return error

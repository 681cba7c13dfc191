"""Takes the place of each wrapper that Inductor makes for a graph, and makes the graph again in another process."""

import contextlib
import functools
import pickle
import threading
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch._inductor import config
from torch._inductor.output_code import CompiledFxGraph
from torch._inductor.utils import BoxedBool

# Importing these registers the operators that a wrapper may call.
import devabs.runtime.attention
import devabs.runtime.rnn
import devabs.runtime.store_part  # noqa: F401
from devabs.compat import patches
from devabs.frontend.aten import cache_rows, index_checks, norms, statistics  # noqa: F401
from devabs.frontend.inductor import autograd, unused_outputs, wrappers
from devabs.frontend.inductor.lowered import Boxed, Lowered, lowered
from devabs.frontend.reader.wrapper import input_names
from devabs.ir.program import Origin

# Set while we compile. AOTAutograd's cache skips inner_compile, and hands back graphs through post_compile alone.
adopting: ContextVar[Callable[[CompiledFxGraph], None] | None] = ContextVar("devabs_adopting", default=None)
# Set while a frame is traced that is to be stored.
is_wanted: ContextVar[bool] = ContextVar("devabs_keeping_graphs", default=False)
_compiling: ContextVar["Kept | None"] = ContextVar("devabs_kept_graph", default=None)
_latest = threading.local()  # AOTAutograd saves its entry right after the compile of a graph's last part.
_UNLISTED = "devabs"  # This starts a key that AOTAutograd's cache never holds.


@dataclass(eq=False)
class Kept:
    """AOTAutograd's entry for one graph, which names Inductor's. With a backward, it comes once that is compiled."""

    entry: bytes | None = None
    key: str | None = None
    has_backward: bool = False
    on_entry: Callable[[], None] = lambda: None

    def expect(self) -> None:
        _latest.kept = self


@dataclass(frozen=True)
class Adoption:
    """What a wrapper's runner is told of Dynamo's graph."""

    count: int  # This counts its inputs.
    partly_written: frozenset[int]
    origins: Mapping[str, Origin]
    is_step: bool
    settings: dict[str, Any]  # Inductor has these while it compiles or loads the graph.
    kept: Kept = field(default_factory=Kept)

    def adopt(self, graph: Any, runner: Callable[[Lowered], Boxed]) -> bool:
        """Have ``runner`` supply what the graph calls, and say whether that was still to do."""
        if not isinstance(graph, CompiledFxGraph) or hasattr(graph.current_callable, "lowered"):
            return False
        found = lowered(graph, self.origins)
        is_same = not found.is_backward and len(input_names(graph.source_code)) == self.count
        found = replace(found, partly_written=self.partly_written if is_same else frozenset())
        run = runner(replace(found, is_step=self.is_step and not found.is_backward and not found.saves))
        graph.current_callable = unused_outputs.with_flags(run, found)
        self.kept.has_backward |= found.saves
        return True

    @contextlib.contextmanager
    def of_each(self, adopt: Callable[[Any], Any]) -> Iterator[None]:
        """Hand over the graphs that come from a cache, and keep AOTAutograd's entry if the frame is to be stored."""
        patches.install(adopt_cache_hit=_adopt_cache_hit, graph_key=_key, save_graph=_save, load_graph=_keep_hit)
        with (
            patches.holding(adopting, adopt),
            patches.holding(_compiling, self.kept if is_wanted.get() else None),
            autograd.lean_functions(),
        ):
            yield

    def load(self, runner: Callable[[Lowered], Boxed]) -> Callable[..., Any]:
        """Return the graph as a hit in AOTAutograd's cache would. The frame's stored guards include the entry's."""
        entry = pickle.loads(self.kept.entry or b"")
        entry.guards_expr = None
        for part in filter(None, (entry.compiled_fw, entry.compiled_bw)):
            part.load = functools.partial(wrappers.load, part)
        keywords = {"cudagraphs": BoxedBool(False), "boxed_forward_device_index": None}
        settings = self.settings | {"compile_threads": 1}  # Workers would be started, and have nothing to build.
        with self.of_each(lambda graph: self.adopt(graph, runner)), config.patch(settings):
            boxed = entry.wrap_post_compile([], entry.sanitized_aot_config, keywords)
        return torch.compiler.disable(lambda *args: boxed(list(args)))


class Compiled(NamedTuple):
    run: Callable[..., Any]
    written: frozenset[int]  # These are the positions of the inputs that it may write.
    adoption: Adoption | None = None  # The second tier has none.


def _adopt_cache_hit(original: Any, graph: CompiledFxGraph, *args: Any, **kwargs: Any) -> None:
    original(graph, *args, **kwargs)
    if adopt := adopting.get():
        adopt(graph)


def _key(original: Any, *args: Any, **kwargs: Any) -> Any:
    """AOTAutograd makes no entry of a graph that it has no key for, such as a training step."""
    from torch._functorch._aot_autograd.autograd_cache import BypassAOTAutogradCache

    if not (kept := _compiling.get()) or kept.key:  # Inductor compiles graphs of its own while it works.
        return original(*args, **kwargs)
    try:
        found = original(*args, **kwargs)
    except BypassAOTAutogradCache:
        found = _UNLISTED + uuid.uuid4().hex, []
    kept.key = found[0]
    return found


def _save(original: Any, key: str, entry: Any, *args: Any, **kwargs: Any) -> None:
    if not key.startswith(_UNLISTED):
        original(key, entry, *args, **kwargs)
    if (kept := vars(_latest).pop("kept", None)) and kept.key == key:
        _keep(kept, entry)


def _keep_hit(original: Any, entry: Any, *args: Any, **kwargs: Any) -> Any:
    kept = _compiling.get()
    unused = pickle.dumps(entry) if kept and adopting.get() else None  # Loading adds the example inputs to it.
    compiled = original(entry, *args, **kwargs)
    if kept and unused:
        kept.entry = unused
    return compiled


def _keep(kept: Kept, entry: Any) -> None:
    from torch._functorch._aot_autograd.autograd_cache import AOTAutogradCache

    kept.entry = AOTAutogradCache._pickle_entry(entry, False)
    kept.on_entry()

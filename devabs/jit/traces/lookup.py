"""Takes a stored frame in place of a trace where one fits, and stores the frames that are traced."""

import dataclasses
import inspect
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from traceback import FrameSummary
from typing import Any, NamedTuple

import torch
from torch._dynamo import config, convert_frame
from torch._dynamo.cache_size import exceeds_recompile_limit, is_recompilation
from torch._dynamo.distributed import get_compile_pg
from torch._dynamo.guards import get_and_maybe_log_recompilation_reasons
from torch._dynamo.output_graph import GraphCompileReason
from torch._dynamo.types import wrap_guarded_code
from torch._dynamo.utils import counters, graph_break_reasons
from torch._functorch import config as functorch_config

from devabs.compat import patches
from devabs.compat.versions import warn_of_trial
from devabs.execution.call import current_call
from devabs.execution.status import Status
from devabs.frontend.descriptions import Uncheckable
from devabs.frontend.guards import reads
from devabs.frontend.guards.hooks import backend_of
from devabs.frontend.inductor import adoption
from devabs.jit.traces import entry, folder, sizes, triton_hash
from devabs.jit.traces.frame import Frame
from devabs.jit.traces.steps import Reader, first_change, subject_of
from devabs.report import progress

_ACROSS_RANKS = "_sync_decision_cross_ranks", "_sync_cache_decision_cross_ranks"
# A process uses an entry once, and none of its own: whoever resets Dynamo wants a new trace.
_spent: set[Path] = set()


class _Remarks(NamedTuple):
    """What Dynamo counts of a trace, and from which its graph breaks are reported."""

    counts: dict[str, dict[str, int]]
    ends: list[tuple[str, list[tuple[str, int | None, str]]]]

    @staticmethod
    def so_far() -> tuple[dict[str, Counter[str]], int]:
        return {name: Counter(counters[name]) for name in ("graph_break", "stats")}, len(graph_break_reasons)

    @classmethod
    def since(cls, counts: dict[str, Counter[str]], ends: int) -> "_Remarks":
        stacks = ((each.reason, each.user_stack) for each in graph_break_reasons[ends:])
        return cls(
            {name: dict(Counter(counters[name]) - before) for name, before in counts.items()},
            [(reason, [(each.filename, each.lineno, each.name) for each in stack]) for reason, stack in stacks],
        )

    def repeat(self) -> None:
        for name, counts in self.counts.items():
            counters[name].update(counts)
        for reason, stack in self.ends:
            GraphCompileReason(reason, [FrameSummary(*each) for each in stack])  # It lists itself.


def install() -> None:
    reads.install()
    patches.install(compile_frame=_compile)


def _compile(original: Any, *args: Any, **kwargs: Any) -> Any:
    (bound := inspect.signature(original).bind(*args, **kwargs)).apply_defaults()
    given = bound.arguments
    given.setdefault("cache_entries", given["cache_entry"])  # It is a list from torch 2.13.
    frame, state = Frame(*(given[field.name] for field in dataclasses.fields(Frame))), current_call.get().state
    place = _folder(frame, state.status) if state and _is_usual(frame, given) else None
    if place:
        triton_hash.install()
    if state and place and (found := _loaded(frame, place, state.status)):
        warn_of_trial()
        if is_recompilation(frame.cache_size):
            entries = given.get("cache_entries_for_reasons", frame.cache_entries)
            get_and_maybe_log_recompilation_reasons(entries, frame.frame, backend_of(frame))
        return wrap_guarded_code(found)
    noted, before = reads.Reads() if place else None, _Remarks.so_far()
    with patches.holding(reads.current, noted), patches.holding(adoption.is_wanted, bool(noted)):
        result = original(*args, **kwargs)
    if state and place and noted and result.guarded_code:
        _store(frame, noted, result.guarded_code.code, _Remarks.since(*before), place, state.status)
    if state:
        folder.prune()
    return result


def _is_usual(frame: Frame, given: dict[str, Any]) -> bool:
    """Say whether the frame is ours, and nobody watches or steers its trace."""
    if getattr(backend_of(frame), "stores_traces", False) is not True:
        return False
    hooks = frame.hooks.guard_export_fn, frame.hooks.guard_filter_fn, convert_frame._bytecode_hooks
    # Ranks that compile together would wait for one that does not.
    is_joint = get_compile_pg() or any(getattr(functorch_config, name, False) for name in _ACROSS_RANKS)
    is_steered = any(hooks) or given.get("package") or is_joint or config.error_on_recompile
    return not (is_steered or exceeds_recompile_limit(frame.cache_size, frame.compile_id)[0])


def _folder(frame: Frame, status: Status) -> Path | None:
    try:
        return (root := folder.root()) and folder.of(frame, root)
    except OSError as error:
        status.not_cached(f"no trace is stored or loaded: {error}")
        return None


def _loaded(frame: Frame, place: Path, status: Status) -> Any:
    misses: list[tuple[float, str]] = []  # Each says how far an entry has got, and why it does not fit.
    with progress.stage("loading a stored trace", status.clock):
        for path, stored, reader in _fitting(frame, place, misses):
            try:
                found = entry.unpack(stored.header, stored.data, stored.graphs, reader)
            except Exception as error:  # Inductor's cache may have lost the kernels, for one.
                misses.append((2, f"its stored trace raised {type(error).__name__}: {error}"))
                continue
            if found:
                _spent.add(path)
                found[1].repeat()
                status.traces_loaded += 1
                return found[0]
            misses.append((1, "a guard of its stored trace fails"))
    if misses:
        status.not_cached(f"{frame} was traced again, because {max(misses)[1]}")
    return None


def _fitting(frame: Frame, place: Path, misses: list[tuple[float, str]]) -> Iterator[tuple[Path, folder.Entry, Reader]]:
    """Yield the entries that a trace would make again. Then yield those in which more sizes vary, if this program has
    stored them: it is likely to vary them again, and need not compile for the first that it happens to meet."""
    wider = []
    for path in folder.entries(place):
        if path in _spent:
            continue
        if not (stored := folder.load(path)):
            misses.append((0, "its stored trace is damaged"))
            continue
        header, reader = stored.header, Reader(frame)
        with torch._C.DisableTorchFunction():
            changed = first_change(reader, header.steps)
        if changed is not None:
            misses.append((changed / len(header.steps), f"{subject_of(header.steps, changed)} has changed"))
        elif (verdict := sizes.compare(frame, header.varied, reader.values)) < 0 or not _hold(header, reader):
            misses.append((1, "its sizes are new"))
        elif not verdict:
            yield path, stored, reader
        else:
            misses.append((1, "its sizes are new"))
            wider += [(path, stored, reader)] * (stored.command == folder.command())
    yield from wider


def _hold(header: entry.Header, reader: Reader) -> bool:
    try:
        return all(map(reader.evaluate, header.conditions))
    except Exception:  # To Dynamo too, a guard that raises has failed. One on the base of a view may.
        return False


def _store(frame: Frame, noted: reads.Reads, code: Any, remarks: _Remarks, place: Path, status: Status) -> None:
    try:
        with progress.stage("storing its trace", status.clock), torch._C.DisableTorchFunction():
            header, data, graphs = entry.pack(frame, noted, code, remarks)
    except Exception as error:
        reason = error if isinstance(error, Uncheckable) else f"storing it raised {type(error).__name__}: {error}"
        status.not_cached(f"each process traces {frame}, because {reason}")
        return
    if any(not (each.entry or each.has_backward) for each in graphs):
        status.not_cached(f"each process traces {frame}, because Inductor does not cache its kernels")
        return

    waiting = f"each process traces {frame}, until one has run its backward"

    def write() -> None:
        if len(entries := [each.entry for each in graphs if each.entry]) < len(graphs):
            status.uncached[waiting] = None
        else:
            status.uncached.pop(waiting, None)
            try:
                _spent.add(folder.store(place, folder.Entry(header, folder.command(), data, entries)))
            except OSError as error:
                status.not_cached(f"a trace could not be stored: {error}")
            for each in graphs:
                each.entry, each.on_entry = None, lambda: None

    for each in graphs:
        each.on_entry = write
    write()

"""Finds, for a call's sizes, a graph that also serves other sizes.

Buffers have room for somewhat more than the largest call so far, and all graphs are captured again when one outgrows
that. Graphs differ in their *rung*: the variant of the program, and the rows that its library matmuls are padded to.
All rungs are captured together, so that no later size finds its own missing.
"""

import functools
import math
import operator
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from devabs.execution.replay.outputs import Outputs
from devabs.execution.status import Status
from devabs.execution.work import ResizableWork, Signature
from devabs.pipeline.resize import Formulas, Ladder

REMEMBERED = 2048  # sets of sizes
_HEADROOM, _MOST_HEADROOM = 1.4, 4
_SEGMENT = 1 << 19  # elements that cost nothing in a device's pool, which takes memory 2 MiB at a time
_FEWEST_ROWS = 16
_ELEMENT = 4  # bytes, about
_NEGLIGIBLE, _WASTEFUL = 5e8, 2e10  # operations on padding: not worth a rung, and worth a capture in the midst of calls


def key_of(value: Any) -> object:
    if isinstance(value, torch.Tensor):
        return value.shape, value.stride()
    return value.hex() if isinstance(value, float) else value  # 0.0 equals -0.0, and NaN nothing


class Rung(NamedTuple):
    variant: int
    rows: tuple[int, ...]


class Sized:
    """One call's sizes, as the ``Work`` of a graph that serves them."""

    class Key(NamedTuple):
        """Calls with the same share a graph."""

        rung: Rung
        exact: tuple[object, ...]

    def __init__(
        self, work: ResizableWork, formulas: Formulas, values: tuple[Any, ...], bounds: list[int], key: Key
    ) -> None:
        self.work, self.formulas, self.values, self.bounds, self.key = work, formulas, values, bounds, key
        self.why_exact: str | None = None  # why its graph is not among those that the first call brought
        self.signature: Signature = work.signature
        self.outputs: tuple[int, Outputs] | None = None  # by the serial of the graph that last served it

    @property
    def streams(self) -> int:
        return self.work.streams

    def measure(self, args: list[Any]) -> bool:
        return False

    def fit_streams(self, args: list[Any], pool: Any) -> None:
        self.work.fit_to_buffers(_ELEMENT * max(self.bounds, default=0))

    def record(self, args: list[Any], streams: Sequence[Any]) -> Any:
        return self.work.record(args, streams)


class Sizer:
    """One function's, for one partition. ``prepare`` takes a call's arguments, once the partition has run."""

    def __init__(
        self,
        prepare: Callable[[list[Any]], tuple[Ladder, Sequence[ResizableWork]]],
        keyed: Sequence[int],
        status: Status,
        has_pools: bool,
    ) -> None:
        self._slack, self._headroom = _SEGMENT * has_pools, _HEADROOM
        self._prepare, self._keyed, self._status = prepare, keyed, status
        self._ladder: Ladder
        self._works: Sequence[ResizableWork] = ()
        self._known: OrderedDict[object, Sized | None] = OrderedDict()
        self._peaks: list[tuple[Any, ...]] = []  # the symbols of each call that has outgrown the buffers
        self._limits: dict[int, tuple[list[int], list[int]]] = {}
        self._rungs: list[tuple[float, Rung]] = []
        self._unknown: dict[int, list[object]] = {}  # the first layouts of the inputs that have no formulas
        self._first_key: object = None
        self._too_large, self._refusal = math.inf, ""
        self.generation = 0

    def fit(self, args: list[Any]) -> Sized | None:
        """None if these sizes need a graph of their own. If the ``generation`` changes, the old graphs must go."""
        key = tuple(map(key_of, map(args.__getitem__, self._keyed)))
        if key in self._known:
            self._known.move_to_end(key)
            return self._known[key]
        self._first_key = key if self._first_key is None else self._first_key
        found = self._refusal or self._fit(args)
        reason = found if isinstance(found, str) else found.why_exact
        if reason and key != self._first_key:
            self._status.note("new capture", f"new sizes need graphs of their own, because {reason}")
        if len(self._known) >= REMEMBERED:
            self._known.popitem(last=False)
        self._known[key] = None if isinstance(found, str) else found
        return self._known[key]

    def _fit(self, args: list[Any]) -> Sized | str:
        if not self._works:
            self._ladder, self._works = self._prepare(args)
            self._first = self._ladder.symbols(args)
        ladder, symbols = self._ladder, self._ladder.symbols(args)
        variant = ladder.variant(load := ladder.load(symbols))
        formulas = ladder.each[variant]
        if formulas.is_fixed:
            return next(iter(formulas.exact.values()))
        if not formulas.allows(symbols):
            return "they are beyond what a kernel was built for, as 0 is"
        values, rows, needs = formulas.sizes(symbols), formulas.rows(symbols), formulas.extents(symbols)
        if sum(needs) >= self._too_large:
            return "there is no memory for buffers that would serve larger ones too"
        capacities, most_rows = self._limits_of(variant)
        fits = bool(self._peaks) and all(map(operator.le, [*needs, *rows], capacities + most_rows))
        if not (fits and all(need <= capacities[number] for number, need in formulas.reaches(symbols, most_rows))):
            if self._status.frozen:
                return "they outgrow the buffers of a frozen function"
            self._grow([*self._peaks, symbols])
        rung = next((rung for most, rung in self._rungs if rung.variant == variant and load <= most), None)
        useful = formulas.flops(symbols, rows)
        if rung is None or formulas.flops(symbols, rung.rows) - useful > max(_WASTEFUL, useful / 8):
            rung = Rung(variant, tuple(map(min, map(_finely, rows), self._limits_of(variant)[1])))
        return self._sized(rung, args, symbols, values)

    def _sized(self, rung: Rung, args: list[Any], symbols: tuple[Any, ...], values: tuple[Any, ...]) -> Sized:
        formulas = self._ladder.each[rung.variant]
        fixed = [key_of(symbols[number]) for number in formulas.exact_symbols]
        unknown = [key_of(args[position]) for position in formulas.unknown_inputs if position in self._keyed]
        bounds = [*self._limits_of(rung.variant)[0], *rung.rows]
        sized = Sized(self._works[rung.variant], formulas, values, bounds, Sized.Key(rung, (*fixed, *unknown)))
        if changed := [n for n in formulas.exact_symbols if key_of(symbols[n]) != key_of(self._first[n])]:
            sized.why_exact = formulas.exact_symbols[changed[0]]
        elif self._unknown.setdefault(rung.variant, unknown) != unknown:
            sized.why_exact = "no formula gives the layout of an input"
        return sized

    def _limits_of(self, variant: int) -> tuple[list[int], list[int]]:
        """Its buffers' capacities, and the most rows that they can be padded to."""
        if variant not in self._limits:
            formulas = self._ladder.each[variant]
            capacities, rows = (
                [math.ceil(max(column) * self._headroom) for column in zip(*map(needs, self._peaks))]
                for needs in (formulas.extents, formulas.rows)
            )
            for peak in self._peaks:
                for number, need in formulas.reaches(peak, rows):
                    capacities[number] = max(capacities[number], need)
            self._limits[variant] = capacities, rows
        return self._limits[variant]

    def _grow(self, peaks: list[tuple[Any, ...]]) -> None:
        ladder = self._ladder
        self._peaks, self._limits, self._rungs = peaks, {}, []
        self._known.clear()
        self.generation += 1
        elements = max((sum(ladder.each[-1].extents(peak)) for peak in peaks), default=0)
        self._headroom = min(max(_HEADROOM, self._slack / max(elements, 1)), _MOST_HEADROOM)
        top = max((ladder.load(peak) for peak in peaks), default=0) * self._headroom
        for level in reversed(list(_levels(top)) if peaks else []):
            variant = ladder.variant(level)
            rung = Rung(variant, tuple(min(level, most) for most in self._limits_of(variant)[1]))
            above, flops = (
                self._rungs[0][1] if self._rungs else None,
                functools.partial(ladder.each[variant].flops, peaks[-1]),
            )
            if not (above and above.variant == variant and flops(above.rows) - flops(rung.rows) < _NEGLIGIBLE):
                self._rungs.insert(0, (level, rung))

    def others(self, args: list[Any]) -> Iterator[Sized]:
        """The rungs to capture beside this call's, with its sizes. Their replays will set their own."""
        ladder, symbols = self._ladder, self._ladder.symbols(args)
        for _, rung in self._rungs:
            formulas = ladder.each[rung.variant]
            if not formulas.is_fixed and formulas.allows(symbols):
                if not (other := self._sized(rung, args, symbols, formulas.sizes(symbols))).why_exact:
                    yield other

    @property
    def is_refused(self) -> bool:
        return bool(self._refusal)

    def refuse(self, reason: str) -> None:
        if not self._refusal:
            self._refusal = reason
            self._known.clear()

    def shrink(self, sized: Sized) -> None:
        """There was no room for this call's graph. Smaller calls start afresh."""
        self._too_large = sum(sized.values[slot] for slot in sized.formulas.resizable.extents)
        self._grow([])


def _levels(top: float) -> Iterator[int]:
    """Powers of two and, from 128 on, the halves between them, until one is no less than ``top``."""
    level = _FEWEST_ROWS
    yield level
    while level < top:
        is_power = not level & (level - 1)
        yield (level := level * 2 if level < 128 else level * 3 // 2 if is_power else level * 4 // 3)


def _finely(rows: int) -> int:
    """Rounded up by an eighth at most."""
    step = 1 << max(rows.bit_length() - 4, 0)
    return -(-rows // step) * step

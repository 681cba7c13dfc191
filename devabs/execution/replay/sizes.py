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
from devabs.passes.arena import aligned
from devabs.pipeline.resize import Formulas, Ladder

REMEMBERED = 2048  # sets of sizes
_HEADROOM, _MOST_HEADROOM = 1.4, 16
_SMALL = 8  # a buffer that is so many times smaller than the largest gets its headroom twice
_FEWEST_ROWS = 16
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
        self.arena_bytes = 0  # that serve all rungs
        self.signature: Signature = work.signature
        self.outputs: tuple[int, Outputs] | None = None  # by the serial of the graph that last served it

    @property
    def streams(self) -> int:
        return self.work.streams

    def placed(self, args: Sequence[Any]) -> tuple[dict[Any, int], int]:
        return _placed(self.work, self.formulas, self.bounds, args)

    def measure(self, args: list[Any]) -> bool:
        return False

    def fit_streams(self, args: list[Any], pool: Any) -> None:
        """``placed`` does that."""

    def record(self, args: list[Any], streams: Sequence[Any]) -> Any:
        return self.work.record(args, streams)


class Sizer:
    """One function's, for one partition. ``prepare`` takes a call's arguments, once the partition has run.

    ``free_bytes`` says how large the buffers can be at next to no cost.
    """

    def __init__(
        self,
        prepare: Callable[[list[Any]], tuple[Ladder, Sequence[ResizableWork]]],
        keyed: Sequence[int],
        status: Status,
        free_bytes: Callable[[], int],
    ) -> None:
        self._free_bytes, self._headroom = free_bytes, _HEADROOM
        self._prepare, self._keyed, self._status = prepare, keyed, status
        self._ladder: Ladder
        self._works: Sequence[ResizableWork] = ()
        self._known: OrderedDict[object, Sized | None] = OrderedDict()
        self._peaks: list[tuple[Any, ...]] = []  # the symbols of each call that has outgrown the buffers
        self._limits: dict[int, tuple[list[int], list[int]]] = {}
        self._rungs: list[tuple[float, Rung]] = []
        self._unknown: dict[int, list[object]] = {}  # the first layouts of the inputs that have no formulas
        self._first_key: object = None
        self._arena_bytes = 0
        self._peak = 0  # their greatest load
        self._too_large, self._refusal = math.inf, ""
        self.generation = 0

    def fit(self, args: list[Any]) -> Sized | None:
        """None if these sizes need a graph of their own. If the ``generation`` changes, the old graphs must go."""
        key = tuple(map(key_of, map(args.__getitem__, self._keyed)))
        if key in self._known:
            self._known.move_to_end(key)
            return self._known[key]
        self._first_key = key if self._first_key is None else self._first_key
        if not (self._works or self._refusal):
            self._set_up(args)
        found = self._refusal or self._fit(args)
        reason = found if isinstance(found, str) else found.why_exact
        if reason and key != self._first_key:
            self._status.note("new capture", f"new sizes need graphs of their own, because {reason}")
        if len(self._known) >= REMEMBERED:
            self._known.popitem(last=False)
        self._known[key] = None if isinstance(found, str) else found
        return self._known[key]

    def _set_up(self, args: list[Any]) -> None:
        try:
            self._ladder, self._works = self._prepare(args)
        except (ArithmeticError, TypeError, AttributeError, OSError) as error:  # a formula, or a backend's launcher
            self.refuse(f"building for other sizes failed with {type(error).__name__}: {error}".partition("\n")[0])
        else:
            self._first = self._ladder.symbols(args)

    def _fit(self, args: list[Any]) -> Sized | str:
        ladder, symbols = self._ladder, self._ladder.symbols(args)
        variant = ladder.variant(load := ladder.load(symbols))
        if load <= self._peak * _HEADROOM:
            variant = next((rung.variant for most, rung in self._rungs if load <= most), variant)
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
        has_a_rung = load <= self._peak * _HEADROOM or any(rung.variant == variant for _, rung in self._rungs)
        if not (
            fits
            and has_a_rung
            and all(need <= capacities[number] for number, need in formulas.reaches(symbols, most_rows))
        ):
            if self._status.frozen:
                return "they outgrow the buffers of a frozen function"
            self._grow(symbols, args)
            return self._fit(args)
        rung = next((rung for most, rung in self._rungs if rung.variant == variant and load <= most), None)
        if rung and not all(map(operator.le, rows, rung.rows)):
            rung = None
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
        sized.arena_bytes = self._arena_bytes
        if changed := [n for n in formulas.exact_symbols if key_of(symbols[n]) != key_of(self._first[n])]:
            sized.why_exact = formulas.exact_symbols[changed[0]]
        elif self._unknown.setdefault(rung.variant, unknown) != unknown:
            sized.why_exact = "no formula gives the layout of an input"
        return sized

    def _limits_of(self, variant: int) -> tuple[list[int], list[int]]:
        """Its buffers' capacities, and the most rows that they can be padded to."""
        if variant not in self._limits:
            formulas = self._ladder.each[variant]
            extents, most = (list(map(max, zip(*map(of, self._peaks)))) for of in (formulas.extents, formulas.rows))
            small = max(extents, default=0) / _SMALL  # such as masks, which grow with the square of a length
            capacities = [math.ceil(each * self._headroom * (_HEADROOM if each < small else 1)) for each in extents]
            rows = [math.ceil(each * self._headroom) for each in most]
            for peak in self._peaks:
                for number, need in formulas.reaches(peak, rows):
                    capacities[number] = max(capacities[number], need)
            self._limits[variant] = capacities, rows
        return self._limits[variant]

    def _grow(self, symbols: tuple[Any, ...], args: list[Any]) -> None:
        ladder = self._ladder
        self._start_over([*self._peaks, symbols])
        self._peak = peak = max(map(ladder.load, self._peaks))
        self._headroom, variant = 1.0, ladder.variant(peak)
        self._headroom = min(max(_HEADROOM, self._free_bytes() / self._bytes_of(variant, args)), _MOST_HEADROOM)
        self._limits, top = {}, peak * self._headroom
        for level in reversed(list(_levels(top))):
            variant = ladder.without_new_libraries(peak, min(level, top))
            rung = Rung(variant, tuple(min(level, most) for most in self._limits_of(variant)[1]))
            flops = functools.partial(ladder.each[variant].flops, symbols)
            above = self._rungs[0][1] if self._rungs else None
            if not (above and above.variant == variant and flops(above.rows) - flops(rung.rows) < _NEGLIGIBLE):
                self._rungs.insert(0, (level, rung))
        variants = {rung.variant for _, rung in self._rungs if not ladder.each[rung.variant].is_fixed}
        self._arena_bytes = max((self._bytes_of(variant, args) for variant in variants), default=0)

    def _start_over(self, peaks: list[tuple[Any, ...]]) -> None:
        self._peaks, self._limits, self._rungs, self._peak = peaks, {}, [], 0
        self._known.clear()
        self.generation += 1

    def _bytes_of(self, variant: int, args: list[Any]) -> int:
        return _placed(self._works[variant], self._ladder.each[variant], self._limits_of(variant)[0], args)[1] or 1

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
        self._start_over([])


def _placed(
    work: ResizableWork, formulas: Formulas, bounds: list[int], args: Sequence[Any]
) -> tuple[dict[Any, int], int]:
    """Where in the arena its buffers lie, by name, and its inputs' copies, by position. Also the bytes of all."""
    capacities = formulas.resizable.capacities
    offsets, end = work.placed({name: size * bounds[capacities[name]] for name, size in formulas.itemsizes.items()})
    found = dict[Any, int](offsets)
    for position, number in formulas.sized_inputs.items():
        found[position], end = end, end + aligned(bounds[number] * args[position].itemsize)
    return found, end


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

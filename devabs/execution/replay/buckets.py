"""Finds, for a call's sizes, a graph that also serves other sizes.

Buffers have room for somewhat more than the largest call so far, and all graphs are captured again when one outgrows
that. Graphs differ in their *bucket*: the variant of the program, and the rows that its library matmuls are padded to.
All buckets are captured together, so that no later size finds its own missing.
"""

import functools
import math
import operator
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from devabs.execution.replay.leases import BlockLayout, is_leased
from devabs.execution.status import Status
from devabs.execution.work import ResizableWork
from devabs.passes.arena import aligned
from devabs.pipeline.formulas import Formulas, PlanFormulas

REMEMBERED = 2048  # So many sets of sizes are remembered.
_HEADROOM, _MOST_HEADROOM = 1.4, 16
_IN_TRAINING, _SPARE = 1.125, 48 << 20  # That is the headroom there, unless these bytes are more.
_SMALL = 8  # A buffer that is so many times smaller than the largest gets its headroom twice.
_FEWEST_ROWS = 16
# A bucket must save so many operations on padding: the first at a coarse level, and the second at a fine one.
_NEGLIGIBLE, _WASTEFUL = 5e8, 2e10
_WASTEFUL_IN_TRAINING = 2e11  # There, a bucket that saves less must halve the work.


def key_of(value: Any) -> object:
    if isinstance(value, torch.Tensor):
        return value.shape, value.stride()
    return value.hex() if isinstance(value, float) else value  # 0.0 equals -0.0, and NaN nothing.


class Bucket(NamedTuple):
    variant: int
    rows: tuple[int, ...]


class Sizes:
    """One call's sizes, and the work of the bucket that serves them."""

    def __init__(
        self, work: ResizableWork, formulas: Formulas, values: tuple[Any, ...], bounds: list[int], key: object
    ) -> None:
        self.work, self.formulas, self.values, self.bounds = work, formulas, values, bounds
        self.key = key  # Calls with the same key share a graph.
        self.why_specialized: str | None = None  # Why its graph is not among those that the first call brought.
        self.arena_bytes = 0  # So many serve all buckets.
        self.saved: BlockLayout | None = None
        self.outputs: tuple[int, Any] | None = None  # This goes by the serial of the graph that last served it.

    def placed(self, args: Sequence[Any]) -> tuple[dict[Any, int], int]:
        return _placed(self.work, self.formulas, self.bounds, args)

    def copied(self, args: Sequence[Any]) -> dict[int, int]:
        return _copied(self.formulas, args)

    def input_slots(self) -> dict[int, int]:
        """Return the slot of each varying input's extent, by its position."""
        extents = self.formulas.resizable.extents
        return {position: extents[number] for position, number in self.formulas.sized_inputs.items()}


class Buckets:
    """Maps one function's calls of one partition to buckets. ``prepare`` takes a call's arguments, once it has run.

    ``free_bytes`` says how large the buffers can be at next to no cost.
    """

    def __init__(
        self,
        prepare: Callable[[list[Any]], tuple[PlanFormulas, Sequence[ResizableWork]]],
        keyed: Sequence[int],
        status: Status,
        free_bytes: Callable[[], int],
        trains: bool,
    ) -> None:
        self._trains, self._fewest = trains, math.inf  # That is the least row count so far.
        self._saved: BlockLayout | None = None
        self._free_bytes, self._headroom = free_bytes, _HEADROOM
        self._prepare, self._keyed, self._status = prepare, keyed, status
        self._plan: PlanFormulas
        self._works: Sequence[ResizableWork] = ()
        self._known: OrderedDict[object, Sizes | None] = OrderedDict()
        self._peaks: list[tuple[Any, ...]] = []  # These are the symbols of each call that has outgrown the buffers.
        self._limits: dict[int, tuple[list[int], list[int]]] = {}
        self._buckets: list[tuple[float, Bucket]] = []
        self._unknown: dict[int, list[object]] = {}  # These are the first layouts of the inputs that have no formulas.
        self._first_key: object = None
        self._arena_bytes = 0
        self._peak = 0  # This is their greatest row count.
        self._too_large, self._refusal = math.inf, ""
        self.generation = 0

    def fit(self, args: list[Any]) -> Sizes | None:
        """Return None if these sizes need a graph of their own.

        If the ``generation`` changes, the old graphs must go.
        """
        key = tuple(map(key_of, map(args.__getitem__, self._keyed)))
        if (known := self._known.get(key, False)) is not False:  # A backward's key is long, and is hashed once.
            return known  # type: ignore[return-value]
        self._first_key = key if self._first_key is None else self._first_key
        if not (self._works or self._refusal):
            self._set_up(args)
        found = self._refusal or self._fit(args)
        reason = found if isinstance(found, str) else found.why_specialized
        if reason and key != self._first_key:
            self._status.note("new capture", f"new sizes need graphs of their own, because {reason}")
        if len(self._known) >= REMEMBERED:
            self._known.popitem(last=False)
        self._known[key] = None if isinstance(found, str) else found
        return self._known[key]

    def _set_up(self, args: list[Any]) -> None:
        try:
            self._plan, self._works = self._prepare(args)
        # A formula or a backend's launcher has failed.
        except (ArithmeticError, TypeError, AttributeError, OSError) as error:
            self.refuse(f"building for other sizes failed with {type(error).__name__}: {error}".partition("\n")[0])
        else:
            self._first = self._plan.symbols(args)

    def _fit(self, args: list[Any]) -> Sizes | str:
        plan, symbols = self._plan, self._plan.symbols(args)
        variant = plan.variant(row_count := plan.row_count(symbols))
        self._fewest = min(self._fewest, row_count)
        if row_count <= self._peak * _HEADROOM:
            variant = next((bucket.variant for most, bucket in self._buckets if row_count <= most), variant)
        formulas = plan.each[variant]
        if formulas.is_fixed:
            return next(iter(formulas.specialized.values()))
        if not formulas.allows(symbols):
            return "they are beyond what a kernel was built for, as 0 is"
        values, rows, needs = formulas.sizes(symbols), formulas.rows(symbols), formulas.extents(symbols)
        if sum(needs) >= self._too_large:
            return "there is no memory for buffers that would serve larger ones too"
        capacities, most_rows = self._limits_of(variant)
        fits = bool(self._peaks) and all(map(operator.le, [*needs, *rows], capacities + most_rows))
        has_a_bucket = row_count <= self._peak * _HEADROOM or any(
            bucket.variant == variant for _, bucket in self._buckets
        )
        if not (
            fits
            and has_a_bucket
            and all(need <= capacities[number] for number, need in formulas.reaches(symbols, most_rows))
        ):
            if self._status.frozen:
                return "they outgrow the buffers of a frozen function"
            self._grow(symbols, args)
            return self._fit(args)
        bucket = next(
            (bucket for most, bucket in self._buckets if bucket.variant == variant and row_count <= most), None
        )
        if bucket is None or not all(map(operator.le, rows, bucket.rows)):
            bucket = Bucket(variant, tuple(most_rows))
        return self._sizes(bucket, args, symbols, values)

    def _sizes(self, bucket: Bucket, args: list[Any], symbols: tuple[Any, ...], values: tuple[Any, ...]) -> Sizes:
        formulas = self._plan.each[bucket.variant]
        fixed = [key_of(symbols[number]) for number in formulas.specialized]
        unknown = [key_of(args[position]) for position in formulas.unknown_inputs if position in self._keyed]
        bounds = [*self._limits_of(bucket.variant)[0], *bucket.rows]
        sizes = Sizes(self._works[bucket.variant], formulas, values, bounds, (bucket, *fixed, *unknown))
        sizes.arena_bytes, sizes.saved = self._arena_bytes, self._saved
        if changed := [n for n in formulas.specialized if key_of(symbols[n]) != key_of(self._first[n])]:
            sizes.why_specialized = formulas.specialized[changed[0]]
        elif self._unknown.setdefault(bucket.variant, unknown) != unknown:
            sizes.why_specialized = "no formula gives the layout of an input"
        return sizes

    def _limits_of(self, variant: int) -> tuple[list[int], list[int]]:
        """Return its buffers' capacities, and the most rows that they can be padded to."""
        if variant not in self._limits:
            formulas = self._plan.each[variant]
            extents, most = (list(map(max, zip(*map(of, self._peaks)))) for of in (formulas.extents, formulas.rows))
            small = max(extents, default=0) / _SMALL  # Masks are among them, and grow with the square of a length.
            small = min(small, _SPARE / 64) if self._trains else small
            capacities = [
                each if is_fixed else math.ceil(each * self._headroom * (_HEADROOM if each < small else 1))
                for each, is_fixed in zip(extents, formulas.fixed_extents)
            ]
            rows = [math.ceil(each * self._headroom) for each in most]
            for peak in self._peaks:
                for number, need in formulas.reaches(peak, rows):
                    capacities[number] = max(capacities[number], need)
            self._limits[variant] = capacities, rows
        return self._limits[variant]

    def _grow(self, symbols: tuple[Any, ...], args: list[Any]) -> None:
        plan = self._plan
        self._start_over([*self._peaks, symbols])
        self._peak = peak = max(map(plan.row_count, self._peaks))
        self._headroom, variant = 1.0, plan.variant(peak)
        needed = self._bytes_of(variant, args) + self._block_of(variant).size
        wanted = max(_IN_TRAINING, 1 + _SPARE / needed) if self._trains else max(_HEADROOM, self._free_bytes() / needed)
        self._headroom = min(wanted, _MOST_HEADROOM)
        self._limits, top = {}, peak * self._headroom
        # A step takes long to capture, and so gets few buckets, and none below the sizes that have come.
        for level in reversed([each for each in _levels(top) if not self._trains or each >= self._fewest]):
            variant = plan.without_new_libraries(peak, min(level, top))
            bucket = Bucket(variant, tuple(min(level, most) for most in self._limits_of(variant)[1]))
            flops = functools.partial(plan.each[variant].flops, symbols)
            above = self._buckets[0][1] if self._buckets else None
            if not above or above.variant != variant or self._pays(level, flops(bucket.rows), flops(above.rows)):
                self._buckets.insert(0, (level, bucket))
        variants = {bucket.variant for _, bucket in self._buckets if not plan.each[bucket.variant].is_fixed}
        self._arena_bytes = max((self._bytes_of(variant, args) for variant in variants), default=0)
        self._saved = block if (block := self._block_of(variant)).parts else None

    def _pays(self, level: int, flops: int, above: int) -> bool:
        """Say whether a bucket saves enough of the operations of the one above it."""
        if self._trains:
            return above - flops >= (_NEGLIGIBLE if 2 * flops <= above else _WASTEFUL_IN_TRAINING)
        return above - flops >= (_NEGLIGIBLE if _is_coarse(level) else _WASTEFUL)

    def _start_over(self, peaks: list[tuple[Any, ...]]) -> None:
        self._peaks, self._limits, self._buckets, self._peak = peaks, {}, [], 0
        self._known.clear()
        self.generation += 1

    def _bytes_of(self, variant: int, args: list[Any]) -> int:
        return _placed(self._works[variant], self._plan.each[variant], self._limits_of(variant)[0], args)[1] or 1

    def _block_of(self, variant: int) -> BlockLayout:
        """Only training saves anything, and it has one variant."""
        formulas, capacities, parts, end = self._plan.each[variant], self._limits_of(variant)[0], {}, 0
        for name in sorted(formulas.resizable.saved):
            size = capacities[formulas.resizable.capacities[name]] * (dtype := formulas.dtypes[name]).itemsize
            parts[name], end = (range(end, end + size), dtype), end + aligned(size)
        return BlockLayout(parts, end)

    def others(self, args: list[Any]) -> Iterator[Sizes]:
        """Yield the buckets to capture beside this call's, with its sizes. Their replays will set their own."""
        plan, symbols = self._plan, self._plan.symbols(args)
        for _, bucket in self._buckets:
            formulas = plan.each[bucket.variant]
            if not formulas.is_fixed and formulas.allows(symbols):
                if not (other := self._sizes(bucket, args, symbols, formulas.sizes(symbols))).why_specialized:
                    yield other

    @property
    def is_refused(self) -> bool:
        return bool(self._refusal)

    def refuse(self, reason: str) -> None:
        if not self._refusal:
            self._refusal = reason
            self._known.clear()

    def shrink(self, sizes: Sizes) -> None:
        """There was no room for this call's graph. Smaller calls start afresh."""
        self._too_large = sum(sizes.values[slot] for slot in sizes.formulas.resizable.extents)
        self._start_over([])


def _placed(
    work: ResizableWork, formulas: Formulas, bounds: list[int], args: Sequence[Any]
) -> tuple[dict[Any, int], int]:
    """Return where in the arena its buffers lie, by name, and its inputs' copies, by position.

    Also the bytes of all.
    """
    capacities, saved = formulas.resizable.capacities, formulas.resizable.saved
    scratch = ((name, dtype) for name, dtype in formulas.dtypes.items() if name not in saved)
    offsets, end = work.placed({name: dtype.itemsize * bounds[capacities[name]] for name, dtype in scratch})
    found = dict[Any, int](offsets)
    for position, number in _copied(formulas, args).items():
        found[position], end = end, end + aligned(bounds[number] * args[position].itemsize)
    return found, end


def _copied(formulas: Formulas, args: Sequence[Any]) -> dict[int, int]:
    """Return the capacities of the varying inputs that are copied. What was saved stays, unless it is padded."""
    return {p: n for p, n in formulas.sized_inputs.items() if p in formulas.padded_inputs or not is_leased(args[p])}


def _levels(top: float) -> Iterator[int]:
    """Yield powers of two and the quarters between them, until one is no less than ``top``."""
    yield (level := _FEWEST_ROWS)
    while level < top:
        yield (level := level + (1 << level.bit_length() - 3))


def _is_coarse(level: int) -> bool:
    """Those are powers of two and, from 128 on, the halves between them."""
    return not level % (1 << level.bit_length() - 1 - (level >= 128))

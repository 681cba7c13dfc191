"""Offers a program's library calls to a backend's own kernels. One table serves replay, export and the C++ wrapper."""

import functools
from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from devabs.ir.program import Program
from devabs.ir.sizes import PAD_ROWS, is_padded
from devabs.ir.variants import Variant, Variants
from devabs.overrides import DeviceOpOverrides
from devabs.passes.factors import lay_out_factors
from devabs.passes.padding import freely, paddings
from devabs.passes.table import Pass, run_passes
from devabs.pipeline.formulas import holds_at, known_shapes
from devabs.runtime.binaries import Binary, LoadedKernel
from devabs.selection import own_builds, own_kernels, varying
from devabs.selection.epilogue import candidates
from devabs.selection.forward_rows import forward_rows
from devabs.selection.int8_weights import read_int8_weights
from devabs.selection.own_kernels import Selection
from devabs.selection.patterns import library_calls
from devabs.selection.patterns.layouts import MATMUL, Call, Layouts
from devabs.selection.producers.candidates import fuse_producers
from devabs.selection.split_attention import split_attention
from devabs.selection.symbolic import Sizing
from devabs.selection.triton_binaries import Format


@dataclass(frozen=True)
class _Target:
    """With a ``sizing`` the table takes the calls whose sizes vary, and otherwise those of fixed sizes."""

    graph: "KernelSelector"
    ops: DeviceOpOverrides
    index: int
    sizing: Sizing | None = None
    padded: Container[int] = ()  # A library can do these launches on padded rows.
    in_cpp: bool = False  # C++ takes plain matmuls alone, as binaries, and may keep the library's call beside one.
    left_out: Container[int] = ()  # These launches are not offered.
    _found: dict[object, Any] = field(default_factory=dict)

    @property
    def fuses_freely(self) -> bool:
        return not (self.sizing or self.in_cpp)

    @property
    def programmatic(self) -> bool:
        return bool(self.ops.kernel_prologue(self.index))

    def offer(self, operator: str, calls: Any, options: Mapping[str, Any]) -> Any:
        return self.ops.own_kernel(f"sized {operator}" if self.sizing else operator, calls, options, self.index)

    def once(self, find: Callable[[Selection, "_Target"], Any], selection: Selection) -> Any:
        """The table runs for each count of rows, and what it finds in the program is the same for all."""
        if find not in self._found:
            self._found[find] = find(selection, self)
        return self._found[find]


def _calls(selection: Selection, to: _Target) -> dict[int, Call]:
    program = selection.program
    calls = library_calls.find(program, Layouts(to.graph.layouts, to.sizing))
    if not to.fuses_freely:
        calls = varying.aligned_among(calls, program, to.graph.aligned)
    if to.sizing:
        calls = varying.varying_among(calls, to.padded)
    offered = ((index, call) for index, call in calls.items() if index not in to.left_out)
    return {index: call for index, call in offered if call.operator == MATMUL or not to.in_cpp}


def _padded(program: Program, whole: Program, example: Mapping[str, Any]) -> set[int]:
    """Return the matmuls that a library can do at a fixed size."""
    found = freely(paddings(program, known_shapes(program, whole), holds_at(list(example), list(example.values()))))
    return found | {n for n, each in enumerate(program.launches) if each.name != PAD_ROWS and is_padded(each.code)}


def _epilogues(selection: Selection, to: _Target) -> dict[int, candidates.Epilogue]:
    return candidates.find(selection.program, selection.calls, to.graph.namespace, to.sizing)


def _freely(to: _Target) -> bool:
    return to.fuses_freely


SELECT = [
    Pass("match_library_calls", lambda found, to: replace(found, calls=to.once(_calls, found))),
    Pass("forward_rows", lambda found, to: forward_rows(found, to.offer, to.programmatic), _freely),
    Pass("split_attention", lambda found, to: split_attention(found, to.offer, to.ops.info.torch_device), _freely),
    Pass("read_int8_weights", lambda found, to: read_int8_weights(found, to.graph.namespace, to.offer), _freely),
    Pass("note_constant_weights", lambda found, _: own_kernels.note_constant_weights(found), _freely),
    Pass("fuse_horizontally", lambda found, to: own_kernels.fuse_horizontally(found, to.offer)),
    Pass(
        "fuse_epilogues",
        lambda found, to: own_kernels.fuse_epilogues(found, to.once(_epilogues, found), to.offer),
        lambda to: not to.in_cpp,
    ),
    Pass("fuse_producers", lambda found, to: fuse_producers(found, to.graph.namespace, to.offer), _freely),
    # The other choices become binaries, once all of them have been built together.
    Pass(
        "substitute_kernels",
        lambda found, to: own_kernels.substitute(found, to.ops.info.torch_device, to.programmatic),
        _freely,
    ),
]


@dataclass(frozen=True)
class KernelSelector:
    """Offers one graph's library calls to any backend."""

    layouts: Layouts
    namespace: Mapping[str, Any]
    aligned: frozenset[str]
    trains: bool

    def for_capture(self, program: Program, ops: DeviceOpOverrides, index: int) -> Selection:
        """Launched from Python one by one, a Triton kernel costs the host more than it saves the device."""
        if "own_kernels" not in ops.capabilities:
            return Selection(program)
        selection: Selection = run_passes(SELECT, Selection(program), _Target(self, ops, index))
        if "binary_kernels" in ops.capabilities:
            with ops.device_guard(index):
                own_builds.build_together(selection.kernels.values())
        return selection

    def _for_cpp(self, program: Program, ops: DeviceOpOverrides, index: int) -> tuple[Program, dict[str, Binary]]:
        """A binary costs the host far less than a library does."""
        binaries = dict[str, Binary]()
        for sizing in (None, varying.few_rows(program)) if program.scalars else (None,):
            target = _Target(self, ops, index, sizing, range(len(program.launches)), in_cpp=True)
            program = varying.as_branches(
                run_passes(SELECT, Selection(program), target), sizing, binaries, Format(ops, index)
            )
        return program, binaries

    def vary(
        self, program: Program, whole: Program, ops: DeviceOpOverrides, index: int, example: Mapping[str, Any]
    ) -> tuple[Variants, dict[str, Binary]]:
        """Choose for a partition whose sizes vary. ``example`` has one call's symbols."""
        if not {"own_kernels", "binary_kernels"} <= ops.capabilities:
            return Variants.of(program), {}
        padded = _padded(program, whole, example)
        target = functools.cache(lambda sizing: _Target(self, ops, index, sizing, padded))
        calls = _calls(Selection(program), target(Sizing([example])))

        def select(sizing: Sizing) -> Selection:
            return run_passes(SELECT, Selection(program), target(sizing))

        with ops.device_guard(index):
            return varying.variants(program, calls, example, select, Format(ops, index))

    def _for_training(
        self, program: Program, whole: Program, ops: DeviceOpOverrides, index: int, example: Any, own_kernels: bool
    ) -> tuple[Variants, dict[str, Binary]]:
        """Return one variant, in which libraries do all that they can, so that what is saved has one layout.

        Attention goes first. Its results are then buffers of ours, which can be padded.
        """
        variant, binaries = Variant(None, program), dict[str, Binary]()

        def select(left_out: Container[int]) -> Variant:
            if not (own_kernels and {"own_kernels", "binary_kernels"} <= ops.capabilities):
                return variant
            target = _Target(self, ops, index, sizing := Sizing([example]), left_out=left_out)
            with ops.device_guard(index):
                chosen = run_passes(SELECT, Selection(variant.program), target)
                return varying.single(chosen, sizing, variant.requirements, binaries, Format(ops, index))

        variant = select({n for n, each in enumerate(program.launches) if "devabs::attention" not in each.name})
        if not (ops.queues_on_host and ops.info.resizes_library_calls):
            variant = variant._replace(program=lay_out_factors(variant.program, known_shapes(variant.program, whole)))
        return Variants(0, (select(_padded(variant.program, whole, example)),)), binaries

    def variants(
        self, program: Program, whole: Program, ops: DeviceOpOverrides, index: int, example: Any, own_kernels: bool
    ) -> tuple[Variants, dict[str, Any]]:
        """This is ``vary``, once Inductor's kernels have run, with those as binaries too.

        Also return what they call.
        """
        if self.trains:
            found, own = self._for_training(program, whole, ops, index, example, own_kernels)
        else:
            found, own = self.vary(program, whole, ops, index, example) if own_kernels else (Variants.of(program), {})
        if "binary_kernels" not in ops.capabilities:
            return found, {}
        found, binaries = varying.with_binaries(found, self.namespace, Format(ops, index))
        return found, {name: LoadedKernel(binary, ops, index) for name, binary in (binaries | own).items()}

    def __call__(
        self, program: Program, ops: DeviceOpOverrides, index: int, in_cpp: bool
    ) -> tuple[Variants, dict[str, Any]]:
        """Return the program with the backend's kernels, and what it calls them by."""
        if not in_cpp:
            selection = self.for_capture(program, ops, index)
            return Variants.of(selection.program), {name: kernel.function for name, kernel in selection.kernels.items()}
        if ops.streams_are_wrapped or not {"own_kernels", "binary_kernels"} <= ops.capabilities:
            return Variants.of(program), {}
        program, binaries = self._for_cpp(program, ops, index)
        return Variants.of(program), {name: LoadedKernel(binary, ops, index) for name, binary in binaries.items()}

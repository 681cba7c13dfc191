"""From Inductor's wrapper to a program, and from that to the program with a backend's own kernels."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from devabs.frontend.inductor.lowered import Lowered
from devabs.frontend.reader.wrapper import Reading
from devabs.ir.program import Program
from devabs.ir.variants import Variants
from devabs.overrides import DeviceOpOverrides
from devabs.passes.checks import drop_guarded_checks, place_checks
from devabs.passes.collectives import sink_collective_waits
from devabs.passes.padding import freely, paddings
from devabs.passes.table import Pass, run_passes
from devabs.pipeline.resize import holds_at, known_shapes
from devabs.runtime.binaries import Binary, LoadedKernel
from devabs.selection import own_builds, own_kernels, own_matmuls, triton_binaries, varying
from devabs.selection.forward_rows import forward_rows
from devabs.selection.own_kernels import Selection
from devabs.selection.patterns import library_calls
from devabs.selection.patterns.layouts import Layouts
from devabs.selection.producers.candidates import fuse_producers
from devabs.selection.split_attention import split_attention
from devabs.selection.triton_binaries import Format

# Once for a graph, on its first call. The context is the ``Lowered``.
LOWER = [
    Pass("read_wrapper", lambda reading, _: reading.program),
    Pass("drop_guarded_checks", lambda program, of: drop_guarded_checks(program, of.static)),
    Pass("sink_collective_waits", lambda program, _: sink_collective_waits(program)),
    # Not in a forward or a backward, whose results are autograd's, and which are never speculated.
    Pass(
        "place_checks",
        lambda program, of: place_checks(program, of.is_step),
        lambda of: not (of.saves or of.is_backward),
    ),
]

# For each partition that is captured, backend, and set of torch's settings. The context is a ``_Target``.
_MATCH = Pass(
    "match_library_calls", lambda found, to: replace(found, calls=library_calls.find(found.program, to.layouts))
)
SELECT = [
    _MATCH,
    Pass("forward_rows", lambda found, to: forward_rows(found, to.offer, to.programmatic)),
    Pass("split_attention", lambda found, to: split_attention(found, to.offer, to.device_type)),
    Pass("note_constant_weights", lambda found, _: own_kernels.note_constant_weights(found)),
    Pass("fuse_horizontally", lambda found, to: own_kernels.fuse_horizontally(found, to.offer)),
    Pass("fuse_epilogues", lambda found, to: own_kernels.fuse_epilogues(found, to.namespace, to.offer)),
    Pass("fuse_producers", lambda found, to: fuse_producers(found, to.namespace, to.offer)),
    Pass("substitute_kernels", lambda found, to: own_kernels.substitute(found, to.device_type, to.programmatic)),
]
# In its place, for a program that the C++ wrapper launches.
SELECT_FOR_CPP = [
    _MATCH,
    Pass("matmuls_as_binaries", lambda found, to: own_matmuls.as_binaries(found, to.aligned, to.offer, to.form)),
]
# For an export or the C++ wrapper, once Triton's kernels have run. The context is ``extract_binaries``'s arguments.
EXTRACT = [Pass("extract_binaries", lambda found, context: triton_binaries.extract_binaries(found, *context))]


def lower(reading: Reading, lowered: Lowered) -> Program:
    return run_passes(LOWER, reading, lowered)


def extract_binaries(
    selection: Selection, namespace: Mapping[str, Any], ops: DeviceOpOverrides, index: int, prefix: str = ""
) -> tuple[Program, dict[str, Binary]]:
    """Raises ``NoBinary``."""
    extracted: Selection = run_passes(EXTRACT, selection, (namespace, Format(ops, index), prefix))
    return extracted.program, dict(extracted.kernels)


class _Target(NamedTuple):
    layouts: Layouts
    namespace: Mapping[str, Any]
    aligned: frozenset[str]
    device_type: str
    programmatic: bool
    offer: own_kernels.Offer
    form: Format


def _of_backend(ops: DeviceOpOverrides, index: int) -> tuple[str, bool, own_kernels.Offer, Format]:
    def offer(operator: str, calls: Any, options: Mapping[str, Any]) -> Any:
        return ops.own_kernel(operator, calls, options, index)

    return ops.info.torch_device, bool(ops.kernel_prologue(index)), offer, Format(ops, index)


@dataclass(frozen=True)
class KernelSelector:
    """Offers one graph's library calls to any backend."""

    layouts: Layouts
    namespace: Mapping[str, Any]
    aligned: frozenset[str]

    def _run(self, table: Sequence[Pass], program: Program, ops: DeviceOpOverrides, index: int) -> Selection:
        target = _Target(self.layouts, self.namespace, self.aligned, *_of_backend(ops, index))
        return run_passes(table, Selection(program), target)

    def for_capture(self, program: Program, ops: DeviceOpOverrides, index: int) -> Selection:
        """Launched from Python one by one, a Triton kernel costs the host more than it saves the device."""
        if "own_kernels" not in ops.capabilities:
            return Selection(program)
        selection = self._run(SELECT, program, ops, index)
        if "binary_kernels" in ops.capabilities:
            with ops.device_guard(index):
                own_builds.build_together(selection.kernels.values())
        return selection

    def vary(
        self, program: Program, whole: Program, ops: DeviceOpOverrides, index: int, example: Mapping[str, Any]
    ) -> tuple[Variants, dict[str, Binary]]:
        """For a partition whose sizes vary. ``example`` has one call's symbols."""
        if not {"own_kernels", "binary_kernels"} <= ops.capabilities:
            return Variants.of(program), {}
        holds = holds_at(list(example), list(example.values()))
        padded = freely(paddings(program, known_shapes(program, whole), holds))
        target = varying.Target(self.layouts, self.namespace, self.aligned, padded, example, *_of_backend(ops, index))
        with ops.device_guard(index):
            return varying.variants(program, target)

    def variants(
        self, program: Program, whole: Program, ops: DeviceOpOverrides, index: int, example: Any, own_kernels: bool
    ) -> tuple[Variants, dict[str, Any]]:
        """``vary``, once Inductor's kernels have run, with those as binaries too. Also returns what they call."""
        if "binary_kernels" not in ops.capabilities:
            return Variants.of(program), {}
        found, own = self.vary(program, whole, ops, index, example) if own_kernels else (Variants.of(program), {})
        found, binaries = varying.with_binaries(found, self.namespace, Format(ops, index))
        return found, {name: LoadedKernel(binary, ops, index) for name, binary in (binaries | own).items()}

    def __call__(
        self, program: Program, ops: DeviceOpOverrides, index: int, in_cpp: bool
    ) -> tuple[Program, dict[str, Any]]:
        """Return the program with the backend's kernels, and what it calls them by."""
        if not in_cpp:
            selection = self.for_capture(program, ops, index)
            return selection.program, {name: kernel.function for name, kernel in selection.kernels.items()}
        if ops.streams_are_wrapped or not {"own_kernels", "binary_kernels"} <= ops.capabilities:
            return program, {}
        selection = self._run(SELECT_FOR_CPP, program, ops, index)
        return selection.program, {name: LoadedKernel(binary, ops, index) for name, binary in selection.kernels.items()}

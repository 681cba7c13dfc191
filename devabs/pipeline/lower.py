"""From Inductor's wrapper to a program, and from that to one whose kernels are binaries."""

from collections.abc import Mapping
from typing import Any

from devabs.frontend.inductor.lowered import Lowered
from devabs.frontend.reader.wrapper import Reading
from devabs.ir.program import Program
from devabs.overrides import DeviceOpOverrides
from devabs.passes.checks import drop_guarded_checks, place_checks
from devabs.passes.collectives import sink_collective_waits
from devabs.passes.table import Pass, run_passes
from devabs.runtime.binaries import Binary
from devabs.selection import triton_binaries
from devabs.selection.own_kernels import Selection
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

# For an export or the C++ wrapper, once Triton's kernels have run. The context is ``extract_binaries``'s arguments.
EXTRACT = [Pass("extract_binaries", lambda found, context: triton_binaries.extract_binaries(found, *context))]


def lower(reading: Reading, lowered: Lowered) -> Program:
    return run_passes(LOWER, reading, lowered)


def extract_binaries(
    selection: Selection, namespace: Mapping[str, Any], ops: DeviceOpOverrides, index: int, prefix: str = ""
) -> tuple[Program, dict[str, Binary]]:
    """Raise ``NoBinary`` for a kernel that has none."""
    extracted: Selection = run_passes(EXTRACT, selection, (namespace, Format(ops, index), prefix))
    return extracted.program, dict(extracted.kernels)

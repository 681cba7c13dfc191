"""Rules for the text of a C++ wrapper, and for the kernels that it launches."""

from collections.abc import Callable
from typing import Any

import torch

import devabs
from devabs.testing.probe import Probe
from devabs.testing.rules.compiled import agrees, fresh, late_op
from devabs.testing.rules.rule import expect, rule

_OPTIONS: dict[str, Any] = {"streams": 3, "replay": False, "wrapper": "cpp"}


def _products() -> Callable[[torch.Tensor, torch.Tensor], torch.Tensor]:
    """The longer branch is the faster, so it waits. No kernel is generated, since a backend may launch no binaries."""
    late = late_op()
    return lambda x, y: (x @ y @ x @ y) @ late(late(x))


def _ran_in_cpp(fast: Any) -> None:
    notes = [note for note in fast.stats().fallbacks if note.kind == "python wrapper"]
    expect(not notes, "; ".join(notes))


@rule(
    "cpp_preamble cpp_device_guard cpp_current_stream cpp_side_stream cpp_set_stream cpp_new_event cpp_record_event "
    "cpp_wait_event cpp_record_stream cpp_launch cpp_drain",
    needs="cpp compile",
    control="compiled_branches_agree_with_eager",
)
def branches_in_cpp_agree_with_eager(p: Probe) -> None:
    """The text compiles, and a wrapper of several streams gives eager's result and restores the current stream."""
    late = late_op()
    with p.on(stream := p.stream()):
        _ran_in_cpp(agrees(p, _products(), **_OPTIONS))
        expect(p.ops.current_stream(0) == stream, "the call changed the current stream")
        fast = devabs.compile(lambda x: (late(x), late(late(x @ x))), device=p.ops.name, **_OPTIONS)
        for x in (fresh(p), fresh(p)):
            expect(all(map(torch.equal, fast(x), (x, x @ x))), "a result from a side stream differs from eager")
        _ran_in_cpp(fast)


@rule("cpp_device_guard", needs="cpp compile two_devices")
def a_cpp_wrapper_runs_on_the_second_device(p: Probe) -> None:
    """It follows its inputs to another device, and restores the current one."""
    fn, x, y = _products(), fresh(p, 1), fresh(p, 1)
    with devabs.device_guard(f"{p.ops.name}:0"):
        fast = devabs.compile(fn, **_OPTIONS)
        expect(torch.equal(fast(x, y), fn(x, y)), "the result differs from eager")
        expect(p.ops.current_device() == 0, "the call changed the current device")
    _ran_in_cpp(fast)


@rule(
    "load_kernel binary_format cpp_native_handle",
    needs="binary_kernels cpp compile",
    control="compiled_branches_agree_with_eager",
)
def binaries_run_on_their_streams(p: Probe) -> None:
    """Generated kernels that are launched from their binaries, behind slow producers, give eager's result."""
    late = late_op()
    _ran_in_cpp(agrees(p, lambda x, y: (late(x) + 1) @ late(late(y)).cumsum(0) - y.sum(), **_OPTIONS))

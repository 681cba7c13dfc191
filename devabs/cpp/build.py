"""Builds the C++ wrapper of a plan, for where it is not replayed."""

import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from devabs.abi.root import table_of
from devabs.cpp.linking import link
from devabs.cpp.scalars import Untranslatable
from devabs.cpp.statements import translate
from devabs.cpp.wrapper import emit_cpp
from devabs.errors import DeviceError
from devabs.frontend.inductor.options import cache_folder
from devabs.ir.plan import Plan
from devabs.overrides import DeviceOpOverrides
from devabs.pipeline.lower import extract_binaries
from devabs.pipeline.plan import Planner, Wrapper
from devabs.runtime.binaries import LoadedKernel
from devabs.runtime.streams import id_of, wrap_stream
from devabs.selection.own_kernels import Selection
from devabs.selection.triton_binaries import NoBinary

Call = Callable[[list[Any], int, Sequence[Any]], Any]


def check_backend(ops: DeviceOpOverrides) -> None:
    if "cpp" not in ops.capabilities:
        raise DeviceError(
            f"The {ops.name!r} backend writes no C++: it does not implement the cpp_preamble hook. "
            'Leave out wrapper="cpp", or choose another device.'
        )


def to_cpp(planner: Planner, python: Wrapper, args: list[Any], index: int) -> Wrapper | str:
    """Return a Python wrapper's twin, or why it has none. Its kernels must have run. Tensors may be given as None."""
    ops, program, namespace = planner.ops, python.plan.program, dict(planner.namespace)
    try:
        if program.has_triton():
            if "binary_kernels" not in ops.capabilities:
                return f"the {ops.name} backend cannot launch a Triton kernel's binary"
            program, binaries = extract_binaries(Selection(program), namespace, ops, index)
            namespace |= {name: LoadedKernel(binary, ops, index) for name, binary in binaries.items()}
        translation = translate(program, namespace, args)
        source = emit_cpp(Plan(program, python.plan.steps), translation.text, ops)
        with tempfile.TemporaryDirectory() as scratch:
            call = link(source, translation, table_of(ops), cache_folder() or Path(scratch))
    except (Untranslatable, NoBinary, OSError) as reason:
        return str(reason)
    return python._replace(source=source, call=_with_ids(call, ops) if python.sides else call)


def _with_ids(call: Call, ops: DeviceOpOverrides) -> Call:
    if ops.native_types():
        return lambda args, index, streams: call(args, index, [id_of(ops, stream) for stream in streams])

    def by_live_objects(args: list[Any], index: int, streams: Sequence[Any]) -> Any:
        alive = [wrap_stream(ops, index, stream) for stream in streams]
        return call(args, index, [stream.stream_id for stream in alive])

    return by_live_objects

"""Turns a graph that has run into a program that needs no compiler, with all that its code refers to."""

import builtins
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, cast

import torch

from devabs.aot.contents import DEVICE, Dimension, Sizing
from devabs.aot.load import imports
from devabs.aot.write.dimensions import sizes_of
from devabs.aot.write.scrubbing import without_paths
from devabs.aot.write.tracing import Seen, refusal
from devabs.execution.executable import Executable
from devabs.frontend.reader import generated
from devabs.frontend.reader.calls import look_up
from devabs.frontend.reader.devices import with_device_named
from devabs.ir.operands import RAW_STREAM, Constant, Global, LibraryCall, Source
from devabs.ir.printer import globals_of
from devabs.ir.program import Launch, Program
from devabs.ir.statements import rewritten
from devabs.ir.variants import Variants
from devabs.overrides import DeviceOpOverrides
from devabs.pipeline.formulas import function, reader_of_symbols, symbols_of
from devabs.pipeline.lower import extract_binaries
from devabs.pipeline.plan import partitions
from devabs.pipeline.select import KernelSelector
from devabs.runtime.binaries import Binary
from devabs.selection.own_kernels import Selection
from devabs.selection.triton_binaries import NoBinary


@dataclass
class Packed:
    program: Program
    binaries: dict[str, Binary] = field(default_factory=dict)
    libraries: dict[str, bytes] = field(default_factory=dict)
    constants: dict[str, torch.Tensor] = field(default_factory=dict)
    imports: dict[str, str] = field(default_factory=dict)
    operators: set[str] = field(default_factory=set)
    sizing: Sizing | None = None


def pack(seen: Seen, varying: Sequence[Dimension], ops: DeviceOpOverrides, index: int, own_kernels: bool) -> Packed:
    graph = seen.executable
    if any(hasattr(graph.namespace.get(name), "lowered") for name in _globals(graph.program)):
        raise refusal("it holds a torch.cond, a while_loop or a nested compile region", "Export each body by itself")
    if graph.program.has_triton() and "binary_kernels" not in ops.capabilities:
        raise refusal(f"the {ops.name} backend has no load_kernel hook to launch its kernels with", "Use compile")
    try:
        if own_kernels and {"capture", "binary_kernels"} <= ops.capabilities:
            packed = _with_own_kernels(graph, ops, index)
        else:
            packed = Packed(*extract_binaries(Selection(graph.program), graph.namespace, ops, index))
    except NoBinary as reason:
        raise refusal(str(reason), "Leave out the option or the kernel that causes it") from reason
    packed.program = _on_any_index(packed.program, graph.device)
    if varying:
        packed.sizing = _sizing(packed, seen, varying, ops, index, own_kernels)
    packed.binaries = {name: of._replace(image=without_paths(of.image)) for name, of in packed.binaries.items()}
    _add_globals(packed, graph)
    return packed


def _sizing(
    packed: Packed, seen: Seen, varying: Sequence[Dimension], ops: DeviceOpOverrides, index: int, own_kernels: bool
) -> Sizing:
    """Add the variants' binaries."""
    graph, program, variants = seen.executable, packed.program, Variants.of(packed.program)
    conditions, sizes = cast(Any, seen.assumed)
    symbols, positions = [each.symbol for each in varying], [position for position, _ in sizes]
    numbers = function(symbols, [size for _, size in sizes], {})
    for call in (seen, *seen.elsewhere):
        taken = {position: value for position, value in enumerate(call.arguments) if position in positions}
        if list(taken.values()) != list(numbers(sizes_of(call.inputs, varying))):
            raise refusal("its graph takes its sizes in an order that devabs cannot follow", "Use compile")
    if own_kernels and "resizing" in ops.capabilities and [part.capturable for part in partitions(program)] == [True]:
        assert isinstance(graph.select, KernelSelector)
        example = dict(zip(symbols_of(program), reader_of_symbols(program, graph.namespace)(seen.arguments)))
        variants, binaries = graph.select.vary(program, program, ops, index, example)
        packed.binaries |= binaries
    by_name = {program.inputs[position]: size for position, size in sizes}
    return Sizing(tuple(varying), conditions, by_name, variants._replace(each=variants.each[:-1]))


def _with_own_kernels(graph: Executable, ops: DeviceOpOverrides, index: int) -> Packed:
    """Select kernels for each partition, as ``compile`` does, since which calls share a launch decides their bits."""
    launches, allocations, binaries = list[Launch](), dict(graph.program.allocations), dict[str, Binary]()
    assert isinstance(graph.select, KernelSelector)
    for part in partitions(graph.program):
        selection = graph.select.for_capture(part.program, ops, index) if part.capturable else Selection(part.program)
        program, extracted = extract_binaries(selection, graph.namespace, ops, index, f"own{len(launches)}_")
        launches += program.launches
        allocations |= program.allocations
        binaries |= extracted
    return Packed(replace(graph.program, launches=tuple(launches), allocations=allocations), binaries)


def _globals(program: Program) -> set[str]:
    """Return the paths that its code looks up."""
    launches = tuple(launch.code for launch in program.launches)
    allocations = tuple(allocation.value for allocation in program.allocations.values())
    paths = globals_of((program.prologue, launches, allocations, program.results))
    own = {
        *program.inputs,
        *program.allocations,
        *program.scalars,
        *(name for of in program.launches for name in of.defines),
    }
    return {path for path in paths if path.partition(".")[0] not in own}


def _on_any_index(program: Program, place: torch.device) -> Program:
    spelled = (("type", Constant(place.type)), ("index", place.index))

    def moved(part: object) -> object:
        if isinstance(part, Source):
            return with_device_named(part, place, DEVICE)
        if part in (LibraryCall("device", (), spelled), LibraryCall("torch.device", (), spelled)):  # type: ignore[arg-type]
            return Global(DEVICE)
        return ("device", Global(DEVICE)) if part == ("device", Constant(str(place))) else None

    return replace(
        program,
        launches=tuple(replace(launch, code=rewritten(launch.code, moved)) for launch in program.launches),
        allocations={name: replace(of, value=rewritten(of.value, moved)) for name, of in program.allocations.items()},
    )


def _add_globals(packed: Packed, graph: Executable) -> None:
    used = set()
    variants = packed.sizing.variants.each if packed.sizing else ()
    for path in _globals(packed.program).union(*(_globals(each.program) for each in variants)):
        used.add(".".join(path.split(".")[: 2 if path.startswith("extern_kernels.") else 1]))
        if operator := re.match(r"torch\.ops\.(\w+)\.(\w+)", path):
            packed.operators.add(f"{operator[1]}::{operator[2]}")
    used -= {*packed.binaries, *vars(builtins), DEVICE, RAW_STREAM, "extern_kernels"}
    for name in sorted(used):
        value: Any = look_up(name, graph.namespace)
        if isinstance(value, torch.Tensor):
            packed.constants[name] = value
        elif name.startswith("cpp_") and (library := generated.library_of(value)):
            packed.libraries[name] = without_paths(Path(library).read_bytes())
        elif value is not None and (found := imports.locate(name, value)):
            packed.imports[name] = found
        else:
            raise refusal(f"its wrapper uses {name}, which a file cannot hold", "Use compile")

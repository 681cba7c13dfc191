"""Takes the binaries out of Triton kernels that have run, and writes their launches for ``LoadedKernel``."""

import inspect
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from torch._inductor.runtime import runtime_utils, triton_heuristics

from devabs.frontend.reader.typed import parsed
from devabs.ir.operands import Constant, Operand, Source
from devabs.ir.statements import BinaryCall, OwnCall, Statement, TritonCall, takes_stream, walk
from devabs.overrides import DeviceOpOverrides
from devabs.runtime.binaries import Binary
from devabs.selection import own_builds
from devabs.selection.own_kernels import OwnKernel, Selection
from devabs.selection.symbolic import Size, formula_of

_LETTERS = {"i8": "b", "i16": "h", "i32": "i", "i64": "q", "u8": "B", "u16": "H", "u32": "I", "u64": "Q"}
_LETTERS |= {"fp32": "f", "fp64": "d"}


class NoBinary(Exception):
    """A kernel cannot be launched from its binary alone."""


class Format(NamedTuple):
    """Of the binaries that a backend loads on one device."""

    ops: DeviceOpOverrides
    device: int

    def suffix_and_warp(self) -> tuple[str, int]:
        if given := self.ops.binary_format(self.device):
            return given
        import triton.compiler

        with self.ops.device_guard(self.device):
            target = triton.runtime.driver.active.get_current_target()
        return triton.compiler.make_backend(target).binary_ext, target.warp_size


def extract_binaries(selection: Selection, namespace: Mapping[str, Any], form: Format, prefix: str = "") -> Selection:
    """Make each call of a Triton kernel that has run, or of an own kernel that is one, a call of its binary."""
    own, binaries = selection.kernels, dict[str, Binary]()

    def extracted(statement: Statement, title: str) -> Statement:
        match statement:
            case TritonCall(name, args):
                binaries[target := f"{name}_binary"], passed = _tuned(name, namespace[name], args, form)
            case OwnCall(name, groups):
                operands = dict(zip(map(id, chain(*own[name].calls)), chain(*groups), strict=True))
                binaries[target := f"{prefix}{name}"], passed = own_launch(title, own[name], operands, form)
            case Source() if takes_stream(statement):
                raise NoBinary(f"{title} is no plain launch")
            case _:
                return statement
        return BinaryCall(target, passed[:3], passed[3:])

    program = selection.program
    launches = tuple(replace(of, code=tuple(extracted(each, of.name) for each in of.code)) for of in program.launches)
    return Selection(replace(program, launches=launches), kernels=binaries)


def own_launch(
    name: str, kernel: OwnKernel, operands: Mapping[int, Operand], form: Format
) -> tuple[Binary, tuple[Operand, ...]]:
    """Return an own kernel's binary, and its grid and parameters. ``operands`` has its tensors' meanings, by id."""
    watched = own_builds.build(kernel)
    if len(watched) != 1 or callable(watched[0].grid):
        raise NoBinary(f"{name} is not one Triton launch on a fixed grid; own_kernels=False does without it")
    compiled, grid, values = watched[0]

    def flattened(kind: Any, value: Any) -> Iterator[tuple[str, Operand]]:
        if isinstance(kind, tuple):
            yield from chain.from_iterable(map(flattened, kind, value))
        elif isinstance(value, Size):
            if kind == "constexpr":
                raise NoBinary(f"{name} builds a size that varies into its kernel")
            yield kind, value.formula
        elif kind != "constexpr":
            if not isinstance(value, int | float) and id(value) not in operands:
                raise NoBinary(f"{name} passes its kernel a tensor of its own; own_kernels=False does without it")
            yield kind, operands.get(id(value), value if type(value) is int else Constant(value))

    kept = [pair for key, kind in compiled.src.signature.items() for pair in flattened(kind, values.get(key))]
    binary = _binary_of(compiled, [kind for kind, _ in kept], form)
    return binary, _padded(binary, (*map(formula_of, (*grid, 1, 1)[:3]), *(operand for _, operand in kept)))


def _padded(binary: Binary, passed: tuple[Operand, ...]) -> tuple[Operand, ...]:
    """Pass no memory for the scratch that it does not use."""
    return passed + (Constant(None),) * (3 + len(binary.parameters) - len(passed))


def _tuned(name: str, kernel: Any, arguments: Sequence[Operand], form: Format) -> tuple[Binary, tuple[Operand, ...]]:
    """Return the binary that autotuning chose, and the grid and the parameters for these arguments."""
    launchers: list[Any] = getattr(kernel, "launchers", [])
    if len(launchers) != 1:
        raise NoBinary(f"{name} has not settled on one binary")
    launcher, meta = launchers[0], kernel.triton_meta
    compiled = launcher.__globals__.get("bin") or getattr(launcher.__globals__.get("runner"), "__self__", None)
    taken = list(inspect.signature(launcher).parameters)[:-1]
    if compiled is None or len(taken) != len(arguments):
        raise NoBinary(f"{name} is launched in a way that only Inductor knows")
    values = dict(zip(taken, arguments))

    def written(expression: Any) -> Operand:
        found = values[expression] if expression in values else parsed(str(expression), values)
        if expression not in values and any(isinstance(part, Source) for part in walk(found)):
            raise NoBinary(f"{name} works out its grid in a way that only Inductor knows")
        return found

    grid = triton_heuristics.GridExpr.from_meta(kernel.inductor_meta, launcher.config)
    for line in grid.prefix:
        target, is_plain, expression = line.partition(" = ")
        if not (is_plain and target.isidentifier()):
            raise NoBinary(f"{name} chooses its grid by a table")
        values[target] = written(expression)
    kept = {
        key: kind for key, kind in meta["signature"].items() if kind != "constexpr" and key not in meta["constants"]
    }
    if hasattr(compiled, "asm"):
        binary = _binary_of(compiled, list(kept.values()), form)
    else:  # This is Inductor's own form, for a kernel that needs nothing but a plain launch.
        folder = runtime_utils.triton_cache_dir(kernel.device_props.index or 0)
        suffix, warp = form.suffix_and_warp()
        if not (path := next(Path(folder, launcher.cache_hash).glob(f"*.{suffix}"), None)):  # Triton cuts a long name.
            raise NoBinary(f"the binary of {name} is no longer in Triton's cache")
        parameters = _letters(name, kept.values()) + "P" * (compiled.has_global_scratch + compiled.has_profile_scratch)
        binary = Binary(compiled.name, path.read_bytes(), compiled.num_warps * warp, compiled.shared, parameters)
    return binary, _padded(binary, tuple(map(written, (grid.x_grid, grid.y_grid, grid.z_grid, *kept))))


def _binary_of(compiled: Any, types: Sequence[str], form: Format) -> Binary:
    """Make one from Triton's ``CompiledKernel``.

    Its last two parameters are for scratch memory, which it must not need.
    """
    meta = compiled.metadata
    needs = "global_scratch_size", "profile_scratch_size", "launch_cooperative_grid", "launch_pdl"
    if meta.num_ctas != 1 or any(getattr(meta, name, 0) for name in needs):  # Not every Triton backend has each.
        raise NoBinary(f"{meta.name} needs scratch memory or launch attributes")
    parameters, (suffix, warp) = _letters(meta.name, types) + "PP", form.suffix_and_warp()
    return Binary(meta.name, compiled.asm[suffix], meta.num_warps * warp, meta.shared, parameters)


def _letters(name: str, types: Any) -> str:
    def each() -> Iterator[str]:
        for kind in types:
            if not (isinstance(kind, str) and (kind.startswith("*") or kind in _LETTERS)):
                raise NoBinary(f"{name} takes a {kind}")
            yield _LETTERS.get(kind, "P")

    return "".join(each())

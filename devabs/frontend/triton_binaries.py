"""Takes the binaries out of Triton kernels that have run, and writes their launches for ``LoadedKernel``."""

import ast
import inspect
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch._inductor.runtime import runtime_utils, triton_heuristics

from devabs.frontend.binaries import Binary
from devabs.frontend.expressions import Substitute, callee
from devabs.graph.program import RAW_STREAM, Program

_LETTERS = {"i8": "b", "i16": "h", "i32": "i", "i64": "q", "u8": "B", "u16": "H", "u32": "I", "u64": "Q"}
_LETTERS |= {"fp32": "f", "fp64": "d"}
_WARP = 32


class NoBinary(Exception):
    """A kernel cannot be launched from its binary alone."""


def has_triton(program: Program) -> bool:
    return any(f"stream={RAW_STREAM}" in line for launch in program.launches for line in launch.code)


def with_binaries(program: Program, namespace: Mapping[str, Any]) -> tuple[Program, dict[str, Binary]]:
    """Return the program with each ``kernel.run(...)`` made a call of one of the binaries."""
    launches, binaries = list(program.launches), dict[str, Binary]()
    for number, launch in enumerate(launches):
        if f"stream={RAW_STREAM}" not in launch.code[0]:
            continue
        match ast.parse(launch.code[0]).body:
            case [ast.Expr(ast.Call(ast.Attribute(ast.Name(name), "run"), arguments, [ast.keyword("stream")]))]:
                binaries[f"{name}_binary"], passed = _tuned(name, namespace[name], arguments)
                launches[number] = replace(launch, code=(launch_text(f"{name}_binary", passed), *launch.code[1:]))
            case statements:
                raise NoBinary(
                    f"{callee(getattr(statements[0], 'value', statements[0])) or launch.name} is no plain launch"
                )
    return replace(program, launches=tuple(launches)), binaries


def launch_text(name: str, arguments: Sequence[str]) -> str:
    return f"{name}({', '.join(arguments)}, stream={RAW_STREAM})"


def _tuned(name: str, kernel: Any, arguments: list[ast.expr]) -> tuple[Binary, list[str]]:
    """The binary that autotuning chose, and the grid and the parameters for these arguments."""
    launchers: list[Any] = getattr(kernel, "launchers", [])
    results = [r for r in kernel.compile_results if _key(r) == launchers[0].cache_hash] if len(launchers) == 1 else []
    if not results:
        raise NoBinary(f"{name} has not settled on one of the binaries that it began with")
    (launcher,), meta, compiled = launchers, results[0].compile_meta, results[0].kernel
    names = list(inspect.signature(launcher).parameters)[:-1]
    if len(names) != len(arguments) or meta.get("device_type") != "cuda":
        raise NoBinary(f"{name} is launched in a way that only Inductor knows")
    values = dict(zip(names, arguments))

    def written(expression: object) -> ast.expr:
        return Substitute(values).visit(ast.parse(str(expression), mode="eval").body)

    grid = triton_heuristics.GridExpr.from_meta(results[0].inductor_meta, launcher.config)
    for line in grid.prefix:
        target, is_plain, expression = line.partition(" = ")
        if not (is_plain and target.isidentifier()):
            raise NoBinary(f"{name} chooses its grid by a table")
        values[target] = written(expression)
    kept = {
        key: kind for key, kind in meta["signature"].items() if kind != "constexpr" and key not in meta["constants"]
    }
    if hasattr(compiled, "asm"):
        binary = binary_of(compiled, list(kept.values()))
    else:  # Inductor's own form, for a kernel that needs nothing but a plain launch
        path = Path(runtime_utils.triton_cache_dir(meta.get("device") or 0), _key(results[0]), f"{compiled.name}.cubin")
        if not path.exists():
            raise NoBinary(f"the binary of {name} is no longer in Triton's cache")
        parameters = _letters(name, kept.values()) + "P" * (compiled.has_global_scratch + compiled.has_profile_scratch)
        binary = Binary(compiled.name, path.read_bytes(), compiled.num_warps * _WARP, compiled.shared, parameters)
    passed = [ast.unparse(written(item)) for item in (grid.x_grid, grid.y_grid, grid.z_grid, *kept)]
    return binary, passed + ["None"] * (len(binary.parameters) - len(kept))


def _key(result: Any) -> str:
    return runtime_utils.triton_hash_to_path_key(result.kernel.hash)


def binary_of(compiled: Any, types: Sequence[str]) -> Binary:
    """For Triton's ``CompiledKernel``. Its last parameters are for scratch memory, which it must not need."""
    meta = compiled.metadata
    scratch = [getattr(meta, name) for name in ("global_scratch_size", "profile_scratch_size") if hasattr(meta, name)]
    if any(scratch) or meta.num_ctas != 1 or meta.launch_cooperative_grid or meta.launch_pdl:
        raise NoBinary(f"{meta.name} needs scratch memory or launch attributes")
    parameters = _letters(meta.name, types) + "P" * len(scratch)
    return Binary(meta.name, compiled.asm["cubin"], meta.num_warps * _WARP, meta.shared, parameters)


def _letters(name: str, types: Any) -> str:
    def each() -> Iterator[str]:
        for kind in types:
            if not (isinstance(kind, str) and (kind.startswith("*") or kind in _LETTERS)):
                raise NoBinary(f"{name} takes a {kind}")
            yield _LETTERS.get(kind, "P")

    return "".join(each())

"""Offers products and convolutions of fixed sizes to a backend's own kernels, several at a time where they can be."""

import ast
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from devabs.frontend.expressions import callee
from devabs.graph import batching
from devabs.graph.program import Allocation, Launch, Program


class Layout(NamedTuple):
    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype | None  # the wrapper does not say that of an operator's result


Layouts = dict[str, Layout]
Offer = Callable[[str, Sequence[Sequence[torch.Tensor]], Mapping[str, Any]], Callable[..., object] | None]

_PRODUCTS = {"mm": 2, "bmm": 2, "addmm": 3, "bias_addmm": 3}
_CHECKS = ("assert_size_stride", "assert_tensor_metadata")
_PLAIN = {"alpha": 1, "beta": 1, "dilation": (1, 1), "transposed": False, "output_padding": (0, 0), "groups": 1}


class OwnKernel(NamedTuple):
    function: Callable[..., object]
    calls: list[tuple[torch.Tensor, ...]]  # its arguments' layouts


@dataclass(frozen=True)
class _Call:
    operator: str
    operands: tuple[str, ...]  # expressions, the output last
    tensors: tuple[torch.Tensor, ...]
    options: Mapping[str, Any]


def input_layouts(program: Program, args: Sequence[object]) -> Layouts:
    """The layouts of a program's inputs, if every call has the same."""
    tensors = {} if program.scalars else dict(zip(program.inputs, args))
    return {
        name: Layout(tuple(tensor.shape), tensor.stride(), tensor.dtype)
        for name, tensor in tensors.items()
        if isinstance(tensor, torch.Tensor) and tensor.layout == torch.strided
    }


def rewrite(
    program: Program, inputs: Layouts, device_type: str, offer: Offer, early: bool
) -> tuple[Program, dict[str, OwnKernel]]:
    """Return the program with the launches that ``offer`` takes replaced, and the functions that it now calls."""
    layouts, calls = dict(inputs), dict[int, _Call]()
    for name, allocation in program.allocations.items():
        match ast.parse(allocation.code, mode="eval").body:
            case ast.Call(ast.Name(), [sizes, strides, ast.Attribute(ast.Name("torch"), dtype)], []):
                _note(layouts, name, sizes, strides, getattr(torch, dtype))
    launches, allocations = list(program.launches), dict(program.allocations)
    for index, launch in enumerate(launches):
        statements = ast.parse("\n".join(launch.code)).body if launch.defines or launch.name in _PRODUCTS else []
        for statement in statements:
            match statement:
                case ast.Expr(ast.Call(ast.Name(check), [ast.Name(name), sizes, strides, *_])) if check in _CHECKS:
                    _note(layouts, name, sizes, strides, None)
        call = _recognise(launch, statements, layouts) if statements and not launch.barrier else None
        if call and offer(call.operator, [call.tensors], call.options):
            calls[index] = call
            for name in launch.defines:  # the library allocated it, and now we do
                allocations[name] = _allocation(call.tensors[-1], device_type)
                launches[index] = replace(launch, defines=(), uses=launch.uses | {name})
    program = replace(program, launches=tuple(launches), allocations=allocations)

    merged, functions = {}, dict[str, OwnKernel]()
    for siblings in batching.by_depth(program, calls):
        for group, function in _groups(siblings, calls, offer):
            operator, count = calls[group[0]].operator, len(group)
            functions[name := f"own_{operator}{len(functions)}"] = OwnKernel(
                function, [calls[m].tensors for m in group]
            )
            code = f"{name}({', '.join('(' + ', '.join(calls[member].operands) + ')' for member in group)})"
            label = f"{count} own {operator}s" if count > 1 else f"own {operator}"
            launch = batching.combined([launches[member] for member in group], label, code)
            merged[tuple(group)] = replace(launch, early=early)
    return (batching.merge(program, merged) if merged else program), functions


def _groups(siblings: list[int], calls: Mapping[int, _Call], offer: Offer) -> list[tuple[list[int], Any]]:
    groups: list[tuple[list[int], Any]] = []
    for index in siblings:
        call = calls[index]
        for position, (group, _) in reversed(list(enumerate(groups))[-8:]):
            alike = (calls[group[0]].operator, calls[group[0]].options) == (call.operator, call.options)
            members = [*group, index]
            if alike and (function := offer(call.operator, [calls[m].tensors for m in members], call.options)):
                groups[position] = members, function
                break
        else:
            groups.append(([index], offer(call.operator, [call.tensors], call.options)))
    return groups


def _recognise(launch: Launch, statements: list[ast.stmt], layouts: Layouts) -> _Call | None:
    """Describe a library call whose operands all have fixed layouts."""
    first, *checks = statements
    call = getattr(first, "value", None)
    if not isinstance(call, ast.Call) or callee(call) != f"extern_kernels.{launch.name}":
        return None
    keywords = {keyword.arg: keyword.value for keyword in call.keywords}
    operands, dtype = list(call.args), _dtype_among(call, layouts)
    if launch.name == "convolution" and len(launch.defines) == 1 and len(operands) == 2:
        operands.append(ast.Name(launch.defines[0]))
    elif len(operands) == _PRODUCTS.get(launch.name) and "out" in keywords and not checks and not launch.defines:
        operands.append(keywords.pop("out"))
    else:
        return None
    options = {str(key): _literal(value) for key, value in keywords.items()}
    if options.pop("bias", None) is not None or any(options.pop(key, value) != value for key, value in _PLAIN.items()):
        return None
    tensors = tuple(tensor for operand in operands if (tensor := _layout(operand, layouts, dtype)) is not None)
    expected = {"stride", "padding"} if launch.name == "convolution" else set()
    if len(tensors) < len(operands) or options.keys() != expected or ... in options.values():
        return None
    return _Call("convolution" if expected else "product", tuple(map(ast.unparse, operands)), tensors, options)


def _dtype_among(call: ast.Call, layouts: Layouts) -> torch.dtype | None:
    """These operators take one dtype, so one operand tells it for those whose own is not known."""
    operands = [*call.args, *(keyword.value for keyword in call.keywords)]
    found = {layouts[base.id].dtype for base in map(_base, operands) if getattr(base, "id", None) in layouts}
    found.discard(None)
    return found.pop() if len(found) == 1 else None


def _base(node: Any) -> Any:
    return _base(node.args[0]) if callee(node) == "reinterpret_tensor" else node


def _layout(node: ast.expr, layouts: Layouts, dtype: torch.dtype | None) -> torch.Tensor | None:
    match node:
        case ast.Name(name) if dtype and name in layouts:
            return _meta(layouts[name].sizes, layouts[name].strides, dtype)
        case ast.Call(ast.Name("reinterpret_tensor"), [ast.Name(), *layout]) if dtype and len(layout) == 3:
            sizes, strides, offset = map(_literal, layout)
            return None if ... in (sizes, strides, offset) else _meta(sizes, strides, dtype, offset)
    return None


def _note(layouts: Layouts, name: str, sizes: ast.expr, strides: ast.expr, dtype: torch.dtype | None) -> None:
    if ... not in (layout := (_literal(sizes), _literal(strides))):
        layouts.setdefault(name, Layout(*layout, dtype))


def _literal(node: ast.expr) -> Any:
    """A literal's value, or ``...`` for anything else."""
    plain = all(isinstance(part, ast.Constant | ast.Tuple | ast.Load) for part in ast.walk(node))
    return ast.literal_eval(node) if plain else ...


def _meta(sizes: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype, offset: int = 0) -> torch.Tensor:
    return torch.empty(1 << 48, dtype=dtype, device="meta").as_strided(sizes, strides, offset)


def _allocation(like: torch.Tensor, device_type: str) -> Allocation:
    layout, function = f"{tuple(like.shape)}, {like.stride()}", f"empty_strided_{device_type}"
    extent = like.numel() and 1 + sum((size - 1) * stride for size, stride in zip(like.shape, like.stride()))
    return Allocation(f"{function}({layout}, {like.dtype})", f"{function} {like.dtype} {extent}", layout)

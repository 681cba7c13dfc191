"""Offers library calls of fixed sizes to a backend's own kernels, several at a time where they can be."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from devabs.frontend import library_calls
from devabs.frontend.library_calls import Call, Layouts
from devabs.graph import batching
from devabs.graph.program import Allocation, Program

Offer = Callable[[str, Sequence[Sequence[torch.Tensor]], Mapping[str, Any]], Callable[..., object] | None]


class OwnKernel(NamedTuple):
    function: Callable[..., object]
    calls: list[tuple[torch.Tensor, ...]]  # its arguments' layouts


def rewrite(
    program: Program, inputs: Layouts, device_type: str, offer: Offer, early: bool
) -> tuple[Program, dict[str, OwnKernel]]:
    """Return the program with the launches that ``offer`` takes replaced, and the functions that it now calls."""
    found = library_calls.find(program, inputs).items()
    calls = {index: call for index, call in found if not any(call.rows)}
    calls = {index: call for index, call in calls.items() if offer(call.operator, [call.tensors], call.options)}
    program = _allocating(program, calls, device_type)
    launches = program.launches
    merged, functions = {}, dict[str, OwnKernel]()
    for siblings in batching.by_depth(program, calls):
        for group, function in groups_among(siblings, calls, offer):
            operator, count = calls[group[0]].operator, len(group)
            functions[name := f"own_{operator}{len(functions)}"] = OwnKernel(
                function, [calls[m].tensors for m in group]
            )
            code = f"{name}({', '.join('(' + ', '.join(calls[member].operands) + ')' for member in group)})"
            launch = batching.combined([launches[member] for member in group], label(operator, count), code)
            merged[tuple(group)] = replace(launch, early=early)
    return (batching.merge(program, merged) if merged else program), functions


def label(operator: str, count: int) -> str:
    return f"{count} own {operator}s" if count > 1 else f"own {operator}"


def _allocating(program: Program, calls: Mapping[int, Call], device_type: str) -> Program:
    """Allocate the outputs that these calls' libraries would have. A tuple that held one goes."""
    launches, allocations, aliases = list(program.launches), dict(program.allocations), dict(program.aliases)
    for index, call in calls.items():
        if (launch := launches[index]).defines:
            *wholes, out = launch.defines
            allocations[out] = _allocation(call.tensors[-1], device_type)
            writes = tuple(region for region in launch.writes if region.buffer not in wholes)
            touched = launch.touched[0], (out,)
            launches[index] = replace(launch, defines=(), uses=launch.uses | {out}, writes=writes, touched=touched)
            for name in launch.defines:
                aliases.pop(name, None)
    return replace(program, launches=tuple(launches), allocations=allocations, aliases=aliases)


def groups_among(siblings: list[int], calls: Mapping[int, Call], offer: Offer) -> list[tuple[list[int], Any]]:
    groups: list[tuple[list[int], Any]] = []
    for index in siblings:
        call = calls[index]
        for position, (group, _) in reversed(list(enumerate(groups))[-8:]):
            first, members = calls[group[0]], [*group, index]
            alike = (first.operator, first.options, first.rows) == (call.operator, call.options, call.rows)
            if alike and (function := offer(call.operator, [calls[m].tensors for m in members], call.options)):
                groups[position] = members, function
                break
        else:
            groups.append(([index], offer(call.operator, [call.tensors], call.options)))
    return groups


def _allocation(like: torch.Tensor, device_type: str) -> Allocation:
    layout, function = f"{tuple(like.shape)}, {like.stride()}", f"empty_strided_{device_type}"
    extent = like.numel() and 1 + sum((size - 1) * stride for size, stride in zip(like.shape, like.stride()))
    return Allocation(f"{function}({layout}, {like.dtype})", f"{function} {like.dtype} {extent}", layout)

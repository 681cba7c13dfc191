"""Offers library calls to a backend's own kernels, several at a time where they can be."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, cast

import torch

from devabs.ir.listing import listing
from devabs.ir.operands import Buffer, Empty, Global, Operand
from devabs.ir.program import Allocation, Program
from devabs.ir.region import Region
from devabs.ir.statements import OwnCall, variables
from devabs.passes import merge
from devabs.selection.epilogue import candidates
from devabs.selection.patterns.layouts import MATMUL, MATMULS, Call
from devabs.selection.symbolic import formula_of

Offer = Callable[[str, Sequence[Sequence[torch.Tensor]], Mapping[str, Any]], Callable[..., object] | None]


class OwnKernel(NamedTuple):
    function: Callable[..., object]
    calls: Sequence[tuple[Any, ...]]  # These are its arguments' layouts.


class Choice(NamedTuple):
    """Launches that one kernel will stand for."""

    members: tuple[int, ...]
    title: str
    kernel: OwnKernel
    operands: tuple[tuple[Operand, ...], ...]


@dataclass(frozen=True)
class Selection:
    program: Program
    calls: Mapping[int, Call] = field(default_factory=dict)  # These go by their launches.
    choices: Mapping[int, Choice] = field(default_factory=dict)  # These go by their first launches.
    # The program now calls these, each an OwnKernel or a Binary.
    kernels: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, program: Program, calls: Mapping[int, Call], kernels: Mapping[str, Any]) -> "Selection":
        """Make one for launches that have moved. ``calls`` goes by their ids."""
        found = {index: calls[id(launch)] for index, launch in enumerate(program.launches) if id(launch) in calls}
        return cls(program, found, kernels=kernels)

    def __str__(self) -> str:
        found = [f"# launch {index} is a call of {call.operator}" for index, call in self.calls.items()]
        chosen = [f"# launches {choice.members} become {choice.title}" for choice in self.choices.values()]
        return "\n".join(found + chosen) or listing(self.program)


def note_constant_weights(selection: Selection) -> Selection:
    """Mark the weights of matmuls with one row, which a kernel may read before the one ahead of it has finished."""
    program, calls = selection.program, dict(selection.calls)
    constant = set(program.inputs) - {region.buffer for launch in program.launches for region in launch.writes}
    for index, call in selection.calls.items():
        if call.operator in MATMULS and call.tensors[-1].shape[-2] == 1 and variables(call.operands[-2]) <= constant:
            calls[index] = replace(call, options={**call.options, "constant": True})
    return replace(selection, calls=calls)


def fuse_horizontally(selection: Selection, offer: Offer) -> Selection:
    """Choose a kernel for each call that the backend takes. Independent ones share a launch."""
    calls, choices = selection.calls, {}
    wanted = [index for index, call in calls.items() if offer(call.operator, [call.tensors], call.options)]
    for independent in merge.by_depth(selection.program, wanted):
        for group, function in groups_among(independent, calls, offer):
            members = [calls[member] for member in group]
            kernel, name = OwnKernel(function, [m.tensors for m in members]), title(members[0].operator, len(group))
            choices[group[0]] = Choice(tuple(group), name, kernel, tuple(m.operands for m in members))
    return replace(selection, choices=choices)


def fuse_epilogues(selection: Selection, epilogues: Mapping[int, candidates.Epilogue], offer: Offer) -> Selection:
    """Offer each call that has a launch to itself with its epilogue, even if it was refused alone."""
    program, calls, choices = selection.program, selection.calls, dict(selection.choices)
    fused = {member for each in choices.values() if len(each.members) > 1 for member in each.members}
    for index, epilogue in epilogues.items():
        call, members = calls[index], (index, epilogue.launch)
        options = {**call.options, "tail": epilogue.functions}
        if index not in fused and (function := offer(f"{call.operator} with tail", [call.tensors], options)):
            name = f"{title(call.operator, 1)} with epilogue {program.launches[epilogue.launch].name}"
            kernel = OwnKernel(function, [call.tensors, epilogue.layouts])
            choices[index] = Choice(members, name, kernel, (call.operands, epilogue.operands))
    return replace(selection, choices=choices)


def substitute(selection: Selection, device_type: str, programmatic: bool) -> Selection:
    """Put each choice's kernel in the place of its launches."""
    calls, choices = selection.calls, selection.choices.values()
    taken = {member: calls[member] for each in choices for member in each.members if member in calls}
    program, merged, kernels = allocating(selection.program, taken, device_type), {}, dict(selection.kernels)
    for members, name, kernel, operands in choices:
        kernels[variable := f"own_{_word(calls[members[0]].operator)}{len(kernels)}"] = kernel
        launch = merge.combined([program.launches[member] for member in members], name, OwnCall(variable, operands))
        merged[members] = replace(launch, programmatic=programmatic)
    return Selection(merge.merge(program, merged) if merged else program, kernels=kernels)


def _word(operator: str) -> str:
    return operator.replace(MATMUL, "matmul").replace(" ", "_")


def title(operator: str, count: int) -> str:
    words = _word(operator).replace("_", " ")
    return f"{count} own {words}s" if count > 1 else f"own {words}"


def allocating(program: Program, calls: Mapping[int, Call], device_type: str) -> Program:
    """Allocate the outputs that these calls' libraries would have. A tuple that held one goes."""
    launches, allocations, aliases = list(program.launches), dict(program.allocations), dict(program.aliases)
    for index, call in calls.items():
        if (launch := launches[index]).defines:
            outs = {
                cast(Buffer, each).name: like for each, like in [*zip(call.operands, call.tensors)][-call.outputs :]
            }
            for out, like in outs.items():
                sizes, strides = (tuple(map(formula_of, each)) for each in (like.shape, like.stride()))
                allocations[out] = Allocation.of(Empty(device_type, sizes, strides, Global(str(like.dtype))))
            writes = *(region for region in launch.writes if region.buffer not in launch.defines), *map(Region, outs)
            touched = launch.touched[0], tuple(map(Buffer, outs))
            launches[index] = replace(launch, defines=(), uses=launch.uses | set(outs), writes=writes, touched=touched)
            for name in launch.defines:
                aliases.pop(name, None)
    return replace(program, launches=tuple(launches), allocations=allocations, aliases=aliases)


def groups_among(independent: list[int], calls: Mapping[int, Call], offer: Offer) -> list[tuple[list[int], Any]]:
    groups: list[tuple[list[int], Any]] = []
    for index in independent:
        call = calls[index]
        for position, (group, _) in reversed(list(enumerate(groups))[-8:]):
            first, members = calls[group[0]], [*group, index]
            alike = (first.operator, first.options) == (call.operator, call.options)
            if alike and (function := offer(call.operator, [calls[m].tensors for m in members], call.options)):
                groups[position] = members, function
                break
        else:
            groups.append(([index], offer(call.operator, [call.tensors], call.options)))
    return groups

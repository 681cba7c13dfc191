"""Finds the generated kernels that only make an own kernel's operands, where each of its blocks could do so again."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from devabs.compat.tensors import is_dense
from devabs.ir.statements import variables
from devabs.passes import merge
from devabs.passes.dependences import dependences
from devabs.selection import generated
from devabs.selection.own_kernels import Choice, Offer, OwnKernel, Selection
from devabs.selection.patterns.layouts import MATMULS, Call
from devabs.selection.producers import functions

# By operator, the operands that may be produced, by their names and their places from the end of a call.
_OPERANDS = {
    **{operator: {"left": -3} for operator in MATMULS},
    "attention parts": {"query": -4},
    "extended attention parts": {"query": -7, "key": -3, "value": -2},
}


def fuse_producers(selection: Selection, namespace: Mapping[str, Any], offer: Offer) -> Selection:
    finder, choices = _Finder(selection, namespace), dict(selection.choices)
    for first, choice in selection.choices.items():
        if selection.calls[first].operator in _OPERANDS and selection.calls.keys() >= set(choice.members):
            choices[first] = finder.with_producers(choice, offer) or choice
    return replace(selection, choices=choices)


class _Finder:
    def __init__(self, selection: Selection, namespace: Mapping[str, Any]) -> None:
        self._program, self._calls, self._namespace = selection.program, selection.calls, namespace
        self._needs = dependences(self._program)
        self._depths, self._followers = merge.depths_of(self._needs), [set[int]() for _ in self._needs]
        for index, needs in enumerate(self._needs):
            for need in needs:
                self._followers[need].add(index)
        self._taken = {member for choice in selection.choices.values() for member in choice.members}

    def with_producers(self, choice: Choice, offer: Offer) -> Choice | None:
        calls = [self._calls[member] for member in choice.members]
        heads, joined, operands, layouts = dict[str, Any](), list[int](), list[Any](), list[Any]()
        for index in sorted(self._needs[choice.members[0]] - self._taken):
            if self._can_move(index, choice) and (found := self._functions(index, calls, len(operands))):
                heads |= found[1]
                joined.append(index)
                operands += found[0].operands
                layouts += found[0].layouts
        options = {**calls[0].options, "heads": heads}
        if not heads or not (function := offer(f"{calls[0].operator} with heads", choice.kernel.calls, options)):
            return None
        self._taken.update(joined)
        title = f"{choice.title} with producer {', '.join(self._program.launches[index].name for index in joined)}"
        kernel = OwnKernel(function, [*choice.kernel.calls, tuple(layouts)])
        return Choice((*choice.members, *joined), title, kernel, (*choice.operands, tuple(operands)))

    def _can_move(self, index: int, choice: Choice) -> bool:
        """Say whether it can move down to the choice's depth. In one kernel, some blocks end before others begin."""
        launch, depth = self._program.launches[index], self._depths[choice.members[0]]
        if any(self._depths[other] <= depth for other in self._followers[index].difference(choice.members)):
            return False
        if not launch.cannot_fault or any(region.buffer in self._program.inputs for region in launch.writes):
            return False
        writes = (*launch.writes, *(each for n in choice.members for each in self._program.launches[n].writes))
        return not any(written.overlaps(region) for written in writes for region in launch.reads)

    def _functions(
        self, index: int, calls: list[Call], first: int
    ) -> tuple[generated.Generated, dict[str, Any]] | None:
        """Return a function for each operand that a launch writes, or None unless all of them can be produced."""
        launch = self._program.launches[index]
        if not (kernel := generated.described(launch, self._namespace)):
            return None
        written, found = {region.buffer for region in launch.writes}, {}
        names = {place: name for name, place in _OPERANDS[calls[0].operator].items()}
        for place in range(-len(calls[0].operands), 0):
            operands = [call.operands[place] for call in calls]
            if all(written.isdisjoint(self._program.buffers_of(name)) for name in variables(tuple(operands))):
                continue
            tensor, buffers = calls[0].tensors[place], set(map(generated.start_of, operands))
            position = kernel.position_of(buffer) if (buffer := buffers.pop()) and not buffers else None
            shapes = [(tensor.numel(),), (1, tensor.numel())][: 1 + (calls[0].operator in MATMULS)]
            if place not in names or position is None or kernel.counts not in shapes or not is_dense(tensor):
                return None
            if kernel.layouts[position].dtype != tensor.dtype:
                return None
            rewrite = partial(functions.rewrite, kernel.source, kernel.pointers, position, tensor.numel(), first)
            if not (text := generated.rewritten("producer", kernel, rewrite)):
                return None
            found[names[place]] = generated.loaded(text).produce
        return (kernel, found) if found else None

"""Hands attention a cache's new key and value directly, and puts off their stores to the end of the program.

A decoder's step then writes nothing until its results are known, so that nearly all of it can be speculated.
"""

from collections import defaultdict
from dataclasses import replace

import torch

from devabs.ir.operands import Buffer, base_of
from devabs.ir.program import Launch, Program
from devabs.ir.statements import OwnCall, variables
from devabs.passes import merge
from devabs.passes.dependences import dependences
from devabs.selection.own_kernels import Offer, OwnKernel, Selection, groups_among, title
from devabs.selection.patterns.layouts import Call
from devabs.selection.patterns.rows import STORES
from devabs.selection.split_attention import EXTENDED, halves_of


def forward_rows(selection: Selection, offer: Offer, programmatic: bool) -> Selection:
    program, calls = selection.program, dict(selection.calls)
    stores = [index for index, call in calls.items() if call.operator == STORES]
    if not stores or not all(offer(STORES, [calls[index].tensors], {}) for index in stores):
        return selection
    writers, launches, readers = defaultdict[str, list[int]](list), list(program.launches), dict[int, set[int]]()
    for index, launch in enumerate(launches):
        for region in launch.writes:
            writers[region.buffer].append(index)
    for index, call in calls.items():
        pair = _stores_of(index, call, writers, calls) if call.operator == "attention" else None
        if pair and halves_of(extended := _extended(call, *map(calls.__getitem__, pair)), offer):
            calls[index], readers[index] = extended, set(pair)
            launches[index] = _reading(launches[index], extended, [launches[store] for store in pair], program)
    late = set(stores)
    for index, needs in enumerate(dependences(program)):
        if not late.isdisjoint(needs - readers.get(index, set())):
            late.add(index)
    if not readers or not late.isdisjoint(readers):
        return selection
    order = sorted(range(len(launches)), key=late.__contains__)
    moved = Selection(
        replace(program, launches=tuple(map(launches.__getitem__, order))),
        {place: calls[index] for place, index in enumerate(order) if index in calls},
    )
    return _storing_together(moved, len(order) - len(late), offer, programmatic)


def _stores_of(index: int, call: Call, writers: dict[str, list[int]], calls: dict[int, Call]) -> list[int] | None:
    """Return the launches that have set one position of its keys and of its values, if nothing else writes those."""
    found = []
    for operand, tensor in zip(call.operands[-3:-1], call.tensors[-3:-1]):
        match writers.get(base.name) if isinstance(base := base_of(operand), Buffer) else None:
            case [store] if store < index and store in calls and calls[store].operator == STORES:
                found.append(store)
            case _:
                return None
        if _geometry(tensor) != _geometry(calls[store].tensors[-1]):
            return None
    return found if calls[found[0]].operands[0] == calls[found[1]].operands[0] else None


def _geometry(tensor: torch.Tensor) -> object:
    steps = [stride for size, stride in zip(tensor.shape, tensor.stride()) if size > 1]
    return tensor.shape, steps, tensor.storage_offset()


def _extended(call: Call, keys: Call, values: Call) -> Call:
    operands = *call.operands[:-1], *keys.operands[:2], values.operands[1], call.operands[-1]
    tensors = *call.tensors[:-1], *keys.tensors[:2], values.tensors[1], call.tensors[-1]
    return Call(EXTENDED, operands, tensors, call.options)


def _reading(attention: Launch, call: Call, stores: list[Launch], program: Program) -> Launch:
    new = call.operands[-4:-1]
    names = frozenset().union(*map(variables, new))
    buffers = frozenset().union(*map(program.buffers_of, names))
    reads = tuple(region for store in stores for region in store.reads if region.buffer in buffers)
    touched = (*attention.touched[0], *new), attention.touched[1]
    return replace(attention, reads=attention.reads + reads, uses=attention.uses | names, touched=touched)


def _storing_together(selection: Selection, first_late: int, offer: Offer, programmatic: bool) -> Selection:
    program, calls, merged, kernels = selection.program, selection.calls, {}, dict[str, OwnKernel]()
    stores = replace(program, launches=program.launches[first_late:])
    for level in merge.by_depth(stores, (index - first_late for index in calls if calls[index].operator == STORES)):
        for group, function in groups_among([index + first_late for index in level], calls, offer):
            kernels[name := f"own_row_stores{len(kernels)}"] = OwnKernel(function, [calls[n].tensors for n in group])
            code = OwnCall(name, tuple(calls[index].operands for index in group))
            launch = merge.combined([program.launches[index] for index in group], title("row store", len(group)), code)
            merged[tuple(group)] = replace(launch, programmatic=programmatic)
    by_launch = {id(program.launches[index]): call for index, call in calls.items()}
    return Selection.of(merge.merge(program, merged), by_launch, kernels)

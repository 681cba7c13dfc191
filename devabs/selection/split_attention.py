"""Offers a decoder's attention over a long cache as two kernels: one for parts of the keys, and one that sums those."""

from dataclasses import replace
from typing import Any

import torch

from devabs.ir.operands import Buffer, Empty, Global
from devabs.ir.program import Allocation, Launch, Program
from devabs.ir.region import Region
from devabs.ir.statements import OwnCall
from devabs.passes import merge
from devabs.selection.own_kernels import Offer, OwnKernel, Selection, allocating
from devabs.selection.patterns import library_calls
from devabs.selection.patterns.layouts import Call, Layouts

_KEYS, _MOST_PARTS, _BLOCKS = 64, 64, 512  # the fewest keys of a part; and how many parts a head and a call may have


def split_attention(
    program: Program, layouts: Layouts, offer: Offer, device_type: str, programmatic: bool
) -> Selection:
    calls = library_calls.find(program, layouts)
    chosen = {index: found for index, call in calls.items() if (found := _offered(call, offer))}
    program = allocating(program, {index: calls[index] for index in chosen}, device_type)
    launches, allocations, kernels = list[Launch](), dict(program.allocations), dict[str, OwnKernel]()
    for index, launch in enumerate(program.launches):
        if index not in chosen:
            launches.append(launch)
            continue
        (*given, out), like, name = calls[index].operands, chosen[index][1].calls[0][0], f"attention_parts{index}"
        allocations[name] = Allocation.of(Empty(device_type, tuple(like.shape), like.stride(), Global(str(like.dtype))))
        first, second, parts = f"own_{name}", f"own_attention_sum{index}", Buffer(name)
        kernels[first], kernels[second] = chosen[index]
        made = frozenset(region.buffer for region in launch.writes)
        halves = (
            replace(launch, writes=(Region(name),), uses=launch.uses - made | {name}, touched=(tuple(given), (parts,))),
            replace(launch, reads=(Region(name),), uses=made | {name}, touched=((parts,), (out,))),
        )
        codes = OwnCall(first, ((*given, parts),)), OwnCall(second, ((parts, out),))
        for half, title, code in zip(halves, ("own attention parts", "own attention sum"), codes):
            launches.append(replace(merge.combined([half], title, code), programmatic=programmatic))
    return Selection(replace(program, launches=tuple(launches), allocations=allocations), kernels=kernels)


def _offered(call: Call, offer: Offer) -> tuple[OwnKernel, OwnKernel] | None:
    if call.operator != "attention" or call.tensors[-1].shape[2] != 1 or call.options["causal"]:
        return None
    *given, out = call.tensors
    (batch, heads, _, width), (_, shared, keys, _) = out.shape, given[-1].shape
    count = min(-(-keys // _KEYS), _MOST_PARTS, _BLOCKS // (batch * shared))
    if count < 2 or offer("attention", [call.tensors], call.options):
        return None
    parts = torch.empty(batch, heads, count, width + 16, dtype=torch.float32, device="meta")
    halves: dict[str, Any] = {"attention parts": (*given, parts), "attention sum": (parts, out)}
    first, second = (offer(operator, [tensors], call.options) for operator, tensors in halves.items())
    if not (first and second):
        return None
    return OwnKernel(first, [halves["attention parts"]]), OwnKernel(second, [halves["attention sum"]])

"""Makes a decoder's attention over a long cache two calls: one for parts of the keys, and one that sums those."""

from dataclasses import replace

import torch

from devabs.ir.operands import Buffer, Empty, Global
from devabs.ir.program import Allocation, Launch
from devabs.ir.region import Region
from devabs.selection.own_kernels import Offer, Selection, allocating
from devabs.selection.patterns.layouts import Call

EXTENDED = "extended attention"  # It also takes a position, and the key and the value that belong there.
# A part has at least so many keys, and a head and a call have at most so many parts.
_KEYS, _MOST_PARTS, _BLOCKS = 64, 64, 256
_NARROW = 64  # With heads of at most this width, a call has twice the parts.


def split_attention(selection: Selection, offer: Offer, device_type: str) -> Selection:
    calls = selection.calls
    chosen = {index: found for index, call in calls.items() if (found := halves_of(call, offer, f"parts{index}"))}
    program = allocating(selection.program, {index: calls[index] for index in chosen}, device_type)
    launches, allocations, by_launch = list[Launch](), dict(program.allocations), dict[int, Call]()
    for index, launch in enumerate(program.launches):
        if index not in chosen:
            launches.append(launch)
            by_launch |= {id(launch): calls[index]} if index in calls else {}
            continue
        (*given, parts), (_, out) = (half.operands for half in chosen[index])
        name, like = f"parts{index}", chosen[index][1].tensors[0]
        allocations[name] = Allocation.of(Empty(device_type, tuple(like.shape), like.stride(), Global(str(like.dtype))))
        made = frozenset(region.buffer for region in launch.writes)
        launches += (
            replace(launch, writes=(Region(name),), uses=launch.uses - made | {name}, touched=(tuple(given), (parts,))),
            replace(launch, reads=(Region(name),), uses=made | {name}, touched=((parts,), (out,))),
        )
        by_launch.update(zip(map(id, launches[-2:]), chosen[index]))
    whole = replace(program, launches=tuple(launches), allocations=allocations)
    return Selection.of(whole, by_launch, selection.kernels)


def halves_of(call: Call, offer: Offer, buffer: str = "") -> tuple[Call, Call] | None:
    """Return the two calls if the backend takes both. The first leaves its parts in ``buffer``."""
    if call.operator not in ("attention", EXTENDED) or call.tensors[-1].shape[2] != 1 or call.options["causal"]:
        return None
    *given, out = call.tensors
    (batch, heads, _, width), (_, shared, keys, _) = out.shape, given[-4 if call.operator == EXTENDED else -1].shape
    count = max(min(-(-keys // _KEYS), _MOST_PARTS, _BLOCKS * (1 + (width <= _NARROW)) // (batch * shared)), 1)
    if call.operator != EXTENDED and (count < 2 or offer("attention", [call.tensors], call.options)):
        return None
    parts = torch.empty(batch, heads, count, width + 16, dtype=torch.float32, device="meta")
    *operands, result = call.operands
    halves = (
        Call(f"{call.operator} parts", (*operands, Buffer(buffer)), (*given, parts), call.options),
        Call("attention sum", (Buffer(buffer), result), (parts, out), call.options),
    )
    return halves if all(offer(half.operator, [half.tensors], half.options) for half in halves) else None

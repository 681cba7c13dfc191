"""Turns a mask into a bias once. torch does that for each call of attention, which costs each layer a kernel."""

from typing import Any

import torch
from torch.fx import Graph, Node, map_arg

from devabs.frontend.aten.editing import add_call, has_fixed_sizes
from devabs.frontend.fx import facts

aten = torch.ops.aten
_CONVERSIONS = (
    *(aten.where.self, aten.scalar_tensor.default, aten.full.default),
    *(aten.expand.default, aten.constant_pad_nd.default, aten.slice.Tensor),
)


def share_biases(graph: Graph) -> None:
    calls = [node for node in graph.nodes if facts.name_of(node).startswith("_scaled_dot_product")]
    if any("backward" in facts.name_of(call) for call in calls):
        return
    uses: dict[str, list[tuple[Node, Node]]] = {}
    for call in calls:
        for bias in (*call.args[3:4], call.kwargs.get("attn_mask")):
            if isinstance(bias, Node) and bias.target in _CONVERSIONS:
                uses.setdefault(_recipe(bias), []).append((call, bias))
    for pairs in (each for each in uses.values() if len(each) > 1):
        (first, shared), value = pairs[0], pairs[0][1].meta["val"]
        if shared.target is aten.where.self and has_fixed_sizes(value):
            with graph.inserting_before(first):  # Inductor would otherwise compute it again for each.
                shared = add_call(graph, torch.ops.prims.inductor_force_stride_order.default, shared, value.stride())
        for call, bias in pairs:
            call.replace_input_with(bias, shared)


def _recipe(node: Any) -> str:
    if node.target not in _CONVERSIONS:
        return str(node.name)
    return f"{node.target}{map_arg((node.args, node.kwargs), _recipe)}"

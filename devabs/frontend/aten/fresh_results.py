"""Keeps a result in memory of its own, where eager does.

Inductor simplifies ``x * 1`` and the like to ``x``, also in what a graph returns. A later write to either would then
change both. So each such result gets a copy before those passes, and keeps it afterwards only if it needs one.
"""

import torch
from torch._inductor.fx_passes.post_grad import noop_registry
from torch.fx import Graph, Node

from devabs.frontend.aten.editing import add_call, bases_of

_COPY = torch.ops.aten.lift_fresh_copy.default  # No pass takes this clone out.
_OURS = "devabs_fresh"


def _may_vanish(node: Node) -> bool:
    is_simple = node.target in noop_registry or torch.Tag.pointwise in getattr(node.target, "tags", ())
    return is_simple and isinstance(value := node.meta.get("val"), torch.Tensor) and value.layout is torch.strided


def add_copies(graph: Graph) -> None:
    output = graph.output_node()
    chains = [bases_of(result) for result in output.all_input_nodes]
    leaving = {output, *(view for chain in chains for view in chain[:-1])}
    for owner in filter(_may_vanish, dict.fromkeys(chain[-1] for chain in chains)):
        with graph.inserting_after(owner):
            copy = graph.call_function(_COPY, (owner,))
        value = owner.meta["val"]
        copy.meta = {key: item for key, item in owner.meta.items() if key != "unbacked_bindings"}
        copy.meta |= {_OURS: True, "val": value.new_empty_strided(value.shape, value.stride())}
        for user in leaving.intersection(owner.users):
            user.replace_input_with(owner, copy)


def drop_needless_copies(graph: Graph) -> None:
    taken = {bases_of(result)[-1] for result in graph.output_node().all_input_nodes}
    for copy in [node for node in graph.find_nodes(op="call_function", target=_COPY) if _OURS in node.meta]:
        (source,) = copy.all_input_nodes
        if (owner := bases_of(source)[-1]).op == "call_function" and owner not in taken:
            taken.add(owner)
            copy.replace_all_uses_with(source)
            graph.erase_node(copy)
        elif (order := list(copy.meta["val"].dim_order())) != sorted(order):
            _keep_strides(copy, source, order)


def _keep_strides(copy: Node, source: Node, order: list[int]) -> None:
    """On older releases the copy is contiguous, whatever its source is. So it is made in the order of memory."""
    graph, permute = copy.graph, torch.ops.aten.permute.default
    with graph.inserting_before(copy):
        dense = add_call(graph, _COPY, add_call(graph, permute, source, order))
        copy.replace_all_uses_with(add_call(graph, permute, dense, list(map(order.index, range(len(order))))))
    graph.erase_node(copy)

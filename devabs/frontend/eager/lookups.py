"""Lets a pure graph with lookups be speculated on eager's kernels, as ``index_checks`` does on Inductor's."""

import torch
from torch.fx import Graph, Node

from devabs.frontend.aten import index_checks
from devabs.frontend.aten.editing import add_call
from devabs.frontend.eager.wrapper import IS_IN_RANGE

aten = torch.ops.aten


def defer_checks(graph: Graph) -> None:
    """Clamp each index that comes from data, and check after the graph that none had to be."""
    if not all(index_checks.is_pure(node) for node in graph.nodes if node.op == "call_function"):
        return
    from_data, agreements = set(graph.find_nodes(op="placeholder")), list[Node]()
    for node in list(graph.nodes):
        is_random = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
        if is_random or node.op == "get_attr" or not from_data.isdisjoint(node.all_input_nodes):
            from_data.add(node)
        if (indices := index_checks.indices_of(node)) is None:
            continue
        node.meta[IS_IN_RANGE] = True  # Any other index is the same as in the first call, which eager's kernel checked.
        if from_data.isdisjoint(indices):
            continue
        with graph.inserting_before(node):
            clamped = [
                span and _clamped(graph, *span, agreements) for span in index_checks.ranges(graph, node, indices)
            ]
        position = 2 if node.target is aten.gather.default else 1
        node.update_arg(position, clamped if node.target is aten.index.Tensor else clamped[-1])
    if agreements:
        with graph.inserting_before(graph.output_node()):
            in_range = add_call(graph, aten.all.default, add_call(graph, aten.cat.default, agreements))
            add_call(graph, torch.ops.devabs.check_indices.default, in_range)


def _clamped(graph: Graph, index: Node, low: int | Node, size: int | Node, agreements: list[Node]) -> Node:
    clamped = add_call(graph, aten.clamp.default, index, low, index_checks.minus(graph, size, 1))
    agreements.append(add_call(graph, aten.reshape.default, add_call(graph, aten.eq.Tensor, clamped, index), [-1]))
    return clamped

"""What our passes over AOTAutograd's graphs share."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch._inductor.virtualized import V
from torch.fx import Graph, Node, map_arg


def add_call(graph: Graph, op: Any, *args: Any, **kwargs: Any) -> Node:
    node = graph.call_function(op, args, kwargs)
    with V.fake_mode:
        node.meta["val"] = op(*map_arg(args, lambda source: source.meta["val"]), **kwargs)
    return node


def replace_with_items(graph: Graph, nodes: Sequence[Node], together: Node) -> None:
    """Put each result of a foreach operator in the place of the node that computed it alone."""
    with graph.inserting_before(together.next):
        items = [add_call(graph, operator.getitem, together, number) for number in range(len(nodes))]
    for node, item in zip(nodes, items):
        node.replace_all_uses_with(item)
        graph.erase_node(node)


def has_fixed_sizes(tensor: torch.Tensor) -> bool:
    return all(isinstance(number, int) for number in (*tensor.shape, *tensor.stride()))


def is_view(node: Node) -> bool:
    if node.target is operator.getitem:
        return isinstance(node.args[0], Node) and is_view(node.args[0])
    return getattr(node.target, "is_view", False) or node.target is torch.ops.aten._unsafe_view.default


def bases_of(node: Any) -> list[Node]:
    """Return the node, what it is a view of, and so on to the owner of the memory."""
    return [node, *bases_of(node.args[0])] if is_view(node) else [node]

"""A matmul's bias that lies on the host."""

import torch
from torch.fx import Graph

from devabs.frontend.aten.editing import add_call

aten = torch.ops.aten


def unfuse_host_bias(graph: Graph) -> None:
    """Inductor makes ``x @ w + s`` one library call even if ``s`` is a 0-d tensor on the host, which that refuses."""
    for node in graph.find_nodes(op="call_function", target=aten.addmm.default):
        bias, *factors = node.args
        if bias.meta["val"].device != node.meta["val"].device and not node.kwargs:
            with graph.inserting_before(node):
                node.replace_all_uses_with(
                    add_call(graph, aten.add.Tensor, add_call(graph, aten.mm.default, *factors), bias)
                )
            graph.erase_node(node)

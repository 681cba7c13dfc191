"""Hands runs of plain operators to a backend's own compiler."""

import itertools
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from devabs.frontend.eager.wrapper import IS_SUBGRAPH
from devabs.frontend.reader.operators import behaviour
from devabs.overrides import DeviceOpOverrides


def offer(module: GraphModule, ops: DeviceOpOverrides) -> None:
    def is_plain(node: Any) -> bool:
        if node.target is operator.getitem:
            return is_plain(node.args[0])
        if not (isinstance(node.target, torch._ops.OpOverload) and node.target.namespace in ("aten", "prims")):
            return False
        does = behaviour(node.target, node.args, node.kwargs, ops.info.torch_device)
        gives_tensors = isinstance(node.meta.get("val"), torch.Tensor | list | tuple)
        has_effects = does.written or does.random or does.hidden_state or does.uncapturable
        return gives_tensors and not has_effects and not ops.runs_eagerly(does.name)

    # A constant is only looked up, so it goes ahead of all runs. An item goes with the operator that gave it.
    for node in module.graph.find_nodes(op="get_attr"):
        next(each for each in module.graph.nodes if each.op != "placeholder").prepend(node)
    for node in module.graph.find_nodes(op="call_function", target=operator.getitem):
        node.all_input_nodes[0].append(node)
    for run in [list(nodes) for plain, nodes in itertools.groupby(module.graph.nodes, is_plain) if plain]:
        _replace(module.graph, run, ops.compile_subgraph)


def _replace(graph: Graph, run: list[Node], compile_subgraph: Callable[..., Any]) -> None:
    inside = set(run)
    inputs = list(dict.fromkeys(each for node in run for each in node.all_input_nodes if each not in inside))
    results = [node for node in run if not inside.issuperset(node.users)]
    part, twins = Graph(), dict[Node, Node]()
    for node in inputs:
        twins[node] = part.placeholder(node.name)
        twins[node].meta["val"] = node.meta.get("val")
    for node in run:
        twins[node] = part.node_copy(node, twins.__getitem__)
    part.output(tuple(map(twins.__getitem__, results)))
    if not results or not (
        compiled := compile_subgraph(GraphModule({}, part), [each.meta.get("val") for each in inputs])
    ):
        return

    def subgraph(*args: Any) -> Any:
        return compiled(*args)

    with graph.inserting_before(run[0]):
        (call := graph.call_function(subgraph, tuple(inputs))).meta[IS_SUBGRAPH] = True
        for number, node in enumerate(results):
            node.replace_all_uses_with(graph.call_function(operator.getitem, (call, number)), propagate_meta=True)
    for node in reversed(run):
        graph.erase_node(node)

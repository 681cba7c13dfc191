"""Keeps a backward from running again what would not give the forward's result: a draw, or a Python body.

Under a low ``activation_memory_budget`` the partitioner recomputes whatever it can reach from the inputs.
"""

import contextlib
import operator
from contextvars import ContextVar
from typing import Any

import torch
from torch._functorch import partitioners
from torch.fx import Graph, GraphModule, Node
from torch.utils.checkpoint import CheckpointPolicy

from devabs.compat import patches
from devabs.frontend.fx import facts
from devabs.frontend.reader.operators import behaviour
from devabs.runtime import declarations

_is_on = ContextVar("devabs_saving_random_results", default=False)


def saving_random_results() -> contextlib.AbstractContextManager[None]:
    patches.install(
        save_random_results=_choose_saved_values, recomputes_random=_recomputes_random, recompute=_recompute_checkpoints
    )
    return patches.holding(_is_on, True)


def keep_random_results(graph: Graph) -> None:
    """Have the forward save its random results, also inside a checkpoint.

    torch would repeat them from a generator that it clones once, and that no seed reaches.
    """
    for node in filter(_is_random, graph.nodes):
        if partitioners.must_recompute(node):
            node.meta["recompute"] = CheckpointPolicy.MUST_SAVE


def _is_random(node: Any) -> bool:
    if node.target is operator.getitem:
        return _is_random(node.args[0])
    is_seeded = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
    return is_seeded and behaviour(node.target, node.args, node.kwargs, "cpu").random


def _recomputes_random(original: Any, module: GraphModule) -> bool:
    if not _is_on.get():
        return bool(original(module))
    return any(partitioners.must_recompute(node) and _is_random(node) for node in module.graph.nodes)


def _recompute_checkpoints(original: Any, module: GraphModule) -> GraphModule:
    """Recompute the checkpoints of a graph that holds a forward and its backward, but keep random results."""
    if not _is_on.get() or not any(map(facts.is_backward, module.graph.nodes)):
        return original(module)
    if not partitioners.has_recomputable_ops(module):
        return module
    graph, again = partitioners.cleanup_recompute_tags(module, is_default_partition=True).graph, dict[Node, Node]()
    keep_random_results(graph)
    place = {node: number for number, node in enumerate(graph.nodes)}

    def is_dropped(node: Node) -> bool:
        return node.op == "call_function" and partitioners.must_recompute(node) and not facts.is_backward(node)

    for user in list(filter(facts.is_backward, graph.nodes)):
        needed, pending = set[Node](), user.all_input_nodes
        while pending:
            if (node := pending.pop()) not in again and node not in needed and is_dropped(node):
                needed.add(node)
                pending += node.all_input_nodes
        with graph.inserting_before(user):
            for node in sorted(needed, key=place.__getitem__):
                again[node] = graph.node_copy(node, lambda source: again.get(source, source))
        for node in filter(again.__contains__, user.all_input_nodes):
            user.replace_input_with(node, again[node])
    for node in sorted(again, key=place.__getitem__, reverse=True):
        if not node.users:
            graph.erase_node(node)
    module.recompile()
    return module


def _choose_saved_values(original: Any, graph: torch.fx.Graph, node_info: Any, *args: Any, **kwargs: Any) -> list[Node]:
    saved = original(graph, node_info, *args, **kwargs)
    return [*saved, *_unrepeatable(graph, node_info, set(saved))] if _is_on.get() else saved


def _unrepeatable(graph: torch.fx.Graph, node_info: Any, saved: set[Node]) -> list[Node]:
    """Return the forward's values that cannot be computed twice, but that the backward would recompute."""
    needed, found = set(node_info.required_bw_nodes), []
    for node in reversed(graph.nodes):
        if node not in needed or node in saved or node.op != "call_function":
            continue
        if node_info.is_required_fw(node) and isinstance(node.meta.get("val"), torch.Tensor) and _varies(node):
            found.append(node)
        else:
            needed.update(node.all_input_nodes)
    return found


def _varies(node: Any) -> bool:
    if node.target is operator.getitem:
        return _varies(node.args[0])
    # A checkpoint asks for the recomputation.
    if not isinstance(op := node.target, torch._ops.OpOverload) or partitioners.must_recompute(node):
        return False
    kinds = {tensor.device.type for tensor in facts.tensors_of(node)}
    is_python = any(declarations.has_python_body(op._schema.name, kind) for kind in kinds)
    return is_python or torch.Tag.nondeterministic_seeded in op.tags

"""Writes through a tensor's ``.data``, and assignments to it."""

from collections.abc import Callable

import torch
from torch.fx import GraphModule, Node

from devabs.frontend.fx.cutting import forward_in_place_results, through_writes
from devabs.frontend.fx.facts import (
    WRITTEN,
    buffer_of,
    name_of,
    source_line,
    targets_of,
    tensors_of,
    value_of,
    written_buffers,
)

_AFTER_SET = "_lower_version_count_by_1"


def assignments(module: GraphModule) -> list[Node]:
    """Find them as torch 2.13 and earlier trace them, and as later releases do."""
    nodes = [node for node in module.graph.nodes if node.op == "call_function"]
    return [node for node in nodes if _AFTER_SET in map(name_of, node.users) or name_of(node) == "shallow_copy_data_"]


def drop_idle_assignments(module: GraphModule) -> None:
    """Python spells ``weight.data *= mask`` as a write and an assignment, and AOTAutograd refuses the two together."""
    assigned = set[Node]()
    for node in assignments(module):
        tensor, data = (through_writes(node.all_input_nodes[position]) for position in (0, -1))
        if tensor in assigned or name_of(data) != "_get_data_attr" or data.args[0] is not tensor:
            assigned |= {tensor, node}
        else:
            _remove(module, node)


def write_inputs_directly(module: GraphModule, is_final: Callable[[Node], bool]) -> list[int]:
    """Make each write through an input's ``.data`` one of that input without gradients, if no backward can tell.

    Return the positions of the inputs that eager leaves at their versions. A result ``is_final`` after its backward.
    """
    graph = module.graph
    aliases = {node: node.args[0] for node in graph.nodes if name_of(node) == "_get_data_attr"}
    aliases = {node: of for node, of in aliases.items() if of.op == "placeholder" and not value_of(node).requires_grad}
    writers = [node for node in graph.nodes if any(through_writes(each) in aliases for each in targets_of(node))]
    results = (node for node in graph.output_node().all_input_nodes if not is_final(node))
    if not writers or any(tensor.requires_grad for node in results for tensor in tensors_of(node)):
        return []
    if assignments(module) or _would_change_what_is_saved(module, writers):
        return []
    forward_in_place_results(module)
    counted = {
        buffer_of(t)
        for node in graph.nodes
        for each in targets_of(node)
        if each not in aliases
        for t in tensors_of(each)
    }
    set_mode, records = torch._C._set_grad_enabled, torch.is_grad_enabled()
    for node in list(graph.nodes):
        records = node.args[0] if node.target is set_mode else records
        if node in writers:
            targets = [aliases.get(each, each) for each in targets_of(node)]
            for alias in aliases.keys() & targets_of(node):
                node.replace_input_with(alias, aliases[alias])
            node.meta[WRITTEN] = tuple(map(node.all_input_nodes.index, dict.fromkeys(targets)))
            for place, mode in ((node, False), (node.next, records)):
                with graph.inserting_before(place):
                    graph.call_function(set_mode, (mode,))
    module.recompile()
    uncounted, inputs = written_buffers(module) - counted, graph.find_nodes(op="placeholder")
    return [n for n, node in enumerate(inputs) if not uncounted.isdisjoint(map(buffer_of, tensors_of(node)))]


def _would_change_what_is_saved(module: GraphModule, writers: list[Node]) -> bool:
    """Eager's backward would then read the new values, and a traced one would refuse to run."""
    saved, is_changed = set[str](), False
    for node in module.graph.nodes:
        if node.target is torch.autograd.grad:
            if is_changed:
                return True
            saved.clear()
        elif node in writers:
            is_changed |= any(buffer_of(tensor) in saved for each in targets_of(node) for tensor in tensors_of(each))
        elif any(tensor.requires_grad for tensor in tensors_of(node)):
            saved.update(buffer_of(tensor) for each in node.all_input_nodes for tensor in tensors_of(each))
    return False


def as_written(module: GraphModule) -> None:
    """Prepare a graph to run in eager.

    After Dynamo's ``set_``, earlier forwards would give the weight no gradient.
    """
    for node in assignments(module):
        with module.graph.inserting_before(node):
            module.graph.call_function(setattr, (node.args[0], "data", node.args[1]))
        _remove(module, node)


def _remove(module: GraphModule, assignment: Node) -> None:
    for user in [user for user in assignment.users if name_of(user) == _AFTER_SET]:
        module.graph.erase_node(user)
    assignment.replace_all_uses_with(assignment.all_input_nodes[0])
    module.graph.erase_node(assignment)
    module.recompile()


def why_not_compiled(module: GraphModule) -> str | None:
    """AOTAutograd takes a tensor that is given new data for that data, and so loses its gradient."""
    lines = [source_line(node) if node.meta.get("stack_trace") else "it" for node in assignments(module)]
    return f"{lines[0]} gives a tensor new .data. Write to .data in place, with copy_()" if lines else None

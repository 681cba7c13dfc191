"""Assignments to a tensor's ``.data``."""

from torch.fx import GraphModule, Node

from devabs.frontend.fx.cutting import through_writes
from devabs.frontend.fx.facts import name_of, source_line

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

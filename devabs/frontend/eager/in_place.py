"""Has an operator work in the input that its result is stored into, as it did before AOTAutograd."""

from typing import Any, cast

import torch
from torch.fx import Graph, Node

from devabs.frontend.aten.editing import bases_of, is_view

aten = torch.ops.aten
_IN_PLACE = {
    aten.index_put.default: aten.index_put_.default,
    aten.scatter.src: aten.scatter_.src,
    aten.scatter_add.default: aten.scatter_add_.default,
}


def write_in_place(graph: Graph) -> None:
    """Without this, a step that stores one row of a cache would copy all of it twice."""
    returned = {bases_of(node)[-1] for node in graph.output_node().all_input_nodes}
    for store in graph.find_nodes(op="call_function", target=aten.copy_.default):
        target, value = cast(Any, store.args[:2])
        if getattr(value, "target", None) not in _IN_PLACE or value.args[0] is not target:
            continue
        if target.op == "placeholder" and not returned & {target, value} and _is_last_to_read(value, target, store):
            value.target = _IN_PLACE[value.target]
            store.replace_all_uses_with(target)
            graph.erase_node(store)


def _is_last_to_read(value: Any, target: Node, store: Node) -> bool:
    others = [user for user in target.users if user not in (value, store)]
    takes_it_twice = target in torch.utils._pytree.tree_leaves(value.args[1:])
    return not takes_it_twice and all(user < value and not is_view(user) for user in others)

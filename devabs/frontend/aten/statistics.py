"""Stores a training step's statistics last, so that its forward writes no input, and can be speculated.

Inductor would fuse each such store into the kernel that computes it.
"""

from collections.abc import Sequence

import torch
from torch.fx import Graph, Node

from devabs.compat.tensors import copier
from devabs.frontend.aten.editing import add_call, has_fixed_sizes, replace_with_items
from devabs.frontend.fx import facts
from devabs.runtime import declarations

aten = torch.ops.aten
_SMALL = 1 << 16  # This counts elements.


def _store(targets: Sequence[torch.Tensor], sources: Sequence[torch.Tensor]) -> None:
    copier(targets)(targets, sources)


_library = torch.library.Library("devabs", "FRAGMENT")
_library.define("store_all(Tensor(a!)[] targets, Tensor[] sources) -> ()")
_library.impl("store_all", _store, "CompositeExplicitAutograd")
_library.impl("store_all", lambda targets, sources: None, "Meta")
declarations.declare("devabs::store_all", declarations.Declaration(overlap=True, capture=True))


def store_statistics_last(graph: Graph) -> None:
    updates: set[Node] = set()  # An optimizer's updates all follow a foreach operator, or are in place already.
    for node in graph.nodes:
        if facts.name_of(node).startswith(("_foreach", "auto_functionalized")) or not updates.isdisjoint(
            node.all_input_nodes
        ):
            updates.add(node)
    copies = graph.find_nodes(op="call_function", target=aten.copy_.default)
    written = {facts.buffer_of(node.args[0].meta["val"]) for node in copies}
    stores = [node for node in copies if node not in updates and _can_wait(node, written)]
    if counters := [node.all_input_nodes[1] for node in stores if _counts(node)]:
        stores = [node for node in stores if not _counts(node)]
        with graph.inserting_before(next(node for node in graph.nodes if node.op != "placeholder")):
            added = add_call(graph, aten._foreach_add.Scalar, [node.args[0] for node in counters], 1)
        replace_with_items(graph, counters, added)
    if stores:
        with graph.inserting_before(graph.output_node()):
            add_call(graph, torch.ops.devabs.store_all.default, *map(list, zip(*(node.args[:2] for node in stores))))
        for node in stores:
            graph.erase_node(node)


def _counts(store: Node) -> bool:
    """Say whether it adds 1 to an input, for nothing else to read. One kernel can do all of those."""
    target, source = store.all_input_nodes
    if target.meta["val"].is_cpu:  # There Inductor would put that kernel and the forward's first in one function.
        return False
    return (
        source.target is aten.add.Tensor and source.args == (target, 1) and not source.kwargs and len(source.users) == 1
    )


def _can_wait(store: Node, written: set[str]) -> bool:
    if store.users or len(store.all_input_nodes) != 2 or store.all_input_nodes[0].op != "placeholder":
        return False
    target, source = (node.meta["val"] for node in store.all_input_nodes)
    is_alike = (target.shape, target.dtype, target.device) == (source.shape, source.dtype, source.device)
    is_apart = facts.buffer_of(source) not in written
    return has_fixed_sizes(target) and has_fixed_sizes(source) and is_alike and is_apart and target.numel() <= _SMALL

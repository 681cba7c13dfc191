"""Makes a decoder's writes to its cache calls of their own, which ``selection/forward_rows`` can then put off.

Inductor would fuse each into the kernel that computes the row, and all that follows would depend on a write.
"""

from typing import Any

import torch
from torch.fx import Graph, Node

from devabs.frontend.aten import index_checks, statistics
from devabs.frontend.aten.editing import add_call
from devabs.frontend.fx import facts
from devabs.runtime import declarations

aten = torch.ops.aten


def _store_row(cache: torch.Tensor, index: torch.Tensor, row: torch.Tensor, wraps: bool) -> None:
    if wraps:
        cache[:, :, index] = row
    else:
        cache.index_copy_(2, index, row)


_library = torch.library.Library("devabs", "FRAGMENT")
_library.define(
    "store_row(Tensor(a!) cache, Tensor index, Tensor row, bool wraps) -> ()", tags=[torch.Tag.needs_exact_strides]
)
_library.impl("store_row", _store_row, "CompositeExplicitAutograd")
_library.impl("store_row", lambda *args: None, "Meta")
declarations.declare("devabs::store_row", declarations.Declaration(overlap=True, capture=True))


def store_rows_apart(graph: Graph) -> None:
    """A graph with any other write by index is left alone, since that write would go to a clamped place."""
    puts: list[Any] = [
        node for node in graph.nodes if node.target in (aten.index_put.default, aten.scatter_add.default)
    ]
    if not (puts and all(map(_extends_a_cache, puts))):
        return
    given = {put: put.args for put in puts}
    unchecked = index_checks.defer_checks_of_a_step(graph)
    for put in filter(unchecked.__contains__, puts):
        (cache, (_, _, index), *_), node = given[put], unchecked[put]
        with graph.inserting_before(node):
            if is_copy := _refuses_negatives(index):
                index = index.args[2]
            row = _dense(graph, node.args[2])
            add_call(graph, torch.ops.devabs.store_row.default, cache, _without_ramp(graph, index), row, not is_copy)
        graph.erase_node(next(user for user in node.users if user.target is aten.copy_.default))
        node.replace_all_uses_with(cache)
        graph.erase_node(node)
    if unchecked:
        statistics.store_statistics_last(graph)
        _store_rotations(graph)


def _store_rotations(graph: Graph) -> None:
    """Inductor would compute the sines and cosines again in each layer, and attention's kernel then in each block."""
    for node in [node for node in graph.nodes if node.target in (aten.sin.default, aten.cos.default)]:
        users = list(node.users)
        with graph.inserting_after(node):
            stored = add_call(
                graph, torch.ops.prims.inductor_force_stride_order.default, node, node.meta["val"].stride()
            )
        for user in users:
            user.replace_input_with(node, stored)


def _extends_a_cache(put: Any) -> bool:
    """Say whether it sets one position of an input, which only attention then reads."""
    match put.args:
        case (Node(op="placeholder") as cache, [None, None, Node() as index], Node() as row, *rest) if not any(rest):
            whole, new, place = (node.meta["val"] for node in (cache, row, index))
        case _:
            return False
    if put.kwargs or whole.dim() != 4 or (place.shape, place.dtype) != ((1,), torch.int64) or not whole.numel():
        return False
    if (new.shape, new.dtype) != ((*whole.shape[:2], 1, whole.shape[3]), whole.dtype):
        return False
    stores = [user for user in put.users if user.target is aten.copy_.default and user.args == (cache, put)]
    if len(stores) != 1 or stores[0].users or set(cache.users) != {put, *stores}:
        return False
    return all(_is_attended(put, user) for user in put.users if user not in stores)


def _is_attended(source: Node, user: Any) -> bool:
    if getattr(user.target, "is_view", False):
        return all(_is_attended(user, each) for each in user.users)
    is_attention = facts.name_of(user).startswith("_scaled_dot_product") and source in user.args[1:3]
    return is_attention and user.args[0].meta["val"].shape[2] == 1


def _refuses_negatives(index: Any) -> bool:
    """Say whether it is the choice that our decomposition of ``index_copy`` makes."""
    origin = getattr(index.meta.get("original_aten"), "overloadpacket", None)
    return origin in (aten.index_copy, aten.index_copy_) and index.target is aten.where.self


def _without_ramp(graph: Graph, index: Any) -> Any:
    """``arange(1) + length`` is a view of ``length``, which saves each layer a kernel."""
    if index.target is not aten.add.Tensor or index.kwargs or len(index.all_input_nodes) != 2:
        return index
    for ramp, start in (index.args, reversed(index.args)):
        is_zero = ramp.target is torch.ops.prims.iota.default and ramp.kwargs["start"] == 0
        if is_zero and (start.meta["val"].dtype, start.meta["val"].device) == (torch.int64, ramp.meta["val"].device):
            return add_call(graph, aten.reshape.default, start, [1])
    return index


def _dense(graph: Graph, row: Any) -> Any:
    if row.meta["val"].is_contiguous():
        return row
    return add_call(graph, aten.clone.default, row, memory_format=torch.contiguous_format)

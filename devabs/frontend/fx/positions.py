"""Rewrites ``cache[:, position]``, where the position varies, so that kernels take it as they take a size.

torch compiles again for each value of an integer there. And a write through a slice is cut out of its graph and runs in
eager, which needs a capture for each position, so it is given its indices as a tensor.
"""

import operator
from typing import Any

import torch
from torch.fx import Node, map_arg

from devabs.frontend.fx.facts import add_call, buffer_of, tensors_of, value_of
from devabs.frontend.fx.markers import is_marker


def keep_symbolic(node: Node) -> bool:
    """Before Dynamo has run the node. Says whether its arguments have changed."""
    if node.target not in (operator.getitem, operator.setitem) or not (place := _place(node)):
        return False
    with node.graph.inserting_before(node):
        return (_read if node.target is operator.getitem else _write)(node, *place)


def _place(node: Any) -> tuple[int, int] | None:
    """Return which item of a plain subscript varies, if just one does, and its dimension."""
    like, items = map_arg(node.args[0], value_of), _items(node)
    if type(like).__name__ != "FakeTensor" or like.layout != torch.strided or like.is_nested:
        return None
    symbols, ellipses = list(map(_symbols, items)), sum(item is ... for item in items)
    if None in symbols or sum(map(bool, symbols)) != 1 or ellipses > 1 or len(items) - ellipses > like.dim():
        return None
    at = next(number for number, found in enumerate(symbols) if found)
    return at, like.dim() - len(items) + at if ... in items[:at] else at


def _items(node: Node) -> list[Any]:
    return list(node.args[1]) if isinstance(node.args[1], tuple) else [node.args[1]]


def _symbols(item: Any) -> list[Node] | None:
    """Return None unless it is an integer, a slice of those, or an ellipsis."""
    parts = (item.start, item.stop, item.step) if isinstance(item, slice) else (item,)
    values = [value_of(part) if isinstance(part, Node) else part for part in parts]
    allowed = (int, torch.SymInt, type(None)) if isinstance(item, slice) else (int, torch.SymInt, type(...))
    return [part for part in parts if isinstance(part, Node)] if all(type(v) in allowed for v in values) else None


def _read(node: Any, at: int, dim: int) -> bool:
    items = _items(node)
    if isinstance(items[at], slice):
        return False
    node.args = add_call(node.graph, torch.select, node.args[0], dim, items[at]), (*items[:at], *items[at + 1 :])
    return True


def _can_index(node: Any) -> bool:
    """Say whether it writes an input, with no streams about, a value that ``index_put_`` takes in the same way."""
    target, _, value = map_arg(node.args, value_of)
    inputs = (tensor for each in node.graph.find_nodes(op="placeholder") for tensor in tensors_of(each))
    if buffer_of(target) not in map(buffer_of, inputs) or any(map(is_marker, node.graph.nodes)):
        return False
    tensors = [target] if type(value) in (int, float, bool) else [target, value]
    return all(type(t) is type(target) and t.device == target.device and not t.requires_grad for t in tensors)


def _write(node: Any, at: int, dim: int) -> bool:
    if not _can_index(node):
        return False
    (target, _, value), items, graph = node.args, _items(node), node.graph
    like = value_of(target)
    size = like.shape[dim]
    size = size if isinstance(size, int) else add_call(graph, torch.ops.aten.sym_size.int, target, dim)
    every = add_call(graph, torch.arange, size, device=like.device)
    if isinstance(value, Node):
        value = add_call(graph, torch.ops.aten._to_copy.default, value, dtype=like.dtype)
    if isinstance(item := items[at], slice):
        index = add_call(graph, torch.ops.aten.slice.Tensor, every, 0, item.start, item.stop, item.step or 1)
    else:
        index = add_call(graph, torch.unsqueeze, add_call(graph, torch.select, every, 0, item), 0)
        later = like.dim() - dim - 1 - sum(type(each) is int for each in items[at + 1 :])
        if isinstance(value, Node) and value_of(value).dim() > later:
            value = add_call(graph, torch.unsqueeze, value, -later - 1)
    index = add_call(graph, torch.abs, index)  # It is then no longer a view, whose offset would vary.
    node.args = target, (*items[:at], index, *items[at + 1 :]), value
    return True

"""Rewrites ``cache[:, position] = value``, where the position varies, to take its index as a tensor.

A write through a slice of an input is cut out of its graph and runs in eager, which needs a capture for each position.
One through integer indices stays in a kernel of Inductor's, which takes the position as it takes a size.
"""

import operator
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node, map_arg

from devabs.frontend.fx.cutting import has_markers
from devabs.frontend.fx.facts import WRITTEN, buffer_of, tensors_of, value_of


def index_by_tensors(module: GraphModule) -> None:
    graph = module.graph
    given = {buffer_of(tensor) for node in graph.find_nodes(op="placeholder") for tensor in tensors_of(node)}
    writes = graph.find_nodes(op="call_function", target=operator.setitem)
    writes = [node for node in writes if WRITTEN in node.meta and _is_plain(node, given)]
    if writes and not has_markers(module) and sum(_rewrite(graph, node) for node in writes):
        module.recompile()


def _is_plain(node: Node, given: set[str]) -> bool:
    target, _, value = map_arg(node.args, value_of)
    tensors = [each for each in (target, value) if isinstance(each, torch.Tensor)]
    if not (tensors and tensors[0] is target and buffer_of(target) in given):
        return False
    is_simple = all(type(t).__name__ == "FakeTensor" and not t.requires_grad and not t.is_complex() for t in tensors)
    return is_simple and tensors[-1].device == target.device and (len(tensors) > 1 or type(value) in (int, float, bool))


def _symbols(item: Any) -> list[Node] | None:
    """None unless it is an integer, a slice of those, or an ellipsis."""
    parts = (item.start, item.stop, item.step) if isinstance(item, slice) else (item,)
    values = [value_of(part) if isinstance(part, Node) else part for part in parts]
    allowed = (int, torch.SymInt, type(None)) if isinstance(item, slice) else (int, torch.SymInt, type(...))
    return [part for part in parts if isinstance(part, Node)] if all(type(v) in allowed for v in values) else None


def _rewrite(graph: Graph, node: Any) -> bool:
    target, subscript, value = node.args
    items = list(subscript) if isinstance(subscript, tuple) else [subscript]
    symbols = list(map(_symbols, items))
    if None in symbols or sum(map(bool, symbols)) != 1:
        return False
    at, like = next(n for n, found in enumerate(symbols) if found), value_of(target)
    dim = like.dim() - len(items) + at if ... in items[:at] else at
    with graph.inserting_before(node):
        size = like.shape[dim]
        size = size if isinstance(size, int) else _call(graph, torch.ops.aten.sym_size.int, target, dim)
        every = _call(graph, torch.arange, size, device=like.device)
        if isinstance(value, Node):
            value = _call(graph, torch.ops.aten._to_copy.default, value, dtype=like.dtype)
        if isinstance(item := items[at], slice):
            index = _call(graph, torch.ops.aten.slice.Tensor, every, 0, item.start, item.stop, item.step or 1)
        else:
            index = _call(graph, torch.unsqueeze, _call(graph, torch.select, every, 0, item), 0)
            later = like.dim() - dim - 1 - sum(type(each) is int for each in items[at + 1 :])
            if isinstance(value, Node) and value_of(value).dim() > later:
                value = _call(graph, torch.unsqueeze, value, -later - 1)
    node.args = target, (*items[:at], index, *items[at + 1 :]), value
    return True


def _call(graph: Graph, function: Any, *args: Any, **kwargs: Any) -> Node:
    node = graph.call_function(function, args, kwargs)
    with next(tensor for each in graph.nodes for tensor in tensors_of(each)).fake_mode:  # type: ignore[attr-defined]
        node.meta["example_value"] = function(*map_arg(args, value_of), **kwargs)
    return node

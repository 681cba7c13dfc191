"""Takes the norm that clipping needs straight from the gradients as the backward leaves them.

Inductor would launch a cast for each gradient, torch's norms, and then a copy for each norm.
"""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Graph, Node

from devabs.compat.tensors import is_dense
from devabs.frontend.aten.editing import add_call, has_fixed_sizes
from devabs.runtime import declarations

aten, prims = torch.ops.aten, torch.ops.prims
_PARTS, _TOGETHER = 1024, 32
_SINGLE = torch.float32, torch.bfloat16, torch.float16
_SAME_ELEMENTS = aten.permute.default, aten.view.default, aten.reshape.default, aten.clone.default, aten.alias.default


def _square_sums(tensors: Sequence[torch.Tensor], dtype: torch.dtype) -> torch.Tensor:
    """Return numbers that add up to the sum of the squares of all elements.

    A wrapper would not tell the dtype otherwise.
    """
    norms = torch.stack(torch._foreach_norm(list(tensors), 2, dtype=torch.float32))  # type: ignore[call-arg]
    return torch.nn.functional.pad(norms.square(), (0, _PARTS - len(tensors)))


_library = torch.library.Library("devabs", "FRAGMENT")
_library.define("square_sums(Tensor[] tensors, ScalarType dtype) -> Tensor", tags=[torch.Tag.flexible_layout])
_library.impl("square_sums", _square_sums, "CompositeExplicitAutograd")
_library.impl("square_sums", lambda tensors, dtype: tensors[0].new_empty(_PARTS, dtype=torch.float32), "Meta")
declarations.declare("devabs::square_sums", declarations.Declaration(overlap=True, capture=True))


def sum_squares_in_place(graph: Graph) -> None:
    for total in graph.find_nodes(op="call_function", target=aten.sum.dim_IntList):
        if total.meta["val"].dtype != torch.float32 or total.meta["val"].dim() or not (tensors := _normed(total)):
            continue
        groups: dict[torch.dtype, list[Node]] = {}
        place = {node: number for number, node in enumerate(graph.nodes)}
        for source in sorted(map(_source, tensors), key=place.__getitem__):  # In this order the first can start early.
            groups.setdefault(source.meta["val"].dtype, []).append(source)
        with graph.inserting_before(total):
            parts = [
                add_call(graph, torch.ops.devabs.square_sums.default, group[first : first + _TOGETHER], dtype)
                for dtype, group in groups.items()
                for first in range(0, len(group), _TOGETHER)
            ]
            added = functools.reduce(functools.partial(add_call, graph, aten.add.Tensor), parts)
            total.replace_all_uses_with(add_call(graph, aten.sum.default, added))
        _erase_unused(total)


def _is_call(node: Any, op: Any, *rest: Any) -> bool:
    return isinstance(node, Node) and node.target is op and node.args[1 : len(rest) + 1] == rest


def _normed(total: Any) -> list[Node] | None:
    """Return the tensors, if this is the sum of their squared 2-norms."""
    if not _is_call(squares := total.args[0], aten.pow.Tensor_Scalar, 2):
        return None
    stacked = (
        squares.args[0].args[0] if _is_call(squares.args[0], prims.convert_element_type.default) else squares.args[0]
    )
    found = []
    for row in stacked.args[0] if _is_call(stacked, aten.cat.default) else [stacked]:
        if not (_is_call(row, aten.unsqueeze.default) and _is_call(item := row.args[0], operator.getitem)):
            return None
        if not _is_call(norms := item.args[0], aten._foreach_norm.Scalar, 2):
            return None
        found.append(norms.args[0][item.args[1]])
    values = [node.meta["val"] for node in found]
    return found if all(value.dtype in _SINGLE and has_fixed_sizes(value) for value in values) else None


def _source(node: Any) -> Node:
    """Return the earliest dense tensor that has the same values, in any order."""
    found = node
    while True:
        if node.target is aten.copy.default:
            before = node.args[1]
        elif node.target in (*_SAME_ELEMENTS, prims.convert_element_type.default):
            before = node.args[0]
        else:
            return found
        value, earlier = node.meta["val"], before.meta["val"]
        is_exact = earlier.dtype == value.dtype or (value.dtype == torch.float32 and earlier.dtype in _SINGLE)
        if not (is_exact and has_fixed_sizes(earlier)) or (earlier.numel(), earlier.device) != (
            value.numel(),
            value.device,
        ):
            return found
        found, node = before if is_dense(earlier) else found, before


def _erase_unused(last: Node) -> None:
    pending = [last]
    while pending:
        if not (node := pending.pop()).users and node.op == "call_function" and not node._erased:
            pending += node.all_input_nodes
            node.graph.erase_node(node)

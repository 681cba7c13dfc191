"""Rewrites ``torch.full(size, time)`` and the like, where the float keeps changing, to multiply ones by it.

torch passes a float to a compiled graph only as an operand of arithmetic, and otherwise compiles for each value.
"""

import operator
from typing import Any

import torch
from torch._subclasses import FakeTensor
from torch.fx import Node, map_arg
from torch.utils._pytree import tree_leaves, tree_map

from devabs.frontend.fx.facts import add_call, name_of, value_of

_FILLED = "full", "full_like", "new_full"
_LISTED = "tensor", "as_tensor", "new_tensor"
# These take a tensor of no dimensions for the float. Each has the place of the operand whose dtype that needs.
_TAKE_A_TENSOR = dict.fromkeys(("fill_", "masked_fill", "masked_fill_", "lerp", "lerp_"), 0) | {"where": -1}
_FOREACH = [f"_foreach_{name}{end}" for name in ("mul", "div", "lerp", "add", "sub") for end in ("", "_")]
_KEYWORDS = {"size", "fill_value", "value", "weight", "alpha", "dtype", "device"}
_DTYPES = torch.float32, torch.float64  # Inside a kernel, Inductor would not round it to half precision.


def keep_symbolic(node: Node) -> bool:
    """Call this before Dynamo has run the node. It says whether the node has changed."""
    name, is_torchs = name_of(node), str(getattr(node.target, "__module__", "")).startswith("torch")
    if not (name in (*_FILLED, *_LISTED, *_TAKE_A_TENSOR, *_FOREACH) and (is_torchs or node.op == "call_method")):
        return False
    numbers = [each for each in node.all_input_nodes if isinstance(value_of(each), torch.SymFloat)]
    if len(numbers) != 1 or not node.kwargs.keys() <= _KEYWORDS:
        return False
    with node.graph.inserting_before(node):
        rewrite = _for_lists if name in _FOREACH else _give_a_tensor if name in _TAKE_A_TENSOR else _multiply_ones
        return rewrite(node, *numbers)


def _as_tensor(number: Node, like: torch.Tensor) -> Node:
    one = add_call(number.graph, torch.ones, (), dtype=like.dtype, device=like.device)
    return add_call(number.graph, torch.mul, one, number)


def _for_lists(node: Any, number: Node) -> bool:
    """A moving average of the weights has such a float, while its decay warms up."""
    name, tensors = name_of(node), [value_of(each) for each in node.all_input_nodes if each is not number]
    if not all(map(_is_usual, tensors)) or len({(each.dtype, each.device) for each in tensors}) != 1:
        return False
    if node.kwargs.get("alpha") is number and len(node.args) == 2 and isinstance(node.args[1], list | tuple):
        scaled = add_call(node.graph, torch._foreach_mul, node.args[1], _as_tensor(number, tensors[0]))
        items = [add_call(node.graph, operator.getitem, scaled, position) for position in range(len(node.args[1]))]
        node.args, node.kwargs = (node.args[0], items), {}
    elif not node.kwargs and node.args[-1] is number and "add" not in name and "sub" not in name:
        factor = _as_tensor(number, tensors[0])
        node.args = *node.args[:-1], [factor] * len(node.args[0]) if "lerp" in name else factor
    else:
        return False
    return True


def _give_a_tensor(node: Node, number: Node) -> bool:
    tensors = [value for value in map(value_of, node.all_input_nodes) if isinstance(value, torch.Tensor)]
    if not tensors or not _is_usual(like := tensors[_TAKE_A_TENSOR[name_of(node)]]):
        return False
    node.replace_input_with(number, _as_tensor(number, like))
    return True


def _multiply_ones(node: Any, number: Node) -> bool:
    is_listed = name_of(node) in _LISTED
    if is_listed and any(each is not number for each in tree_leaves(node.args[node.op == "call_method" :])):
        return False
    args, kwargs = tree_map(lambda each: 1.0 if each is number else each, (node.args, node.kwargs))
    values, keywords = map_arg((args, kwargs), value_of)
    run = getattr(values[0], node.target) if node.op == "call_method" else node.target
    if not _is_usual(like := run(*values[node.op == "call_method" :], **keywords)):
        return False
    if is_listed:  # torch would make these on the host, and copy them.
        ones = add_call(node.graph, torch.ones, like.shape, dtype=like.dtype, device=like.device)
    else:
        (ones := node.graph.create_node(node.op, node.target, args, kwargs)).meta["example_value"] = like
    (by_target := node.graph._find_nodes_lookup_table).remove(node)  # Dynamo holds this node, so it must stay.
    node.op, node.target, node.args, node.kwargs = "call_function", torch.mul, (ones, number), {}
    by_target.insert(node)
    return True


def _is_usual(tensor: object) -> bool:
    return type(tensor) is FakeTensor and tensor.layout == torch.strided and tensor.dtype in _DTYPES

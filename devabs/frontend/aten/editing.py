"""What our passes over AOTAutograd's graphs share."""

from typing import Any

import torch
from torch._inductor.virtualized import V
from torch.fx import Graph, Node, map_arg


def add_call(graph: Graph, op: Any, *args: Any, **kwargs: Any) -> Node:
    node = graph.call_function(op, args, kwargs)
    with V.fake_mode:
        node.meta["val"] = op(*map_arg(args, lambda source: source.meta["val"]), **kwargs)
    return node


def has_fixed_sizes(tensor: torch.Tensor) -> bool:
    return all(isinstance(number, int) for number in (*tensor.shape, *tensor.stride()))

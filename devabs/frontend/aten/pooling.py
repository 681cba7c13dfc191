"""Works out a max pool's indices without the check that Inductor would put in its backward.

That check cannot fail, but would keep the rest of a training step's backward from being speculated.
"""

import functools
import math
from typing import Any

import torch
from torch.fx import Graph

from devabs.frontend.aten.editing import add_call, has_fixed_sizes

aten, prims = torch.ops.aten, torch.ops.prims


def unchecked_pool_indices(graph: Graph) -> None:
    for node in graph.find_nodes(op="call_function", target=prims._low_memory_max_pool_offsets_to_indices.default):
        sizes = node.args[2]
        if has_fixed_sizes(node.meta["val"]) and all(isinstance(n, int) for n in sizes) and math.prod(sizes) < 2**30:
            with graph.inserting_before(node):
                node.replace_all_uses_with(_indices(functools.partial(add_call, graph), *node.args))
            graph.erase_node(node)


def _indices(call: Any, offsets: Any, window: Any, sizes: Any, strides: Any, padding: Any, dilation: Any) -> Any:
    """An offset counts the places of its window, row by row."""
    like, rank = offsets.meta["val"], len(window)
    ramp = {"dtype": torch.int32, "device": like.device, "requires_grad": False}
    offsets, index = call(prims.convert_element_type.default, offsets, torch.int32), None
    for dim in range(rank):
        starts = call(prims.iota.default, like.shape[dim - rank], start=-padding[dim], step=strides[dim], **ramp)
        row = call(aten.div.Tensor_mode, offsets, math.prod(window[dim + 1 :]), rounding_mode="trunc")
        inside = call(aten.mul.Tensor, call(aten.fmod.Scalar, row, window[dim]), dilation[dim])
        place = call(aten.add.Tensor, inside, call(aten.view.default, starts, [-1] + [1] * (rank - 1 - dim)))
        index = call(aten.add.Tensor, call(aten.mul.Tensor, index, sizes[dim - rank]), place) if index else place
    return call(prims.convert_element_type.default, index, torch.int64)

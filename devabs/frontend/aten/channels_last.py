"""Keeps a training step's convolutions channels-last in the backward too.

Inductor gives the backward's operands the strides that they were traced with, and cuDNN then transposes each.
"""

import torch
from torch._inductor.graph import GraphLowering
from torch._prims_common import make_channels_last_strides_for
from torch.fx import Graph, Node

from devabs.compat import versions
from devabs.frontend.aten.editing import add_call, has_fixed_sizes


def keep_channels_last(graph: Graph) -> None:
    nodes = graph.find_nodes(op="call_function", target=torch.ops.aten.convolution_backward.default)
    if not (nodes and versions.CONVOLUTION_BACKWARD_KEEPS_TRACED_STRIDES):
        return
    if not GraphLowering.decide_layout_opt(graph.owning_module, is_inference=True):
        return
    for node in nodes:
        values = [operand.meta["val"] for operand in node.args[:3]]
        if all(value.dim() == 4 and has_fixed_sizes(value) for value in values) and all(
            map(_shows_its_layout, values[:2])
        ):
            with graph.inserting_before(node):
                node.args = *(_channels_last(graph, operand) for operand in node.args[:3]), *node.args[3:]


def _shows_its_layout(image: torch.Tensor) -> bool:
    """With one channel or one pixel it does not, and cuDNN's results then have other strides than were traced."""
    return image.shape[1] > 1 and image.shape[2] * image.shape[3] > 1


def _channels_last(graph: Graph, tensor: Node) -> Node:
    strides = list(make_channels_last_strides_for(tensor.meta["val"].shape))
    return add_call(graph, torch.ops.prims.inductor_force_stride_order.default, tensor, strides)

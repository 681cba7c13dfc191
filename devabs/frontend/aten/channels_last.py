"""The layouts of a convolution's backward."""

import math
from collections.abc import Sequence

import torch
from torch._inductor.graph import GraphLowering
from torch._prims_common import make_channels_last_strides_for, make_contiguous_strides_for
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from devabs.compat import versions
from devabs.frontend.aten.editing import add_call, has_fixed_sizes


def settle_weight_gradients(graph: Graph) -> None:
    """cuDNN lays a weight's gradient out as the image, and torch expects channels-last if either operand is so.

    Inductor makes both channels-last, which does nothing to an image that does not show its layout. That gradient then
    gets a call of its own, with a contiguous weight.
    """
    for node in graph.find_nodes(op="call_function", target=torch.ops.aten.convolution_backward.default):
        gradient, image, weight, *settings, wanted = node.args
        like = weight.meta["val"]
        if like.is_cpu or like.dim() < 4 or not wanted[1] or _shows_its_layout(image.meta["val"]):
            continue
        if has_fixed_sizes(like) and _shows_its_layout(like):
            with graph.inserting_before(node):
                plain = _with_strides(graph, weight, make_contiguous_strides_for(like.shape))
                own = add_call(graph, node.target, gradient, image, plain, *settings, [False, True, False])
            for item in [user for user in node.users if user.args[1] == 1]:
                item.replace_input_with(node, own)
            node.update_arg(len(node.args) - 1, [wanted[0], False, wanted[2]])
            node.meta["val"] = node.meta["val"][0], None, node.meta["val"][2]
            if not node.users:
                graph.erase_node(node)


def keep_channels_last(graph: Graph) -> None:
    """Inductor would give a step's backward the strides that were traced, and cuDNN would then transpose each."""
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
    return not any(statically_known_true(size == 1) for size in (image.shape[1], math.prod(image.shape[2:])))


def _channels_last(graph: Graph, tensor: Node) -> Node:
    return _with_strides(graph, tensor, make_channels_last_strides_for(tensor.meta["val"].shape))


def _with_strides(graph: Graph, tensor: Node, strides: Sequence[int]) -> Node:
    return add_call(graph, torch.ops.prims.inductor_force_stride_order.default, tensor, list(strides))

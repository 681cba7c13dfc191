"""Casts a training step's weights for autocast together. Inductor would launch a kernel for each."""

import torch
from torch.fx import Graph, Node

from devabs.frontend.aten.editing import add_call, has_fixed_sizes, replace_with_items

aten, prims = torch.ops.aten, torch.ops.prims
_LIBRARY = aten.mm.default, aten.addmm.default, aten.bmm.default  # A convolution's cast also changes the layout.
_VIEWS = aten.permute.default, aten.view.default, aten.reshape.default, aten.expand.default


def cast_inputs_together(graph: Graph) -> None:
    casts = list(filter(_is_stored, graph.find_nodes(op="call_function", target=prims.convert_element_type.default)))
    if len(casts) < 2:
        return
    with graph.inserting_before(next(node for node in graph.nodes if node.op != "placeholder")):
        empties = [
            add_call(graph, aten.empty.memory_format, list(value.shape), dtype=value.dtype, device=value.device)
            for value in (cast.meta["val"] for cast in casts)
        ]
        copies = add_call(graph, aten._foreach_copy.default, empties, [cast.args[0] for cast in casts])
    replace_with_items(graph, casts, copies)


def _is_stored(cast: Node) -> bool:
    """Say whether it is of an input, and would be a kernel of its own."""
    source, value = cast.all_input_nodes[0], cast.meta["val"]
    if source.op != "placeholder" or value.is_cpu or not (has_fixed_sizes(value) and value.is_contiguous()):
        return False
    return _reaches_a_library(cast)


def _reaches_a_library(node: Node) -> bool:
    return any(user.target in _LIBRARY or (user.target in _VIEWS and _reaches_a_library(user)) for user in node.users)

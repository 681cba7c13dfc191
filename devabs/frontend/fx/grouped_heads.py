"""Has attention read grouped keys and values where they are, in place of a copy for each head that shares them."""

from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.nn.functional import scaled_dot_product_attention as attention
from torch.utils._python_dispatch import TorchDispatchMode

from devabs.frontend.fx import facts


def read_in_place(module: GraphModule) -> None:
    graph = module.graph
    for node in graph.find_nodes(op="call_function", target=attention):
        copies: Any = node.args[1:3]
        if len(copies) < 2 or copies[0] is copies[1] or not all(_only_repeats(copy, node) for copy in copies):
            continue
        shared = [facts.value_of(copy.args[0])[:, :, 0] for copy in copies]
        if shared[0].shape[1] != shared[1].shape[1] or not _has_a_kernel(node, shared):
            continue
        for copy, value in zip(copies, shared):
            with graph.inserting_before(node):
                (first := graph.call_method("select", (copy.args[0], 2, 0))).meta["example_value"] = value
            node.replace_input_with(copy, first)
            graph.erase_node(copy)
        node.update_kwarg("enable_gqa", True)
        module.recompile()


def _only_repeats(copy: Node, user: Node) -> bool:
    """Say whether it lays each head down several times in a row, from memory that is the same when ``user`` runs."""
    if facts.name_of(copy) not in ("reshape", "flatten") or len(copy.users) > 1 or not copy.args:
        return False
    source, value = facts.value_of(copy.all_input_nodes[0]), facts.value_of(copy)
    if not (isinstance(source, torch.Tensor) and isinstance(value, torch.Tensor)):
        return False
    if source.dim() != 5 or value.dim() != 4 or not all(type(size) is int for size in source.shape[1:3]):
        return False
    sizes = source.shape[0], source.shape[1] * source.shape[2], *source.shape[3:]
    if not all(statically_known_true(a == b) for a, b in zip((source.stride(2), *sizes), (0, *value.shape))):
        return False
    between = copy
    while (between := between.next) is not user:
        if facts.WRITTEN in between.meta or facts.RESHAPED in between.meta:
            return False
    return True


def _has_a_kernel(node: Any, shared: list[torch.Tensor]) -> bool:
    """Answer for inference. Without one, torch would make the copies itself, and the whole matrix of scores too."""
    (query, _, _, *rest), options = torch.fx.map_arg((node.args, node.kwargs), facts.value_of)
    if facts.value_of(node).requires_grad or facts.is_inside_transform(node) or query.dim() != 4:
        return False
    if not statically_known_true(query.shape[1] == facts.value_of(node.args[1]).shape[1]):  # It is broadcast.
        return False
    if len({tensor.dtype for tensor in (query, *shared, facts.value_of(node))}) > 1:  # Autocast can cause that.
        return False
    # Without the Python dispatcher, torch's own way to make the copies would fix the sizes.
    with query.fake_mode, enable_python_dispatcher(), torch.no_grad(), _Operators() as seen:
        attention(query, shared[0], shared[1], *rest, **{**options, "enable_gqa": True})
    return seen.has_attention


class _Operators(TorchDispatchMode):
    has_attention = False

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.has_attention |= op.__name__.startswith("_scaled_dot_product") and "math" not in op.__name__
        return op(*args, **kwargs or {})

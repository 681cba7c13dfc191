"""Gives attention in training to a backend's own kernels where its sizes vary, so that one graph serves all lengths."""

import math
import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch._inductor import config
from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols, statically_known_true
from torch.nn.functional import scaled_dot_product_attention

from devabs.frontend.fx import facts
from devabs.frontend.fx.copies import copied_whole
from devabs.overrides import DeviceOpOverrides
from devabs.runtime import attention as own

_NAMES = "query", "key", "value", "attn_mask", "dropout_p", "is_causal"
_MOST_ELEMENTS, _MOST_BATCH = 2**30, 2**16  # A kernel may count on 32-bit indices, and on a grid's third axis.


def has_candidates(module: GraphModule) -> bool:
    """Look inside checkpoints too. Where the user picks a kernel, or takes a second derivative, none is replaced."""
    if any(node.meta.get(facts.CREATES_GRAPH) for node in module.graph.nodes):
        return False
    graphs = [each.graph for each in module.modules() if isinstance(each, GraphModule)]
    names = (facts.name_of(node) for graph in graphs for node in graph.nodes)
    return any(any(_candidates(graph)) for graph in graphs) and not any("sdpa_kernel" in name for name in names)


def _candidates(graph: Graph) -> Iterator[Node]:
    for node in graph.find_nodes(op="call_function", target=scaled_dot_product_attention):
        tensors = [tensor for source in node.all_input_nodes for tensor in facts.tensors_of(source)]
        varies = any(isinstance(size, torch.SymInt) for tensor in tensors for size in tensor.shape)
        if varies and facts.value_of(node).requires_grad and not facts.is_inside_transform(node):
            yield node


def substitute(module: GraphModule, ops: DeviceOpOverrides) -> None:
    for name, body in list(module.named_children()):
        if isinstance(body, GraphModule) and has_candidates(body):
            setattr(module, name, copy := copied_whole(body))  # The check against eager keeps the original.
            substitute(copy, ops)
    for node in list(_candidates(module.graph)):
        given: Any = dict(zip(_NAMES, node.args)) | dict(node.kwargs)
        if not _is_plain(values := dict(torch.fx.map_arg(given, facts.value_of))):
            continue
        dtype, mask = facts.value_of(node).dtype, values.get("attn_mask")
        scale = values["query"].shape[3] ** -0.5 if values.get("scale") is None else values["scale"]
        has_floor = mask is not None and mask.is_floating_point() and dtype != torch.float16
        settings = ops.name, float(scale), float(values.get("dropout_p", 0)), bool(values.get("is_causal")), has_floor
        is_seeded_as_eager = settings[2] and config.fallback_random
        if not is_seeded_as_eager and _is_taken(values, dtype, settings, ops) and _is_within_limits(values):
            _replace(
                node, [given[name] for name in ("attn_mask", *_NAMES[:3]) if values.get(name) is not None], settings
            )
    module.recompile()


def _is_plain(values: dict[str, Any]) -> bool:
    """Say whether nothing but the mask is broadcast, and all but the batch and the lengths is fixed."""
    tensors, mask = [values[name] for name in _NAMES[:3]], values.get("attn_mask")
    query, key, value = tensors
    if not all(type(each).__name__ == "FakeTensor" and not free_unbacked_symbols(each) for each in tensors):
        return False
    if any(each.dim() != 4 or each.is_nested for each in tensors) or (mask is not None and values.get("is_causal")):
        return False
    rate, numbers = values.get("dropout_p", 0), [values.get(name) for name in ("scale", "is_causal", "enable_gqa")]
    if not all(isinstance(each, int | float | None) for each in (rate, *numbers)) or not 0 <= rate < 1:
        return False
    if not all(type(each.shape[dim]) is int for each in tensors for dim in (1, 3)):
        return False
    pairs = [(query.shape[0], key.shape[0]), (query.shape[3], key.shape[3]), *zip(key.shape, value.shape)]
    pairs += [(query.shape[1], key.shape[1])] * (not values.get("enable_gqa"))
    scores = *query.shape[:3], key.shape[2]
    pairs += [pair for pair in zip(reversed(() if mask is None else mask.shape), reversed(scores)) if pair[0] != 1]
    return all(a == b for a, b in pairs) and not any(statically_known_true(each.numel() == 0) for each in tensors)


def _is_taken(values: dict[str, Any], dtype: torch.dtype, settings: Any, ops: DeviceOpOverrides) -> bool:
    """Ask with the sizes of the call that is being traced."""
    with torch._subclasses.fake_tensor.unset_fake_temporarily():
        shapes: Any = (list(map(facts.hint_of, values[name].shape)) for name in _NAMES[:3])
        call = [torch.empty(shape, dtype=dtype, device="meta") for shape in shapes]
        options = {**own.options_of(settings), "chosen": False}
        return ops.own_kernel(own.FORWARD, [call], options, values["query"].device.index or 0) is not None


def _is_within_limits(values: dict[str, Any]) -> bool:
    """Each comparison becomes one of Dynamo's guards."""
    query, key = values["query"], values["key"]
    tensors = (values[name] for name in _NAMES[:3])
    extents = [sum(size * stride for size, stride in zip(each.shape, each.stride())) for each in tensors]
    extents += [query.numel(), key.numel()]
    extents += [math.prod(query.shape[:3]) * key.shape[2]] * (values.get("attn_mask") is not None)
    return query.shape[0] < _MOST_BATCH and all(extent < _MOST_ELEMENTS for extent in extents)


def _replace(node: Node, operands: list[Node], settings: tuple[Any, ...]) -> None:
    """Autocast would cast the operands to the result's dtype."""
    graph, like = node.graph, facts.value_of(node)
    with graph.inserting_before(node):
        given = [
            graph.call_method("to", (x, like.dtype)) if facts.value_of(x).is_floating_point() else x for x in operands
        ]
        if settings[2]:
            given.insert(-3, graph.call_function(torch.randint, (2**31, (2,)), {"device": like.device}))
        both = graph.call_function(own.attention, (given, *settings))
    node.target, node.args, node.kwargs = operator.getitem, (both, 0), {}

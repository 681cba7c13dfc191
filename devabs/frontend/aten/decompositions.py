"""Inductor's decompositions, made to keep what eager's operators promise: new memory, and errors for bad indices."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch._inductor.decomposition import select_decomp_table
from torch.fx import Graph, GraphModule, Node
from torch.fx.traceback import get_current_meta
from torch.nn import functional as F

from devabs.compat import versions
from devabs.frontend.aten import transformer
from devabs.frontend.aten.editing import add_call
from devabs.frontend.fx.facts import buffer_of, is_inside_transform, tensors_of

aten = torch.ops.aten
Decomposition = Callable[..., Any]

# These take ``self, dim, index``. They become indexing, which counts a negative index from the end.
_NO_NEGATIVE_INDEX = aten.index_select, aten.index_add, aten.index_copy
_RESHAPES = aten.unsqueeze.default, aten.view.default, aten.expand.default


def table() -> dict[Any, Decomposition]:
    found = dict(select_decomp_table())
    for op in found.keys() & {getattr(packet, name) for packet in _NO_NEGATIVE_INDEX for name in packet.overloads()}:
        found[op] = functools.partial(_refusing_negatives, op, found[op])
    for op in found.keys() & {aten.channel_shuffle.default, aten.native_dropout.default}:
        found[op] = functools.partial(_in_new_memory, op, found[op])
    for op in found.keys() & {aten.max_unpool2d.default, aten.max_unpool3d.default}:
        found[op] = functools.partial(_unpooling_in_range, found[op])
    found[aten._foreach_sub.List] = _keeping_alpha
    found[aten._weight_int8pack_mm.default] = _as_a_matmul
    found[aten._transformer_encoder_layer_fwd.default] = transformer.encoder_layer
    found[aten._native_multi_head_attention.default] = transformer.attention
    return found


def _keeping_alpha(first: list[Any], second: list[Any], alpha: Any = 1) -> Any:
    """torch 2.11 drops the factor of this subtraction."""
    return NotImplemented if alpha == 1 else aten._foreach_add.List(first, second, alpha=-alpha)


def _as_a_matmul(x: Any, weight: Any, scales: Any) -> Any:
    """torch's CUDA kernel takes a thread for each result. The scales come first, or float16 would overflow."""
    return x @ (weight.to(x.dtype) * scales[:, None]).to(x.dtype).T if x.is_cuda else NotImplemented


def _refusing_negatives(
    op: Any, decompose: Decomposition, x: Any, dim: int, index: Any, *args: Any, **kwargs: Any
) -> Any:
    """A negative index becomes one past the end, for the kernel's own check to find."""
    if get_current_meta().get("original_aten", op) is op:  # An index_fill, say, allows a negative one.
        index = torch.where(index < 0, x.shape[dim] if x.dim() else 1, index)
    return decompose(x, dim, index, *args, **kwargs)


def _unpooling_in_range(decompose: Decomposition, x: Any, index: Any, size: list[int], *args: Any) -> Any:
    """It adds each plane's start to the indices, so one that is out of range would land in another plane."""
    plane = math.prod(size)
    planes = math.prod(x.shape[: -len(size)])
    return decompose(x, torch.where((index < 0) | (index >= plane), planes * plane, index), size, *args)


def _in_new_memory(op: Any, decompose: Decomposition, x: Any, *args: Any, **kwargs: Any) -> Any:
    result = decompose(x, *args, **kwargs)
    if result is NotImplemented or (op is aten.channel_shuffle.default and not x.is_cpu):  # There eager's is a view.
        return result
    first, *rest = result if isinstance(result, tuple) else (result,)
    if buffer_of(first) == buffer_of(x):
        first = first.clone()
    return (first, *rest) if rest else first


def check_classes(module: GraphModule) -> None:
    """Send the classes of each ``one_hot`` through a lookup, which checks their range."""
    for node in module.graph.find_nodes(op="call_function", target=F.one_hot) * versions.LOOKUPS_MISS_BAD_INDICES:
        given = dict(zip(("tensor", "num_classes"), node.args)) | node.kwargs
        if given.get("num_classes", -1) != -1 and not is_inside_transform(node):
            with module.graph.inserting_before(node):
                add, index = module.graph.call_function, given.pop("tensor" if node.args else "input")
                device = tensors_of(index)[0].device
                classes = add(torch.arange, (given["num_classes"],), {"device": device})
                rows = add(F.embedding, (index, add(torch.unsqueeze, (classes, 1))))
                node.replace_input_with(index, add(torch.squeeze, (rows, -1)))
            module.recompile()


def refuse_negative_rows(graph: Graph) -> None:
    """This is the same for an embedding, which is lowered and not decomposed."""
    for node in graph.find_nodes(op="call_function", target=aten.embedding.default) * versions.LOOKUPS_MISS_BAD_INDICES:
        if _is_never_negative(index := node.args[1]):  # Inductor can then still prove that it is in range.
            continue
        with graph.inserting_before(node):
            negative = add_call(graph, aten.lt.Scalar, index, 0)
            far = add_call(graph, aten.clamp_min.default, index, torch.iinfo(torch.int32).max)
            node.update_arg(1, add_call(graph, aten.where.self, negative, far, index))


def _is_never_negative(index: Any) -> bool:
    """Say whether it is a whole number from zero, or counts up from one, as positions do."""
    if not isinstance(index, Node):
        return type(index) is int and index >= 0
    if index.target is torch.ops.prims.iota.default:
        return all(map(_is_never_negative, (index.kwargs["start"], index.kwargs["step"])))
    if index.target is aten.add.Tensor and not index.kwargs:
        return all(map(_is_never_negative, index.args))
    return index.target in _RESHAPES and _is_never_negative(index.args[0])


def scale_by_floats(graph: Graph) -> None:
    """Inductor's patterns for attention take an integer scale for a size, and make a guard that cannot be checked."""
    for target in (aten.div.Tensor, aten.mul.Tensor):
        for node in graph.find_nodes(op="call_function", target=target):
            scaled, scale = node.args
            is_float = isinstance(scaled, Node) and any(tensor.is_floating_point() for tensor in tensors_of(scaled))
            if is_float and type(scale) is int and abs(scale) < 1 << 24:
                node.update_arg(1, float(scale))

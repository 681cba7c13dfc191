"""A library's attention without dropout, of whose results only the first is taken, and ours for training."""

import re
from typing import Any

import torch

from devabs.compat.tensors import SCORE_FLOOR
from devabs.ir.operands import Buffer, Item, Items, LibraryCall, Operand, literal
from devabs.ir.program import Launch
from devabs.ir.statements import Assign
from devabs.runtime import attention as own
from devabs.selection.patterns.layouts import Call, Layouts, dtype_among, meta_tensor
from devabs.selection.symbolic import SizedTensor

_ATTENTION = re.compile(r"aten::(_scaled_dot_product_(flash|efficient|cudnn)_attention(_for_cpu)?)")
_OURS = {"devabs::attention": own.FORWARD, "devabs::attention_backward": own.BACKWARD}


def match(launch: Launch, layouts: Layouts) -> Call | None:
    match launch.code:
        case [Assign(_, LibraryCall() as call), Assign(_, Item(_, 0)), *_] if _ATTENTION.fullmatch(launch.name):
            schema = getattr(torch.ops.aten, launch.name.removeprefix("aten::")).default._schema
        case _:
            return None
    given = dict(zip((parameter.name for parameter in schema.arguments), call.args)) | dict(call.kwargs)
    operands = [given.pop(name) for name in ("query", "key", "value")]
    dtype = dtype_among(operands, layouts)
    bias = given.pop("attn_bias", None) or given.pop("attn_mask", None)
    if bias is not None and literal(bias) is not None:
        if dtype_among([bias], layouts) != dtype:  # The CPU's kernel allows that.
            return None
        operands.insert(0, bias)
    operands.append(Buffer(launch.defines[-1]))
    options: dict[str, Any] = {name: literal(value) for name, value in given.items()}
    tensors = tuple(tensor for operand in operands if (tensor := meta_tensor(operand, layouts, dtype)) is not None)
    if len(launch.defines) != 2 or len(tensors) < len(operands) or ... in options.values() or options.get("dropout_p"):
        return None
    (query, key), scale, causal = tensors[-4:-2], options.get("scale"), bool(options.get("is_causal"))
    if any(tensor.dim() != 4 for tensor in tensors[-4:]) or not query.numel():
        return None
    if not isinstance(query.shape[3], int):
        return None
    if sizing := layouts.sizing:  # The operator asks for these to be equal, but tracing does not.
        for tensor, other, dim in ((key, query, 0), (tensors[-2], key, 0), (tensors[-2], key, 2)):
            sizing.require("==", tensor.shape[dim], other.shape[dim])
            tensor.shape = (*tensor.shape[:dim], other.shape[dim], *tensor.shape[dim + 1 :])
    if causal and query.shape[2] != key.shape[2]:  # The libraries then differ in where the diagonal lies.
        return None
    settings = {"scale": query.shape[3] ** -0.5 if scale is None else float(scale), "causal": causal}
    if "for_cpu" not in launch.name and len(tensors) > 4 and query.dtype != torch.float16:
        settings["floor"] = SCORE_FLOOR
    return Call("attention", tuple(operands), tensors, settings)


def match_ours(launch: Launch, layouts: Layouts) -> Call | None:
    """A result that nothing takes has no name in the wrapper, and gets one here."""
    match launch.code:
        case [Assign(whole, LibraryCall(_, (Items(given), *settings), ())), *rest] if (
            launch.name in _OURS and layouts.sizing
        ):
            operator, options = _OURS[launch.name], own.options_of(list(map(literal, settings)))
        case _:
            return None
    floats = [torch.float32] * 2 * (operator == own.BACKWARD)  # These are the statistics and the deltas.
    seeds, count = [torch.int64] * bool(options["dropout"]), 3 + bool(floats)
    dtype = dtype_among(given[-count - len(floats) :][:count], layouts)
    dtypes = [dtype_among(given[:1], layouts), *seeds, *[dtype] * count, *floats][-len(given) :]
    tensors = [meta_tensor(operand, layouts, kind) for operand, kind in zip(given, dtypes)]
    if None in tensors or ... in options.values():
        return None
    results: list[Any] = [SizedTensor(*shape, 0, kind) for shape, kind in own.results_of(operator, tensors, options)]
    named = {each.value: each.target for each in rest if isinstance(each, Assign)}
    outs: list[Operand] = [Buffer(named.get(Item(Buffer(whole), n), f"{whole}_{n}")) for n in range(len(results))]
    return Call(operator, (*given, *outs), (*tensors, *results), options, len(results))

"""Attention without dropout, of whose results only the first is taken."""

import math
import re
from typing import Any

import torch

from devabs.ir.operands import Buffer, Item, LibraryCall, literal
from devabs.ir.program import Launch
from devabs.ir.statements import Assign
from devabs.selection.patterns.layouts import Call, Layouts, dtype_among, meta_tensor

_ATTENTION = re.compile(r"aten::(_scaled_dot_product_(flash|efficient|cudnn)_attention(_for_cpu)?)")
# The GPU's libraries multiply their scores by log2(e), so a mask of ``finfo.min`` overflows there.
_FLOOR = torch.finfo(torch.float32).min * math.log(2)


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
        settings["floor"] = _FLOOR
    return Call("attention", tuple(operands), tensors, settings)

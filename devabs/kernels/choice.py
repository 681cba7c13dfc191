"""Offers each call to our Triton kernels for its operator, unless the program has chosen how it is done."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from devabs.compat.tensors import is_dense
from devabs.kernels import (
    attention,
    attention_gradients,
    convolution,
    decode_attention,
    depthwise,
    grouped,
    matmul,
    padded_rows,
    row_stores,
    square_sums,
    vector,
)
from devabs.kernels.rules import HALF, Launcher, Offer, Tensors
from devabs.kernels.tiles import with_epilogue

_Rule = Callable[[Offer], Launcher | None]
_PRODUCTS: dict[str, list[_Rule]] = {
    "": [vector.choose, matmul.choose],
    " with heads": [vector.choose],
    " with tail": [matmul.choose],
}
# By operator, the rules in the order in which they are asked.
_RULES: dict[str, list[_Rule]] = {
    **{f"{weights}product{fused}": rules for weights in ("", "int8 ") for fused, rules in _PRODUCTS.items()},
    **{f"convolution{tail}": [convolution.choose] for tail in ("", " with tail")},
    **{f"depthwise convolution{tail}": [depthwise.choose] for tail in ("", " with tail")},
    **{f"grouped convolution{tail}": [grouped.choose] for tail in ("", " with tail")},
    "attention": [attention.choose],
    **{
        f"{extended}attention parts{heads}": [decode_attention.choose_parts]
        for extended in ("", "extended ")
        for heads in ("", " with heads")
    },
    "attention with statistics": [attention_gradients.choose_forward],
    "attention gradients": [attention_gradients.choose_backward],
    "padded rows": [padded_rows.choose],
    "attention sum": [decode_attention.choose_sum],
    "row stores": [row_stores.choose],
    "square sums": [
        lambda offer: square_sums.launch if len(offer.calls) == 1 and all(map(is_dense, *offer.calls)) else None
    ],
}


def choose(operator: str, calls: Sequence[Tensors], options: Mapping[str, Any], units: int) -> Launcher | None:
    """Return what launches these calls together on a device with this many multiprocessors, if that pays."""
    if (plain := operator.removeprefix("sized ")) not in _RULES:
        return None
    if options.get("chosen"):  # The graph has no other way to do it.
        return _RULES[plain][0](Offer(calls, options, units, plain != operator))
    if not all(isinstance(size, int) for size in _fixed_sizes(plain, calls[0])):
        return None
    if any(not tensor.numel() or _extent(tensor) >= 2**30 for call in calls for tensor in call):
        return None
    if _is_left_to_the_library(plain, calls[0][-1].dtype):
        return None
    offer = Offer(calls, options, units, plain != operator)
    launch = next(filter(None, (rule(offer) for rule in _RULES[plain])), None)
    return functools.partial(with_epilogue, launch, options["tail"]) if launch and "tail" in options else launch


def _fixed_sizes(operator: str, call: Tensors) -> Sequence[Any]:
    """Return the sizes that a kernel's build depends on."""
    if "convolution" in operator:
        return *call[1].shape, call[0].shape[1], call[2].shape[1]
    return call[-1].shape[3:] if operator == "attention" else ()


def _is_left_to_the_library(operator: str, dtype: torch.dtype) -> bool:
    """Ours are deterministic and add up in float32, which any setting that only allows less precision permits."""
    cuda, cudnn = torch.backends.cuda, torch.backends.cudnn
    if "convolution" in operator:
        return not cudnn.enabled
    if "attention" in operator:  # To turn off cuDNN's alone picks no kernel. People do it where lengths vary.
        return not (cuda.flash_sdp_enabled() and cuda.mem_efficient_sdp_enabled() and cuda.math_sdp_enabled())
    if dtype not in HALF or "product" not in operator:
        return False
    name = "fp16" if dtype == torch.float16 else "bf16"
    may_split = getattr(cuda.matmul, f"allow_{name}_reduced_precision_reduction_split_k")
    return not may_split or (dtype == torch.float16 and cuda.matmul.allow_fp16_accumulation)


def _extent(tensor: torch.Tensor) -> int:
    return sum(size * stride for size, stride in zip(tensor.shape, tensor.stride()))

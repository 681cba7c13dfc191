"""Takes apart the fused operators that torch's attention layers use in inference.

As they are, Inductor fuses nothing in them, and each length needs a capture. As in eager, whatever is not zero in a
mask hides a key, and a query that sees no key gives NaN.
"""

from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.nn import functional as F

_OF_KEYS = 1  # This type of mask is a batch's padding. The others end in queries and keys.


def encoder_layer(
    x: Tensor,
    width: int,
    heads: int,
    in_weight: Tensor,
    in_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    is_gelu: bool,
    norm_first: bool,
    eps: float,
    *rest: Any,
) -> Any:
    first, second, (up, up_bias, down, down_bias) = rest[:2], rest[2:4], rest[4:8]
    mask, mask_type = (*rest[8:], None, None)[:2]
    if not _is_usual(x, width):
        return NotImplemented

    def attend(x: Tensor) -> Tensor:
        return attention(
            x, x, x, width, heads, in_weight, in_bias, out_weight, out_bias, mask, False, False, mask_type
        )[0]

    def feed(x: Tensor) -> Tensor:  # cuBLAS has only the approximate GELU.
        x = F.linear(x, up, up_bias)
        return F.linear(F.gelu(x, approximate="none" if x.is_cpu else "tanh") if is_gelu else x.relu(), down, down_bias)

    for block, (weight, bias) in ((attend, first), (feed, second)):
        x = block(F.layer_norm(x, [width], weight, bias, eps) if norm_first else x) + x
        x = x if norm_first else F.layer_norm(x, [width], weight, bias, eps)
    return x.contiguous()


def attention(
    x: Tensor,
    key: Tensor,
    value: Tensor,
    width: int,
    heads: int,
    in_weight: Tensor,
    in_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    mask: Tensor | None = None,
    needs_weights: bool = True,
    averages: bool = True,
    mask_type: int | None = None,
) -> Any:
    if not (x is key is value and _is_usual(x, width)):
        return NotImplemented
    query, key, value = F.linear(x, in_weight, in_bias).unflatten(2, (3, heads, -1)).permute(2, 0, 3, 1, 4)
    hidden = None if mask is None else _hidden(mask, mask_type)
    if needs_weights:
        scores = query * query.shape[3] ** -0.5 @ key.mT
        weights = (scores if hidden is None else scores.masked_fill(hidden, -torch.inf)).softmax(3)
        mixed, weights = weights @ value, weights.mean(1) if averages else weights
    else:
        mixed = F.scaled_dot_product_attention(query, key, value, None if hidden is None else ~hidden)
        weights = x.new_empty(0)
    out = F.linear(mixed.transpose(1, 2).flatten(2), out_weight, out_bias)
    return out if hidden is None else out.masked_fill(hidden.all(3).any(1)[..., None], torch.nan), weights


def _is_usual(x: Tensor, width: int) -> bool:
    """The operator itself reports a bad input. What other devices compute in it is their own."""
    is_known = (x.is_cpu or x.is_cuda) and not x.is_nested
    return is_known and x.dim() == 3 and x.shape[2] == width and not statically_known_true(x.numel() == 0)


def _hidden(mask: Tensor, mask_type: int | None) -> Tensor:
    """Return it with four dimensions, and with no more batches or heads than differ."""
    mask = mask[:, None, None] if mask_type == _OF_KEYS else mask[(None,) * (4 - mask.dim())]
    for dim in (0, 1):
        mask = mask.narrow(dim, 0, 1) if statically_known_true(mask.stride(dim) == 0) else mask
    return mask != 0

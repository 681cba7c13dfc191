"""Traces torch's attention layers in one graph, with the results that their fast paths have in eager."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch._dynamo.variables import TupleVariable
from torch._dynamo.variables.base import VariableTracker

from devabs.frontend.dynamo.variables import constant

_NEED_WEIGHTS = 10  # This is its place among the operator's arguments.


def trace(
    tx: Any, called: Any, args: Sequence[Any], kwargs: Mapping[str, Any], as_torch_does: Callable[[], Any]
) -> VariableTracker | None:
    """Return None for a call that torch traces rightly."""
    if called is nn.modules.activation._is_make_fx_tracing:  # Dynamo says that it is, to keep to the slow path.
        return constant(False)
    if called is nn.modules.transformer._detect_is_causal_mask:
        return tx.inline_user_function_return(VariableTracker.build(tx, _is_said_to_be_causal), args, kwargs)
    if called is nn.TransformerEncoder.forward:
        result = tx.inline_user_function_return(VariableTracker.build(tx, _without_padding), args, kwargs)
        return result if result.is_tensor() else None
    if called is torch._native_multi_head_attention:
        flag = args[_NEED_WEIGHTS] if len(args) > _NEED_WEIGHTS else kwargs.get("need_weights")
        if flag is not None and not flag.as_python_constant():  # A trace takes the weights for an empty tensor then.
            return TupleVariable([as_torch_does().items[0], constant(None)])
    return None


def _is_said_to_be_causal(mask: Tensor | None, is_causal: bool | None = None, size: int | None = None) -> bool:
    """torch reads the mask to find out, which would leave the whole model in eager. The mask gives the same result."""
    return is_causal is True


def _without_padding(
    self: Any, src: Tensor, mask: Any = None, src_key_padding_mask: Any = None, is_causal: bool | None = None
) -> Tensor | None:
    """In inference, eager drops the padding if it ends each row, and puts zeros in its place before the last norm."""
    if mask is not None or src_key_padding_mask is None or not _would_nest(self, src):
        return None
    is_padding = src_key_padding_mask != 0
    is_dropped = (is_padding & (is_padding[:, :-1] <= is_padding[:, 1:]).all()).unsqueeze(2)
    x = src.masked_fill(is_dropped, 0)
    for layer in self.layers:
        x = layer(x, src_mask=None, is_causal=is_causal is True, src_key_padding_mask=src_key_padding_mask)
    x = x.masked_fill(is_dropped, 0)
    return x if self.norm is None else self.norm(x)


def _would_nest(self: Any, src: Tensor) -> bool:
    """With ``mask_check`` off, torch's code does that in a trace too."""
    first: nn.Module = self.layers[0]
    is_asked = getattr(self, "use_nested_tensor", False) and getattr(self, "mask_check", True)
    if not (is_asked and torch.backends.mha.get_fastpath_enabled()) or first.training or torch.is_autocast_enabled():
        return False
    tensors = src, *first.parameters()
    records_grad = torch.is_grad_enabled() and any(each.requires_grad for each in tensors)
    return src.dim() == 3 and not (src.is_nested or records_grad or torch.overrides.has_torch_function(tensors))

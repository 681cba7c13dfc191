"""Runs a prefill, an encoder or a step of Transformers' own loop, with one compile for any batch and length."""

from collections.abc import Iterator
from typing import Any

import torch
from transformers import Cache, EncoderDecoderCache
from transformers.cache_utils import DynamicLayer
from transformers.modeling_outputs import BaseModelOutput

from devabs.generation.compiler import Compiler, varying


def call(compiler: Compiler, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Dynamo compiles apart for sizes of 1 and for an empty cache, so each such kind of call is a variant."""
    kinds = list[object]()

    def marked(tensor: torch.Tensor, *dims: int) -> torch.Tensor:
        kinds.extend(tensor.shape[dim] > 1 for dim in dims)
        return varying(tensor.detach(), *dims)  # The user's own tensor must not keep the marks.

    def prepared(name: str, value: Any) -> Any:
        kinds.append((name, type(value)))
        if type(value) is torch.Tensor and not value.requires_grad and value.dim():
            is_by_token = value.dim() == 2 or name.endswith(("inputs_embeds", "last_hidden_state"))
            return marked(value, *range(2 if is_by_token else 1))
        if type(value) is BaseModelOutput:
            return BaseModelOutput(**{key: prepared(key, each) for key, each in value.items()})
        for layer in _layers_of(value) if isinstance(value, Cache) and not torch.is_grad_enabled() else ():
            if not layer.is_initialized:  # Its first update would copy these from the host, which no graph can hold.
                own = {key: each for key, each in vars(layer).items() if isinstance(each, torch.Tensor)}
                vars(layer).update({key: each.to(module.device, non_blocking=each.is_cpu) for key, each in own.items()})
            elif layer.keys.dim() == 4:
                layer.keys, layer.values = marked(layer.keys, 0, 2), marked(layer.values, 0, 2)
        return value

    given = {name: prepared(name, value) for name, value in kwargs.items()}
    return compiler.compiled(_forward, (id(module), len(args), *kinds))(module, args, given)


def _layers_of(cache: Cache) -> Iterator[DynamicLayer]:
    is_pair = isinstance(cache, EncoderDecoderCache)
    for part in (cache.self_attention_cache, cache.cross_attention_cache) if is_pair else (cache,):
        yield from (layer for layer in getattr(part, "layers", ()) if isinstance(layer, DynamicLayer))


def _forward(module: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return module(*args, **kwargs)

"""Says which requests our loop gives Transformers' results for."""

from typing import Any

import torch
from transformers import DynamicCache, EncoderDecoderCache, GenerationMixin
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from devabs.generation.decoder import cache_name

_BY_TOKEN = {"attention_mask", "position_ids", "decoder_attention_mask", "decoder_position_ids"}
_KNOWN = _BY_TOKEN | {"cache", "past_key_values", "use_cache", "logits_to_keep", "encoder_outputs", "inputs_embeds"}


def why_stock(model: Any, prompt: torch.Tensor, config: Any, longest: int | None, kwargs: dict[str, Any]) -> str | None:
    """Return the reason to use Transformers' own loop, or None."""
    if config.output_attentions or config.output_hidden_states:
        return "it asks for attentions or hidden states"
    if longest is None or config.is_assistant:
        return "it has no greatest length, or assists another model"
    if prompt.device != model.device or len(set(getattr(model, "hf_device_map", {}).values())) > 1:
        return "the prompt and the model are not on one device"
    return (
        _why_not_its_model(model)
        or _why_not_its_inputs(model, kwargs)
        or _why_own_inputs(model, prompt, longest, kwargs)
    )


def _why_not_its_model(model: Any) -> str | None:
    if not model._can_compile_fullgraph or not getattr(getattr(model, "hf_quantizer", None), "is_compileable", True):
        return f"Transformers does not say that {type(model).__name__} works with a static cache"
    if (attention := model.config.get_text_config(decoder=True)._attn_implementation) not in ("sdpa", "eager"):
        return f"its attention is {attention!r}, and not 'sdpa' or 'eager'"
    if model.training and model.is_gradient_checkpointing:
        return "gradient checkpointing drops its cache. Call eval()"
    if _is_overridden(model, "_update_model_kwargs_for_generation") or _is_overridden(model, "_prefill"):
        return f"{type(model).__name__} has its own way from one step to the next"
    hooks = (
        hook
        for each in model.modules()
        for kind in (each._forward_hooks, each._forward_pre_hooks)
        for hook in kind.values()
    )
    if any(not getattr(hook, "__module__", "").startswith("transformers.") for hook in hooks):
        return "its modules have hooks, which would see padded rows and a step past the end"
    return None


def _why_not_its_inputs(model: Any, kwargs: dict[str, Any]) -> str | None:
    cache = kwargs.get(cache_name(kwargs))
    if cache is None or not kwargs.get("use_cache"):
        return "it uses no cache"
    is_pair = type(cache) is EncoderDecoderCache
    for part in (cache.self_attention_cache, cache.cross_attention_cache) if is_pair else (cache,):
        if type(part) is not DynamicCache or part.offloading or is_pair != model.config.is_encoder_decoder:
            return f"its cache is a {type(part).__name__}, and not a plain DynamicCache"
        if others := {type(layer) for layer in part.layers} - {DynamicLayer, DynamicSlidingWindowLayer}:
            return f"its cache has a {min(kind.__name__ for kind in others)}"
    for name, value in kwargs.items():
        if value is None or value is False:
            continue
        is_odd = value.dim() != 2 if name in _BY_TOKEN else name == "logits_to_keep" and not isinstance(value, int)
        if name not in _KNOWN or is_odd or (name == "encoder_outputs" and _fields(value) != ["last_hidden_state"]):
            return f"each step would take its {name}"
    return None


def _fields(outputs: object) -> list[str]:
    return list(outputs) if isinstance(outputs, dict) else []


def _why_own_inputs(model: Any, prompt: torch.Tensor, longest: int, kwargs: dict[str, Any]) -> str | None:
    """A model's own way to prepare a step must agree with the usual one, for the first step and for the last."""
    if not _is_overridden(model, "prepare_inputs_for_generation"):
        return None
    for length in (prompt.shape[1] + 1, longest):
        tokens, given = prompt.new_zeros(len(prompt), length), {**kwargs, "next_sequence_length": 1}
        usual = GenerationMixin.prepare_inputs_for_generation(model, tokens, **given)
        own = model.prepare_inputs_for_generation(tokens, **given)
        if name := next((name for name in {**usual, **own} if not _same(usual.get(name), own.get(name))), None):
            return f"{type(model).__name__} prepares each step's {name} in its own way"
    return None


def _is_overridden(model: Any, name: str) -> bool:
    return getattr(getattr(model, name), "__func__", None) is not getattr(GenerationMixin, name)


def _same(first: object, second: object) -> bool:
    if isinstance(first, torch.Tensor) and isinstance(second, torch.Tensor):
        return first is second or torch.equal(first, second)
    return first is second

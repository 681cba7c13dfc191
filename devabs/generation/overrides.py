"""The methods that a model's stand-in has in place of Transformers' own. All else of ``generate`` runs as it is."""

import copy
from typing import Any

import torch

from devabs.generation import coverage, forward, loop
from devabs.generation.choice import Chooser


class Generating:
    """A stand-in's class has this before the model's."""

    __slots__ = ()

    def __call__(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        return forward.call(self._devabs_routes, self._devabs_real, args, kwargs)

    def get_compiled_call(self: Any, *_: Any) -> Any:
        return self

    def get_encoder(self: Any, *args: Any, **kwargs: Any) -> Any:
        encoder = self._devabs_real.get_encoder(*args, **kwargs)
        return self._devabs_routes.stand_in(encoder, _Encoding) if self.config.is_encoder_decoder else encoder

    def _prepare_cache_for_generation(self: Any, config: Any, *args: Any, **kwargs: Any) -> Any:
        """A static cache that the caller never sees would only keep the request from our loop."""
        if config.cache_implementation == "static" and not config.return_dict_in_generate:
            (config := copy.copy(config)).cache_implementation = None
        return super()._prepare_cache_for_generation(config, *args, **kwargs)  # type: ignore[misc]

    def _sample(
        self: Any,
        input_ids: torch.Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        synced_gpus: bool = False,
        streamer: Any = None,
        **kwargs: Any,
    ) -> Any:
        routes, model, config = self._devabs_routes, self._devabs_real, generation_config
        kwargs.pop("tokenizer", None)  # It is for stop strings, and would be passed on to the model.
        reason = "its ranks wait for each other" if synced_gpus else None
        if reason := reason or coverage.why_stock(model, input_ids, config, loop.longest_of(stopping_criteria), kwargs):
            routes.note(reason)
            given = input_ids, logits_processor, stopping_criteria, config, synced_gpus, streamer
            return super()._sample(*given, **kwargs)  # type: ignore[misc]
        chooser = Chooser(routes, logits_processor, stopping_criteria, config, input_ids)
        logits = (
            self._prefill(input_ids, config, kwargs)
            .logits[:, -1]
            .to(torch.float32, copy=True, memory_format=torch.contiguous_format)
        )
        return loop.decode(routes, model, logits, input_ids, chooser, stopping_criteria, config, streamer, kwargs)

    def _beam_search(self: Any, *args: Any, **kwargs: Any) -> Any:
        self._devabs_routes.note("it is a beam search")
        return super()._beam_search(*args, **kwargs)  # type: ignore[misc]

    def _get_candidate_generator(self: Any, *args: Any, **kwargs: Any) -> Any:
        self._devabs_routes.note("it is assisted")
        return super()._get_candidate_generator(*args, **kwargs)  # type: ignore[misc]


class _Encoding:
    __slots__ = ()
    __call__ = Generating.__call__

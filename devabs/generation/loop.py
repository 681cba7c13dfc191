"""Greedy decoding and sampling, with the model's next step launched before the host reads the last one's tokens.

That step writes only our own cache, and draws no token. So if the text has ended, nothing is left of it.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from transformers import EosTokenCriteria, MaxLengthCriteria, StoppingCriteriaList
from transformers.generation import GenerateDecoderOnlyOutput, GenerateEncoderDecoderOutput

from devabs.generation.choice import IS_VALID, TOKEN, UNFINISHED, Chooser
from devabs.generation.compiler import Compiler
from devabs.generation.decoder import Decoder, cache_name
from devabs.runtime.device import backend_running, chosen_backend


def longest_of(criteria: StoppingCriteriaList) -> int | None:
    return min((each.max_length for each in criteria if type(each) is MaxLengthCriteria), default=None)


def decode(
    compiler: Compiler,
    model: Any,
    logits: torch.Tensor,
    prompt: torch.Tensor,
    chooser: Chooser,
    criteria: StoppingCriteriaList,
    config: Any,
    streamer: Any,
    kwargs: dict[str, Any],
) -> Any:
    """Go on from a prefill's last logits, and return what Transformers' loop would."""
    count = max((longest_of(criteria) or 0) - prompt.shape[1], 1)
    others = StoppingCriteriaList(each for each in criteria if type(each) not in (EosTokenCriteria, MaxLengthCriteria))
    limit = getattr(model.config.get_text_config(decoder=True), "max_position_embeddings", None)
    kept = {
        name: ()
        for name in ("scores", "logits")
        if config.return_dict_in_generate and getattr(config, f"output_{name}")
    }
    cache, start_reading = kwargs[cache_name(kwargs)], _reader(prompt.device)
    text, states, decoder, start = prompt, list[torch.Tensor](), None, cache.get_seq_length()
    may_change = any(not type(each).__module__.startswith("transformers.") for each in (*chooser.left, *others))
    new_decoder = functools.partial(Decoder, compiler, model, kwargs, count - 1, limit, may_change)
    while True:
        scores = chooser(chooser.left(text, logits) if chooser.left else logits)
        states.append(state := chooser.state)
        kept = {name: (*each, scores if name == "scores" else logits) for name, each in kept.items()}  # type: ignore[misc]
        if others or chooser.left:
            text = torch.cat([text, state[TOKEN, :, None]], 1)
        if others:
            state[UNFINISHED] &= ~others(text, kept.get("scores"))
        read, is_last = start_reading(state), len(states) == count
        # Past the model's last position, a step that was not needed could fail.
        if is_ahead := not is_last and start + len(states) <= (limit or start + count):
            logits = (decoder := decoder or new_decoder())(state)
        on_host = read()
        rows = on_host.tolist()
        if not all(rows[IS_VALID]):
            raise RuntimeError("No token can be sampled: a sequence's scores hold `nan` or `inf`, or none is finite.")
        if streamer is not None:
            streamer.put(on_host[TOKEN].clone())
        if is_last or not any(rows[UNFINISHED]):
            break
        if not is_ahead:
            logits = (decoder := decoder or new_decoder())(state)
    if decoder and (config.return_dict_in_generate or getattr(cache, "_is_user_defined", False)):
        decoder.write_back(len(states) - 1)
    if streamer is not None:
        streamer.end()
    text = torch.cat([prompt, torch.stack(states, 2)[TOKEN]], 1)
    if not config.return_dict_in_generate:
        return text
    kind = GenerateEncoderDecoderOutput if model.config.is_encoder_decoder else GenerateDecoderOnlyOutput
    return kind(sequences=text, **kept, **{cache_name(kwargs): cache})


def _reader(place: torch.device) -> Callable[[torch.Tensor], Callable[[], torch.Tensor]]:
    """Return what starts a copy to the host. Its result waits for that copy, and not for later work."""
    if not (ops := backend_running(place.type, chosen_backend.get())):
        return lambda tensor: tensor.cpu
    index = ops.current_device() if place.index is None else place.index
    event = ops.new_event(index, False)

    def start(tensor: torch.Tensor) -> Callable[[], torch.Tensor]:
        copy = tensor.to("cpu", non_blocking=True)
        ops.record_event(event, ops.current_stream(index))

        def read() -> torch.Tensor:
            ops.synchronize_event(event)
            return copy

        return read

    return start

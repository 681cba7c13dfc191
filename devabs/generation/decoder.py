"""Runs a model's step on a cache of ours, which has room to spare and grows with no compile.

The batch and the room are powers of two, so a few plans serve all requests. As on Transformers' static cache, the
model builds its own masks, from the length that each layer reports.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from transformers import Cache, EncoderDecoderCache
from transformers.cache_utils import DynamicLayer, StaticLayer
from transformers.modeling_outputs import BaseModelOutput

from devabs.generation.choice import MADE, TOKEN
from devabs.generation.compiler import Compiler, varying

_LEAST_ROOM = 256  # Attention over fewer positions takes no less time.
_LEAST_SOURCE = 64  # An encoder's results are padded to at least so many positions.

Pairs = list[tuple[torch.Tensor, torch.Tensor] | None]  # These are keys and values by layer. Some layers keep none.


def cache_name(kwargs: dict[str, Any]) -> str:
    """Transformers has renamed it."""
    return "cache" if "cache" in kwargs else "past_key_values"


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


class Decoder:
    """Goes on from a prefill with these arguments, for at most so many steps.

    The model has ``limit`` positions. With ``may_change``, the user's code runs between steps, and could change it.
    """

    def __init__(
        self, compiler: Compiler, model: Any, kwargs: dict[str, Any], steps: int, limit: int | None, may_change: bool
    ) -> None:
        self._model, self._limit, self._name = model, limit, cache_name(kwargs)
        cache, is_pair = kwargs[self._name], model.config.is_encoder_decoder
        self._own = cache.self_attention_cache if is_pair else cache
        prefix = "decoder_" * is_pair
        self._start = self._length = self._own.get_seq_length()
        self._end, first = self._start + steps, next(layer.keys for layer in self._own.layers if layer.is_initialized)
        self._rows, self._batch = len(first), _power_of_two(len(first))
        self._is_sliding = tuple(layer.is_sliding for layer in self._own.layers)
        self._before = torch.full((), self._start - 1, device=first.device)
        self._fixed = {name: kwargs[name] for name in ("use_cache", "logits_to_keep") if name in kwargs}
        self._positions = self._mask = self._source = None
        if (positions := kwargs.get(f"{prefix}position_ids")) is not None:
            self._positions = self._padded(positions[:, -1:].expand(self._rows, 1).long(), 1, 1)
        if (mask := kwargs.get(name := f"{prefix}attention_mask")) is not None or (name in kwargs and not is_pair):
            self._mask = self._before.new_ones(self._rows, 1) if mask is None else mask.long()
        if is_pair:
            self._source = self._padded_source(cache.cross_attention_cache, kwargs)
        self._pairs = _pairs_of(self._own)
        kinds = (each is None for each in (self._positions, self._mask, self._source and self._source[2]))
        self._step = compiler.compiled(_step, (id(model), self._batch > 1, *kinds), plans_each_size=True)
        self._bind = _guarded if may_change else compiler.repeating
        self._grow()

    def _padded(self, tensor: torch.Tensor, dim: int, size: int, value: int = 0, start: int = 0) -> torch.Tensor:
        """Return a copy with the whole batch and this size, in which the tensor lies from ``start``."""
        padded = tensor.new_full((self._batch, *tensor.shape[1:dim], size, *tensor.shape[dim + 1 :]), value)
        padded[: len(tensor)].narrow(dim, start, tensor.shape[dim]).copy_(tensor)
        return varying(padded, 0, dim)

    def _padded_source(self, cache: Cache, kwargs: dict[str, Any]) -> tuple[Pairs, torch.Tensor, torch.Tensor | None]:
        """Only a text's length is padded. Another mask is of the encoder's input, and may not reach cross-attention."""
        hidden, mask = kwargs["encoder_outputs"]["last_hidden_state"], kwargs.get("attention_mask")
        size = hidden.shape[1]
        if self._model.main_input_name == "input_ids":
            mask = self._before.new_ones(hidden.shape[:2]) if mask is None else mask
            mask = F.pad(mask, (0, (size := _power_of_two(max(size, _LEAST_SOURCE))) - mask.shape[1]))
        pairs = [pair and (self._padded(pair[0], 2, size), self._padded(pair[1], 2, size)) for pair in _pairs_of(cache)]
        return (
            pairs,
            self._padded(hidden, 1, size),
            None if mask is None else self._padded(mask.long(), 1, mask.shape[1], 1),
        )

    def _grow(self) -> None:
        """A layer with a window has kept only its last positions. Its mask hides the others."""
        length = self._length
        self._room = _power_of_two(max(min(self._end, length + _LEAST_ROOM), _LEAST_ROOM))
        if self._limit and length < self._limit:  # Some models slice a table of that many positions.
            self._room = min(self._room, self._limit)

        def grown(tensor: torch.Tensor) -> torch.Tensor:
            return self._padded(tensor, 2, self._room, start=length - tensor.shape[2])

        for number, pair in enumerate(self._pairs):
            self._pairs[number] = pair and (grown(pair[0]), grown(pair[1]))
        if self._mask is not None:
            self._mask = self._padded(self._mask, 1, self._room, 1)
        data = self._before, self._positions, self._mask, self._pairs, self._source
        self._run = self._bind(self._step, self._model, *data, self._is_sliding, self._name, self._fixed)

    def __call__(self, state: torch.Tensor) -> torch.Tensor:
        """Return the logits that follow the state's tokens."""
        if self._length == self._room:
            del self._run  # It holds the old cache, which goes layer by layer.
            self._grow()
        self._length += 1
        if is_padded := self._rows < self._batch:
            state = F.pad(state, (0, self._batch - self._rows))
        logits = self._run(varying(state, 1))
        return logits[: self._rows] if is_padded else logits

    def write_back(self, steps: int) -> None:
        """Add what so many steps have stored to the cache that the prefill filled."""
        for layer, pair in zip(self._own.layers, self._pairs):
            if pair and steps:
                layer.update(*(each[: self._rows, :, self._start : self._start + steps] for each in pair))


def _guarded(compiled: Any, *fixed: Any) -> Callable[[torch.Tensor], torch.Tensor]:
    return lambda state: compiled(state, *fixed)


def _pairs_of(cache: Cache) -> Pairs:
    return [(layer.keys, layer.values) if layer.is_initialized else None for layer in cache.layers]


class _Layer(StaticLayer):
    """All layers share one length, which a step does not write."""

    def __init__(self, pair: Any, length: torch.Tensor, room: int, is_sliding: bool) -> None:
        self.keys: Any = pair and pair[0]
        self.values: Any = pair and pair[1]
        self.cumulative_length, self.max_cache_len = length, room
        self.is_sliding, self.is_initialized = is_sliding, True

    def update(self, keys: torch.Tensor, values: torch.Tensor, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        place = self.cumulative_length.view(1)
        self.cumulative_length = self.cumulative_length + 1
        # A dynamic cache promotes too, as under autocast.
        self.keys.index_copy_(2, place, keys.to(self.keys.dtype))
        self.values.index_copy_(2, place, values.to(self.values.dtype))
        return self.keys, self.values


def _filled(pair: Sequence[torch.Tensor] | None) -> DynamicLayer:
    layer = DynamicLayer()
    if pair:
        layer.keys, layer.values, layer.is_initialized = *pair, True
    return layer


def _tied(pairs: Pairs, batch: int, others: Sequence[torch.Tensor | None] = ()) -> int:
    """Tell Dynamo that these have one batch and one length, and return that."""
    tensors = [tensor for pair in pairs if pair for tensor in pair]
    length = tensors[0].shape[2]
    for tensor, dim in [(each, 2) for each in tensors] + [(each, 1) for each in others if each is not None]:
        torch._check(tensor.shape[0] == batch)
        torch._check(tensor.shape[dim] == length)
    return length


def _step(
    state: torch.Tensor,
    model: Any,
    before: torch.Tensor,
    positions: torch.Tensor | None,
    mask: torch.Tensor | None,
    pairs: Pairs,
    source: tuple[Pairs, torch.Tensor, torch.Tensor | None] | None,
    is_sliding: tuple[bool, ...],
    name: str,
    fixed: dict[str, Any],
) -> torch.Tensor:
    batch, made = state.shape[1], state[MADE, 0]
    room, length = _tied(pairs, batch, [mask]), before + made
    cache = Cache(layers=[_Layer(pair, length, room, slides) for pair, slides in zip(pairs, is_sliding)])
    inputs: dict[str, Any] = {"input_ids": state[TOKEN, :, None]}
    if mask is not None:
        inputs["attention_mask"] = mask
    if positions is not None:
        torch._check(len(positions) == batch)
        inputs["position_ids"] = positions + made
    if source is not None:
        crossed, hidden, source_mask = source
        _tied(crossed, batch, [hidden])
        cache = EncoderDecoderCache(cache, Cache(layers=[_filled(pair) for pair in crossed]))
        inputs = {f"decoder_{key}": value for key, value in inputs.items()}
        inputs |= {"encoder_outputs": BaseModelOutput(last_hidden_state=hidden), "attention_mask": source_mask}
    return model(**inputs, **{name: cache}, **fixed, return_dict=True).logits[:, -1].float()

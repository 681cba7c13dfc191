"""Turns a step's logits into its tokens, in one graph for which every setting is data.

Transformers' own processors take their settings as Python numbers and are absent at neutral values, so tracing them
would compile again for each request. Top-k and top-p also share one sort here.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import transformers as t

from devabs.generation.compiler import Compiler, varying

# These are the rows of a state, which has a column for each sequence.
TOKEN, UNFINISHED, MADE, IS_VALID = range(4)
_FOREVER, _BLOCK = 2**30, 512
_BANS = {t.MinLengthLogitsProcessor, t.MinNewTokensLengthLogitsProcessor}
_BANS |= {t.SuppressTokensLogitsProcessor, t.SuppressTokensAtBeginLogitsProcessor}
# The graph applies these in this order, after the bans. Each has its setting's name and its neutral value.
_SETTINGS = {
    t.RepetitionPenaltyLogitsProcessor: ("penalty", 1.0),
    t.TemperatureLogitsWarper: ("temperature", 1.0),
    t.TopKLogitsWarper: ("top_k", _FOREVER),
    t.TopPLogitsWarper: ("top_p", 2.0),
    t.MinPLogitsWarper: ("min_p", 0.0),
}
_ORDER = {kind: rank for rank, kind in enumerate(_SETTINGS)}


class _Request(NamedTuple):
    numbers: torch.Tensor  # These are the settings, in their order, with 1 - top_p for top_p.
    padding: torch.Tensor  # This holds the token for finished sequences, and whether they get it.
    banned_until: torch.Tensor  # A token cannot be chosen before so many have been made.
    is_end: torch.Tensor


class Chooser:
    """Serves one request. The processors in ``left`` must have been applied to the logits that it is given."""

    def __init__(
        self, compiler: Compiler, processors: Sequence[Any], criteria: Sequence[Any], config: Any, prompt: torch.Tensor
    ) -> None:
        self._samples, self._prompt = bool(config.do_sample), prompt
        first = _first_in_graph(processors, self._samples, prompt.shape[1])
        self.left, self._fused = t.LogitsProcessorList(processors[:first]), processors[first:]
        self._ends = [each.eos_token_id for each in criteria if type(each) is t.EosTokenCriteria]
        pads = any(hasattr(each, "eos_token_id") for each in criteria)
        self._padding = [int(config._pad_token_tensor) if pads else 0, pads]
        self._choose = compiler.compiled(_choose, (self._samples, len(prompt) > 1))
        self._request: _Request | None = None

    def _start(self, logits: torch.Tensor) -> _Request:
        (batch, words), place, start = logits.shape, logits.device, self._prompt.shape[1]
        given = {type(each): each for each in self._fused}
        numbers = {name: getattr(given.get(kind), name, neutral) for kind, (name, neutral) in _SETTINGS.items()}
        numbers |= {"top_p": 1 - numbers["top_p"], "top_k": min(numbers["top_k"], words)}
        vocabulary = torch.arange(words, device=place, dtype=torch.int32)
        banned_until, is_end = torch.zeros_like(vocabulary), torch.zeros_like(vocabulary, dtype=torch.bool)
        for tokens, until in (_ban(each, start) for each in self._fused if type(each) in _BANS):
            banned_until = banned_until.maximum(_among(vocabulary, tokens) * until).int()
        for tokens in self._ends:
            is_end |= _among(vocabulary, tokens)
        seen = is_end.new_zeros(batch, words + 1)  # Its last column takes the tokens that have no logit.
        if t.RepetitionPenaltyLogitsProcessor in given:
            seen.scatter_(1, self._prompt.clamp(max=words).long(), True)
        self._seen = seen[:, :words].clone(memory_format=torch.contiguous_format)
        self.state = torch.zeros(4, batch, dtype=torch.long, device=place)
        self.state[UNFINISHED] = 1
        small = torch.tensor([*map(float, numbers.values())], dtype=torch.float32), torch.tensor(self._padding)
        return _Request(*(each.to(place, non_blocking=True) for each in small), banned_until, is_end)  # type: ignore[call-arg]

    def __call__(self, logits: torch.Tensor) -> torch.Tensor:
        """Advance ``state``, and return the scores. The noise is what ``torch.multinomial`` would draw."""
        if self._request is None:
            self._request = self._start(logits)
        if logits.stride(0) != logits.shape[1] or logits.dtype != torch.float32:
            logits = logits.to(torch.float32, copy=True, memory_format=torch.contiguous_format)
        logits = logits.detach()
        noise = torch.empty_like(logits).exponential_() if self._samples else None
        by_row = (each if each is None else varying(each, 0) for each in (logits, noise, self._seen))
        scores, self.state, self._seen = self._choose(*by_row, varying(self.state, 1), *self._request)
        return scores


def _among(vocabulary: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
    """``torch.isin`` would sort them, and wait for the device."""
    return (vocabulary[:, None] == tokens.to(vocabulary.device).flatten()).any(1)


def _first_in_graph(processors: Sequence[Any], samples: bool, start: int) -> int:
    """Return where the longest run begins that ends the list, and that the graph would apply alike."""
    before = len(_ORDER) if samples else 1
    for position, each in reversed(list(enumerate(processors))):
        kind, own = type(each), getattr(each, "__dict__", {})
        if kind in _BANS and own.get("begin_index", start) <= start:
            before = min(before, 2)  # A ban commutes with the penalty and the temperature.
            continue
        is_plain = own.get("filter_value", -math.inf) == -math.inf and own.get("min_tokens_to_keep", 1) == 1
        if _ORDER.get(kind, before) >= before or not is_plain or own.get("prompt_ignore_length") is not None:
            return position + 1
        before = _ORDER[kind]
    return 0


def _ban(processor: Any, start: int) -> tuple[torch.Tensor, int]:
    match processor:
        case t.MinLengthLogitsProcessor():
            return processor.eos_token_id, min(processor.min_length - start, _FOREVER)
        case t.MinNewTokensLengthLogitsProcessor():
            length = processor.prompt_length_to_skip + processor.min_new_tokens
            return processor.eos_token_id, min(length - start, _FOREVER)
        case t.SuppressTokensAtBeginLogitsProcessor():
            return processor.begin_suppress_tokens, int(processor.begin_index == start)
    return processor.suppress_tokens, _FOREVER


def _choose(
    logits: torch.Tensor,
    noise: torch.Tensor | None,
    seen: torch.Tensor,
    state: torch.Tensor,
    numbers: torch.Tensor,
    padding: torch.Tensor,
    banned_until: torch.Tensor,
    is_end: torch.Tensor,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    penalty, temperature, top_k, tail, min_p = numbers
    vocabulary, unfinished = torch.arange(logits.shape[1], device=logits.device), state[UNFINISHED] != 0
    scores = torch.where(seen, torch.where(logits < 0, logits * penalty, logits / penalty), logits)
    scores = scores.masked_fill(state[MADE, :, None] < banned_until, -math.inf)
    if noise is None:
        tokens, is_valid = _argmax(scores), torch.ones_like(unfinished)
    else:
        scores = scores / temperature
        ordered, order = scores.sort(dim=1, stable=True)
        best = ordered[:, -1:]
        least = ordered.gather(1, (len(vocabulary) - top_k.long()).expand(len(scores), 1))
        weights = (ordered - best).exp()
        cumulative = _cumsum(weights.masked_fill(ordered < least, 0))
        is_dropped = (ordered < least) | (cumulative / cumulative[:, -1:] <= tail) | (weights < min_p)
        # What is dropped comes first in the order, which is stable, so the first that is kept tells all of them.
        first = is_dropped.sum(1, keepdim=True).clamp(max=len(vocabulary) - 1)
        least, its_token = ordered.gather(1, first), order.gather(1, first)
        scores = scores.masked_fill((scores < least) | ((scores == least) & (vocabulary < its_token)), -math.inf)
        tokens, is_valid = _argmax((scores - best).exp() / noise), best[:, 0].isfinite()
    tokens = torch.where(unfinished | (padding[1] == 0), tokens, padding[0])
    is_chosen = vocabulary == tokens[:, None]
    unfinished = unfinished & ~is_end[tokens.clamp(0, len(vocabulary) - 1)]
    return scores, torch.stack([tokens, unfinished.long(), state[MADE] + 1, is_valid.long()]), seen | is_chosen


def _in_blocks(values: torch.Tensor, filling: float) -> torch.Tensor:
    return torch.nn.functional.pad(values, (0, -values.shape[1] % _BLOCK), value=filling).view(len(values), -1, _BLOCK)


def _cumsum(values: torch.Tensor) -> torch.Tensor:
    """Inductor's scan of a long row adds up in an order that differs from run to run."""
    within = _in_blocks(values, 0).cumsum(2)
    before = torch.nn.functional.pad(within[:, :-1, -1], (1, 0)).cumsum(1)
    return (within + before[:, :, None]).flatten(1)[:, : values.shape[1]]


def _argmax(values: torch.Tensor) -> torch.Tensor:
    """Inductor would give a whole row to one block of threads."""
    greatest, places = _in_blocks(values, -math.inf).max(2)
    block = greatest.argmax(1, keepdim=True)
    return (block * _BLOCK + places.gather(1, block))[:, 0]

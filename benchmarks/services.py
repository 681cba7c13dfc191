"""The models of ``suite.py --serve``, and the requests that they get."""

import random
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from models import UNSEEN as UNSEEN_MODELS
from models import WORKLOADS, Pick
from torch import nn

from devabs.bench import workloads
from devabs.bench.workloads import Inputs

Sizes = tuple[int, int]  # a batch and a length, or a height and a width
_TEXT = ["input_ids", "attention_mask"]


class Service(NamedTuple):
    build: Callable[[], nn.Module]
    sizes: tuple[range, range]
    is_text: bool = True

    def requests(self, count: int) -> list[Sizes]:
        """At random, but the first few have every kind of size that Dynamo compiles apart."""
        draw, (first, second) = random.Random(0).choice, self.sizes
        lead = [(first[-1], second[3]), (first[len(first) // 2], second[5]), (first[0], second[4])]
        return lead + [(draw(first), draw(second)) for _ in range(count - len(lead))]

    def inputs(self, sizes: Sizes, device: torch.device, dtype: torch.dtype) -> Inputs:
        if not self.is_text:
            image = nn.functional.interpolate(workloads.image(64), sizes)
            return (image.to(device, dtype).contiguous(memory_format=torch.channels_last),)
        lengths = torch.randint(sizes[1] // 2, sizes[1] + 1, (sizes[0], 1)).index_fill(0, torch.tensor(0), sizes[1])
        return torch.randint(1, 1000, sizes).to(device), (torch.arange(sizes[1]) < lengths).long().to(device)


def _bert(**config: int) -> nn.Module:
    import transformers as t

    return Pick(t.BertModel(t.BertConfig(**config)), _TEXT, "last_hidden_state")


def _minilm() -> nn.Module:
    return _bert(hidden_size=384, num_hidden_layers=6, num_attention_heads=12, intermediate_size=1536)


def _with_mask(name: str) -> Callable[[], nn.Module]:
    def build() -> nn.Module:
        model: Any = (WORKLOADS | UNSEEN_MODELS)[name]()[0].model
        return Pick(model.encoder if name == "t5" else model.base_model, _TEXT, "last_hidden_state")

    return build


def _images(name: str) -> Service:
    return Service(
        lambda: (WORKLOADS | UNSEEN_MODELS)[name]()[0], (range(160, 321, 16), range(160, 321, 16)), is_text=False
    )


_ONE, _TOKENS = range(1, 2), range(8, 129)
SERVICES = {
    "minilm": Service(_minilm, (_ONE, _TOKENS)),
    "minilm_batches": Service(_minilm, (range(1, 9), _TOKENS)),
    "bert": Service(_bert, (_ONE, _TOKENS)),
    "resnet50": _images("resnet50"),
}
UNSEEN = {
    **{name: Service(_with_mask(name), (_ONE, _TOKENS)) for name in ("gpt2", "llama", "t5")},
    "mobilenet_v3": _images("mobilenet_v3"),
}

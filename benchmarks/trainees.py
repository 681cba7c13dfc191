"""The models that ``suite.py --train`` trains, with random weights, at sizes where the host's time counts."""

from collections.abc import Callable

import torch
from models import Pick
from torch import nn

from devabs.bench.samples import SAMPLES
from devabs.bench.workloads import Workload

_WORDS = 1024


def _policy() -> Workload:
    layers = nn.Linear(64, 256), nn.Tanh(), nn.Linear(256, 256), nn.Tanh(), nn.Linear(256, 16)
    return nn.Sequential(*layers), (torch.randn(256, 64),)


def _language(kind: str, config: str, **sizes: float) -> Workload:
    import transformers as t

    model = getattr(t, kind)(getattr(t, config)(vocab_size=_WORDS, use_cache=False, **sizes))
    return Pick(model, ["input_ids"], "logits"), (torch.randint(_WORDS, (8, 128)),)


def _gpt2() -> Workload:
    drops = dict.fromkeys(["attn_pdrop", "embd_pdrop", "resid_pdrop"], 0.0)
    return _language("GPT2LMHeadModel", "GPT2Config", n_layer=4, n_embd=256, n_head=4, **drops)


def _llama() -> Workload:
    sizes = {"hidden_size": 256, "intermediate_size": 688, "num_attention_heads": 4, "num_key_value_heads": 2}
    return _language("LlamaForCausalLM", "LlamaConfig", num_hidden_layers=4, **sizes)


def _torchvision(name: str, side: int) -> Workload:
    import torchvision

    return torchvision.models.get_model(name, num_classes=10), (torch.randn(64, 3, side, side),)


def _timm(name: str, **sizes: int) -> Workload:
    import timm

    return timm.create_model(name, num_classes=10, img_size=32, patch_size=4, **sizes), (torch.randn(32, 3, 32, 32),)


def _encoder() -> Workload:
    layer = nn.TransformerEncoderLayer(256, 4, 1024, batch_first=True)
    return nn.Sequential(nn.TransformerEncoder(layer, 3), nn.Linear(256, 10)), (torch.randn(16, 64, 256),)


class _Tagger(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.words, self.lstm = nn.Embedding(_WORDS, 128), nn.LSTM(128, 256, 2, batch_first=True)
        self.tags = nn.Linear(256, 16)

    def forward(self, words: torch.Tensor) -> torch.Tensor:
        return self.tags(self.lstm(self.words(words))[0])


TRAINEES: dict[str, Callable[[], Workload]] = {
    "policy": _policy,
    **SAMPLES,
    "gpt2": _gpt2,
    "resnet18": lambda: _torchvision("resnet18", 32),
}
# Other families, which no training step of ours was fitted to. The last two have dropout.
UNSEEN: dict[str, Callable[[], Workload]] = {
    "llama": _llama,
    "lstm": lambda: (_Tagger(), (torch.randint(_WORDS, (32, 35)),)),
    "vit": lambda: _timm("vit_tiny_patch16_224", depth=4),
    "encoder": _encoder,
    "squeezenet": lambda: _torchvision("squeezenet1_1", 64),
}

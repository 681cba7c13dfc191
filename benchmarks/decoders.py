"""The decoders that ``suite.py --decode`` times: published shapes with random weights, on a static cache."""

from typing import Any

import torch
from torch import nn

CACHE, PROMPT = 1024, 512  # tokens


def _sizes(width: int, hidden: int, layers: int, heads: int, shared: int, words: int) -> dict[str, Any]:
    names = "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads"
    return dict(zip(names, (width, hidden, layers, heads, shared)), vocab_size=words, tie_word_embeddings=True)


# By name, Transformers' model type and its configuration.
DECODERS = {
    "llama_1b": ("llama", _sizes(2048, 8192, 16, 32, 8, 128256)),
    "smollm2": ("llama", _sizes(576, 1536, 30, 9, 3, 49152)),
}
UNSEEN = {
    "qwen3": ("qwen3", _sizes(1024, 3072, 28, 16, 8, 151936) | {"head_dim": 128}),
    "gpt2": ("gpt2", {}),
    "gemma3": ("gemma3_text", _sizes(640, 2048, 18, 4, 1, 262144) | {"head_dim": 256, "sliding_window": 512}),
}
LARGE = {"llama_8b": ("llama", _sizes(4096, 14336, 32, 32, 8, 128256) | {"tie_word_embeddings": False})}


class Int8Linear(nn.Module):
    """A layer's weight in int8, with a scale for each output. It has no bias, as in Llama."""

    def __init__(self, layer: nn.Linear) -> None:
        super().__init__()
        weight = layer.weight.detach()
        self.scales = nn.Buffer(weight.abs().amax(1) / 127)
        self.weight = nn.Buffer((weight / self.scales[:, None]).round().clamp(-127, 127).to(torch.int8))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return nn.functional.linear(x, self.weight.to(x.dtype)) * self.scales


def build(name: str, device: torch.device, dtype: torch.dtype) -> nn.Module:
    """A name may end in ``_int8``."""
    import transformers

    torch.manual_seed(0)
    kind, sizes = (DECODERS | UNSEEN | LARGE)[name.removesuffix("_int8")]
    with device:
        config = transformers.AutoConfig.for_model(kind, **sizes)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
    for path in list(dict(model.named_modules())) if name.endswith("_int8") else ():
        if isinstance(layer := model.get_submodule(path), nn.Linear) and layer.bias is None:
            model.set_submodule(path, Int8Linear(layer))
    return model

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


def build(name: str, device: torch.device, dtype: torch.dtype) -> nn.Module:
    import transformers

    torch.manual_seed(0)
    kind, sizes = (DECODERS | UNSEEN)[name]
    with device:
        config = transformers.AutoConfig.for_model(kind, **sizes)
        return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()

"""Decode steps of Hugging Face ``generate`` with a static cache, on a random float32 Llama."""

import copy
import functools
import statistics
import time
from typing import Any

import torch
from transformers import LlamaConfig, LlamaForCausalLM, StaticCache

import devabs

SIZES = {"hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 12, "vocab_size": 49152}
CONFIG = LlamaConfig(num_attention_heads=9, num_key_value_heads=3, **SIZES)
TOKENS = 48
COMPILERS = {
    "eager": lambda fn, **options: fn,
    "reduce-overhead": functools.partial(torch.compile, mode="reduce-overhead"),
    "devabs": devabs.compile,
}


class Decoder:
    """Runs the prompt in eager and each later step compiled, as ``generate`` does, and times those steps."""

    def __init__(self, model: Any, compiler: Any) -> None:
        self.model, self.cache = copy.deepcopy(model), StaticCache(CONFIG, max_cache_len=256)
        self.steps: list[float] = []
        self.tokens: list[float] = []
        eager = self.model.forward
        self.fast = compiler(eager, fullgraph=True, dynamic=False)

        @functools.wraps(eager)
        def forward(**inputs: Any) -> Any:
            if inputs["input_ids"].shape[1] > 1:
                return eager(**inputs)
            torch.cuda.synchronize()
            start = time.perf_counter()
            result = self.fast(**inputs)
            torch.cuda.synchronize()
            self.steps.append((time.perf_counter() - start) * 1e6)
            return result

        self.model.forward = forward

    def generate(self, prompt: torch.Tensor) -> torch.Tensor:
        self.cache.reset()
        start, count = time.perf_counter(), {"max_new_tokens": TOKENS, "min_new_tokens": TOKENS}
        tokens = self.model.generate(
            prompt, past_key_values=self.cache, do_sample=False, pad_token_id=0, disable_compile=True, **count
        )
        self.tokens.append((time.perf_counter() - start) * 1e6 / TOKENS)
        return tokens


def main() -> None:
    torch.manual_seed(0)
    model = LlamaForCausalLM(CONFIG).cuda().eval()
    decoders = {name: Decoder(model, compiler) for name, compiler in COMPILERS.items()}
    for turn in range(6):
        prompt = torch.randint(1, 1000, (1, 16), device="cuda")
        want, *others = (decoder.generate(prompt) for decoder in decoders.values())
        assert all(torch.equal(got, want) for got in others)
        for decoder in decoders.values() if not turn else ():
            decoder.steps.clear()
            decoder.tokens.clear()
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}: median µs per step, and per token of generate")
    for name, decoder in decoders.items():
        low, median, high = statistics.quantiles(decoder.steps, n=4)
        print(f"{name:18}{median:8.0f} ± {(high - low) / 2:<6.0f}{statistics.median(decoder.tokens):8.0f}")
    print(decoders["devabs"].fast.stats())


if __name__ == "__main__":
    main()

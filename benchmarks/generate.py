"""Whole requests of Transformers' ``generate``, with their prefill: ``generate.py smollm2 smollm2:16 whisper``."""

import copy
import itertools
import random
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import decoders
import torch

import devabs
from devabs.bench import run
from devabs.bench.contenders import DEVABS, EAGER, REDUCE_OVERHEAD, Config

# After a colon comes the batch, or Whisper's beams, with which both contenders run Transformers' loop.
REQUESTS = ["smollm2", "llama_1b", "qwen3", "gpt2", "gemma3", "smollm2:16", "t5", "whisper", "whisper:5"]
TOKENS, SHORTEST, LONGEST = 128, 20, 200
_SAMPLING = {"do_sample": True, "temperature": 0.7, "top_k": 50, "top_p": 0.9, "pad_token_id": 0}
_T5 = {"d_ff": 1024, "num_layers": 8, "num_heads": 6, "feed_forward_proj": "gated-gelu", "decoder_start_token_id": 0}

Request = Callable[[int, int], object]  # It takes the prompt's length and the count of tokens, and reads the result.


class Generation:
    """Prompts of 20 to 200 tokens are each answered with 128 sampled ones. Whisper transcribes 30 seconds greedily."""

    def __init__(self, name: str, config: Config, scratch: Path) -> None:
        self._name, _, batch = name.partition(":")
        self._batch, self._config, self._place = int(batch or 1), config, config.device.torch_device
        # Transformers compiles no beam search.
        self.ways = DEVABS, EAGER if self._name == "whisper" and self._batch > 1 else REDUCE_OVERHEAD
        self._requests: dict[str, Request] = {}
        self.result: dict[str, Any] = {"workload": name, "contenders": {}}

    def _model(self) -> Any:
        import transformers as t

        if self._name == "whisper":
            return t.AutoModelForSpeechSeq2Seq.from_pretrained("openai/whisper-tiny").to(
                self._place, self._config.dtype
            )
        if self._name == "t5":
            return t.T5ForConditionalGeneration(t.T5Config(**_T5)).to(self._place, self._config.dtype).eval()
        return decoders.build(self._name, self._place, self._config.dtype)

    def _request(self, model: Any, settings: dict[str, Any]) -> Request:
        import transformers as t

        def write(length: int, count: int) -> object:
            lengths = torch.linspace(length, SHORTEST, self._batch)[:, None]
            mask = (torch.arange(length).flip(0) < lengths).long().to(self._place)
            tokens, counts = (
                torch.randint_like(mask, 3, 1000) * mask,
                {"min_new_tokens": count, "max_new_tokens": count},
            )
            return model.generate(tokens, attention_mask=mask, **counts, **_SAMPLING, **settings).tolist()

        def transcribe(length: int, count: int) -> object:
            counts = {"min_new_tokens": count, "max_new_tokens": count, "language": "en", "num_beams": self._batch}
            return pipeline((torch.arange(480_000) * length / 2000).sin().numpy(), generate_kwargs=counts | settings)

        if self._name != "whisper":
            return write
        processor = t.AutoProcessor.from_pretrained("openai/whisper-tiny")
        parts = {"tokenizer": processor.tokenizer, "feature_extractor": processor.feature_extractor}
        pipeline = t.pipeline("automatic-speech-recognition", model, device=self._place, **parts)
        return transcribe

    def prepare(self, report: Callable[[str], None]) -> None:
        """Transformers compiles its step with ``reduce-overhead`` when its cache is static."""
        model = self._model()
        for way in self.ways:
            report(f"compiling: {way}")
            settings = {"cache_implementation": "static", "max_cache_len": 384} if way == REDUCE_OVERHEAD else {}
            own, start = devabs.compile(model) if way == DEVABS else copy.deepcopy(model), time.perf_counter()
            self._requests[way] = request = self._request(own, settings)
            for length in (LONGEST, SHORTEST + 1, 90, LONGEST - 1):
                request(length, TOKENS)
            self.result["contenders"][way] = {"compile_s": time.perf_counter() - start, "correct": None}
            if way == DEVABS:
                self._compiled = own

    def time(self) -> None:
        """A request for one token gives the time to the first."""
        lengths = random.Random(0).choices(range(SHORTEST, LONGEST + 1), k=self._config.rounds)
        samples: dict[tuple[str, int], list[float]] = {}
        for length, count, (way, request) in itertools.product(lengths, (1, TOKENS), self._requests.items()):
            start = time.perf_counter()
            request(length + count % 2, count)
            samples.setdefault((way, count), []).append((time.perf_counter() - start) * 1e6 / count)
        for way, figures in self.result["contenders"].items():
            low, median, high = statistics.quantiles(samples[way, TOKENS], n=4)
            figures.update(median_us=median, quartiles_us=[low, high], first_us=statistics.median(samples[way, 1]))
        self.result["fallbacks"] = list(map(str, devabs.stats(self._compiled).fallbacks))


if __name__ == "__main__":
    names = sys.argv[1:] or REQUESTS
    config = Config(devabs.current_device(), torch.bfloat16, 5, 0, 1, False)
    for result in run.run(Generation, names, config, len(names))["workloads"]:
        print(result["workload"], result.get("failed", ""), *result.get("fallbacks", ()))
        for way, figures in result.get("contenders", {}).items():
            print(f"  {way:16}{figures['median_us']:8.0f} µs a token{figures['first_us'] / 1e3:8.1f} ms to the first")

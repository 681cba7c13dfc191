"""The C++ wrapper against the Python one and torch.compile's, without replay, on small models whose sizes change.

python benchmarks/wrappers.py [device]
"""

import itertools
import statistics
import sys
import time
from collections.abc import Callable

import torch
import transformers
from models import Pick
from timing import Call, interleaved

import devabs
from devabs.bench.samples import Ranker, SharedExpertBlock

SIZES = range(2, 10)
Inputs = Callable[[int], tuple[torch.Tensor, ...]]


def models() -> dict[str, tuple[torch.nn.Module, Inputs]]:
    small = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 6, "num_attention_heads": 4}
    bert = transformers.BertModel(transformers.BertConfig(**small))
    llama = transformers.LlamaModel(transformers.LlamaConfig(**small, use_cache=False))

    def tokens(size: int) -> tuple[torch.Tensor]:
        return (torch.randint(1, 1000, (1, size)),)

    return {
        "bert": (Pick(bert, ["input_ids"], "last_hidden_state"), tokens),
        "llama": (Pick(llama, ["input_ids"], "last_hidden_state"), tokens),
        "moe": (torch.nn.Sequential(*(SharedExpertBlock(64, 32) for _ in range(4))), lambda n: (torch.randn(n, 64),)),
        "ranker": (Ranker(dim=8), lambda n: (torch.randint(0, 10_000, (n, 16, 8)), torch.randn(n, 32))),
    }


def per_call(call: Call) -> float:
    devabs.synchronize()
    start = time.perf_counter()
    for _ in SIZES:
        call()
        devabs.synchronize()
    return (time.perf_counter() - start) * 1e6 / len(SIZES)


def measure(model: torch.nn.Module, make: Inputs, place: torch.device) -> dict[str, float]:
    model, inputs = model.eval().to(place), [[x.to(place) for x in make(size)] for size in SIZES]
    runs = {
        "torch.compile": torch.compile(model, dynamic=True),
        "devabs": devabs.compile(model, dynamic=True, replay=False),
        "cpp_wrapper": torch.compile(model, dynamic=True, options={"cpp_wrapper": True}),
        'wrapper="cpp"': (ours := devabs.compile(model, dynamic=True, replay=False, wrapper="cpp")),
        "no own kernels": devabs.compile(model, dynamic=True, replay=False, wrapper="cpp", own_kernels=False),
    }
    for run, given in itertools.product(runs.values(), inputs):
        torch.testing.assert_close(run(*given), model(*given), atol=1e-3, rtol=1e-3)
    assert "python wrapper" not in str(ours.stats().fallbacks), ours.stats()
    turns = {name: itertools.starmap(run, itertools.cycle(inputs)).__next__ for name, run in runs.items()}
    return interleaved(turns, per_call, 100)


if __name__ == "__main__":
    devabs.set_device(sys.argv[1] if sys.argv[1:] else devabs.current_device())
    torch.set_grad_enabled(False)
    rows = []
    for name, (model, make) in models().items():
        torch._dynamo.reset()
        rows.append(times := measure(model, make, devabs.current_device().torch_device))
        print(name, {contender: round(taken) for contender, taken in times.items()}, flush=True)
    for ours, other in itertools.product(('wrapper="cpp"', "no own kernels"), ("devabs", "cpp_wrapper")):
        print(f"{ours} over {other}: {statistics.geometric_mean(row[other] / row[ours] for row in rows):.2f}x")

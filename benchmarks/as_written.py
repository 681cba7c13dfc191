"""Times models as people first write them: in float32 with NCHW, under autocast, and on 512 tokens."""

import sys
from pathlib import Path

import torch
from suite import Inference

import devabs
from devabs.bench import contenders

CASES = ["resnet50 float32", "bert float32", "resnet50 autocast", "bert autocast", "bert 512"]


class Autocast(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, *inputs):
        with torch.autocast("cuda", torch.bfloat16):
            return self.model(*inputs)


class AsWritten(Inference):
    def __init__(self, case):
        name, how = case.split()
        dtype = torch.bfloat16 if how == "512" else torch.float32
        super().__init__(name, contenders.Config(devabs.current_device(), dtype, 12, 8, 1, False), Path())
        self._model.to(memory_format=torch.contiguous_format)
        self._inputs = tuple(x.repeat(1, 512 // x.shape[1]) if how == "512" else x.contiguous() for x in self._inputs)
        self._model = Autocast(self._model) if how == "autocast" else self._model


if __name__ == "__main__":
    for case in sys.argv[1:] or CASES:
        torch.compiler.reset()
        (measurement := AsWritten(case)).prepare(lambda stage: None)
        measurement.time()
        found = measurement.result["contenders"]
        assert all(figures["correct"] for figures in found.values())
        print(case, {name: round(figures["median_us"]) for name, figures in found.items()})

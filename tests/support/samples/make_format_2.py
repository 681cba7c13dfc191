"""How the released code made format_2.devabs on the simulator, and format_2_cuda.devabs on an H100.

The second was made with TRITON_DISABLE_LINE_INFO=1, which keeps paths out of its kernels.
"""

import contextlib
import sys
from pathlib import Path

import torch
from samples.make_export import portable_kernels
from torch import nn

import devabs

PATHS = {"cpu": Path(__file__).with_name("format_2.devabs"), "cuda": Path(__file__).with_name("format_2_cuda.devabs")}
MOST_ROWS = 300


class Sample(nn.Module):
    """Rows that vary, through a lookup, a library's matmul and one of our own, beside a buffer that it writes."""

    def __init__(self, dtype):
        super().__init__()
        self.table, self.left, self.right = nn.Embedding(8, 64), nn.Linear(64, 64), nn.Linear(64, 8)
        for number, weight in enumerate(self.parameters()):
            weight.data = ((torch.arange(weight.numel()) * (number + 2)) % 11 % 3 - 1.0).view_as(weight)
        self.left.to(dtype)
        self.register_buffer("total", torch.zeros(8))

    def forward(self, x, ids):
        self.total.add_((right := self.right(self.table(ids))).sum(0))
        return self.left(x).relu(), right + self.total


def model(device):
    return Sample(torch.bfloat16 if device == "cuda" else torch.float32).to(device)


def arguments(device, rows):
    x = torch.randint(-2, 3, (rows, 64), device=device, dtype=torch.bfloat16 if device == "cuda" else torch.float32)
    return x, torch.randint(0, 8, (rows,), device=device)


if __name__ == "__main__":
    device, path = sys.argv[1:]
    shapes = [{0: torch.export.Dim("rows", min=2, max=MOST_ROWS)}] * 2
    with portable_kernels() if device == "cpu" else contextlib.nullcontext({}) as settings:
        devabs.export(model(device), arguments(device, 16), path, dynamic_shapes=shapes, **settings)

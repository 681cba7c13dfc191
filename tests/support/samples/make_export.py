"""How format_1.devabs was made. Every release must load that file as it is, so a new format gets a new sample."""

import collections
import contextlib
import os
import sys
import sysconfig
import tempfile
from pathlib import Path
from unittest import mock

import torch
from torch import nn

import devabs

PATH = Path(__file__).with_name("format_1.devabs")
Result = collections.namedtuple("Result", "joined parts")


def is_tied_to_this_process():
    here = torch.__version__.split(".")[:2], sys.version_info[:2], sysconfig.get_platform()
    return here == (["2", "13"], (3, 11), "linux-x86_64")


class Sample(nn.Module):
    """Branches, a lookup, a transposed weight, a constant, a buffer that it writes and one that it does not read."""

    def __init__(self):
        super().__init__()
        self.table, self.left, self.right = nn.Embedding(8, 8), nn.Linear(8, 8), nn.Linear(8, 8)
        for number, weight in enumerate(self.parameters()):
            weight.data = ((torch.arange(weight.numel()) * (number + 2)) % 7 - 3.0).view_as(weight)
        self.right.weight.data = self.right.weight.data.T
        self.register_buffer("total", torch.zeros(4, 8))
        self.register_buffer("spare", torch.zeros(1))

    def forward(self, x, rest, *, scale):
        left = self.left(x).relu() * torch.tensor([1.0, 2.0, 3.0, 4.0] * 8).view(4, 8)
        right = self.right(self.table(rest["ids"][0])) * scale
        self.total.add_(right)
        return Result(torch.cat([left, right], 1), {"sums": [self.total.sum(0)], "none": None})


def arguments():
    return (torch.randint(-4, 5, (4, 8)).float(), {"ids": [torch.randint(0, 8, (4,))]}), {"scale": 2}


@contextlib.contextmanager
def portable_kernels():
    """Yield export's options for kernels that run on any x86-64 processor, and hold no path of this machine."""
    with tempfile.TemporaryDirectory() as scratch:
        (compiler := Path(scratch, "g++")).write_text(
            '#!/bin/bash\nfor a; do [[ $a == -march=* || $a == -Wl,-rpath* ]] || kept+=("$a"); done\n'
            f'exec g++ "${{kept[@]}}" -s -ffile-prefix-map={sys.prefix}= -ffile-prefix-map={scratch}=\n'
        )
        compiler.chmod(0o755)
        os.environ.update(CXX=str(compiler), TORCHINDUCTOR_CACHE_DIR=scratch)
        with mock.patch("devabs.aot.requirements._instructions", lambda: ["sse2"]):
            yield {"device": "sim", "options": {"cpp.simdlen": 1, "cpp.threads": 1}}


if __name__ == "__main__":
    with portable_kernels() as settings:
        args, kwargs = arguments()
        devabs.export(Sample(), args, sys.argv[1], kwargs=kwargs, **settings)

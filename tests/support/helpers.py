"""Models and delays that several test modules use. Values are small integers, so comparisons are exact."""

import contextlib
import itertools
import os
import subprocess
import sys
import textwrap
import time

import torch
from torch import nn

import devabs
from devabs.overrides import get_backend

_seeds = itertools.count(1)


def ints(*shape, device="cpu"):
    """Values that no earlier call has seen, so that stale memory cannot hold the right answer."""
    generator = torch.Generator().manual_seed(next(_seeds))
    return torch.randint(-4, 5, shape, generator=generator).float().to(device)


def sparse(*shape, **where):
    """Sums of these are exact in half precision."""
    return (ints(*shape).sign() * (ints(*shape) > 2)).to(**where)


def same(got, want):
    torch.testing.assert_close(got, want, rtol=0, atol=0)


@torch.library.custom_op("devabs_tests::late", mutates_args=())
def late(x: torch.Tensor) -> torch.Tensor:
    """A copy that takes milliseconds to appear on its stream."""
    if x.is_cuda:
        torch.cuda._sleep(5_000_000)
    else:
        time.sleep(0.005)
    return x.clone()


late.register_fake(lambda x: torch.empty_like(x))
late.register_autograd(lambda context, grad: late(grad))
devabs.declare_op(late, overlap=True, capture=True)


class Branches(nn.Module):
    """Three independent branches into one concatenation. The last is slow, so a lost join shows."""

    def __init__(self, width=16):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(width, width) for _ in range(3))
        self.register_buffer("offset", ints(width))
        self.scale = 2
        for parameter in self.parameters():
            parameter.data = ints(*parameter.shape)

    def forward(self, x):
        first, second, third = self.layers
        return torch.cat([first(x).relu(), second(x) * self.scale, late(third(x)) + self.offset], 1)


def warm(fast, *args, calls=3):
    for _ in range(calls):
        fast(*args)
    return fast


def can_replay(device):
    return "capture" in get_backend(device.type).capabilities


def replays_during(fast, action):
    before = fast.stats().replays
    action()
    return fast.stats().replays - before


def run_python(code, *arguments, **options):
    """Run a script in a fresh process, and return its output."""
    command = [sys.executable, "-c", textwrap.dedent(code), *arguments]
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def command(*arguments, **options):
    """Run the devabs command, with both of its outputs in ``stdout``."""
    line = [sys.executable, "-m", "devabs", *map(str, arguments)]
    return subprocess.run(line, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **options)


@contextlib.contextmanager
def registered(plugin, **options):
    plugin = devabs.register(plugin, **options)
    try:
        yield plugin
    finally:
        devabs.unregister(plugin)


def install(folder, distribution, version="1.0", **backends):
    """Make a distribution, with these entry points, visible to processes that get the returned environment."""
    (info := folder / f"{distribution.replace('-', '_')}-{version}.dist-info").mkdir()
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {distribution}\nVersion: {version}\n")
    (info / "entry_points.txt").write_text("[devabs]\n" + "".join(f"{n} = {v}\n" for n, v in backends.items()))
    return {**os.environ, "PYTHONPATH": str(folder)}

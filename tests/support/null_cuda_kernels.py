"""Builds our kernels, in each tiling, for the null device. It prints their shared memory and a digest of their code."""

import hashlib
import re

import torch

from devabs.overrides import get_backend
from devabs.selection.own_builds import build
from devabs.selection.own_kernels import OwnKernel

HALF, SINGLE = torch.bfloat16, torch.float32
NEEDED = {"pads": False}  # as where sizes vary, which takes the larger tilings


def tensors(dtype, *shapes):
    return [torch.empty(shape, dtype=dtype, device="meta") for shape in shapes]


def product(dtype, m, n, k, **options):
    left, right, out = tensors(dtype, (m, k), (n, k), (m, n))
    return "product", (left, right.T, out), options


def convolution(batch, channels, side, filters, operator="convolution", **options):
    shapes = (batch, channels, side, side), (filters, 1 if "depthwise" in operator else channels, 3, 3)
    call = tensors(HALF, *shapes, (batch, filters, side, side))
    options |= {"stride": (1, 1), "padding": (1, 1)}
    return operator, tuple(each.contiguous(memory_format=torch.channels_last) for each in call), options


def attention(dtype, heads, m, n, width, in_parts=False, **options):
    query, key, bias = tensors(dtype, (1, heads, m, width), (1, heads, n, width), (1, 1, m, n))
    out = tensors(SINGLE, (1, heads, 16, width + 16))[0] if in_parts else query
    return "attention" + " parts" * in_parts, (bias, query, key, key, out), options | {"scale": 0.1, "causal": False}


CALLS = [
    *(product(HALF, *sizes) for sizes in [(1, 2048, 2048), (1, 49152, 576), (8, 16384, 2048), (16, 256, 512)]),
    *(product(HALF, *sizes) for sizes in [(16, 2304, 128), (256, 512, 256)]),
    product(HALF, 1024, 1024, 1024, **NEEDED),
    product(SINGLE, 16, 64, 64),
    product(SINGLE, 512, 512, 512, **NEEDED),
    *(convolution(*sizes) for sizes in [(1, 64, 8, 64), (1, 16, 28, 64), (1, 16, 56, 64)]),
    convolution(8, 64, 56, 128, **NEEDED),
    convolution(1, 64, 28, 64, "depthwise convolution"),
    *(attention(HALF, *sizes) for sizes in [(4, 16, 128, 64), (4, 16, 128, 128), (64, 128, 64, 64)]),
    attention(SINGLE, 4, 1, 512, 128),
    attention(SINGLE, 4, 64, 512, 128, **NEEDED),
    *(attention(dtype, 8, 1, 1024, 128, in_parts=True) for dtype in (HALF, SINGLE)),
    ("attention sum", (*tensors(SINGLE, (1, 8, 16, 80)), *tensors(HALF, (1, 8, 1, 64))), {}),
    ("square sums", (*tensors(HALF, (5000,), (3, 7)), *tensors(SINGLE, (1024,))), {}),
]


def main():
    device = torch.cuda.get_device_properties(0)
    for operator, call, options in CALLS:
        function = get_backend("cuda").own_kernel(operator, [call], options, 0)
        assert function, (operator, call)
        ((compiled, *_),) = build(OwnKernel(function, [call]))
        code = re.findall(r"(?m)^\t[@a-z].*;", compiled.asm["ptx"])
        print(operator, compiled.metadata.shared, hashlib.sha256("".join(code).encode()).hexdigest()[:8])
        assert compiled.metadata.target.arch == 10 * device.major + device.minor
        assert compiled.metadata.shared <= device.shared_memory_per_block_optin, (operator, call)


if __name__ == "__main__":
    main()

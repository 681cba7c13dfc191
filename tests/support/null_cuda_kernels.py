"""Builds our kernels, in each tiling, for the null device. It prints their shared memory and a digest of their code."""

import hashlib
import re
import sys

import torch

from devabs.backends.cuda import CudaBackend
from devabs.backends.cuda.common import TorchCuda
from devabs.ir.operands import Buffer
from devabs.kernels.choice import choose
from devabs.overrides import DeviceOpOverrides, get_backend
from devabs.runtime.attention import BACKWARD, FORWARD, options_of
from devabs.selection.own_builds import build
from devabs.selection.own_kernels import OwnKernel
from devabs.selection.triton_binaries import Format, own_launch

HALF, SINGLE = torch.bfloat16, torch.float32
NEEDED = {"pads": False}  # as where sizes vary, which takes the larger tilings


def tensors(dtype, *shapes):
    return [torch.empty(shape, dtype=dtype, device="meta") for shape in shapes]


def product(dtype, m, n, k, **options):
    left, right, out = tensors(dtype, (m, k), (n, k), (m, n))
    return "product", (left, right.T, out), options


def in_int8(operator, call, options):
    left, right, out = call
    return f"int8 {operator}", (out[0], left, right.to(torch.int8), out), options | {"scaled": True}


def convolution(batch, channels, side, filters, operator="convolution", groups=1, **options):
    shapes = (batch, channels, side, side), (filters, channels // groups, 3, 3)
    call = tensors(HALF, *shapes, (batch, filters, side, side))
    options |= {"stride": (1, 1), "padding": (1, 1)}
    return operator, tuple(each.contiguous(memory_format=torch.channels_last) for each in call), options


def attention(dtype, heads, m, n, width, in_parts=False, **options):
    query, key, bias = tensors(dtype, (1, heads, m, width), (1, heads, n, width), (1, 1, m, n))
    out = tensors(SINGLE, (1, heads, 16, width + 16))[0] if in_parts else query
    return "attention" + " parts" * in_parts, (bias, query, key, key, out), options | {"scale": 0.1, "causal": False}


def for_training(operator, dtype, width):
    """It has a bias and dropout."""
    (bias, query), seed, row = (
        tensors(dtype, (1, 1, 64, 64), (2, 4, 64, width)),
        tensors(torch.int64, (2,)),
        tensors(SINGLE, (2, 4, 64)),
    )
    rest = [query, *row] if operator == FORWARD else [query, *row * 2, query, query, query]
    return operator, (bias, *seed, query, query, query, *rest), options_of(["cuda", 0.1, 0.1, False, True, False])


def extended(operator, call, options):
    return f"extended {operator}", (*call[:-1], *tensors(torch.int64, (1,)), call[1], call[1], call[-1]), options


CALLS = [
    *(product(HALF, *sizes) for sizes in [(1, 2048, 2048), (1, 49152, 576), (8, 16384, 2048), (16, 256, 512)]),
    *(product(HALF, *sizes) for sizes in [(16, 2304, 128), (256, 512, 256)]),
    product(HALF, 1024, 1024, 1024, **NEEDED),
    product(SINGLE, 16, 64, 64),
    product(SINGLE, 512, 512, 512, **NEEDED),
    *(convolution(*sizes) for sizes in [(1, 64, 8, 64), (1, 16, 28, 64), (1, 16, 56, 64)]),
    convolution(8, 64, 56, 128, **NEEDED),
    convolution(1, 64, 28, 64, "depthwise convolution", groups=64),
    *(attention(HALF, *sizes) for sizes in [(4, 16, 128, 64), (4, 16, 128, 128), (64, 128, 64, 64)]),
    attention(SINGLE, 4, 1, 512, 128, floor=-1e38),
    attention(SINGLE, 4, 64, 512, 128, **NEEDED),
    attention(HALF, 4, 64, 512, 256, **NEEDED),
    *(attention(dtype, 8, 1, 1024, 128, in_parts=True) for dtype in (HALF, SINGLE)),
    product(HALF, 1, 2048, 2048, constant=True),
    product(HALF, 1, 576, 8192, constant=True),
    *(in_int8(*product(HALF, m, 14336, 4096, constant=True)) for m in (1, 16, 48)),
    *(in_int8(*product(HALF, m, 4096, 14336, constant=True)) for m in (1, 32, 48)),
    convolution(1, 128, 14, 128, "grouped convolution", groups=32),
    ("row stores", (*tensors(torch.int64, (1,)), *tensors(HALF, (1, 8, 1, 64), (1, 8, 1024, 64))), {}),
    extended(*attention(HALF, 8, 1, 1024, 64, in_parts=True)),
    *(for_training(name, *kind) for name in (FORWARD, BACKWARD) for kind in [(SINGLE, 128), (HALF, 128), (HALF, 64)]),
    ("padded rows", tuple(tensors(HALF, (50, 64), (64, 64))), {"in_place": False}),
    ("attention sum", (*tensors(SINGLE, (1, 8, 16, 80)), *tensors(HALF, (1, 8, 1, 64))), {}),
    ("square sums", (*tensors(HALF, (5000,), (3, 7)), *tensors(SINGLE, (1024,))), {}),
]


# Each would need more than 65,535 blocks along its grid's second or third axis.
TOO_MANY_BLOCKS = [
    product(HALF, 1 << 23, 16, 16, **NEEDED),
    convolution(512, 1, 128, 2, **NEEDED),
    convolution(64, 4, 256, 4, "grouped convolution", groups=2),
    convolution(1, 1 << 22, 1, 1 << 22, "depthwise convolution", groups=1 << 22),
    attention(HALF, 1 << 16, 1, 16, 16, **NEEDED),
    attention(HALF, 1 << 16, 1, 16, 16, in_parts=True),
]


def main():
    assert not any(choose(operator, [call], options, 132) for operator, call, options in TOO_MANY_BLOCKS)
    device = torch.cuda.get_device_properties(0)
    for operator, call, options in CALLS:
        function = get_backend("cuda").own_kernel(operator, [call], options, 0)
        assert function, (operator, call)
        ((compiled, *_),) = build(OwnKernel(function, [call]))
        code = re.findall(r"(?m)^\t[@a-z].*;", compiled.asm["ptx"])
        print(operator, compiled.metadata.shared, hashlib.sha256("".join(code).encode()).hexdigest()[:8])
        assert compiled.metadata.target.arch == 10 * device.major + device.minor
        assert compiled.metadata.shared <= device.shared_memory_per_block_optin, (operator, call)


def for_amd():
    """Through the choice that any backend can make, with Triton's backend for an MI300."""
    from triton.backends.compiler import GPUTarget
    from triton.runtime import driver

    driver.active.get_current_target = lambda: GPUTarget("hip", "gfx942", 64)
    plugin = type(
        "Amd", (TorchCuda,), {"load_kernel": CudaBackend.load_kernel, "capture": CudaBackend.capture, "binds": ()}
    )
    form = Format(DeviceOpOverrides(plugin(), "test"), 0)
    for operator, call, options in {operator: (operator, *rest) for operator, *rest in CALLS}.values():
        kernel = OwnKernel(choose(operator, [call], options, 304), [call])
        binary, _ = own_launch(operator, kernel, {id(tensor): Buffer("tensor") for tensor in call}, form)
        print(operator, binary.threads)
        assert b"gfx942" in binary.image and binary.threads == 64 * build(kernel)[0].compiled.metadata.num_warps


if __name__ == "__main__":
    for_amd() if "amd" in sys.argv else main()

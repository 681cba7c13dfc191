"""Our matmuls and convolutions do their epilogues."""

import pytest
import torch
from epilogue_cases import (
    CASES,
    activations,
    epilogues_in,
    every_axis,
    library_functions,
    operands,
    the_product_is_used_again,
)
from helpers import same, sparse, warm
from torch.nn import functional

import devabs

pytestmark = [pytest.mark.cuda, pytest.mark.usefixtures("inference", "unpadded", "ampere_or_later")]


def agrees(fn, make, tails, **options):
    fast = devabs.compile(fn, replay="require", dynamic=False, **options)
    margin = 1e-2 * (fn in (library_functions, activations))
    for _ in range(4):
        inputs = make()
        copies = [tensor.clone() for tensor in inputs]
        torch.testing.assert_close(
            (fast(*inputs), inputs), (fn(*copies), copies), rtol=2 * margin, atol=margin, equal_nan=True
        )
    assert fast.stats().replays and epilogues_in(devabs.explain(fn, *make(), dynamic=False, **options)) == tails
    return fast


@pytest.mark.parametrize("case", CASES)
def test_what_follows_a_matmul(case):
    fn, tails = CASES[case]
    agrees(fn, lambda: operands(37, 80, 128), tails, streams=3)


@pytest.mark.parametrize(
    ("m", "n", "k", "dtype"),
    [
        (1, 202, 1104, torch.bfloat16),
        (33, 72, 528, torch.float16),
        (258, 1008, 208, torch.bfloat16),
        (20, 40, 112, torch.float32),
    ],
)
def test_each_tiling_of_a_matmul(m, n, k, dtype):
    agrees(lambda x, w, like, row: (x @ w.T).relu() * row + like, lambda: operands(m, n, k, dtype)[:4], 1)


@pytest.mark.parametrize(
    ("image", "weight"),
    [
        ((1, 64, 7, 7), (40, 64, 3, 3)),
        ((2, 18, 15, 13), (18, 18, 3, 3)),
        ((1, 16, 60, 61), (72, 16, 3, 3)),
        ((2, 8, 90, 90), (72, 8, 3, 3)),
    ],
)
def test_each_tiling_of_a_convolution(image, weight, tmp_path):
    def make():
        sizes = image, weight, (image[0], weight[0], *image[2:]), (1, weight[0], 1, 1)
        tensors = (sparse(*size, device="cuda", dtype=torch.bfloat16) for size in sizes)
        return [tensor.contiguous(memory_format=torch.channels_last) for tensor in tensors]

    def fn(image, weight, residual, scale):
        return (functional.conv2d(image, weight, padding=1) * scale + residual).relu()

    fast = agrees(fn, make, 1)
    devabs.export(fn, tuple(make()), tmp_path / "convolution")
    same(devabs.load(tmp_path / "convolution")(*(inputs := make())), fast(*inputs))


@pytest.mark.parametrize("case", ["into_a_concatenation", "library_functions", "results_of_other_types"])
def test_an_export_has_the_same_bits(case, tmp_path):
    def make():
        return [torch.randn_like(t) if t.is_floating_point() else t for t in operands(37, 80, 128)]

    fast = warm(devabs.compile(fn := CASES[case][0], dynamic=False), *make())
    devabs.export(fn, tuple(make()), tmp_path / case)
    same(devabs.load(tmp_path / case)(*(inputs := make())), fast(*inputs))


def test_kernels_that_are_built_side_by_side():
    def fn(*inputs):
        first = every_axis(*inputs)
        return the_product_is_used_again(first.sign(), inputs[1][:, :80], *inputs[2:])

    with torch._inductor.config.patch(compile_threads=2):
        agrees(fn, lambda: operands(37, 80, 128), 2)


def test_a_matmul_that_the_backward_needs_is_still_stored():
    w = torch.nn.Parameter(sparse(80, 128, device="cuda", dtype=torch.float16))

    def fn(x):
        return (x @ w.T).square()

    fast = devabs.compile(fn, replay="require")
    with torch.enable_grad():
        for _ in range(4):
            x = sparse(16, 128, device="cuda", dtype=torch.float16).requires_grad_()
            same(*([out := run(x), *torch.autograd.grad(out.sum(), (x, w))] for run in (fast, fn)))
        assert epilogues_in(devabs.explain(fn, x))

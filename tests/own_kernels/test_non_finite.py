"""An infinity or a NaN reaches the results that it reaches in eager, and no others."""

import functools

import pytest
import torch
from helpers import sparse, warm
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import devabs

pytestmark = [pytest.mark.cuda, pytest.mark.usefixtures("inference", "unpadded", "ampere_or_later")]

OPERATORS = [
    (F.linear, (1, 1104), (200, 1104)),
    (F.linear, (7, 112), (48, 112)),
    (F.linear, (49, 49), (30, 49)),
    (F.linear, (40, 1552), (96, 1552)),
    (lambda x, w: F.linear(x, w).relu(), (33, 528), (72, 528)),
    (torch.matmul, (3, 20, 32), (3, 32, 48)),
    (functools.partial(F.conv2d, padding=1), (2, 18, 15, 13), (18, 18, 3, 3)),
    (functools.partial(F.conv2d, stride=2, padding=3), (1, 3, 41, 40), (64, 3, 7, 7)),
    (functools.partial(F.conv2d, padding=1, groups=32), (1, 128, 14, 14), (128, 4, 3, 3)),
    (functools.partial(F.conv2d, padding=(0, 2), groups=6), (2, 18, 15, 13), (30, 3, 1, 5)),
    (functools.partial(F.conv2d, padding=3, groups=40), (2, 40, 30, 31), (40, 1, 7, 7)),
]


def test_matmuls_and_convolutions():
    def fn(pairs):
        return [operator(*pair) for (operator, *_), pair in zip(OPERATORS, pairs)]

    def operand(shape, value=None):
        tensor = sparse(*shape, device="cuda", dtype=torch.bfloat16)
        if value is not None:
            tensor.view(-1)[torch.randint(tensor.numel(), (2,))] = value
        return tensor.contiguous(memory_format=torch.channels_last) if tensor.ndim == 4 else tensor

    fast = devabs.compile(fn, replay="require", dynamic=False)
    for value in (None, torch.inf, -torch.inf, torch.nan):
        pairs = [(operand(x, value), operand(w)) for _, x, w in OPERATORS]
        want = fn([[tensor.cpu().double() for tensor in pair] for pair in pairs])
        torch.testing.assert_close([out.cpu().double() for out in fast(pairs)], want, rtol=0, atol=0, equal_nan=True)
    assert devabs.explain(fn, pairs, dynamic=False).source.count(" own_") >= len(OPERATORS) - 1


@pytest.mark.parametrize(
    ("library", "dtype"),
    [
        ("EFFICIENT_ATTENTION", torch.float32),
        ("EFFICIENT_ATTENTION", torch.float16),
        ("EFFICIENT_ATTENTION", torch.bfloat16),
        ("CUDNN_ATTENTION", torch.float16),
        ("CUDNN_ATTENTION", torch.bfloat16),
    ],
    ids=str,
)
def test_attention(library, dtype):
    """One batch has a row that is masked whole, and another a query that is not finite."""
    sizes = [(1, 16), (1, 512), *[(16, 16), (40, 200)] * (dtype != torch.float32)]

    def fn(cases):
        return [F.scaled_dot_product_attention(*case) for case in cases]

    def make(fill=0.0, query=0.0):
        cases = [[torch.randn(3, 2, length, 64) for length in (m, n, n)] + [torch.zeros(3, 1, m, n)] for m, n in sizes]
        for q, _, _, mask in cases:
            q[1, 0, 0, 0], mask[0, :, 0], mask[2, :, :, 5:] = query, fill, fill
        return [[tensor.to("cuda", dtype) for tensor in case] for case in cases]

    names = dict.fromkeys([library, "FLASH_ATTENTION", "EFFICIENT_ATTENTION", "CUDNN_ATTENTION", "MATH"])
    fn(make())  # torch sets an order of its own on first use.
    with sdpa_kernel([getattr(SDPBackend, name) for name in names], set_priority=True):
        fast = warm(devabs.compile(fn, replay="require", dynamic=False), make())
        for cases in (make(torch.finfo(dtype).min), make(-torch.inf), make(-1e4), make(query=torch.nan)):
            torch.testing.assert_close(fast(cases), fn(cases), rtol=3e-2, atol=3e-2, equal_nan=True)
        assert devabs.explain(fn, cases, dynamic=False).source.count(" own_attention") >= len(sizes)

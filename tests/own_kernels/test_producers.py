"""A product with one row computes that row itself."""

import pytest
import torch
from torch.nn import functional as F

import devabs

pytestmark = [pytest.mark.cuda, pytest.mark.usefixtures("inference", "unpadded", "ampere_or_later")]


def after_a_norm(x, y, scale, first, second, bias):
    total = x + y
    normed = F.rms_norm(total, scale.shape, scale, 1e-6)
    return F.linear(normed, first), F.linear(normed, second), total


def after_a_layer_norm_that_is_used_again(x, y, scale, first, second, bias):
    normed = F.layer_norm(x * y, scale.shape, scale, y[0])
    return F.linear(normed, first, bias), normed


def after_a_gate(x, y, scale, first, second, bias):
    return (F.linear(F.silu(x) * y.flip(1), second),)


def beside_another_reader(x, y, scale, first, second, bias):
    return F.linear(shared := x.exp() * y, first), shared.cumsum(1).flip(1) @ shared.T


@pytest.mark.parametrize(
    ("fn", "k", "dtype", "fused"),
    [
        (after_a_norm, 576, torch.bfloat16, True),
        (after_a_norm, 2048, torch.float16, True),
        (after_a_norm, 3001, torch.float32, True),
        (after_a_layer_norm_that_is_used_again, 768, torch.bfloat16, True),
        (after_a_layer_norm_that_is_used_again, 2560, torch.float16, True),
        (after_a_gate, 4096, torch.bfloat16, True),
        (after_a_gate, 1100, torch.float32, True),
        (after_a_gate, 8000, torch.float16, False),
        (beside_another_reader, 1536, torch.bfloat16, None),
    ],
)
def test_it_errs_no_more_than_twice_eager(fn, k, dtype, fused, through_a_file):
    def make():
        shapes = (1, k), (1, k), (k,), (5003, k), (130, k), (5003,)
        return [torch.randn(shape, device="cuda", dtype=dtype) for shape in shapes]

    fast = devabs.compile(fn, replay="require", dynamic=False)
    for run in [fast] * 4 + [through_a_file(fn, *make())] * 2:
        given = make()
        for ours, eagers, want in zip(run(*given), fn(*given), fn(*(each.double() for each in given)), strict=True):
            assert (ours - want).norm() <= 2 * (eagers - want).norm() + torch.finfo(dtype).eps * want.norm()
    assert fused in (None, " with producer " in str(devabs.explain(fn, *given, dynamic=False)))

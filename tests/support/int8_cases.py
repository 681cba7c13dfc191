"""Ways to write a matmul with a weight in int8, each with how many of its products should read that as it is."""

import torch
from torch.nn import functional as F


def scaled_after(x, weight, scale, bias):
    return F.linear(x, weight.to(x.dtype)) * scale + bias


def scaled_before(x, weight, scale, bias):
    return F.linear(F.rms_norm(x, x.shape[1:]), weight.to(x.dtype) * scale[:, None], bias)


def stored_by_rows(x, weight, scale, bias):
    return x @ (weight.view(x.shape[1], -1).to(x.dtype) * scale)


def packed(x, weight, scale, bias):
    """It has no kernel for the reference's float64."""
    return (
        torch._weight_int8pack_mm(x, weight, scale) + bias if x.itemsize < 8 else scaled_after(x, weight, scale, bias)
    )


def after_attention(x, weight, scale, bias):
    """Inductor would make torch's slow kernel of this, which is how torchao writes it."""
    heads = x.view(1, len(x), -1, 64).transpose(1, 2)
    mixed = F.scaled_dot_product_attention(heads, heads, heads).transpose(1, 2).flatten(2)
    return F.linear(mixed, weight.to(x.dtype)) * scale


def scaled_along_its_depth(x, weight, scale, bias):
    return F.linear(x, weight.to(x.dtype) * scale[: x.shape[1]])


def shifted(x, weight, scale, bias):
    return F.linear(x, (weight.to(x.dtype) - 3) * scale[:, None])


def returned_too(x, weight, scale, bias):
    return torch.cat([F.linear(x, floats := weight.to(x.dtype)).flatten(), floats.flatten()])


def written_first(x, weight, scale, bias):
    floats = weight.to(x.dtype)
    weight.neg_()
    return F.linear(x, floats)


CASES = {scaled_after: 1, scaled_before: 1, stored_by_rows: 1, packed: 1, after_attention: 1}
CASES |= dict.fromkeys([scaled_along_its_depth, shifted, returned_too, written_first], 0)


def operands(m, k, n, dtype, device):
    x, scale, bias = (torch.randn(shape).to(dtype) for shape in ((m, k), (n,), (n,)))
    return [each.to(device) for each in (x, torch.randint(-127, 128, (n, k), dtype=torch.int8), scale / 64, bias)]


def read_as_int8(report):
    return report.source.count("own_int8_matmul")

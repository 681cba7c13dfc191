"""Channels-last convolutions."""

# mypy: ignore-errors
import math
from collections.abc import Sequence
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from devabs.kernels.tiles import NO_EPILOGUE, Tiling, for_dot, take_turn, tile


def _vector(image: Tensor, weight: Tensor, stride: Sequence[int], padding: Sequence[int]) -> int:
    """How many elements each of a convolution's loads can take."""
    channels, width = image.shape[1], image.shape[3]
    width = width if isinstance(width, int) else width.factor(8)
    return math.gcd(8, channels * math.gcd(width, weight.shape[3], stride[1], padding[1]))


def launch(
    tiling: Tiling,
    stride: Sequence[int],
    padding: Sequence[int],
    call: Sequence[Tensor],
    epilogue: Sequence[Any] = NO_EPILOGUE,
) -> None:
    image, weight, out = call
    (_, channels, height, width), (batch, n, out_height, out_width) = image.shape, out.shape
    m, wide, out_wide = batch * out_height * out_width, _vector(image, weight, stride, padding), math.gcd(8, n)
    along = (weight.shape[2] * weight.shape[3], width, weight.shape[3], stride[1], padding[1])
    convolution[-(-n // tiling.columns), -(-m // tiling.rows)](
        *call,
        *(m, n // out_wide, height, out_height, out_width, stride[0], padding[0]),
        *(count * channels // wide for count in along),
        *epilogue,
        VECTOR=wide,
        OUT_VECTOR=out_wide,
        **tiling.options(),
    )


_SIZES = ["m", "n", "height", "out_height", "out_width", "stride", "padding"]


@triton.jit(do_not_specialize=[*_SIZES, "k", "line", "span", "step", "margin"])
def convolution(
    image,
    weight,
    out,
    m,
    n,
    height,
    out_height,
    out_width,
    stride,
    padding,
    k,
    line,
    span,
    step,
    margin,
    more,
    FETCH: tl.constexpr,
    FINISH: tl.constexpr,
    VECTOR: tl.constexpr,
    OUT_VECTOR: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    SPLIT: tl.constexpr,
):
    """A channels-last convolution as a matmul. Each row of the filter covers one ``span`` of a ``line`` of the image.

    ``step`` and ``margin`` are the stride and the padding along a line. All from ``k`` on count vectors, and ``n``
    counts output vectors, which tells Triton how wide its accesses can be.
    """
    k, line, span, n = k * VECTOR, line * VECTOR, span * VECTOR, n * OUT_VECTOR
    rows = tl.program_id(1) * ROWS + tl.arange(0, ROWS)
    columns = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    row, column, across, down, total = tile(rows, columns, DEPTH, SPLIT)
    top = row // out_width % out_height * stride - padding
    first = (row % out_width * step - margin) * VECTOR
    corner = image + (row // (out_width * out_height) * height + top) * line + first
    take_turn(
        weight + tl.minimum(columns, n - 1) * k,
        tl.where(tl.program_id(1) == 0, k, 0),
        1024 // weight.dtype.element_ty.primitive_bitwidth,
    )
    if more is not None:
        fetched = FETCH(rows[:, None], columns[None, :], m, n, more)
    for start in range(0, k, SPLIT * DEPTH):
        inner = start + across
        y, x = inner // span, inner % span
        inside = (row < m) & (inner < k) & (top + y >= 0) & (top + y < height) & (first + x >= 0) & (first + x < line)
        a = tl.load(corner + y * line + x, inside, 0.0)
        b = tl.load(weight + column * k + (start + down), (start + down < k) & (column < n), 0.0)
        total = tl.dot(for_dot(a), for_dot(b), total)
    if SPLIT > 1:
        total = tl.sum(total, 0)
    if more is not None:
        FINISH(total, fetched, rows[:, None], columns[None, :], m, n, out, more)
    else:
        tl.store(out + rows[:, None] * n + columns[None, :], total, (rows[:, None] < m) & (columns[None, :] < n))

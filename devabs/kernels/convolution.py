"""Channels-last convolutions."""

# mypy: ignore-errors
import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from devabs.kernels.rules import (
    FLOATS,
    LONG,
    MB,
    ONE_ROW,
    SPLIT,
    SQUARE,
    THIN,
    Launcher,
    Offer,
    fits_a_grid,
    is_channels_last,
    power_of_two,
    tiles,
    traffic,
)
from devabs.kernels.tiles import NO_EPILOGUE, Tiling, row_times, take_turn, tile

_TALL, _LARGE = Tiling(64, 32, 64, 1, 4, 4), Tiling(128, 128, 64, 1, 8, 3)


def choose(offer: Offer) -> Launcher | None:
    image, weight, _ = call = offer.calls[0]
    if not is_channels_last(offer, *call) or image.dtype not in FLOATS or any(t.dtype != image.dtype for t in call):
        return None
    n, stride, padding = weight.shape[0], offer.options["stride"], offer.options["padding"]
    m, k = int(call[2].numel()) // n, weight.numel() // n
    is_pointwise = k == image.shape[1] and not any(padding)
    if is_pointwise and not offer.is_sized and image.numel() == k >= 64:
        tiling = ONE_ROW._replace(depth=min(power_of_two(k), ONE_ROW.depth), warps=4)
    elif image.dtype == torch.float32:
        tiling = None
    else:
        tiling = _for_half_precision(offer, m, n, k, is_pointwise and tuple(stride) == (1, 1))
    return functools.partial(launch, tiling, stride, padding) if tiling and fits_a_grid(-(-m // tiling.rows)) else None


def _for_half_precision(offer: Offer, m: int, n: int, k: int, is_a_matmul: bool) -> Tiling | None:
    widths, units = [n], offer.units
    if tiles(SPLIT, m, widths) <= units and k >= 384:
        tiling = SPLIT
    elif tiles(THIN, m, widths) <= 1.5 * units:
        tiling = THIN
    else:
        tiling = _TALL if tiles(_TALL, m, widths) <= 1.5 * units else SQUARE
    tiling = tiling._replace(columns=min(tiling.columns, power_of_two(n)), depth=min(tiling.depth, power_of_two(k, 32)))
    if offer.is_needed:
        tiling = _LARGE if n >= _LARGE.columns and tiles(_LARGE, m, widths) >= units else tiling
        return tiling if 2 * m * n * k <= LONG[2] else None
    # cuDNN first pads channels that are no multiple of 8, in further kernels.
    limit = 64 if offer.calls[0][0].shape[1] % 8 or n % 8 else 6 if is_a_matmul else 22
    return tiling if traffic(tiling, m, widths, k) <= limit * MB + offer.saved else None


def _vector(image: Tensor, weight: Tensor, stride: Sequence[int], padding: Sequence[int]) -> int:
    """Return how many elements each of a convolution's loads can take."""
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
    """Compute a channels-last convolution as a matmul.

    Each row of the filter covers one ``span`` of a ``line`` of the image.

    ``step`` and ``margin`` are the stride and the padding along a line. All from ``k`` on count vectors, and ``n``
    counts output vectors, which tells Triton how wide its accesses can be.
    """
    k, line, span, n = k * VECTOR, line * VECTOR, span * VECTOR, n * OUT_VECTOR
    rows = tl.program_id(1) * ROWS + tl.arange(0, ROWS)
    columns = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    filters = weight + tl.minimum(columns, n - 1) * k
    if ROWS > 1:
        row, column, across, down, total = tile(rows, columns, DEPTH, SPLIT)
        top = row // out_width % out_height * stride - padding
        first = (row % out_width * step - margin) * VECTOR
        corner = image + (row // (out_width * out_height) * height + top) * line + first
    take_turn(filters, tl.where(tl.program_id(1) == 0, k, 0), 1024 // weight.dtype.element_ty.primitive_bitwidth)
    if more is not None:
        fetched = FETCH(rows[:, None], columns[None, :], m, n, more)
    if ROWS == 1:  # The image is one pixel, and so is the filter.
        total = row_times(image, filters, columns < n, k, 1, DEPTH)
    else:
        for start in range(0, k, SPLIT * DEPTH):
            inner = start + across
            y, x = inner // span, inner % span
            inside = (
                (row < m) & (inner < k) & (top + y >= 0) & (top + y < height) & (first + x >= 0) & (first + x < line)
            )
            a = tl.load(corner + y * line + x, inside, 0.0)
            b = tl.load(weight + column * k + (start + down), (start + down < k) & (column < n), 0.0)
            total = tl.dot(a, b, total)
        if SPLIT > 1:
            total = tl.sum(total, 0)
    if more is not None:
        FINISH(total, fetched, rows[:, None], columns[None, :], m, n, out, more)
    else:
        tl.store(out + rows[:, None] * n + columns[None, :], total, (rows[:, None] < m) & (columns[None, :] < n))

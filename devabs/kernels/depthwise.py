"""Channels-last convolutions in which each channel has a filter of its own."""

# mypy: ignore-errors
from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from devabs.kernels.tiles import Tiling, wait_for_turn


def launch(tiling: Tiling, stride: Sequence[int], padding: Sequence[int], call: Sequence[Tensor]) -> None:
    image, weight, out = call
    (_, channels, height, width), (batch, _, out_height, out_width) = image.shape, out.shape
    m = batch * out_height * out_width
    depthwise[-(-m // tiling.rows), -(-channels // tiling.columns)](
        *call,
        *(m, channels, height, width, out_height, out_width, *stride, *padding),
        *(weight.stride(0), weight.stride(2), weight.stride(3)),
        TALL=weight.shape[2],
        WIDE=weight.shape[3],
        ROWS=tiling.rows,
        COLUMNS=tiling.columns,
        num_warps=tiling.warps,
    )


_SIZES = ["m", "height", "width", "out_height", "out_width", "down", "across", "above", "beside"]


@triton.jit(do_not_specialize=[*_SIZES, "filter_step", "y_step", "x_step"])
def depthwise(
    image,
    weight,
    out,
    m,
    n,
    height,
    width,
    out_height,
    out_width,
    down,
    across,
    above,
    beside,
    filter_step,
    y_step,
    x_step,
    TALL: tl.constexpr,
    WIDE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """Some pixels of some channels. ``down`` and ``across`` are the stride, ``above`` and ``beside`` the padding."""
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS))[:, None]
    column = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    top, left = row // out_width % out_height * down - above, row % out_width * across - beside
    corner = image + ((row // (out_width * out_height) * height + top) * width + left) * n + column
    total, wanted = tl.zeros((ROWS, COLUMNS), tl.float32), (row < m) & (column < n)
    wait_for_turn()
    for y in range(TALL):
        for x in tl.static_range(WIDE):
            inside = wanted & (top + y >= 0) & (top + y < height) & (left + x >= 0) & (left + x < width)
            tap = tl.load(weight + column * filter_step + y * y_step + x * x_step, column < n, 0.0)
            total += tl.load(corner + (y * width + x) * n, inside, 0.0).to(tl.float32) * tap.to(tl.float32)
    tl.store(out + row * n + column, total, wanted)

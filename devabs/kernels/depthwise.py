"""Channels-last convolutions in which each channel has a filter of its own."""

# mypy: ignore-errors
import functools
import math
from collections.abc import Sequence
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from devabs.kernels.rules import FLOATS, LONG, Launcher, Offer, fits_a_grid, is_channels_last
from devabs.kernels.tiles import NO_EPILOGUE, Tiling, prefetch, wait_for_turn

_SMALL, _LARGE, _LARGEST = Tiling(16, 32, 2, 7, 4, 1), Tiling(32, 32, 4, 7, 4, 1), Tiling(64, 32, 4, 3, 4, 1)
_MOST_OPERATIONS = 8e7


def choose(offer: Offer) -> Launcher | None:
    image, weight, out = call = offer.calls[0]
    if (
        not is_channels_last(offer, image, out)
        or image.dtype not in FLOATS
        or any(t.dtype != image.dtype for t in call)
    ):
        return None
    count, taps = int(out.numel()), weight.shape[2] * weight.shape[3]
    if not fits_a_grid(-(-out.shape[1] // _SMALL.columns)):
        return None
    if weight.shape[3] > 15 or 2 * count * taps > (LONG[4] if offer.is_sized else _MOST_OPERATIONS):
        return None
    tiling = _SMALL if count <= 800 * offer.units else _LARGE if count <= 1600 * offer.units else _LARGEST
    if out.shape[1] <= 16:
        tiling = tiling._replace(rows=2 * tiling.rows, columns=16)
    tiling = tiling._replace(split=tiling.split if taps <= 49 else 1)
    return functools.partial(launch, tiling, offer.options["stride"], offer.options["padding"])


def launch(
    tiling: Tiling,
    stride: Sequence[int],
    padding: Sequence[int],
    call: Sequence[Tensor],
    epilogue: Sequence[Any] = NO_EPILOGUE,
) -> None:
    """A thread takes ``tiling.depth`` channels at most, and ``tiling.split`` rows of the filter are unrolled."""
    image, weight, out = call
    (_, channels, height, width), (batch, _, out_height, out_width) = image.shape, out.shape
    m, wide, tall = batch * out_height * out_width, math.gcd(tiling.depth, channels), weight.shape[2]
    depthwise[-(-m // tiling.rows), -(-channels // tiling.columns)](
        *call,
        *(m, channels // wide, height, width, out_height, out_width, *stride, *padding),
        *epilogue,
        STEPS=(weight.stride(0), weight.stride(2), weight.stride(3)),
        TALL=tall,
        WIDE=weight.shape[3],
        VECTOR=wide,
        **tiling._replace(split=tall if tall <= tiling.split else 1).options(),
    )


@triton.jit(
    do_not_specialize=["m", "n", "height", "width", "out_height", "out_width", "down", "across", "above", "beside"]
)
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
    more,
    FETCH: tl.constexpr,
    FINISH: tl.constexpr,
    STEPS: tl.constexpr,
    TALL: tl.constexpr,
    WIDE: tl.constexpr,
    VECTOR: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    SPLIT: tl.constexpr,
):
    """Compute some pixels of some channels.

    ``down`` and ``across`` are the stride, ``above`` and ``beside`` the padding.
    """
    n *= VECTOR
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS))[:, None]
    column = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    top, left = row // out_width % out_height * down - above, row % out_width * across - beside
    corner = image + ((row // (out_width * out_height) * height + top) * width + left) * n + column
    total, wanted = tl.zeros((ROWS, COLUMNS), tl.float32), (row < m) & (column < n)
    taps = weight + tl.minimum(column, n - 1) * STEPS[0]
    prefetch(taps)
    wait_for_turn()
    if more is not None:
        fetched = FETCH(row, column, m, n, more)
    for start in range(0, TALL, SPLIT):
        for step in tl.static_range(SPLIT):
            y = start + step
            for x in tl.static_range(WIDE):
                inside = wanted & (top + y >= 0) & (top + y < height) & (left + x >= 0) & (left + x < width)
                tap = tl.load(taps + y * STEPS[1] + x * STEPS[2]).to(tl.float32)
                total += tl.load(corner + (y * width + x) * n, inside, 0.0).to(tl.float32) * tap
    if more is not None:
        FINISH(total, fetched, row, column, m, n, out, more)
    else:
        tl.store(out + row * n + column, total, wanted)

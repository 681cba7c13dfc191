"""Channels-last convolutions in groups. Narrow groups share a tile, whose weights are then zero off its diagonal."""

# mypy: ignore-errors
import functools
import math
from collections.abc import Sequence
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from devabs.kernels.rules import HALF, LONG, Launcher, Offer, fits_a_grid, is_channels_last, power_of_two
from devabs.kernels.tiles import NO_EPILOGUE, Tiling, take_turn

_MOST_OPERATIONS, _ROWS = 4e8, 64


def choose(offer: Offer) -> Launcher | None:
    image, weight, out = call = offer.calls[0]
    if not is_channels_last(offer, *call) or image.dtype not in HALF or any(t.dtype != image.dtype for t in call):
        return None
    depth, columns = map(power_of_two, (weight.shape[1], weight.shape[0] * weight.shape[1] // image.shape[1]))
    operations = 2 * int(out.numel()) * weight.numel() // weight.shape[0]
    if max(depth, columns) > 64 or operations > (LONG[4] if offer.is_sized else _MOST_OPERATIONS):
        return None
    if not fits_a_grid(-(-int(out.numel()) // (weight.shape[0] * _ROWS))):
        return None
    return functools.partial(
        launch, Tiling(_ROWS, columns, depth, 1, 4, 4), offer.options["stride"], offer.options["padding"]
    )


def launch(
    tiling: Tiling,
    stride: Sequence[int],
    padding: Sequence[int],
    call: Sequence[Tensor],
    epilogue: Sequence[Any] = NO_EPILOGUE,
) -> None:
    """The tile must hold one group's inputs and outputs at least."""
    image, weight, out = call
    (_, channels, height, width), (batch, n, out_height, out_width) = image.shape, out.shape
    groups, m = channels // weight.shape[1], batch * out_height * out_width
    taken, made = channels // groups, n // groups
    bundle = math.gcd(groups, min(tiling.depth // taken, tiling.columns // made))
    grouped[groups // bundle, -(-m // tiling.rows)](
        *call,
        *(m, groups // bundle, height, width, out_height, out_width, *stride, *padding),
        *epilogue,
        TALL=weight.shape[2],
        WIDE=weight.shape[3],
        TAKEN=taken,
        MADE=made,
        BUNDLE=bundle,
        **tiling.options(),
    )


@triton.jit
def _sums(window, is_read, weights, is_paired, TALL: tl.constexpr, WIDE: tl.constexpr, TAKEN: tl.constexpr):
    """Add up the taps of a filter, over the input channels that ``is_read`` chooses."""
    corner, top, left, is_wanted, height, width, channels = window
    total = tl.zeros((corner.shape[0], weights.shape[1]), tl.float32)
    for tap in range(TALL * WIDE):
        y, x = tap // WIDE, tap % WIDE
        inside = is_wanted & (top + y >= 0) & (top + y < height) & (left + x >= 0) & (left + x < width)
        a = tl.load(corner + (y * width + x) * channels, inside & is_read, 0.0)
        total = tl.dot(a, tl.load(weights + tap * TAKEN, is_paired, 0.0), total)
    return total


_SIZES = ["m", "bundles", "height", "width", "out_height", "out_width", "down", "across", "above", "beside"]


@triton.jit(do_not_specialize=_SIZES)
def grouped(
    image,
    weight,
    out,
    m,
    bundles,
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
    TALL: tl.constexpr,
    WIDE: tl.constexpr,
    TAKEN: tl.constexpr,
    MADE: tl.constexpr,
    BUNDLE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    SPLIT: tl.constexpr,
):
    """Compute some pixels of a ``BUNDLE`` of groups, each of which turns ``TAKEN`` channels into ``MADE``."""
    channels, n = bundles * (BUNDLE * TAKEN), bundles * (BUNDLE * MADE)
    row, inner, outer = (
        (tl.program_id(1) * ROWS + tl.arange(0, ROWS))[:, None],
        tl.arange(0, DEPTH),
        tl.arange(0, COLUMNS),
    )
    columns = tl.program_id(0) * (BUNDLE * MADE) + outer
    top, left = row // out_width % out_height * down - above, row % out_width * across - beside
    corner = image + ((row // (out_width * out_height) * height + top) * width + left) * channels
    corner += tl.program_id(0) * (BUNDLE * TAKEN) + inner[None, :]
    filters = weight + columns * (TALL * WIDE * TAKEN)
    is_paired = (inner[:, None] // TAKEN == outer[None, :] // MADE) & (outer[None, :] < BUNDLE * MADE)
    take_turn(weight + tl.minimum(columns, n - 1) * (TALL * WIDE * TAKEN), TALL * WIDE * TAKEN, 64)
    column = columns[None, :] if COLUMNS == BUNDLE * MADE else tl.where(outer < BUNDLE * MADE, columns, n)[None, :]
    if more is not None:
        fetched = FETCH(row, column, m, n, more)
    window = corner, top, left, row < m, height, width, channels
    weights = filters[None, :] + inner[:, None] % TAKEN
    total = _sums(window, inner[None, :] < BUNDLE * TAKEN, weights, is_paired, TALL, WIDE, TAKEN)
    # An infinite input times the zeros off the diagonal is NaN in the other groups too. Then each is done alone.
    if BUNDLE > 1:
        if tl.max((total != total).to(tl.int32)) > 0:
            for member in range(BUNDLE):
                alone = _sums(window, inner[None, :] // TAKEN == member, weights, is_paired, TALL, WIDE, TAKEN)
                total = tl.where(outer[None, :] // MADE == member, alone, total)
    if more is not None:
        FINISH(total, fetched, row, column, m, n, out, more)
    else:
        tl.store(out + row * n + column, total, (row < m) & (column < n))

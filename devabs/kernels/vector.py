"""Products of matrices with one vector, which each block computes for itself: a norm's result, say, or a gate's."""

# mypy: ignore-errors
from collections.abc import Sequence
from typing import Any

import triton
import triton.language as tl

from devabs.kernels.tiles import Tiling, pick, prefetch, wait_for_turn

MOST = 4  # in one launch
AHEAD = 16 << 20  # bytes of weights that all blocks ask for while the kernel before still runs


def launch(tiling: Tiling, blocks: int, produce: Any, *groups: Sequence[Any]) -> None:
    """Each call is ``left, right, out`` or ``bias, left, right, out``. About so many ``blocks`` share them."""
    *calls, more = groups
    *biases, _, rights, outs = zip(*calls, *[calls[0]] * (len(calls) > 1) * (MOST - len(calls)))
    widths, k = tuple(out.shape[-1] for out in outs), rights[0].shape[-2]
    share = -(-sum(widths[: len(calls)]) // (blocks * tiling.columns)) * tiling.columns
    vectors[-(-max(widths) // share), len(calls)](
        *(rights, biases[0] if biases else None, outs, widths),
        *(k, rights[0].stride(-1), share, min(share, AHEAD // (blocks * k * rights[0].element_size()))),
        more,
        PRODUCE=produce,
        **tiling.options(),
    )


@triton.jit(do_not_specialize=["share", "ahead"])
def vectors(
    rights,
    biases,
    outs,
    widths,
    k,
    step,
    share,
    ahead,
    more,
    PRODUCE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    SPLIT: tl.constexpr,
):
    """A block's ``share`` of one member's columns, whose weights lie ``step`` apart. ``DEPTH`` covers all of ``k``."""
    member, first = tl.program_id(1), tl.program_id(0) * share
    last = tl.minimum(first + share, pick(widths, member))
    if first >= last:
        return
    right, inner, tile = pick(rights, member), tl.arange(0, DEPTH), tl.arange(0, COLUMNS)
    line: tl.constexpr = 1024 // right.dtype.element_ty.primitive_bitwidth
    lines = tl.minimum(tl.arange(0, DEPTH // line) * line, k - 1)[None, :]
    for start in range(first, tl.minimum(first + ahead, last), COLUMNS):
        prefetch(right + tl.minimum(start + tile, last - 1)[:, None] * step + lines)
    wait_for_turn()
    places, wanted = right + tile[:, None] * step + inner[None, :], inner[None, :] < k
    weights = tl.load(
        places + first * step, wanted & (first + tile[:, None] < last), 0.0, eviction_policy="evict_first"
    )
    vector = PRODUCE(inner, (first == 0) & (member == 0), more)
    vector = tl.where(wanted, vector.to(tl.float32)[None, :], 0.0)
    for start in range(first, last, COLUMNS):
        columns, after = start + tile, start + COLUMNS
        following = tl.load(
            places + after * step, wanted & (after + tile[:, None] < last), 0.0, eviction_policy="evict_first"
        )
        total = tl.sum(weights.to(tl.float32) * vector, 1)
        if biases is not None:
            total += tl.load(pick(biases, member) + columns, columns < last).to(tl.float32)
        tl.store(pick(outs, member) + columns, total, columns < last)
        weights = following

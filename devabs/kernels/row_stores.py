"""Stores the new keys and values of many caches."""

# mypy: ignore-errors
from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from devabs.kernels.rules import Launcher, Offer, fits_a_grid
from devabs.kernels.tiles import FP_FUSION, pick, steps, wait_for_turn

MOST = 64  # One launch takes at most so many.


def choose(offer: Offer) -> Launcher | None:
    _, row, cache = offer.calls[0]
    layouts = {(steps(row), cache.shape, steps(cache), cache.dtype) for _, row, cache in offer.calls}
    fits = row.stride(3) == cache.stride(3) == 1 and row[0].numel() <= 1 << 14 and fits_a_grid(len(cache))
    return launch if fits and len(layouts) == 1 and len(offer.calls) <= MOST else None


def launch(*calls: Sequence[Tensor]) -> None:
    """Each call is ``index, row, cache``. Their layouts are alike."""
    padded = next(size for size in (8, MOST) if size >= len(calls))  # Each length is a build of its own.
    indices, rows, caches = zip(*calls, *[calls[0]] * (padded - len(calls)))
    batch, heads, n, width = caches[0].shape
    row_stores[len(calls), batch](
        *(indices, rows, caches, steps(rows[0])[:2], steps(caches[0])[:3], heads, n, width),
        HEADS=triton.next_power_of_2(heads),
        DEPTH=triton.next_power_of_2(width),
        **FP_FUSION,
    )


@triton.jit(do_not_specialize=["heads", "n"])
def row_stores(
    indices, rows, caches, row_steps, cache_steps, heads, n, width, HEADS: tl.constexpr, DEPTH: tl.constexpr
):
    member, batch = tl.program_id(0), tl.program_id(1)
    head, inner = tl.arange(0, HEADS)[:, None], tl.arange(0, DEPTH)[None, :]
    wait_for_turn()
    place, inside = position(pick(indices, member), n), (head < heads) & (inner < width)
    row = tl.load(pick(rows, member) + batch * row_steps[0] + head * row_steps[1] + inner, inside)
    cache = pick(caches, member) + batch * cache_steps[0] + head * cache_steps[1] + place * cache_steps[2]
    tl.store(cache + inner, row, inside & (place >= 0))


@triton.jit
def position(index, n):
    """Count it from the end if it is negative. One that is out of range, which is reported elsewhere, gives -1."""
    place = tl.load(index)
    place = tl.where(place < 0, place + n, place)
    return tl.where((place >= 0) & (place < n), place, -1).to(tl.int32)

"""Lays a matrix out densely, with rows of zeros after it."""

# mypy: ignore-errors
import functools
from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from devabs.kernels.rules import Launcher, Offer
from devabs.kernels.tiles import FP_FUSION, wait_for_turn


def choose(offer: Offer) -> Launcher | None:
    in_place = offer.options["in_place"]
    return functools.partial(launch, offer.units * (1 if in_place else 4), in_place) if len(offer.calls) == 1 else None


def launch(blocks: int, in_place: bool, call: Sequence[Tensor]) -> None:
    source, target = call
    padded_rows[(blocks,)](
        None if in_place else source,
        *(target, source.shape[0], *target.shape, *source.stride()),
        IS_DENSE=source.is_contiguous(),
        **FP_FUSION,
    )


@triton.jit(do_not_specialize=["live", "rows"])
def padded_rows(source, target, live, rows, columns, down, across, IS_DENSE: tl.constexpr):
    first = live * columns if source is None else 0
    wait_for_turn()
    for start in range(tl.program_id(0) * 2048, rows * columns - first, tl.num_programs(0) * 2048):
        index = first + start + tl.arange(0, 2048)
        if source is None:
            values = tl.zeros((2048,), target.dtype.element_ty)
        else:
            place = index if IS_DENSE else index // columns * down + index % columns * across
            values = tl.load(source + place, index < live * columns, 0)
        tl.store(target + index, values, index < rows * columns)

"""The sum of the squares of several tensors, in parts."""

# mypy: ignore-errors
import itertools
from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from devabs.kernels.tiles import FP_FUSION, wait_for_turn

_CHUNK, _TOGETHER = 4096, 32


def launch(call: Sequence[Tensor]) -> None:
    """The tensors are dense, and their order of elements plays no part."""
    *tensors, out = call
    padded = [*tensors, *[tensors[0]] * (-len(tensors) % _TOGETHER)]  # Each length is a build of its own.
    starts = [0, *itertools.accumulate(-(-tensor.numel() // _CHUNK) for tensor in padded)]
    rests = [(tensor.numel() - 1) % _CHUNK + 1 for tensor in padded]
    # Times 16, since so is each pattern of such multiples in a tuple.
    scaled = (tuple(16 * number for number in each) for each in (starts, rests))
    square_sums[(len(out),)](tuple(padded), *scaled, starts[len(tensors)], out, CHUNK=_CHUNK, **FP_FUSION)


@triton.jit(do_not_specialize=["chunks"])
def square_sums(tensors, starts, rests, chunks, out, CHUNK: tl.constexpr):
    """The blocks take the chunks of all tensors in turn. ``rests`` are the lengths of their last chunks."""
    lanes, total = tl.arange(0, CHUNK), tl.zeros((CHUNK,), tl.float32)
    wait_for_turn()
    for chunk in range(tl.program_id(0), chunks, tl.num_programs(0)):
        tensor, start, end, rest = tensors[0], starts[0], starts[1], rests[0]
        for member in tl.static_range(1, len(tensors)):
            if starts[member] <= 16 * chunk:
                tensor, start, end, rest = tensors[member], starts[member], starts[member + 1], rests[member]
        places = tensor + (chunk - start // 16) * CHUNK + lanes
        if 16 * (chunk + 1) < end or rest == 16 * CHUNK:
            values = tl.load(places).to(tl.float32)
        else:
            values = tl.load(places, 16 * lanes < rest, 0.0).to(tl.float32)
        total += values * values
    tl.store(out + tl.program_id(0), tl.sum(total))

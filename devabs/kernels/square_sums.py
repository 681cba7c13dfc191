"""The sum of the squares of several tensors, in parts."""

# mypy: ignore-errors
from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from devabs.kernels.tiles import pick

_CHUNK, _TOGETHER = 4096, 32


def launch(call: Sequence[Tensor]) -> None:
    """The tensors are dense, and their order of elements plays no part."""
    *tensors, out = call
    padded = [*tensors, *[tensors[0]] * (-len(tensors) % _TOGETHER)]  # each length is a build of its own
    # So is each pattern of multiples of 16 in a tuple.
    chunks, rests = (tuple(16 * count for count in each) for each in zip(*(divmod(t.numel(), _CHUNK) for t in padded)))
    square_sums[(len(out),)](tuple(padded), chunks, rests, len(tensors), out, CHUNK=_CHUNK)


@triton.jit(do_not_specialize=["count"])
def square_sums(tensors, chunks, rests, count, out, CHUNK: tl.constexpr):
    """The blocks take the chunks of all tensors in turn."""
    blocks, lanes = tl.num_programs(0), tl.arange(0, CHUNK)
    total, turn = tl.zeros((CHUNK,), tl.float32), tl.program_id(0)
    tl.extra.cuda.gdc_wait()
    tl.extra.cuda.gdc_launch_dependents()
    for member in range(count):
        whole = pick(chunks, member) // 16
        if turn <= whole:
            tensor = pick(tensors, member)
            while turn < whole:
                values = tl.load(tensor + turn * CHUNK + lanes).to(tl.float32)
                total += values * values
                turn += blocks
            if turn == whole:
                values = tl.load(tensor + whole * CHUNK + lanes, lanes < pick(rests, member) // 16, 0.0).to(tl.float32)
                total += values * values
                turn += blocks
        turn -= whole + 1
    tl.store(out + tl.program_id(0), tl.sum(total))

"""Times a chain of dependent matrix-vector products as one persistent kernel, beside a launch for each.

It is a decoder's step without attention. Both ways load a stage's first weights while the stage before still runs.
"""

import statistics

import torch
import triton
import triton.language as tl

from devabs.kernels.tiles import wait_for_turn

STAGES = 48


@triton.jit
def _weights(weights, stage, WIDTH: tl.constexpr, COLUMNS: tl.constexpr):
    columns = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    return tl.load(weights + (stage * WIDTH + columns[:, None]) * WIDTH + tl.arange(0, WIDTH)[None, :])


@triton.jit
def _multiply(tile, vectors, stage, WIDTH: tl.constexpr, COLUMNS: tl.constexpr):
    vector = tl.load(vectors + stage * WIDTH + tl.arange(0, WIDTH), cache_modifier=".cg")
    total = tl.sum(tile.to(tl.float32) * vector.to(tl.float32)[None, :], 1)
    tl.store(vectors + (stage + 1) * WIDTH + tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS), total)


@triton.jit(do_not_specialize=["stage"])
def one_stage(weights, vectors, stage, WIDTH: tl.constexpr, COLUMNS: tl.constexpr):
    tile = _weights(weights, stage, WIDTH, COLUMNS)
    wait_for_turn()
    _multiply(tile, vectors, stage, WIDTH, COLUMNS)


@triton.jit
def all_stages(weights, vectors, finished, count, WIDTH: tl.constexpr, COLUMNS: tl.constexpr):
    """All blocks must be resident. ``finished`` counts those that have ended a stage."""
    for stage in range(count):
        tile = _weights(weights, stage, WIDTH, COLUMNS)
        while tl.atomic_add(finished, 0, sem="acquire") < stage * tl.num_programs(0):
            pass
        _multiply(tile, vectors, stage, WIDTH, COLUMNS)
        tl.debug_barrier()
        tl.atomic_add(finished, 1, sem="release")


def microseconds(work):
    work()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        work()
    times = []
    for _ in range(21):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch.cuda._sleep(200_000)
        start.record(), graph.replay(), end.record(), end.synchronize()
        times.append(start.elapsed_time(end) * 1e3 / STAGES)
    return statistics.median(times)


def compare(width):
    blocks = 1 << torch.cuda.get_device_properties().multi_processor_count.bit_length() - 1
    weights = torch.randn(STAGES, width, width, device="cuda", dtype=torch.bfloat16) / width**0.5
    apart, together = torch.randn(1, STAGES + 1, width).to(weights).repeat(2, 1, 1)
    finished = torch.zeros(1, dtype=torch.int32, device="cuda")
    options = {"WIDTH": width, "COLUMNS": width // blocks, "num_warps": 8}
    launches = microseconds(
        lambda: [one_stage[(blocks,)](weights, apart, stage, launch_pdl=True, **options) for stage in range(STAGES)]
    )
    persistent = microseconds(lambda: all_stages[(blocks,)](weights, together, finished.zero_(), STAGES, **options))
    assert torch.equal(apart, together)
    print(f"width {width}: {launches:.2f} µs for a launch, {persistent:.2f} for a stage of the persistent kernel")


if __name__ == "__main__":
    for width in (512, 1024, 2048):
        compare(width)

"""Keeps the memory of a forward, a backward or a step near what it takes without replay.

Without replay, a backward frees each saved tensor as it goes, and its scratch memory serves the optimizer next.
"""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, cast

import torch

from devabs.compat.tensors import device_tensors
from devabs.execution.executable import Executable
from devabs.execution.replay.leases import is_leased
from devabs.execution.status import Status
from devabs.execution.work import Direct, Run
from devabs.ir.operands import Operand
from devabs.ir.program import Partition, Program
from devabs.ir.sizes import plus, shapes_of, symbols_in, times
from devabs.ir.statements import Assign
from devabs.overrides import DeviceOpOverrides
from devabs.passes.split import fresh_results
from devabs.pipeline.formulas import function, symbols_of
from devabs.report.fallbacks import EXPECTED

DEVICE_BOUND = "its kernels are so large that the device is the bound, and a captured graph would only hold more memory"
_UNSAVED = "its forward's large results are not in a graph's memory, and a captured backward would hold copies of them"
# A graph is not captured if it makes so many elements in all, and so many for each launch. That takes an H100 about as
# long as the launch takes the host.
_LARGE, _LARGE_LAUNCH = 1 << 29, 1 << 22
_MOST_COPIED = 256 << 20  # This counts bytes.
_WORTH_FOLLOWING = 1 << 18  # A gradient with fewer elements is copied out, with the other small ones in one launch.


def _may_decline(graph: Executable, status: Status) -> bool:
    return graph.trains and status.options.replay != "require"


def _size_test(graph: Executable, program: Program) -> Callable[[Sequence[Any]], bool]:
    """Return what says, from a partition's arguments, whether the whole graph's kernels outlast their launches."""
    whole, known = graph.program, set(symbols_of(program))
    made = (shape for name, shape in shapes_of(whole).items() if name not in whole.inputs)
    extents = Counter[Operand](shape.extent for shape in made if symbols_in(shape) <= known and 0 not in shape.sizes)
    total = plus(*(times(extent, count) for extent, count in extents.items()))
    most, first = (
        max(_LARGE, _LARGE_LAUNCH * len(whole.launches)),
        [s for s in program.prologue if isinstance(s, Assign)],
    )
    if isinstance(total, int):
        return lambda args: total > most
    elements = function(program.inputs, [total], graph.namespace, first)
    return lambda args: elements(args)[0] > most


def is_too_large(graph: Executable, status: Status) -> bool:
    """This is for a graph of fixed sizes."""
    return _may_decline(graph, status) and _size_test(graph, graph.program)(())


def where_it_pays(replayed: Run, direct: Direct, graph: Executable, part: Partition, status: Status) -> Run:
    """Return what leaves out the replay where a call's sizes are too large for it, or it would copy what was saved."""
    if not (_may_decline(graph, status) and (graph.is_backward or part.program.scalars)):
        return replayed
    is_large, left_out = _size_test(graph, part.program), graph.static | part.program.scalars
    saved = [p for p, name in enumerate(part.program.inputs) if graph.is_backward and name not in left_out]

    is_warm = False

    def would_copy(args: list[Any]) -> bool:
        if any(map(is_leased, map(args.__getitem__, saved))):
            return False
        return sum(tensor.nbytes for tensor in device_tensors([args[position] for position in saved])) > _MOST_COPIED

    def run(args: list[Any]) -> Sequence[Any]:
        nonlocal is_warm
        if not ((is_bound := is_large(args)) or (is_warm and would_copy(args))):
            is_warm = True  # A first forward is not replayed, and so has lent nothing.
            return replayed(args)
        status.note("no replay", DEVICE_BOUND if is_bound else _UNSAVED, EXPECTED)
        return direct.run(args)

    return run


def with_fresh_gradients(
    graph: Executable, status: Status, ops: DeviceOpOverrides
) -> tuple[Executable, Callable[[], Sequence[torch.Tensor]]] | None:
    """Return a backward that takes its large gradients' memory as inputs, and what allocates that.

    Its graph then writes them where the caller gets them, and holds no second set.
    """
    program = graph.program
    fresh = {
        name: each
        for name, each in fresh_results(program).items()
        if math.prod(cast(Sequence[int], each.sizes)) >= _WORTH_FOLLOWING
    }
    is_one_graph = all(launch.is_capturable and not launch.on_host for launch in program.launches)
    if not (fresh and is_one_graph and status.options.replay and "relocation" in ops.capabilities):
        return None
    if not program.scalars and is_too_large(graph, status):
        return None
    allocations = {name: each for name, each in program.allocations.items() if name not in fresh}
    program = replace(program, inputs=(*program.inputs, *fresh), allocations=allocations)
    allocate = function([], list(fresh.values()), graph.namespace)
    changed = replace(graph, program=program, static=graph.static.union(fresh), fresh=len(fresh), _planned={})
    return changed, lambda: allocate(())


def allocating(run: Run, allocate: Callable[[], Sequence[torch.Tensor]]) -> Run:
    def with_memory(args: list[Any]) -> Sequence[Any]:
        args += allocate()
        results = run(args)
        args.clear()  # Autograd keeps a gradient only if nothing else refers to it.
        return results

    return with_memory

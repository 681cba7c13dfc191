"""Which launches must wait for which."""

from collections import defaultdict

from devabs.ir.program import Program
from devabs.ir.region import Region


def dependences(program: Program) -> list[set[int]]:
    """For each launch, return earlier launches whose completion covers every launch that it conflicts with."""
    written = {region.buffer for launch in program.launches for region in launch.writes}
    live: dict[str, list[tuple[int, Region, bool]]] = defaultdict(list)
    definer: dict[str, int] = {}
    barrier: int | None = None
    result = []
    for index, launch in enumerate(program.launches):
        needs = {definer[name] for name in launch.uses if name in definer}
        if launch.barrier:
            needs.update(range(barrier or 0, index))
            barrier = index
            live.clear()
        elif barrier is not None:
            needs.add(barrier)
        accesses = [(region, False) for region in launch.reads if region.buffer in written]
        accesses += [(region, True) for region in launch.writes]
        for region, writes in accesses:
            earlier = live[region.buffer]
            needs.update(other for other, part, wrote in earlier if (writes or wrote) and region.overlaps(part))
        for region, writes in accesses:
            if writes and region.whole:  # Whoever conflicts with the earlier accesses conflicts with this one.
                live[region.buffer].clear()
            live[region.buffer].append((index, region, writes))
        definer.update(dict.fromkeys(launch.defines, index))
        result.append(needs)
    return result


def has_branches(program: Program) -> bool:
    """Say whether any two launches could run side by side."""
    return any(index and index - 1 not in needs for index, needs in enumerate(dependences(program)))

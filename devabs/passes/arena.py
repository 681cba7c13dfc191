"""Places buffers in one block of memory, as a stream-ordered allocator would."""

from collections import defaultdict
from collections.abc import Mapping

from devabs.ir.plan import Allocate, Free, Plan

ALIGNMENT = 512  # torch's allocator aligns to so many bytes.


def aligned(size: int) -> int:
    return max(-(-size // ALIGNMENT), 1) * ALIGNMENT


def offsets(plan: Plan, sizes: Mapping[str, int]) -> tuple[dict[str, int], int]:
    """Return where each of these buffers starts, unless it takes another's memory, and the block's bytes."""
    found, end = dict[str, int](), 0
    held: dict[str, range] = {}
    free: dict[int, list[range]] = defaultdict(list)  # These go by the stream whose later work may have it.
    for step in plan.steps:
        match step:
            case Allocate(name, _, str(donor)) if donor in held:
                held[name] = held.pop(donor)
            case Allocate(name, stream, None) if name in sizes:
                size = aligned(sizes[name])
                fitting = (gap for gap in free[stream] if len(gap) >= size or gap.stop == end)
                if gap := min(fitting, key=lambda gap: (len(gap) < size, len(gap)), default=None):
                    free[stream].remove(gap)
                    free[stream] += filter(None, [gap[size:]])
                found[name] = start = gap.start if gap else end
                held[name], end = range(start, start + size), max(end, start + size)
            case Free(name, stream) if name in held:
                gap = held.pop(name)
                touching = [other for other in free[stream] if gap.start == other.stop or gap.stop == other.start]
                joined = range(
                    min(each.start for each in (gap, *touching)), max(each.stop for each in (gap, *touching))
                )
                free[stream] = [*(other for other in free[stream] if other not in touching), joined]
    return found, end

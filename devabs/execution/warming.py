"""Warms a service up for ranges of sizes."""

import itertools
import math
from collections.abc import Callable

from devabs.errors import UsageError
from devabs.execution.finding import freeze, stats, thaw
from devabs.report import progress

_MOST_CALLS, _MOST_ROUNDS = 4096, 6


def warm_up(compiled: object, request: Callable[..., object], /, **ranges: tuple[int, int]) -> None:
    """Compile and capture all that requests in these ranges need, and then ``freeze``.

    ``request`` makes one request, and takes a size for each keyword. A range is its least and its greatest size.
    """
    for name, span in ranges.items():
        is_a_pair = isinstance(span, tuple | list) and list(map(type, span)) == [int, int]
        if not is_a_pair or not 0 < span[0] <= span[1]:
            raise UsageError(f"{name}={span!r} is no range. Pass its least and its greatest size, such as (1, 512).")
    if not callable(request):
        raise UsageError(f"request is a function that makes one request, not a {type(request).__name__}.")
    ladders = [_ladder(*span) for span in ranges.values()]
    if (count := math.prod(map(len, ladders))) > _MOST_CALLS:
        raise UsageError(f"These ranges need {count:,} requests, and the limit is {_MOST_CALLS:,}. Name fewer sizes.")
    # The largest comes first, so that memory grows once. All sizes differ in the next, so that they vary together.
    leading = [tuple(ladder[min(step, len(ladder) - 1)] for ladder in ladders) for step in (0, 1)]
    requests = list(dict.fromkeys([*leading, *itertools.product(*ladders)]))
    with thaw(compiled):
        for round_ in range(_MOST_ROUNDS):
            before = _work_of(compiled)
            for sizes in requests:
                request(**dict(zip(ranges, sizes)))
            if round_ and _work_of(compiled) == before:
                break
    freeze(compiled)
    progress.collect_garbage()


def _ladder(least: int, greatest: int) -> list[int]:
    """Return the sizes, largest first, on whose sides Dynamo's guards and the choice of kernels tend to differ."""
    powers = (2**exponent for exponent in range(greatest.bit_length()))
    middle = math.isqrt(least * greatest) | 1
    found = {least, least + 1, middle, greatest - 1, greatest, *powers}
    return sorted((size for size in found if least <= size <= greatest), reverse=True)


def _work_of(compiled: object) -> tuple[float, int]:
    return (found := stats(compiled)).compile_seconds, found.captures

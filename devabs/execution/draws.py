"""Which random kernels go inside graphs, and what happens when a backend cannot capture them after all."""

from collections.abc import Callable, Sequence
from typing import Any

from devabs.execution.replay.cache import GraphCache
from devabs.execution.work import Run
from devabs.ir.program import Launch, Program, has_seed_on_host
from devabs.passes.partition import Fits


def with_draws(program: Program, is_step: bool) -> Fits:
    """A forward and its backward are sure to be captured together only in a step that is not cut."""
    is_together = is_step and not any(launch.uncapturable for launch in program.launches)

    def fits(launch: Launch) -> bool:
        return not launch.uncapturable and (is_together or not (launch.random and has_seed_on_host(launch.name)))

    return fits


class UntilRefused:
    """Runs a program with its draws inside graphs until one of these caches fails to capture them."""

    def __init__(self, inside: Run, caches: list[GraphCache], outside: Callable[[], Run]) -> None:
        self._run, self._caches, self._outside = inside, caches, outside

    def __call__(self, args: list[Any]) -> Sequence[Any]:
        if any(cache.refuses_draws for cache in self._caches):
            self._run, self._caches = self._outside(), []
        return self._run(args)

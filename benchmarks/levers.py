"""Contenders that are devabs with one optimisation off."""

import contextlib
from collections.abc import Callable, Generator, Iterator

import devabs
from devabs.bench.contenders import Contender


def without_each(ours: Callable[..., Contender], backend: str) -> Iterator[Contender]:
    yield ours("no speculation", speculate=False)
    yield ours("no own kernels", own_kernels=False)
    for name, wrapper in {"no PDL": _NoProgrammaticLaunch(), "no epilogues": Declines("with tail")}.items():
        plugin = devabs.register(wrapper, wraps=backend)
        yield ours(name)  # It is warmed and captured before the next is asked for.
        devabs.unregister(plugin)


class _NoProgrammaticLaunch:
    @devabs.hookimpl(wrapper=True)
    def start_early(self) -> Generator[None, object, object]:
        yield
        return contextlib.nullcontext()


class Declines:
    def __init__(self, ending: str) -> None:
        self._ending = ending

    @devabs.hookimpl(wrapper=True)
    def own_kernel(self, operator: str) -> Generator[None, object, object]:
        kernel = yield
        return None if operator.endswith(self._ending) else kernel

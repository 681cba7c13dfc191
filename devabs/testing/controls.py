"""Faults that a rule must notice. If it passes with one too, the device hides the race and a pass proves nothing."""

import contextlib
from collections.abc import Callable, Generator, Iterator
from typing import Any

import devabs
from devabs.testing.probe import Probe, Replaced

Control = Callable[[Probe], contextlib.AbstractContextManager[None]]


def instead(**hooks: Callable[..., Any]) -> Control:
    """Each of these is called in a hook's place, with the probe and that hook's arguments."""

    @contextlib.contextmanager
    def control(p: Probe) -> Iterator[None]:
        p.ops = Replaced(p.plain, {name: lambda *args, hook=hook: hook(p, *args) for name, hook in hooks.items()})
        yield

    return control


def without(hook: str, answer: object = None) -> Control:
    return instead(**{hook: lambda *args: answer})


class _NoWaits:
    @devabs.hookimpl(wrapper=True)
    def codegen_wait_event(self) -> Generator[None, str, str]:
        yield
        return "None"


@contextlib.contextmanager
def without_generated_waits(p: Probe) -> Iterator[None]:
    plugin = devabs.register(_NoWaits, wraps=p.plain.name)
    try:
        yield
    finally:
        devabs.unregister(plugin)

"""What a rule works with: one backend's hooks, and slow work whose result shows whether it was waited for."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import torch

from devabs.overrides import DeviceOpOverrides
from devabs.overrides.validate import SPECS, arguments
from devabs.testing.loads import load

T = TypeVar("T")

DELAY = 0.04  # This counts seconds.

_values = itertools.count(1)


class Replaced:
    """A backend with other functions for some of its hooks."""

    def __init__(self, ops: DeviceOpOverrides, hooks: Mapping[str, Callable[..., Any]]) -> None:
        self._ops = ops
        vars(self).update(hooks)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._ops, name)


def _through_text(ops: DeviceOpOverrides, hook: str) -> Callable[..., Any]:
    """Return what the hook's codegen twin writes.

    Not with its own argument names, so that text which ignores them fails.
    """
    given = [f"given{number}" for number, name in enumerate(arguments(SPECS[hook])) if name != "ops"]
    scope: dict[str, Any] = {"ops": ops, "torch": torch}
    exec(ops.codegen_imports(), scope)
    return eval(f"lambda {', '.join(given)}: {getattr(ops, f'codegen_{hook}')(*given)}", scope)


class Probe:
    """``ops`` is under test. The probe's own steps use the ``plain`` hooks. Its slow work takes about ``seconds``."""

    def __init__(self, ops: DeviceOpOverrides, generated: str | None = None, seconds: float = DELAY) -> None:
        self.ops: Any = Replaced(ops, {generated: _through_text(ops, generated)}) if generated else ops
        self.plain, self.seconds = ops, seconds

    def place(self, index: int = 0) -> torch.device:
        kind = self.plain.info.torch_device
        return torch.device(kind) if kind == "cpu" else torch.device(kind, index)

    def stream(self, index: int = 0) -> Any:
        return self.plain.new_stream(index, 0)

    def event(self, index: int = 0, timing: bool = False) -> Any:
        return self.plain.new_event(index, timing)

    def recorded(self, stream: Any, index: int = 0, timing: bool = False) -> Any:
        self.ops.record_event(event := self.event(index, timing), stream)
        return event

    def cell(self, index: int = 0) -> torch.Tensor:
        """Return a zero on the device, there before this returns."""
        cell = torch.zeros(1, device=self.place(index))
        cell.item()
        return cell

    @contextlib.contextmanager
    def on(self, stream: Any, index: int = 0) -> Iterator[None]:
        ops = self.plain
        device, previous = ops.current_device(), ops.current_stream(index)
        ops.set_device(index)
        ops.set_stream(stream)
        try:
            yield
        finally:
            ops.set_stream(previous)
            ops.set_device(device)

    def queue(self, stream: Any, fn: Callable[[], object], index: int = 0) -> None:
        """Make the torch operators that ``fn`` calls the stream's next work."""
        with self.on(stream if not self.plain.queues_on_host else self.plain.current_stream(index), index):
            if self.plain.queues_on_host:
                self.plain.launch(stream, fn)
            else:
                fn()

    def delay(self, index: int = 0) -> Callable[[], object]:
        return load(self.place(index), self.seconds)

    def produce(self, stream: Any, cell: torch.Tensor, index: int = 0) -> int:
        """Queue a slow write of a value that no earlier check has used, and return the value."""
        value, delay = next(_values), self.delay(index)
        self.queue(stream, lambda: (delay(), cell.fill_(value)), index)
        return value

    def copy(self, stream: Any, source: torch.Tensor, target: torch.Tensor, index: int = 0) -> None:
        self.queue(stream, lambda: target.copy_(source), index)

    def read(self, cell: torch.Tensor) -> float:
        """Return what it holds now, whatever the current stream has queued."""
        with self.on(self.stream()):
            return cell.item()

    def finish(self, stream: Any, index: int = 0) -> None:
        self.plain.record_event(event := self.event(index), stream)
        self.plain.synchronize_event(event)


def in_new_thread(fn: Callable[[], T]) -> T:
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(fn).result()

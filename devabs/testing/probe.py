"""What a rule works with: one backend's hooks, and slow work whose result shows whether it was waited for."""

import contextlib
import itertools
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import torch

from devabs.overrides import DeviceOpOverrides
from devabs.overrides.validate import SPECS, arguments

T = TypeVar("T")

DELAY = 0.06  # seconds

_values = itertools.count(1)


class Generated:
    """A backend with one hook replaced by the text that its codegen twin writes."""

    def __init__(self, ops: DeviceOpOverrides, hook: str) -> None:
        self._ops = ops
        # Not the hook's own argument names, so that text which ignores the expressions it is given fails.
        given = [f"given{number}" for number, name in enumerate(arguments(SPECS[hook])) if name != "ops"]
        scope: dict[str, Any] = {"ops": ops, "torch": torch}
        exec(ops.codegen_imports(), scope)
        setattr(self, hook, eval(f"lambda {', '.join(given)}: {getattr(ops, f'codegen_{hook}')(*given)}", scope))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._ops, name)


class Probe:
    """``ops`` is under test. The probe's own steps use the plain hooks."""

    def __init__(self, ops: DeviceOpOverrides, generated: str | None = None) -> None:
        self.ops: Any = Generated(ops, generated) if generated else ops
        self._plain = ops
        self._loads: dict[torch.device, tuple[torch.Tensor, int]] = {}

    def place(self, index: int = 0) -> torch.device:
        kind = self._plain.info.torch_device
        return torch.device(kind) if kind == "cpu" else torch.device(kind, index)

    def stream(self, index: int = 0) -> Any:
        return self._plain.new_stream(index, 0)

    def event(self, index: int = 0, timing: bool = False) -> Any:
        return self._plain.new_event(index, timing)

    def recorded(self, stream: Any, index: int = 0, timing: bool = False) -> Any:
        self.ops.record_event(event := self.event(index, timing), stream)
        return event

    def cell(self, index: int = 0) -> torch.Tensor:
        """A zero on the device, there before this returns."""
        cell = torch.zeros(1, device=self.place(index))
        cell.item()
        return cell

    @contextlib.contextmanager
    def on(self, stream: Any, index: int = 0) -> Iterator[None]:
        ops = self._plain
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
        with self.on(stream if not self._plain.queues_on_host else self._plain.current_stream(index), index):
            if self._plain.queues_on_host:
                self._plain.launch(stream, fn)
            else:
                fn()

    def delay(self, index: int = 0) -> Callable[[], object]:
        """Return work that takes about ``DELAY`` seconds."""
        place = self.place(index)
        if place.type == "cpu":
            return lambda: time.sleep(DELAY)
        if place not in self._loads:
            matrix = torch.zeros(4096, 4096, device=place)
            for _ in range(2):
                start = time.perf_counter()
                torch.mm(matrix, matrix)[0, 0].item()
            self._loads[place] = matrix, max(1, min(200, round(DELAY / (time.perf_counter() - start))))
        matrix, count = self._loads[place]
        return lambda: [torch.mm(matrix, matrix).shape for _ in range(count)]

    def produce(self, stream: Any, cell: torch.Tensor, index: int = 0) -> int:
        """Queue a slow write of a value that no earlier check has used, and return the value."""
        value, delay = next(_values), self.delay(index)
        self.queue(stream, lambda: (delay(), cell.fill_(value)), index)
        return value

    def copy(self, stream: Any, source: torch.Tensor, target: torch.Tensor, index: int = 0) -> None:
        self.queue(stream, lambda: target.copy_(source), index)

    def finish(self, stream: Any, index: int = 0) -> None:
        self._plain.record_event(event := self.event(index), stream)
        self._plain.synchronize_event(event)


def in_new_thread(fn: Callable[[], T]) -> T:
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(fn).result()

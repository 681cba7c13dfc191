"""A plugin that wraps other backends' hooks: it logs every stream operation, in eager and in compiled code.

Run it as ``python examples/trace_streams.py [device]``.
"""

import sys
from collections.abc import Generator
from typing import Any

import torch

import devabs

Wrapped = Generator[None, Any, Any]


class Tracer:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self._numbers: dict[Any, int] = {}  # holds the objects, so that no number is given out twice

    def _name(self, kind: str, key: Any) -> str:
        return f"{kind} {self._numbers.setdefault(key, len(self._numbers))}"

    def _log(self, ops: Any, operation: str, stream: Any = None, event: Any = None) -> Wrapped:
        names = [self._name(kind, key) for kind, key in (("stream", stream), ("event", event)) if key is not None]
        self.lines.append(f"{ops.name}: {operation}({', '.join(names)})")
        return (yield)

    @devabs.hookimpl(wrapper=True)
    def new_stream(self, ops: Any) -> Wrapped:
        stream = yield
        self.lines.append(f"{ops.name}: new_stream() -> {self._name('stream', stream)}")
        return stream

    @devabs.hookimpl(wrapper=True)
    def set_stream(self, ops: Any, stream: Any) -> Wrapped:
        return (yield from self._log(ops, "set_stream", stream))

    @devabs.hookimpl(wrapper=True)
    def launch(self, ops: Any, stream: Any) -> Wrapped:
        return (yield from self._log(ops, "launch", stream))

    @devabs.hookimpl(wrapper=True)
    def replay(self, ops: Any, stream: Any) -> Wrapped:
        return (yield from self._log(ops, "replay", stream))

    @devabs.hookimpl(wrapper=True)
    def record_event(self, ops: Any, event: Any, stream: Any) -> Wrapped:
        return (yield from self._log(ops, "record_event", stream, event))

    @devabs.hookimpl(wrapper=True)
    def wait_event(self, ops: Any, stream: Any, event: Any) -> Wrapped:
        return (yield from self._log(ops, "wait_event", stream, event))

    @devabs.hookimpl(wrapper=True)
    def synchronize_event(self, ops: Any, event: Any) -> Wrapped:
        return (yield from self._log(ops, "synchronize_event", event=event))

    @devabs.hookimpl(wrapper=True)
    def synchronize_stream(self, ops: Any, stream: Any) -> Wrapped:
        return (yield from self._log(ops, "synchronize_stream", stream))

    @devabs.hookimpl(wrapper=True)
    def synchronize_device(self, ops: Any) -> Wrapped:
        return (yield from self._log(ops, "synchronize_device"))


def main(device: str | None = None) -> None:
    devabs.register(tracer := Tracer(), wraps="*")
    with devabs.device_guard(device):
        x = torch.ones(4, 4, device=devabs.current_device().torch_device)
        devabs.compile(lambda x: (x @ x) @ (x.T @ x), streams=2, replay=False)(x)
        devabs.synchronize()
    devabs.unregister(tracer)
    print(*tracer.lines, sep="\n")


if __name__ == "__main__":
    main(*sys.argv[1:])

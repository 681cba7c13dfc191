"""The nodes that stand for stream operations in a Dynamo graph, and the helpers that its bytecode calls.

A marker is only a label: the graph is cut at it, and the operation is written by a codegen hook. Its stream
operands are graph inputs, or a device's name for whichever stream is then current on that device.
"""

from dataclasses import dataclass
from typing import Any

import torch

from devabs.runtime import device, streams
from devabs.runtime.opaque import opaque

SLOT = "devabs_slot"  # This is the key of a Slot in a placeholder's meta.


@dataclass(frozen=True)
class Slot:
    """A graph input that is a stream of this device, or with no device an event."""

    device: str | None


@torch.fx.node.has_side_effect
def mark(operation: str, *operands: Any) -> None:
    pass


def is_marker(node: torch.fx.Node) -> bool:
    return node.op == "call_function" and node.target is mark


# The classes that traced code constructs, by number, since bytecode can only hold constants.
classes: list[type] = []


@opaque
def construct(number: int, on: str, args: tuple[Any, ...], kwargs: tuple[tuple[str, Any], ...]) -> Any:
    with device.device_guard(on):
        return classes[number](*args, **dict(kwargs))


@opaque
def current(on: str) -> streams.Stream:
    return streams.current_stream(on)


@opaque
def default(on: str) -> streams.Stream:
    return streams.default_stream(on)


@opaque
class stream_again(streams.stream):
    """After a graph break, Dynamo re-enters a context by calling what we left in its place."""

    def __call__(self) -> "stream_again":
        return self


@opaque
class guard_again(device.device_guard):
    def __call__(self) -> "guard_again":
        return self

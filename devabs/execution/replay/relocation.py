"""Lets one graph serve state that comes at new addresses, as each request's key-value cache does.

To copy such state in and out would cost more than the step, and to move the user's tensor would break whoever else
knows its address. So it is the graph that is pointed at the new memory, by the backend's ``bind_addresses``.
"""

import struct
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch

from devabs.compat import addresses
from devabs.compat.tensors import ALIGNMENT, at_address, span
from devabs.execution.replay.leases import is_leased
from devabs.execution.work import Signature
from devabs.overrides import DeviceOpOverrides

Trial = tuple[Any, list[int]]  # a capture that never runs, and its addresses

_DEVICE_ALIGNMENT = 256  # bytes; the most that a library chooses its kernel by
_SHIFT = 2 * _DEVICE_ALIGNMENT
_SMALL = 1 << 20  # bytes


class MoveRefused(RuntimeError):
    """The backend cannot point a graph at this memory, and the graph is of no further use."""


def relocation_for(
    ops: DeviceOpOverrides, signature: Signature, args: Sequence[Any], static: Sequence[int]
) -> "Relocation | None":
    """None unless the graph writes some state where it is.

    Training's statistics alone do not count. They stay with their module, and finding out costs four recordings.
    """
    found = [p for p in static if type(args[p]) is torch.Tensor and args[p].numel() and not is_leased(args[p])]
    moving = set(found)
    if moving.isdisjoint(signature.partly_mutated if signature.saved() else signature.mutated):
        return None
    return Relocation(ops, signature, args, found, [p for p in static if p not in moving])


class Relocation:
    """For one graph, whose arguments at ``positions`` may move unless there is a ``refusal``."""

    is_plain = False  # whether only generated kernels take those, so that no address can hide in other parameters

    def __init__(
        self, ops: DeviceOpOverrides, signature: Signature, args: Sequence[Any], positions: list[int], fixed: list[int]
    ) -> None:
        self._ops, self.positions = ops, positions
        self.refusal = _why_fixed(ops, signature, args, positions)
        self._fixed, self._moving = addresses.reader(fixed), addresses.reader(positions)
        alignment = ALIGNMENT if args[positions[0]].is_cpu else _DEVICE_ALIGNMENT
        self._low_bits = int.from_bytes(struct.pack("Q", alignment - 1) * len(positions))
        self._captured_at = self._fixed(args), int.from_bytes(self._moving(args)) & self._low_bits

    def trials(self, record: Callable[[list[Any]], Any], args: Sequence[Any]) -> list[Trial]:
        """Ahead of the real capture, which then takes their memory. In this order, no drift looks like a move."""
        if self.refusal or self._ops.queues_on_host:
            return []
        # Through .data, so that a write which is recorded and never run does not count in a tensor's version.
        same = [value.data if isinstance(value, torch.Tensor) else value for value in args]
        scratch, found = torch.UntypedStorage(_SMALL + 5 * _SHIFT, device=args[self.positions[0]].device), list[Trial]()
        other, third = (_elsewhere(same, self.positions, scratch, shift) for shift in (_SHIFT, 3 * _SHIFT))
        try:
            for given in (same, other) if self.is_plain else (same, other, other, third):
                found.append((record(given), [given[position].data_ptr() for position in self.positions]))
            found += found[-1:] * (4 - len(found))
        except (RuntimeError, ValueError) as error:
            if not found or isinstance(error, torch.OutOfMemoryError):  # the real one would fail too
                raise
            self.refusal = f"a recording at other addresses failed: {error}".partition("\n")[0]
        return found

    def bind(self, graph: Any, inputs: Sequence[Any], trials: list[Trial], pool: Any, index: int) -> None:
        try:
            if not self.refusal:
                self._move = self._ops.bind_addresses(graph, [inputs[p] for p in self.positions], trials, pool, index)
        except RuntimeError as error:
            self.refusal = str(error)

    def why_not_reached(self, args: Sequence[Any]) -> str | None:
        """For a call that the graph does not fit. Empty if it has other weights, and None if the graph can follow."""
        (fixed, low_bits), places = self._captured_at, self._moving(args)
        if self._fixed(args) != fixed or not all(memoryview(places).cast("Q")):
            return ""
        return self.refusal or (
            None if int.from_bytes(places) & self._low_bits == low_bits else "their alignment differs"
        )

    def move(self, args: Sequence[Any], stream: Any) -> None:
        try:
            self._move(stream, [args[position] for position in self.positions])
        except RuntimeError as error:
            raise MoveRefused(str(error).partition("\n")[0]) from error


def _why_fixed(ops: DeviceOpOverrides, signature: Signature, args: Sequence[Any], positions: list[int]) -> str | None:
    if "relocation" not in ops.capabilities:
        return f"the {ops.name} backend has no bind_addresses hook"
    if signature.runs_host_code:
        return "it calls a custom operator that is not declared to overlap, and which may keep an address"
    users = Counter(value.untyped_storage() for value in args if isinstance(value, torch.Tensor) and value.numel())
    return "its inputs share a storage" if any(users[args[p].untyped_storage()] > 1 for p in positions) else None


def _elsewhere(args: Sequence[Any], positions: Sequence[int], scratch: torch.UntypedStorage, shift: int) -> list[Any]:
    """Return the arguments with these at other addresses, for a recording that never runs.

    A launcher asks only that a pointer is the device's, so a large tensor's stand-in starts inside it. Neighbours in
    memory move by different amounts, or one's end could not be told from the next one's start.
    """
    moved = list(args)
    for rank, position in enumerate(sorted(positions, key=lambda position: args[position].data_ptr())):
        tensor = args[position]
        is_small = span(tensor) * tensor.element_size() <= _SMALL
        address = scratch.data_ptr() + tensor.data_ptr() % _SHIFT if is_small else tensor.data_ptr() + rank % 2 * _SHIFT
        moved[position] = at_address(tensor, address + shift)
    return moved

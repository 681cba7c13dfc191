"""Lets one graph serve state that comes at new addresses, as each request's key-value cache does.

To copy such state in and out would cost more than the step, and to move the user's tensor would break whoever else
knows its address. So it is the graph that is pointed at the new memory, by the backend's ``BoundGraph``.
"""

import struct
from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch

from devabs.compat import addresses
from devabs.compat.tensors import ALIGNMENT
from devabs.execution.replay.leases import is_leased
from devabs.execution.work import Signature
from devabs.overrides import DeviceOpOverrides

_DEVICE_ALIGNMENT = 256  # A library chooses its kernel by no more bytes than these.


def relocation_for(
    ops: DeviceOpOverrides, signature: Signature, args: Sequence[Any], static: Sequence[int]
) -> "Relocation | None":
    """Return None unless the graph writes some state where it is.

    Training's statistics alone do not count. They stay with their module, and finding out costs four recordings.
    """
    found = [p for p in static if type(args[p]) is torch.Tensor and args[p].numel() and not is_leased(args[p])]
    moving = set(found := [p for p in found if p in signature.fresh] if signature.is_backward else found)
    if moving.isdisjoint(signature.partly_mutated if signature.saved() else signature.mutated):
        return None
    return Relocation(args, found, [p for p in static if p not in moving], why_fixed(ops, signature, args, found))


class Relocation:
    """A graph's arguments at ``positions`` may move, unless there is a ``refusal``."""

    def __init__(self, args: Sequence[Any], positions: list[int], fixed: list[int], refusal: str | None) -> None:
        self.positions, self.refusal = positions, refusal
        self._fixed, self._moving = addresses.reader(fixed), addresses.reader(positions)
        alignment = ALIGNMENT if args[positions[0]].is_cpu else _DEVICE_ALIGNMENT
        self._low_bits = int.from_bytes(struct.pack("Q", alignment - 1) * len(positions))
        self._captured_at = self._fixed(args), int.from_bytes(self._moving(args)) & self._low_bits

    def why_not_reached(self, args: Sequence[Any]) -> str | None:
        """Return None if the graph can follow a call that it does not fit, and no text if that has other weights."""
        (fixed, low_bits), places = self._captured_at, self._moving(args)
        if self._fixed(args) != fixed or not all(memoryview(places).cast("Q")):
            return ""
        is_aligned_alike = int.from_bytes(places) & self._low_bits == low_bits
        return self.refusal or (None if is_aligned_alike else "their alignment differs")


def why_fixed(ops: DeviceOpOverrides, signature: Signature, args: Sequence[Any], moving: Sequence[int]) -> str | None:
    if "relocation" not in ops.capabilities:
        return f"the {ops.name} backend lacks the capability relocation"
    if signature.runs_host_code:
        return "it calls a custom operator that is not declared to overlap, and which may keep an address"
    users = Counter(value.untyped_storage() for value in args if isinstance(value, torch.Tensor) and value.numel())
    return "its inputs share a storage" if any(users[args[p].untyped_storage()] > 1 for p in moving) else None

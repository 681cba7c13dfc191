"""Decides which inputs a graph reads where they are, and which it has copied in."""

import weakref
from collections import Counter
from collections.abc import Container
from typing import Any

import torch

from devabs.compat import addresses
from devabs.compat.tensors import is_persistent, is_plain, storage_of, what_is
from devabs.execution.replay.graph import Replay
from devabs.execution.replay.leases import is_leased
from devabs.execution.replay.outputs import NotReplayable, check_memory
from devabs.execution.work import Signature

LARGE = 16 << 20  # Below so many bytes, a copy costs less than the risk of capturing again.
MAX_CAPTURES = 64  # One key may have so many, since each layer that shares the code has its own.
_WEIGHT_MOVES = 4  # Offloading rotates weights through a few slots.
_SETTLED = 32  # An address has settled after so many calls.
_weight_storages: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()


class Placement:
    """What has been learnt about the inputs of one piece of work at one set of sizes."""

    def __init__(self, signature: Signature) -> None:
        self._mutated, self._partly_mutated = signature.mutated, signature.partly_mutated
        self._seen: dict[int, tuple[Any, int]] = {}
        self._weights = set(signature.static)
        self._stays: set[int] = set()
        self._moves: Counter[int] = Counter()
        self._last_call, self._has_settled = -1, False
        self._readers = weakref.WeakKeyDictionary[Replay, Any]()  # Each finds the weights that its graph copies.
        self._sightings: Counter[bytes] = Counter()

    def watch(self, args: list[Any]) -> None:
        """Note where the tensors of a call that is not replayed are."""
        tensors = {p: a for p, a in enumerate(args) if is_plain(a)}
        now = {position: (storage_of(tensor), tensor.data_ptr()) for position, tensor in tensors.items()}
        weights = {position: tensor for position, tensor in tensors.items() if is_persistent(tensor)}
        self._weights.update(weights)
        _weight_storages.update(tensor.untyped_storage() for tensor in weights.values())
        for position, place in now.items():
            if self._seen.get(position) == place and self._is_worth_reading_in_place(position, tensors[position]):
                self._stays.add(position)
        self._seen = now

    def may_learn(self, args: list[Any], varying: Container[int]) -> bool:
        """Say whether a second call could show that an input stays where it is."""
        others = (p for p in self._seen.keys() - self._weights if p not in varying)
        return any(self._is_worth_reading_in_place(position, args[position]) for position in others)

    def _is_worth_reading_in_place(self, position: int, tensor: torch.Tensor) -> bool:
        # What stays beside a cache is a cache too, such as the keys and values of cross-attention.
        is_state = position in self._mutated or bool(self._partly_mutated)
        return is_state or _views_a_weight(tensor) or tensor.nbytes >= LARGE

    def start_from(self, other: "Placement") -> None:
        self._seen, self._weights, self._stays = other._seen, set(other._weights), set(other._stays)

    def decide(
        self, args: list[Any], graphs: list[Replay], place: torch.device, call: int, varying: Container[int]
    ) -> tuple[list[int], list[int]]:
        """Return the positions to read in place and those to copy, for a numbered call that no graph fits.

        The sizes of the ``varying`` ones differ between replays, so they are copied.
        """
        self.watch(args)
        if graphs:
            self._count_moves(args, graphs, call)
        has_settled, self._has_settled, self._last_call = self._has_settled, False, call
        static, copied = [], []
        for position, value in enumerate(args):
            if isinstance(value, int | float | None):
                continue
            _check(value, place.type)
            is_weight = position in self._weights
            allowed = _WEIGHT_MOVES if is_weight or position in self._partly_mutated else 1
            settled = is_weight or position in self._stays or position in self._partly_mutated
            if position in varying:
                copied.append(position)
            elif (settled and self._moves[position] < allowed) or (is_weight and has_settled) or is_leased(value):
                static.append(position)
            elif position in self._partly_mutated:
                raise NotReplayable("it writes part of a tensor that is at a new address on each call")
            elif value.numel():
                copied.append(position)
        if any(args[position].device.index not in (None, place.index) for position in copied):
            raise NotReplayable("it takes a tensor on another device")
        return static, copied

    def _count_moves(self, args: list[Any], graphs: list[Replay], call: int) -> None:
        """A weight has not moved if it is another layer's, whose code is the same. New state only looks like one."""
        latest = graphs[0]
        moving = latest.moving
        in_place = {p: pin for p, pin in latest.static_inputs.items() if p not in moving and not is_leased(args[p])}
        others = {
            p for p, old in in_place.items() if p in self._weights and id(args[p]) != old.tensor_id and old.is_in_use()
        }
        has_parameters = any(isinstance(args[position], torch.nn.Parameter) for position in others)
        pays = call == self._last_call or sum(graph.replays <= 1 for graph in graphs) < _WEIGHT_MOVES
        if not (has_parameters and pays) or len(graphs) >= MAX_CAPTURES:
            others.clear()
        for position, old in in_place.items():
            if latest.replays > (2 if position in self._mutated else _SETTLED):
                self._moves[position] = 0
            elif args[position].data_ptr() != old.address and position not in others:
                self._moves[position] += 1

    def has_settled(self, graph: Replay, args: list[Any]) -> bool:
        """Say whether the weights that this graph copies have been at these addresses often enough to be read there."""
        if not self._moves:
            return False
        if graph not in self._readers:
            positions = [position for position in graph.copied if position in self._weights]
            self._readers[graph] = addresses.reader(positions) if positions else None
        if (read := self._readers[graph]) is None:
            return False
        if len(self._sightings) > 4 * MAX_CAPTURES:
            self._sightings.clear()
        self._sightings[where := read(args)] += 1
        self._has_settled = self._sightings[where] == _SETTLED
        return self._has_settled


def _views_a_weight(tensor: torch.Tensor) -> bool:
    """The views that a forward saves have no base, but the forward has seen their storage."""
    return tensor.untyped_storage() in _weight_storages or (tensor._base is not None and is_persistent(tensor._base))


def _check(value: Any, device_type: str) -> None:
    if not is_plain(value):
        raise NotReplayable(f"it takes {what_is(value)}")
    if value.is_conj() or value.is_neg():
        raise NotReplayable("it takes a lazily conjugated or negated view")
    if value.device.type != device_type:
        raise NotReplayable(f"it takes a tensor on {value.device}")
    check_memory(value)

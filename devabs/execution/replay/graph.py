"""One captured graph, and the copies into and out of it."""

import contextlib
import gc
import itertools
import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from devabs.compat import addresses
from devabs.compat.tensors import (
    check_indices,
    copier,
    device_tensors,
    flat,
    holders,
    is_dense,
    not_owning,
    storage_of,
    unfilled_like,
)
from devabs.execution.replay.leases import Lease, is_leased
from devabs.execution.replay.lifeline import Lifeline
from devabs.execution.replay.outputs import Outputs, input_storages
from devabs.execution.replay.pools import Pool
from devabs.execution.replay.relocation import Relocation, relocation_for
from devabs.execution.side_streams import side_streams
from devabs.execution.status import Status
from devabs.execution.work import Work
from devabs.overrides import DeviceOpOverrides
from devabs.runtime.tasks import Tasks

_one_at_a_time = threading.RLock()  # captures share their streams
_serials = itertools.count()


@contextlib.contextmanager
def _no_collection() -> Iterator[None]:
    """A collection could destroy another graph, which drivers forbid while one is being captured."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def recorded(
    ops: DeviceOpOverrides, fn: Callable[[], object], streams: Sequence[Any], index: int, pool: Any, draws: bool
) -> Any:
    with _one_at_a_time, _no_collection():
        return (ops.capture_draws if draws else ops.capture)(fn, streams, index, pool)


class StaticInput(NamedTuple):
    """What a static argument was when the graph was captured."""

    tensor: int  # its id
    address: int
    storage: StorageWeakRef
    aliases: int  # that the graph holds

    def is_in_use(self) -> bool:
        return holders(self.storage) > self.aliases


class CapturedGraph:
    """Reads the ``static`` arguments where they are, and copies of the ``copied`` ones."""

    arena: torch.Tensor | None = None
    take_draws: Callable[[], bool]

    def __init__(
        self,
        work: Work,
        args: list[Any],
        static: list[int],
        copied: list[int],
        pool: Pool,
        saved: frozenset[int],
        status: Status,
    ) -> None:
        (ops, index), signature = pool.device, work.signature
        self.pool, self.static, self.replays, self.signature = pool, static, 0, signature
        self.serial, self.saved, self.status = next(_serials), saved, status
        self._places = addresses.reader(static)
        self._captured_at = self._places(args)
        self._ops, self._index, self.copied, self._observed = ops, index, copied, "observe" in ops.capabilities
        self._mutated = [position for position in copied if position in signature.mutated]
        self._flattened = {
            p for p in copied if not is_dense(args[p]) and (p not in signature.mutated or 0 in args[p].stride())
        }
        self._buffers: dict[int, torch.Tensor] = {}
        self._results: Any
        self._work = work  # its kernels and constants must outlive the graph, which is also launched unasked
        self._own_bytes = 0
        self.bound: Callable[..., bool] | None = None
        self._homes: list[list[Any]] = []
        self.lifeline = Lifeline(args[position] for position in static)
        self._lease: Lease | None = None
        self.is_queued = False  # a replay is on its way, and its results do not exist yet

        streams = side_streams(ops, index, "capture", work.streams)
        self.relocation = relocation = self._relocation(args)
        trials = relocation.trials(lambda given: self._recorded(given, streams)[0], args) if relocation else []
        storages = {p: storage_of(args[p]) for p in static}  # swap_tensors refuses weak references to tensors
        before = {p: holders(storage) for p, storage in storages.items()}
        self._graph, inputs = self._recorded(args, streams)
        if relocation:
            relocation.refusal = relocation.refusal or self._why_fixed()
            relocation.bind(self._graph, inputs, trials, pool.handle, index)
        self._moved_inputs = (
            inputs if self.moving and ops.queues_on_host else None
        )  # which each replay's results may view
        del inputs
        self.static_inputs = {
            p: StaticInput(id(args[p]), args[p].data_ptr(), storage, max(holders(storage) - before[p], 0))
            for p, storage in storages.items()
        }
        self._targets, self._changed = list(self._buffers.values()), [self._buffers[p] for p in self._mutated]
        self._copy_in, self._copy_back = copier(self._targets), copier(self._changed)
        self._outputs = self._first_outputs()

    @property
    def moving(self) -> Collection[int]:
        """The static arguments that it can follow to other addresses."""
        return set(self.relocation.positions) if self.relocation and not self.relocation.refusal else ()

    def _relocation(self, args: list[Any]) -> Relocation | None:
        return relocation_for(self._ops, self.signature, args, self.static)

    def _first_outputs(self) -> Outputs | None:
        return None if isinstance(self._results, Tasks) else self._recipe(self._results)

    def _recorded(self, args: list[Any], streams: Sequence[Any]) -> tuple[Any, list[Any]]:
        self._buffers, self._results = {}, None  # a trial's
        # Aliases, so that a backend which holds its graph's tensors does not follow a later `.data =`.
        inputs = [a.detach() if isinstance(a, torch.Tensor) else a for a in args]
        for position in filter(lambda position: is_leased(args[position]), self.static):
            inputs[position] = not_owning(inputs[position])  # or this graph would hold the lease for good

        def record() -> None:
            with torch.inference_mode(False):
                for position in self.copied:
                    inputs[position] = self._input(position, args[position])
            self._storages = input_storages(inputs)
            self._results = self._work.record(self._given(inputs), streams)

        return recorded(self._ops, record, streams, self._index, self.pool.handle, self.signature.draws), inputs

    def _why_fixed(self) -> str | None:
        return None

    def _input(self, position: int, like: torch.Tensor) -> torch.Tensor:
        self._buffers[position] = self._side(position, tensor := unfilled_like(like))
        return tensor

    def _given(self, inputs: list[Any]) -> list[Any]:
        return list(inputs)

    def can_follow(self, args: list[Any]) -> bool:
        return self.relocation is not None and self.relocation.why_not_reached(args) is None

    def follow(self, args: list[Any], stream: Any) -> None:
        """Have it use its state where this call's is. A new cache may also have taken the last one's addresses."""
        if self.relocation is None or ((fits := self.fits(args)) and self.lifeline.is_whole):
            return
        lifeline = Lifeline(args[position] for position in self.static)  # first, so that it covers what is checked next
        if not fits and self.can_follow(args):
            self._move(self.relocation, args, stream, self._places(args))
        if self.fits(args):
            self.lifeline = lifeline

    def _move(self, relocation: Relocation, args: list[Any], stream: Any, places: bytes) -> None:
        self._captured_at = b""  # in case the move fails midway
        relocation.move(args, stream)
        self._captured_at = places

    def _recipe(self, results: list[Any]) -> Outputs:
        results, kind = results[:-1] if self._work.signature.returns_flag else results, self._ops.info.torch_device
        unwritten = set(self.copied).difference(self._mutated)
        storages = input_storages(self._moved_inputs) if self._moved_inputs else self._storages
        return Outputs(results, storages, kind, self.saved, self._work.signature.is_backward, unwritten)

    def is_leased(self) -> bool:
        return self.is_queued or (self._lease is not None and self._lease.is_held())

    def _side(self, position: int, tensor: torch.Tensor) -> torch.Tensor:
        return flat(tensor) if position in self._flattened else tensor

    def fits(self, args: list[Any]) -> bool:
        return self._places(args) == self._captured_at

    def start(self, inputs: list[torch.Tensor], stream: Any, sized: Any) -> None:
        """Copy the inputs in, and launch. ``sized`` is None unless the graph is resizable."""
        self._fill(inputs)
        self._ops.replay(self._graph, stream)

    def start_ahead(self, inputs: list[torch.Tensor], stream: Any) -> None:
        """``start``, with no effect on the generator until ``take_draws``."""
        self._fill(inputs)
        self.take_draws = (self._ops.replay_ahead if self.signature.draws else self._ops.replay)(self._graph, stream)

    def _fill(self, inputs: list[torch.Tensor]) -> None:
        self._copy_in(self._targets, list(map(self._side, self.copied, inputs)) if self._flattened else inputs)

    def bind(self) -> None:
        """Take the backend's quicker way to launch. It copies bytes, so it needs a prediction's check of layouts."""
        is_plain = not (self._ops.replay_is_wrapped or self.signature.draws or self.moving)
        if is_plain and all(t.device.index in (None, self._index) for t in self._targets):
            self.bound = self._ops.bind_replay(self._graph, self._targets, self._index)

    def run(self, args: list[Any], stream: Any, sized: Any) -> list[Any]:
        try:
            self.start([args[position] for position in self.copied], stream, sized)
            return self.finish(args, sized)
        finally:
            self.is_queued = False

    def _made(self, args: list[Any], sized: Any) -> tuple[Any, Outputs]:
        """The last result, if there is any, and how to hand them out."""
        made = self._results if self._outputs else self._results.check()
        return made[-1] if made else None, self._outputs or self._recipe(made)

    def finish(self, args: list[Any], sized: Any) -> list[Any]:
        """Copy the mutated inputs back and the results out."""
        flag, outputs = self._made(args, sized)
        if self._work.signature.returns_flag:
            check_indices(flag)
        if self._mutated:
            # Through .data: whoever compiled the write has already counted it in the tensor's version.
            targets = [self._side(position, args[position].data) for position in self._mutated]
            self._copy_back(targets, self._changed)
        try:
            copies = outputs.copy()
        except torch.OutOfMemoryError:  # the work is done, so the caller gets the graph's own results, for good
            self.pool.give_up("the device had no memory left for a copy of a graph's results")
            if sized:  # which it does not own
                raise
            copies = outputs.sources
        results = outputs(args, copies)
        if outputs.leased:
            self._lease = self._lease or Lease(outputs.leased)
            if not self._outputs:  # each replay makes results of its own, which refer to the memory too
                self._lease.note_rest()
            self._lease.put_into(results)
        if self._observed:  # not the inputs' copies, which read more than the program does and harm nothing
            written = device_tensors([args[position] for position in self._mutated])
            self._ops.observe("replay", [], written + outputs.owned(results), False)
        return results

    def own_bytes(self) -> int:
        if not self._own_bytes:
            results = self._results.results if isinstance(self._results, Tasks) else self._results
            outputs = self._recipe(results)
            storages = {t.untyped_storage() for t in (*self._targets, *outputs.sources, *outputs.leased.values())}
            total = sum(storage.nbytes() for storage in storages)
            if not results:  # queued work has none until its first replay
                return total
            self._own_bytes = total
        return self._own_bytes

    def file_in(self, *homes: list[Any]) -> None:
        self._homes = list(homes)
        for home in homes:
            home.insert(0, self)

    def drop(self) -> None:
        for home in self._homes:
            home.remove(self)
        self._homes = []

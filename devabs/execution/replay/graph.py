"""A partition's captured stages, and the one way in which they are launched.

A plain replay is ``begin`` and then ``finish``. A speculative one is ``begin``, the guards and then ``finish``.
"""

import itertools
import weakref
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from devabs.compat import addresses
from devabs.compat.tensors import check_indices, device_tensors, holders, storage_of
from devabs.execution.replay.arena import Bounds
from devabs.execution.replay.buckets import Sizes
from devabs.execution.replay.leases import Lease, SavedBlock
from devabs.execution.replay.outputs import Outputs, with_layouts_of
from devabs.execution.replay.pools import Pool
from devabs.execution.replay.relocation import relocation_for, why_fixed
from devabs.execution.replay.stage import CapturedStage, Inputs
from devabs.execution.replay.storage_guard import StorageGuard
from devabs.execution.status import Status
from devabs.execution.work import Work

_serials = itertools.count()


class StaticInput(NamedTuple):
    """What a static argument was when the graph was captured."""

    tensor_id: int
    address: int
    storage: StorageWeakRef
    aliases: int  # The graph holds so many.

    def is_in_use(self) -> bool:
        return holders(self.storage) > self.aliases


class Replay:
    """It reads the ``static`` arguments where they are, and copies of the ``copied`` ones.

    With ``sizes`` it is resizable, and holds no memory to itself: the buffers that vary lie in its pool's arena,
    and what it saves for a backward in a block.
    """

    def __init__(
        self,
        work: Work,
        args: list[Any],
        static: list[int],
        copied: list[int],
        pool: Pool,
        saved: frozenset[int],
        status: Status,
        sizes: Sizes | None,
    ) -> None:
        self.pool, self.static, self.copied, self.saved, self.status = pool, static, copied, saved, status
        self.signature = signature = work.signature
        self.serial, self.replays, self.stage_count = next(_serials), 0, len(work.stages)
        self._guarded = [position for position in static if position not in signature.fresh]  # A call holds those.
        self.guard = StorageGuard(map(args.__getitem__, self._guarded))
        self._work = work  # Its kernels and constants must outlive the graphs, which are also launched unasked.
        self._ops = ops = pool.device[0]
        self._observed = "observe" in ops.capabilities
        self.places = addresses.reader(static)
        self._captured_at = self.places(args)
        self._lists: list[list[Any]] = []
        self._lease: Lease | None = None
        self._outputs: tuple[Any, Outputs] | None = None
        self._has_fresh = False
        self.plans = weakref.WeakKeyDictionary[Any, Any]()  # These are its predictions', and hold parts of it.

        self.arena, self.block, bounds = None, None, None
        if sizes:
            offsets, size = sizes.placed(args)
            self.arena = pool.arena_of(max(size, sizes.arena_bytes), signature.trains)
            self.block = pool.block_of(sizes.saved) if sizes.saved else None
            bounds = Bounds(sizes, self.arena, offsets, self.block)
        is_step = signature.trains and len(work.stages) > 1
        self.relocation = None if is_step else relocation_for(ops, signature, args, static)
        storages = {p: storage_of(args[p]) for p in static}  # swap_tensors refuses weak references to tensors.
        before = {p: holders(storage) for p, storage in storages.items()}
        self._stages = self._capture(args, bounds)
        self.static_inputs = {
            p: StaticInput(id(args[p]), args[p].data_ptr(), storage, max(holders(storage) - before[p], 0))
            for p, storage in storages.items()
        }
        self.first = self._stages[0]
        if self.relocation:
            reasons = (self.relocation.refusal, *(stage.why_not_moved for stage in self._stages))
            self.relocation.refusal = next(filter(None, reasons), None)
        for stage in self._stages if sizes else ():
            stage.disown()
        if self._stages[-1].results:  # This refuses what no replay could hand out.
            self._outputs_at(args, sizes)

    def _capture(self, args: list[Any], bounds: Bounds | None) -> list[CapturedStage]:
        """In training, the second stage writes each gradient into new memory, which is the caller's.

        To copy them out would hold them twice, and to hand out the graph's own would go round ``record_stream``.
        """
        work, signature, pool, moving = self._work, self.signature, self.pool, self.moving
        where = [
            Inputs(self.static, self.copied, sorted(moving), bool(signature.fresh)).among(stage.used)
            for stage in work.stages
        ]
        first = CapturedStage(work.stages[0], signature, args, where[0], pool, bounds)
        if len(work.stages) == 1:
            return [first]
        passed, last = first.known_results(pool.stream), work.stages[1]
        if fresh := work.fresh():
            given, places = [*args, *fresh], range(len(args), len(args) + len(fresh))
            if not (reason := why_fixed(self._ops, signature, given, places)):
                with_fresh = where[1]._replace(moving=places, moves_fresh_results=True)
                second = CapturedStage(last, signature, given, with_fresh, pool, bounds, lambda: passed, len(fresh))
                if not (reason := second.why_not_moved):
                    self._has_fresh = True
                    return [first, second]
            self.status.note("copy", f"a step's gradients are copied out of its graph, because {reason}")
        return [first, CapturedStage(last, signature, args, where[1], pool, bounds, lambda: [*work.fresh(), *passed])]

    @property
    def moving(self) -> Collection[int]:
        """It can follow these static arguments to other addresses."""
        return set(self.relocation.positions) if self.relocation and not self.relocation.refusal else ()

    def fits(self, args: list[Any]) -> bool:
        return self.places(args) == self._captured_at

    def can_follow(self, args: list[Any]) -> bool:
        return self.relocation is not None and self.relocation.why_not_reached(args) is None

    def follow(self, args: list[Any]) -> None:
        """Have it use its state where this call's is. A new cache may also have taken the last one's addresses."""
        if self.relocation is None or ((fits := self.fits(args)) and self.guard.is_whole):
            return
        # This comes first, so that it covers the next check. Only fresh memory moves in a backward.
        is_kept = self.signature.is_backward and self.guard.is_whole
        guard = self.guard if is_kept else StorageGuard(map(args.__getitem__, self._guarded))
        if not fits and self.can_follow(args):
            self._captured_at = b""  # A move may fail midway.
            for stage in self._stages:
                stage.follow(args, self.pool.stream)
            self._captured_at = self.places(args)
        if self.fits(args):
            self.guard = guard

    def begin(self, inputs: list[torch.Tensor], values: Sequence[Any], call: object) -> bool:
        """Launch the first stage, with the guard's lock held. For a ``call`` it is speculative, and may be declined."""
        pool = self.pool
        if not self.first.launch(inputs, pool.stream, values, call is not None):
            return False
        pool.speculating = call
        return True

    def finish(self, args: list[Any], sizes: Sizes | None) -> list[Any]:
        """Launch any second stage, and copy the mutated inputs back and the results out."""
        last, stream = self._stages[-1], self.pool.stream
        self.replays += 1
        try:
            if last is not self.first:
                if self._has_fresh:  # The allocator aligns them all alike.
                    last.follow(args := [*args, *self._work.fresh()], stream)
                last.launch(last.copies.of(args), stream, sizes.values if sizes else (), False)
            flag, outputs = self._outputs or self._outputs_at(args, sizes)
            if flag is not None:
                check_indices(flag)
            if last.copies.written:
                last.copies.copy_back(args)
            results = self._results(outputs, args)
            if self.block and self.saved and sizes:
                self._lend(self.block, results, sizes)
            if self._observed:  # This leaves out the inputs' copies, which read more than the program does.
                written = device_tensors([args[position] for position in last.copies.written])
                self._ops.observe("replay", [], written + outputs.owned(results), False)
            return results
        finally:
            self.pool.mark_done()

    def _results(self, outputs: Outputs, args: list[Any]) -> list[Any]:
        try:
            copies = outputs.copy()
        except torch.OutOfMemoryError:  # The work is done, so the caller gets the graph's own results, for good.
            self.pool.give_up("the device had no memory left for a copy of a graph's results")
            if self.arena is not None:  # It does not own them.
                raise
            copies = outputs.sources
        results = outputs(args, copies)
        if outputs.leased:
            self._lease = self._lease or Lease(outputs.leased)
            self._lease.put_into(results)
            self.pool.lease(self)
        return results

    def _lend(self, block: SavedBlock, results: list[Any], sizes: Sizes) -> None:
        """Put in what a resizable forward has saved, as views of its block, which then hold the lease."""
        formulas = sizes.formulas
        made = formulas.results([*map(block.buffers.get, formulas.made, self._stages[-1].results), sizes.values])
        for position in formulas.saved_results:
            results[position] = made[position]
        self.pool.has_leased = True

    def _outputs_at(self, args: list[Any], sizes: Sizes | None) -> tuple[Any, Outputs]:
        """Return any flag among the results, and what hands out the others at these sizes."""
        if sizes and sizes.outputs and sizes.outputs[0] == self.serial:
            return sizes.outputs[1]
        last, signature = self._stages[-1], self.signature
        results, storages, live, saved = list(last.results), last.storages, dict[int, int](), self.saved
        if sizes:
            slots = sizes.formulas.result_slots.items()
            live = {results[n].data_ptr(): sizes.values[slot] * results[n].itemsize for n, slot in slots}
            results = list(sizes.formulas.results([*results, sizes.values]))
            storages, saved = with_layouts_of(args, storages, signature.sized), frozenset()
            for position in sizes.formulas.saved_results if self.saved else ():
                results[position] = None
        flag = results.pop() if signature.returns_flag else None
        unwritten = set(last.copies.positions).difference(last.copies.written)
        kind = self._ops.info.torch_device
        found = flag, Outputs(results, storages, kind, saved, signature.is_backward, unwritten, live)
        if sizes and not sizes.formulas.has_fixed_results:
            sizes.outputs = self.serial, found
        else:
            self._outputs = found
        return found

    def is_leased(self) -> bool:
        return self._lease is not None and self._lease.is_held()

    def own_bytes(self) -> int:
        """Return the memory of its inputs' copies and its results, which no other graph can use."""
        if self.arena is not None:
            return 0
        storages = set()
        for stage in self._stages:
            results = (tensor.untyped_storage() for tensor in device_tensors(stage.results))
            storages |= {storage for storage in results if storage.data_ptr() not in stage.storages}
            storages |= {tensor.untyped_storage() for tensor in stage.copies.buffers.values()}
        return sum(storage.nbytes() for storage in storages)

    def file_in(self, *lists: list[Any]) -> None:
        self._lists = list(lists)
        for each in lists:
            each.insert(0, self)

    def drop(self) -> None:
        if self._lists and self.arena is not None:
            for memory in (self.arena, *([self.block.memory] if self.block else ())):
                self._ops.record_stream(memory, self.pool.stream)
        for each in self._lists:
            each.remove(self)
        self._lists = []

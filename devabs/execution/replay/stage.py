"""One captured graph, and what changes between its launches."""

from collections.abc import Callable, Container, Sequence
from typing import Any, NamedTuple

import torch

from devabs.compat import addresses
from devabs.compat.tensors import is_plain, not_owning, unfilled_like
from devabs.errors import DeviceError
from devabs.execution.replay.arena import Bounds, Slots
from devabs.execution.replay.capturing import captured
from devabs.execution.replay.copies import InputCopies
from devabs.execution.replay.leases import is_leased
from devabs.execution.replay.outputs import check_memory, input_storages
from devabs.execution.replay.pools import Pool
from devabs.execution.replay.queued import QueuedGraph
from devabs.execution.side_streams import side_streams
from devabs.execution.work import Signature, StageWork
from devabs.overrides import Bindings
from devabs.runtime.tasks import Tasks


class MoveRefused(RuntimeError):
    """The backend cannot point a graph at this memory, and the graph is of no further use."""


class Inputs(NamedTuple):
    """Where a graph finds its arguments. It reads the ``static`` ones in place, and may follow the ``moving`` ones."""

    static: Sequence[int]
    copied: Sequence[int]
    moving: Sequence[int]
    moves_fresh_results: bool = False  # Only generated kernels take those.

    def among(self, used: Container[int]) -> "Inputs":
        static, copied, moving = ([p for p in each if p in used] for each in (self.static, self.copied, self.moving))
        return Inputs(static, copied, moving, self.moves_fresh_results)


class CapturedStage:
    """``earlier`` gives the graphs' own values that follow the arguments, such as an earlier stage's results.

    The last ``fresh`` arguments are new memory for results.
    """

    def __init__(
        self,
        work: StageWork,
        signature: Signature,
        args: list[Any],
        where: Inputs,
        pool: Pool,
        bounds: Bounds | None,
        earlier: Callable[[], list[Any]] = list,
        fresh: int = 0,
    ) -> None:
        ops, index = pool.device
        self.uses_rng, self._moving = work.uses_rng, where.moving
        streams = side_streams(ops, index, "capture", work.streams)
        # These are aliases, so that a backend which holds its graph's tensors does not follow a later `.data =`.
        inputs = [value.detach() if isinstance(value, torch.Tensor) else value for value in args]
        for position in filter(lambda position: is_leased(args[position]), where.static):
            inputs[position] = not_owning(inputs[position])  # This graph would otherwise hold the lease for good.
        slots = bounds.sizes.input_slots() if bounds else {}
        self._values = bounds.sizes.values if bounds else ()
        sizes, made = Slots(self._values, ops, index), list[Any]()

        def issue(given: list[Any], sizes: Slots) -> Any:
            end = len(given) - fresh
            return work.record([*given[:end], *((sizes, bounds) if bounds else ()), *given[end:], *earlier()], streams)

        def record() -> None:
            with torch.inference_mode(False):
                for position in where.copied:
                    like = args[position]
                    inputs[position] = (
                        bounds.buffer(position, like.dtype) if bounds and position in slots else unfilled_like(like)
                    )
            made.append(issue(inputs, sizes))

        def record_again(moved: Sequence[Any]) -> Any:
            """This goes through ``.data``, so that a write which never runs does not count in a tensor's version."""
            others = dict(zip(where.moving, moved))
            given = [others.get(p, value).data if torch.is_tensor(value) else value for p, value in enumerate(inputs)]
            again = Slots(self._values, ops, index)
            return captured(ops, lambda: issue(given, again), streams, index, pool.handle, work.uses_rng)

        graph = captured(ops, record, streams, index, pool.handle, work.uses_rng)
        self.storages = storages = input_storages(inputs)
        self.copies = InputCopies({position: inputs[position] for position in where.copied}, slots, signature.mutated)
        moving = [inputs[position] for position in where.moving]
        bases = {base for kernel in sizes.kernels for _, base, _, _ in kernel.parameters}
        has_offsets = any(tensor.data_ptr() in bases for tensor in moving)
        bindings = Bindings(
            self.copies.targets(),
            self.copies.copy_in,
            pool.handle,
            record_again,
            uses_rng=work.uses_rng,
            has_custom_operators=signature.has_custom_operators,
            moving=() if has_offsets else moving,
            libraries_take_moving=not where.moves_fresh_results,
            sizes=sizes if bounds else None,
            kernels=sizes.kernels,
        )
        self.bound = ops.bind_graph(graph, bindings, index)
        self.why_not_moved = "a kernel's addresses follow its sizes" if has_offsets else self.bound.why_not_moved
        self._graph = graph  # A backend need not hold it.
        self._places = addresses.reader(where.moving)
        self._pointed_at = self._places(args)

        def is_callers(tensor: torch.Tensor) -> bool:
            sharing = storages.get(tensor.untyped_storage().data_ptr())
            return bool(sharing and sharing[0][1] not in where.copied)

        def as_kept(value: Any) -> Any:
            return _not_owning(value, is_callers)

        if isinstance(made[0], Tasks):
            self.bound = queued = QueuedGraph(self.bound, made[0], inputs, storages, as_kept)
            self.results = queued.results
        else:
            self.results = as_kept(made[0])

    def known_results(self, stream: Any) -> list[Any]:
        """Return the results of a speculable stage. A queued graph has none until it has run."""
        if not self.results:
            self.bound.launch(stream, list(self.copies.buffers.values()), self._values, True)
        return self.results

    def follow(self, args: Sequence[Any], stream: Any) -> None:
        """Point the graph at this call's moving tensors."""
        if self._moving and not self.why_not_moved and (places := self._places(args)) != self._pointed_at:
            self._pointed_at = b""  # The move may fail midway.
            try:
                self.bound.move(stream, [args[position] for position in self._moving])
            except RuntimeError as error:
                raise MoveRefused(str(error).partition("\n")[0]) from error
            self._pointed_at = places

    def launch(self, inputs: list[torch.Tensor], stream: Any, values: Sequence[Any], speculative: bool) -> bool:
        """Say whether it was launched. Only a speculative launch may be declined."""
        if 0 not in map(torch.Tensor.data_ptr, inputs) and self.bound.launch(stream, inputs, values, speculative):
            return True
        if speculative:
            return False
        for tensor in inputs:
            check_memory(tensor)
        raise DeviceError("The backend's BoundGraph refused a launch on the current stream.")

    def disown(self) -> None:
        """Let later captures use all of its memory. That is scratch for any graph which nothing leases."""
        self.results[:] = _not_owning(self.results, lambda tensor: True)
        self.copies.disown()


def _not_owning(value: Any, chosen: Callable[[torch.Tensor], bool]) -> Any:
    """Return a result in which the chosen tensors do not keep their memory alive."""
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(_not_owning(item, chosen) for item in value)
    return not_owning(value) if is_plain(value) and value.numel() and chosen(value) else value

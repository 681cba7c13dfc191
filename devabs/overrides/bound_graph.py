"""What changes between the launches of one captured graph, and the object that sets it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple


class KernelUpdate(NamedTuple):
    """The launch of a ``load_kernel`` binary whose numbers vary. A *slot* is an index into a launch's ``values``.

    Attributes:
        node: What ``last_kernel`` returned for it.
        grid: Three slots.
        parameters: For each ``(position, base, scale, slot)``, set that parameter to the low bytes of
            ``base + scale * values[slot]``.
    """

    node: Any
    grid: tuple[int, ...]
    parameters: Sequence[tuple[int, int, int, int]]


@dataclass(frozen=True)
class Bindings:
    """What ``bind_graph`` is told about a graph. Do not keep the object, which holds the caller's tensors alive.

    Attributes:
        copied: The dense buffers that inputs are copied into. Each comes with the slot that says how many of its
            elements to copy, or with None for all.
        copy_in: ``copy_in(inputs, values)`` makes those copies with torch's operators, on the current stream.
        pool: What the graph was captured into.
        uses_rng: As for ``capture``.
        has_custom_operators: Whether it calls operators that devabs does not know, and which may use a generator.
        moving: With ``relocation``, the tensors that ``move`` replaces. They are the very objects that the graph was
            captured with, and you may keep them only if ``launch`` queues your work.
        libraries_take_moving: Whether any of those may go to a library's kernel, whose parameters are opaque.
        record_again: ``record_again(tensors)`` captures the same work with others in place of ``moving``, into a graph
            that must never run. Comparing the two shows which parameters are addresses.
        sizes: With ``resizing``, the list that captured functions read their sizes from. If ``launch`` queues your
            work, put ``values`` into it just before they run.
        kernels: Otherwise, these say where the sizes go.
    """

    copied: Sequence[tuple[Any, int | None]]
    copy_in: Callable[[Sequence[Any], Sequence[Any]], None]
    pool: Any
    record_again: Callable[[Sequence[Any]], Any]
    uses_rng: bool = False
    has_custom_operators: bool = False
    moving: Sequence[Any] = ()
    libraries_take_moving: bool = True
    sizes: list[Any] | None = None
    kernels: Sequence[KernelUpdate] = ()


class BoundGraph:
    """Launches one captured graph. No method may change a launch that is already on the stream."""

    why_not_moved: str | None = None

    def __init__(self, ops: Any, graph: Any, bindings: Bindings, index: int) -> None:
        self.ops, self.graph, self.index = ops, graph, index
        self._copy_in = bindings.copy_in
        self._bound_replay = None
        if not (bindings.uses_rng or bindings.has_custom_operators or bindings.moving or bindings.sizes):
            self._bound_replay = ops.bind_replay(graph, [target for target, _ in bindings.copied], index)

    def launch(self, stream: Any, inputs: Sequence[Any], values: Sequence[Any], speculative: bool) -> bool:
        """Queue a copy of each input, which has its buffer's layout, and then ``replay``. Return True.

        Unless the device and the stream are current, and the stream is not being captured, return False and do nothing.
        """
        ops = self.ops
        if self._bound_replay and not ops.replay_is_wrapped:
            return self._bound_replay(stream, [tensor.data_ptr() for tensor in inputs])
        if ops.current_device() != self.index or ops.current_stream(self.index) != stream or ops.is_capturing(stream):
            return False
        self._copy_in(inputs, values)
        self.replay(stream, values, speculative)
        return True

    def replay(self, stream: Any, values: Sequence[Any], speculative: bool) -> None:
        """Queue one run at these sizes, which gets the random numbers that the captured work would.

        It moves the generator as far as that would, unless it is ``speculative``.
        """
        self.ops.replay(self.graph, stream)

    def commit_rng(self) -> bool:
        """Say whether the generator is as the last speculative launch left it. If so, move it past that launch."""
        raise NotImplementedError

    def move(self, stream: Any, tensors: Sequence[Any]) -> None:
        """Have later launches use these in place of ``moving``. They have the same layouts and alignment.

        Where sizes vary, so do the layouts. Raise ``RuntimeError`` with the reason if you cannot, and the graph is
        captured again. If that is known when it is bound, put the reason in ``why_not_moved``.
        """
        raise NotImplementedError

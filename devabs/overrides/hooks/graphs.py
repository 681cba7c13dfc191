"""The hooks that capture graphs and launch them."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

from devabs.overrides.bound_graph import Bindings, BoundGraph
from devabs.overrides.contract import hookspec
from devabs.overrides.hooks.streams import StreamHooks


class GraphHooks(StreamHooks):
    @hookspec
    def capture(
        self, fn: Callable[[], object], streams: Sequence[Any], index: int, pool: Any, uses_rng: bool = False
    ) -> Any:
        """Call ``fn`` with ``streams[0]`` current, record its device work without running it, and return a graph.

        ``fn`` forks to the other streams and joins them again. Its allocations come from ``pool``. Whether it returns
        or raises, the hook leaves the current stream as it was and the streams fit for another capture.

        ``uses_rng`` is true only with the capability ``draws``. The work then uses the device's default generator,
        which the capture must leave as it is. If the hook raises, random kernels are launched between graphs.
        """
        raise NotImplementedError

    @hookspec
    def replay(self, graph: Any, stream: Any) -> None:
        """Queue one run of a captured graph on the stream, which is the current one."""
        raise NotImplementedError

    @hookspec
    def is_capturing(self, stream: Any) -> bool:
        """Say whether the stream, which is the current one, is being captured by anyone."""
        return False

    @hookspec
    def bind_graph(self, graph: Any, bindings: Bindings, index: int) -> BoundGraph:
        """Return the ``BoundGraph`` through which devabs makes each launch of a captured graph.

        devabs asks once for each graph. The default copies the inputs in and calls ``replay``. To set more than inputs
        at a launch, return a subclass, and list what it sets in ``BackendInfo.binds``. Raise ``RuntimeError`` with the
        reason if you cannot bind this graph: each set of sizes then gets a graph of its own, or random kernels are
        launched between graphs.
        """
        return BoundGraph(self, graph, bindings, index)

    @hookspec
    def bind_replay(self, graph: Any, targets: Sequence[Any], index: int) -> Callable[[Any, list[int]], bool] | None:
        """Return a quicker way to fill a graph's inputs and replay it, or None to leave that to ``copy_`` and
        ``replay``.

        ``targets`` are those inputs: dense tensors on the device. The function takes a stream and an address for each.
        If the device and that stream are current, and the stream is not being captured, it queues a copy of each
        target's bytes from its address, then one run of the graph, and returns True. Otherwise it does nothing, and
        returns False.

        The default ``BoundGraph`` asks at most once for a graph, and only for one in which nothing else changes. It
        holds the graph as long as the function, and does not call that while a plugin wraps a hook for streams or of
        the ``capture`` capability.
        """
        return None

    @hookspec
    def last_kernel(self, stream: Any) -> Any:
        """Return what names, in a ``KernelUpdate``, the kernel that was just captured on the stream."""
        return None

    @hookspec
    def settings_key(self) -> Hashable:
        """Return the present values of the backend's own settings that a captured graph depends on.

        A graph is replayed only under the key that it was captured with. The flags of ``torch.backends`` need not be in
        it. It is called for each replay.
        """
        return None

    @hookspec
    def captures_collectives(self, group: Any) -> bool:
        """Say whether a graph can hold the collectives of a process group.

        The default is true only with ``launch``, since any other replay would skip a library's work on the host.
        """
        return self.queues_on_host

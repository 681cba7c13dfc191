"""The runtime hooks. Each function is a hook's specification, and its body is the hook's default.

An implementation may take any subset of the arguments, by name. ``ops`` is the backend's bound
``DeviceOpOverrides``. Streams and events are whatever objects the backend likes.
"""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from devabs.errors import DeviceError
from devabs.overrides.contract import BackendInfo, hookspec

if TYPE_CHECKING:
    from devabs.overrides.ops import DeviceOpOverrides as Ops


def _lacks(ops: Ops, hook: str, what: str) -> DeviceError:
    return DeviceError(f"The {ops.name!r} backend has no {what}: it does not implement the {hook} hook.")


@hookspec
def describe() -> BackendInfo:
    """Say what the backend is. It must not initialise a device."""
    raise NotImplementedError


@hookspec
def device_count(ops: Ops) -> int:
    """Count the usable devices, or raise ``BackendUnavailable`` with the reason why there are none."""
    raise NotImplementedError


@hookspec
def new_stream(ops: Ops, index: int, priority: int) -> Any:
    """Make a stream on a device. Two objects for one stream must compare and hash equal."""
    raise NotImplementedError


@hookspec
def current_stream(ops: Ops, index: int) -> Any:
    """Return this thread's current stream on a device. A new thread starts on the default stream."""
    raise NotImplementedError


@hookspec
def set_stream(ops: Ops, stream: Any) -> None:
    """Make a stream this thread's current one on its device. Other threads are not affected."""
    raise NotImplementedError


@hookspec
def new_event(ops: Ops, index: int, enable_timing: bool) -> Any:
    """Make an event. Until it is recorded it counts as complete."""
    raise NotImplementedError


@hookspec
def record_event(ops: Ops, event: Any, stream: Any) -> None:
    """Make the event stand for all work queued on the stream so far, in place of any earlier record."""
    raise NotImplementedError


@hookspec
def wait_event(ops: Ops, stream: Any, event: Any) -> None:
    """Hold the stream's later work until the event's latest record completes. Later records do not count."""
    raise NotImplementedError


@hookspec
def synchronize_event(ops: Ops, event: Any) -> None:
    """Block the host until the event is complete."""
    raise NotImplementedError


@hookspec
def synchronize_device(ops: Ops, index: int) -> None:
    """Block the host until every stream of the device is idle."""
    raise NotImplementedError


@hookspec
def query_event(ops: Ops, event: Any) -> bool:
    """Say, without blocking, whether the event is complete. The default blocks and answers True."""
    ops.synchronize_event(event)
    return True


@hookspec
def synchronize_stream(ops: Ops, stream: Any, index: int) -> None:
    """Block the host until the stream is idle. The default records an event and waits for it."""
    event = ops.new_event(index, False)
    ops.record_event(event, stream)
    ops.synchronize_event(event)


@hookspec
def query_stream(ops: Ops, stream: Any, index: int) -> bool:
    """Say whether the stream is idle. The default records an event, and gives that a millisecond to complete."""
    event = ops.new_event(index, False)
    ops.record_event(event, stream)
    if ops.query_event(event):
        return True
    time.sleep(0.001)  # an idle queue takes a moment too
    return ops.query_event(event)


@hookspec
def current_device(ops: Ops) -> int:
    """Return the index of this thread's current device. The default is for backends with one device."""
    return 0


@hookspec
def set_device(ops: Ops, index: int) -> None:
    """Make a device this thread's current one. The default is for backends with one device."""


@hookspec
def device_guard(ops: Ops, index: int) -> contextlib.AbstractContextManager[Any]:
    """Return a context that makes a device current, and restores the previous one however it is left."""
    return _guard(ops, index)


@contextlib.contextmanager
def _guard(ops: Ops, index: int) -> Iterator[None]:
    previous = ops.current_device()
    ops.set_device(index)
    try:
        yield
    finally:
        ops.set_device(previous)


@hookspec
def default_stream(ops: Ops, index: int) -> Any:
    """Return the stream that every thread starts on."""
    raise _lacks(ops, "default_stream", "default stream (use current_stream)")


@hookspec
def elapsed_time(ops: Ops, start: Any, end: Any) -> float:
    """Return the milliseconds between two complete timing events."""
    raise _lacks(ops, "elapsed_time", "event timing (time on the host instead)")


@hookspec
def priority_range(ops: Ops) -> tuple[int, int]:
    """Return the least and the most urgent priority. Requests outside them are clamped."""
    return (0, 0)


@hookspec
def native_handle(ops: Ops, stream: Any) -> int:
    """Return the integer by which kernels name the stream, such as a ``cudaStream_t`` or a ``sycl::queue*``.

    The default is 0 where tensors are on the host. On a device, where 0 may mean another stream, it raises.
    """
    if ops.info.torch_device != "cpu":
        raise _lacks(ops, "native_handle", "handle for its streams")
    return 0


@hookspec
def native_types(ops: Ops) -> tuple[type, type] | None:
    """Return torch's stream and event classes for this device, if the backend's own objects are of them."""
    return None


@hookspec
def record_stream(ops: Ops, tensor: Any, stream: Any) -> None:
    """Once the tensor is freed, keep its memory from reuse until the stream has done what it holds by then."""


@hookspec
def side_stream(ops: Ops, index: int) -> Any:
    """Make a stream for the compiler's own use, which no user can be handed. The default is ``new_stream``."""
    return ops.new_stream(index, 0)


@hookspec
def auto_streams(ops: Ops, replayed: bool) -> int:
    """Return how many streams ``streams="auto"`` may use, with or without replay. The default is 4."""
    return 4


@hookspec
def library_streams(ops: Ops, index: int) -> int | None:
    """Return how many of a graph's streams may call a BLAS library, if each of those takes a workspace.

    ``streams="auto"`` keeps to that, and to half in training and where sizes vary. The default, None, is no limit.
    """
    return None


@hookspec
def launch(ops: Ops, stream: Any, fn: Callable[[], object]) -> None:
    """Queue ``fn`` to run in stream order, with the stream and its device current.

    For backends whose kernels run on the host. An exception must be raised by the next host wait that depends on it.
    Without this hook, devabs makes the stream current and calls ``fn``, which is right when torch's operators queue
    their own work.

    ``fn`` may call any hook, also while other threads wait for it. On its own stream, a launch, a record or a wait
    happens at once. On another, it is queued as from any thread, and ``fn`` may wait for that.
    """
    raise NotImplementedError


@hookspec
def drain(ops: Ops, stream: Any, index: int) -> None:
    """Finish the stream's launches, since host code is about to run as its next work.

    Only used with ``launch``. It orders nothing for other streams. The default is ``synchronize_stream``.
    """
    ops.synchronize_stream(stream, index)


@hookspec
def observe(ops: Ops, name: str, reads: Sequence[Any], writes: Sequence[Any], waits: bool) -> None:
    """Learn which tensors a launch has just touched on the current stream. For checking tools.

    ``waits`` says that the host has waited for the stream to read a result, as ``Tensor.item`` does.
    """


@hookspec
def capture(ops: Ops, fn: Callable[[], object], streams: Sequence[Any], index: int, pool: Any) -> Any:
    """Call ``fn`` with ``streams[0]`` current, record its device work without running it, and return a graph.

    ``fn`` forks to the other streams and joins them again. Its allocations come from ``pool``. Whether it
    returns or raises, the hook leaves the current stream as it was and the streams fit for another capture.
    """
    raise NotImplementedError


@hookspec
def replay(ops: Ops, graph: Any, stream: Any) -> None:
    """Queue one run of a captured graph on the stream, which is the current one."""
    raise NotImplementedError


@hookspec
def capture_draws(ops: Ops, fn: Callable[[], object], streams: Sequence[Any], index: int, pool: Any) -> Any:
    """As ``capture``, for work that draws from the device's default generator, which the capture leaves as it is.

    Each ``replay`` of the graph draws what calling ``fn`` would, and moves the generator as far. If this raises, or
    the backend lacks it, random kernels are launched between graphs.
    """
    raise NotImplementedError


@hookspec
def replay_ahead(ops: Ops, graph: Any, stream: Any) -> Callable[[], bool]:
    """As ``replay``, for a graph from ``capture_draws``, but leave the generator as it is.

    Return a function that says whether it is still so, and if it is, moves it past the replay's draws.
    """
    raise NotImplementedError


@hookspec
def bind_replay(ops: Ops, graph: Any, targets: Sequence[Any], index: int) -> Callable[[Any, list[int]], bool] | None:
    """Return a quicker way to fill a graph's inputs and replay it, or None to leave that to ``copy_`` and ``replay``.

    ``targets`` are those inputs: dense tensors on the device. The function takes a stream and an address for each.
    If the device and that stream are current, and the stream is not being captured, it queues a copy of each target's
    bytes from its address, then one run of the graph, and returns True. Otherwise it does nothing, and returns False.

    devabs asks at most once for a graph, and only for one that draws no random numbers. It holds the graph as long as
    the function, and does not call that while a plugin wraps a hook for streams or of the ``capture`` capability.
    """
    return None


@hookspec
def is_capturing(ops: Ops, stream: Any) -> bool:
    """Say whether the stream, which is the current one, is being captured by anyone."""
    return False


@hookspec
def bind_addresses(
    ops: Ops, graph: Any, tensors: Sequence[Any], trials: Sequence[tuple[Any, Sequence[int]]], pool: Any, index: int
) -> Callable[[Any, list[Any]], None]:
    """Return ``move(stream, others)``, after which a graph's replays use other tensors in place of these.

    ``tensors`` are the very objects that it was captured with, and you may keep them only if ``launch`` queues your
    work. ``others`` have their layouts and alignment. Replays that are already on the stream must not change.

    Each trial is a capture of the same work into the same pool, never to be run, with the addresses that it had for
    those tensors: their own, twice a second set, and a third, which is the second again if only Triton kernels take
    the tensors. Neighbours in memory never move by the same amount. A backend with ``launch`` gets none. Raise
    ``RuntimeError`` with the reason, here or in ``move``, if the graph cannot be moved. It is then captured again.
    """
    raise NotImplementedError


@hookspec
def bind_sizes(
    ops: Ops,
    graph: Any,
    sizes: list[Any],
    kernels: Sequence[Any],
    targets: Sequence[tuple[Any, int | None]],
    index: int,
) -> Callable[[Any, list[int], Sequence[Any]], bool]:
    """Return ``replay(stream, addresses, values)``, which runs a graph at other sizes than it was captured with.

    It is like the function of ``bind_replay``, and is the only way that this graph is replayed. A *slot* is an index
    into ``values``. Each target comes with the slot that says how many of its elements to copy, or None for all.

    If ``launch`` queues your work, the captured functions read the list ``sizes``: put the values in it just before
    they run. Otherwise ``kernels`` has ``(node, grid, parameters)`` for each launch of a ``load_kernel`` binary whose
    numbers vary. ``node`` is from ``last_kernel``, and ``grid`` is three slots. For ``(position, base, scale, slot)``
    in ``parameters``, set that parameter's bytes to the low bytes of ``base + scale * values[slot]``.

    Replays that are already on the stream must not change. Raise ``RuntimeError`` with the reason if you cannot do
    this. Each set of sizes then gets a graph of its own.
    """
    raise NotImplementedError


@hookspec
def last_kernel(ops: Ops, stream: Any) -> Any:
    """Return what names, to ``bind_sizes``, the kernel that was just captured on the stream."""
    return None


@hookspec
def resizes_library_calls(ops: Ops) -> bool:
    """Say whether a captured call of a torch operator may get other sizes at each replay. Only asked under ``launch``.

    If not, matmuls run on padded rows, and any other such call needs a graph for each of its sizes, as on a GPU.
    """
    return True


@hookspec
def new_pool(ops: Ops, index: int) -> Any:
    """Make a memory pool for graphs that never run at the same time. It is dropped after the last of them."""
    return None


@hookspec
def pool_bytes(ops: Ops, pool: Any) -> int:
    """Return the device memory that a pool holds. The default, 0, leaves devabs to count its own buffers."""
    return 0


@hookspec
def trim_memory(ops: Ops, index: int) -> None:
    """Give the memory of dropped pools back to the device. Only called when the replay limit evicts graphs."""


@hookspec
def memory_info(ops: Ops, index: int) -> tuple[int, int] | None:
    """Return the bytes that no tensor occupies, and the most that tensors can, or None if that is not known.

    Memory that lies idle in a cache or in a pool counts as free. Graphs give way when little is, and the default replay
    limit follows the second figure.
    """
    return None


@hookspec
def watch_memory(ops: Ops, index: int, failed: Callable[[int], None]) -> None:
    """From now on, call ``failed`` with the size of each allocation that the device has no room for.

    It drops graphs, so do not call it from a thread that is capturing. devabs asks once for each device.
    """


@hookspec
def occupy(ops: Ops, stream: Any, seconds: float) -> None:
    """Keep the stream, which is the current one, busy for about so long, and return at once.

    Kernels that are queued behind it are timed without the host's gaps. The default does nothing.
    """


@hookspec
def own_kernel(
    ops: Ops, operator: str, calls: Sequence[Sequence[Any]], options: Mapping[str, Any], index: int
) -> Callable[..., object] | None:
    """Return a function that does these independent calls faster than torch's libraries, or None.

    With Triton, ``devabs.kernels.choice.choose(operator, calls, options, multiprocessors)`` answers with our kernels.

    Each call is a tuple of meta tensors. The function is given one tuple of real ones for each, and fills ``out`` on
    the current stream. A ``"product"`` is a matmul: ``(left, right, out)`` or ``(bias, left, right, out)``, as in
    ``mm``, ``bmm`` and ``addmm``. A ``"convolution"`` is ``(image, weight, out)``, with ``stride`` and ``padding`` in
    ``options``. An ``"attention"`` is ``(query, key, value, out)`` or ``(bias, query, key, value, out)``, with
    ``scale`` and ``causal``, as in ``scaled_dot_product_attention`` with ``enable_gqa``. If ``options`` has a
    ``floor``, a score below that counts as minus infinity, as it does in the library's kernel. ``"square sums"`` is
    ``(*tensors, out)``: fill that float32 vector with any numbers that add up to the squares of all their elements.

    If you decline attention with one query, it is offered as ``"attention parts"``, with a float32 tensor of
    ``(batch, heads, parts, width + 16)`` in place of ``out``, and then ``"attention sum"``, which is ``(that, out)``.
    What the first leaves there for the second is up to you.

    A ``"product with tail"`` or ``"convolution with tail"`` is one call and its epilogue, the pointwise kernel that
    takes its result. ``options["tail"]`` holds that as two Triton functions, and your function gets a second tuple,
    ``more``, for them.
    Take ``out`` as ``m`` dense rows of ``n`` columns or channels, and a tile's ``row`` and ``column`` as indices of the
    shapes ``(R, 1)`` and ``(1, C)``. Call ``fetched = fetch(row, column, m, n, more)`` before a tile's sum, and
    ``finish(total, fetched, row, column, m, n, out, more)`` in place of its store.

    Each of these after ``"sized "``, as in ``"sized product"``, is a call whose sizes vary,
    and needs ``load_kernel``. Their tensors are stand-ins with ``shape``, ``stride``,
    ``storage_offset``, ``dtype``, ``dim``, ``numel``, ``nbytes``, ``is_contiguous``, ``expand`` and ``[None]``. A size
    that varies takes ``+ - * // %``, and ``size.factor(n)`` is the greatest divisor of ``n`` that always divides it.
    ``==`` says whether two are always equal. ``int`` and ``<`` go by a typical value, so in this hook let them decide
    speed alone. The function gets the stand-ins too, and makes one Triton launch. ``options["pads"]`` says whether the
    library could do the call on padded rows. If not, None means a capture for each size.

    ``"depthwise convolution"`` and ``"grouped convolution"`` are like ``"convolution"``, with or without a tail.

    For a decoder, ``"row stores"`` is ``(index, row, cache)``: store the row at that position of the cache's third
    dimension. ``"extended attention parts"`` has ``index, key, value`` before its last tensor, and must attend as if
    those were stored already. With ``" with heads"`` after either kind of parts or a ``"product"``,
    ``options["heads"]`` has a Triton function ``produce(index, is_stored, more)`` for some of ``left``, ``query``,
    ``key`` and ``value``. Call it in place of loading those flat indices, and have ``is_stored`` true in one block for
    each. ``options["constant"]`` says that no launch of the graph writes a product's ``right``.

    Return None for any other operator. If there is a ``kernel_prologue``, the function is one kernel that waits so too.
    If there is a ``load_kernel``, it is also called on the meta tensors, for the binary of its Triton launch.
    """
    return None


@hookspec
def kernel_prologue(ops: Ops, index: int) -> str:
    """Return Triton statements that wait until the kernel before has finished, then let the next one start.

    They go at the top of generated kernels. Return ``""`` for a device that cannot do that.
    """
    return ""


@hookspec
def start_early(ops: Ops, stream: Any) -> contextlib.AbstractContextManager[Any]:
    """Return a context in which one kernel, or none, is captured that may start before the stream's last has ended.

    That is programmatic dependent launch. Both kernels begin with the ``kernel_prologue``.
    """
    return contextlib.nullcontext()


@hookspec
def abi_table(ops: Ops) -> int | None:
    """Return the address of a native ``DevabsBackend`` table, as ``devabs/abi.h`` declares it, that is never freed.

    It must agree with the Python hooks. With None, the C ABI calls those, and takes the GIL.
    """
    return None


@hookspec
def load_kernel(ops: Ops, image: bytes, name: str, sizes: Sequence[int], shared: int, index: int) -> tuple[int, int]:
    """Load a Triton kernel's binary on a device, for good, and return what launches it and its own handle.

    The first is the address of a C function ``int (handle, x, y, z, threads, 1, 1, shared, stream, parameters, NULL)``
    that returns 0, as ``cuLaunchKernel`` and ``hipModuleLaunchKernel`` are. ``shared`` is the kernel's dynamic
    shared memory, and ``sizes`` are those of its parameters, in bytes. Raise ``OSError`` if it takes others.
    """
    raise NotImplementedError


@hookspec
def binary_format(ops: Ops, index: int) -> tuple[str, int] | None:
    """Return which of Triton's files ``load_kernel`` takes, by its suffix, and the threads of a warp on a device.

    The default, None, leaves both to Triton's backend for the device.
    """
    return None

"""CUDA graph capture that leaves the rest of the process alone."""

import contextlib
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from devabs.backends.cuda import driver, synchronizes, workspaces
from devabs.backends.torch_device import capture_with, pool_segments
from devabs.compat import versions

USE_TORCH_GRAPH = not versions.CUDA_GRAPH_HOLDS_THE_GENERATOR  # Otherwise we capture through the driver.
_WORTH_EMPTYING = 128 << 20  # To free the allocator's cache is to wait for the device, which pays above so many bytes.


class Pool:
    """A private pool of torch's allocator, held open from creation until it is dropped."""

    def __init__(self, index: int) -> None:
        self.index, self.id = index, torch.cuda.graph_pool_handle()
        torch._C._cuda_beginAllocateCurrentThreadToPool(index, self.id)
        torch._C._cuda_endAllocateToPool(index, self.id)
        self._mapped: set[int] = set()  # These are its expandable segments.
        weakref.finalize(self, _release, index, self.id, self._mapped).atexit = False
        # Only a CUDAGraph holds the pool's twin for pinned memory, which torch refuses to use again once none does.
        self.holder: torch.cuda.CUDAGraph | None = None
        self._is_new = True

    def size(self) -> int:
        segments = pool_segments(torch.cuda, self.id)
        self._mapped.update(segment["address"] for segment in segments if segment["is_expandable"])
        return sum(segment["total_size"] for segment in segments)

    def ranges(self) -> list[range]:
        segments = pool_segments(torch.cuda, self.id)
        return [range(segment["address"], segment["address"] + segment["total_size"] + 1) for segment in segments]

    def make_room(self) -> None:
        """Once, free what the call before the capture left cached, which the pool can neither use nor reclaim."""
        is_new, self._is_new = self._is_new, False
        reserved, allocated = torch.cuda.memory_reserved, torch.cuda.memory_allocated
        if is_new and reserved(self.index) - allocated(self.index) > _WORTH_EMPTYING:
            torch.cuda.empty_cache()


def _release(index: int, pool: tuple[int, int], mapped: set[int]) -> None:
    # Unmapping such a segment waits for the stream that captured, and not for the one that replays.
    if mapped and not torch.cuda.is_current_stream_capturing():
        torch.cuda.synchronize(index)
    torch._C._cuda_releasePool(index, pool)


class TorchGraph:
    """``torch.cuda.CUDAGraph``, on a pool of ours."""

    def __init__(self, pool: Pool) -> None:
        self._pool, self.graph = pool, torch.cuda.CUDAGraph(keep_graph=True)
        pool.holder = pool.holder or self.graph

    def capture_begin(self) -> None:
        with torch.inference_mode(False):  # Each replay writes the generator's tensors, which this makes.
            self.graph.capture_begin(pool=self._pool.id, capture_error_mode="thread_local")

    def capture_end(self) -> None:
        try:
            self.graph.capture_end()
        except RuntimeError as error:
            if versions.FAILED_CAPTURE_KEEPS_ALLOCATING:
                try:
                    torch._C._cuda_endAllocateToPool(self._pool.index, self._pool.id)
                except RuntimeError as refusal:  # torch had got past that point.
                    error.add_note(str(refusal))
            if versions.FAILED_CAPTURE_KEEPS_ITS_POOL:
                torch._C._cuda_releasePool(self._pool.index, self._pool.id)
            raise


class DriverGraph:
    """``torch.cuda.CUDAGraph`` without the generator. A random draw fails the capture, so none can repeat."""

    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._executable = None
        self._destroy_executable: Callable[[], object] = lambda: None

    def _stream(self) -> int:
        return torch._C._cuda_getCurrentRawStream(self._pool.index)

    def capture_begin(self) -> None:
        driver.begin_capture(self._stream())
        torch._C._cuda_beginAllocateCurrentThreadToPool(self._pool.index, self._pool.id)

    def capture_end(self) -> None:
        try:
            self._graph = driver.call("cuStreamEndCapture", self._stream())
        finally:
            torch._C._cuda_endAllocateToPool(self._pool.index, self._pool.id)
            torch._C._cuda_releasePool(self._pool.index, self._pool.id)
        weakref.finalize(self, driver.call, "cuGraphDestroy", self._graph).atexit = False

    def raw_cuda_graph(self) -> int:
        return int(self._graph)

    def raw_cuda_graph_exec(self) -> int:
        return int(self._executable or 0)

    def instantiate(self) -> None:
        """Replace the executable, as ``CUDAGraph`` does."""
        self._destroy_executable()
        self._executable = driver.call("cuGraphInstantiate", self._graph, 0)
        self._destroy_executable = finalizer = weakref.finalize(
            self, driver.call, "cuGraphExecDestroy", self._executable
        )
        finalizer.atexit = False

    def replay(self) -> None:
        if self._executable is None:
            self.instantiate()
        driver.call("cuGraphLaunch", self._executable, self._stream() or driver.LEGACY_STREAM)


@contextlib.contextmanager
def start_early(stream: int) -> Iterator[None]:
    """Give the next kernel a programmatic edge. Done on the graph, it needs nothing of the kernel's launcher."""
    before = driver.last_nodes(stream)
    if chained := len(before) == 1 and driver.is_kernel(before[0]):
        driver.depend_on(stream, before[0], programmatic=True)
    yield
    if chained and driver.last_nodes(stream) == before:  # An empty grid launches nothing, and the next may not wait.
        driver.depend_on(stream, before[0], programmatic=False)


def capture(
    fn: Callable[[], object], streams: Sequence[torch.cuda.Stream], pool: Pool, through_torch: bool = False
) -> Any:
    if (allocator := torch.cuda.get_allocator_backend()) == "cudaMallocAsync":
        # Its graphs own their memory, and freeing a tensor of one that has not run aborts the process.
        raise NotImplementedError(f"replay needs torch's own allocator, and PYTORCH_CUDA_ALLOC_CONF chose {allocator}")
    # cuBLAS workspaces must land in the graph's own pool, or whoever clears them frees memory under the graph.
    workspaces.forget(streams)
    pool.make_room()
    try:
        with synchronizes.held_back():
            if USE_TORCH_GRAPH or through_torch:
                graph = capture_with(TorchGraph(pool), torch.cuda, fn, streams).graph
            else:
                graph = capture_with(DriverGraph(pool), torch.cuda, fn, streams)
        return graph
    finally:
        workspaces.forget(streams)

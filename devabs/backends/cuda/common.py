"""What ``torch.cuda`` offers on NVIDIA's and AMD's GPUs alike."""

import weakref
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch

from devabs.backends.cuda import graphs
from devabs.backends.torch_device import TorchDeviceBackend
from devabs.overrides import BackendInfo, hookimpl


class TorchCuda(TorchDeviceBackend):
    name = device_type = "cuda"
    binds: tuple[str, ...]
    new_raw_stream: Callable[[int], int]  # This makes a stream on a device, which does not wait for the default stream.

    def __init__(self) -> None:
        self._known: dict[tuple[int, int, int], torch.cuda.Stream] = {}
        self._spare: dict[int, list[int]] = defaultdict(list)

    @hookimpl
    def describe(self) -> BackendInfo:
        return BackendInfo(
            self.name,
            torch_device="cuda",
            contract=1,
            multi_stream_capture=True,
            binds=self.binds,
            max_grid=(2**31 - 1, 65535, 65535),
        )

    @hookimpl
    def current_device(self) -> int:
        return torch._C._cuda_getDevice() if self._known else torch.cuda.current_device()

    @hookimpl
    def current_stream(self, index: int) -> torch.cuda.Stream:
        # Building torch's object costs several times the look-up.
        if not self._known:
            torch.cuda.init()
        key = torch._C._cuda_getCurrentStream(index)
        if key not in self._known:
            self._known[key] = torch.cuda.current_stream(index)
        return self._known[key]

    @hookimpl
    def record_event(self, event: Any, stream: torch.cuda.Stream) -> None:
        if type(event) is super:  # For a devabs.Event, going round torch's Python layer pays for ours.
            torch._C._CudaEventBase.record(event.__self__, stream)  # type: ignore[attr-defined]
        else:
            event.record(stream)

    @hookimpl
    def wait_event(self, stream: torch.cuda.Stream, event: Any) -> None:
        if type(event) is super:
            torch._C._CudaEventBase.wait(event.__self__, stream)  # type: ignore[attr-defined]
        else:
            event.wait(stream)

    @hookimpl
    def default_stream(self, index: int) -> torch.cuda.Stream:
        return torch.cuda.default_stream(index)

    @hookimpl
    def priority_range(self) -> tuple[int, int]:
        torch.cuda.init()
        return torch.cuda.Stream.priority_range()  # type: ignore[call-arg]

    @hookimpl
    def native_handle(self, stream: torch.cuda.Stream) -> int:
        return stream.cuda_stream

    @hookimpl
    def codegen_native_handle(self, stream: str) -> str:
        return f"{stream}.cuda_stream"

    @hookimpl
    def side_stream(self, index: int) -> torch.cuda.Stream:
        # torch deals its streams out of a pool of 32, so one of those would be the user's under another name.
        # Ours are recycled and never destroyed, since torch's allocator remembers the streams that it has seen.
        spare = self._spare[index]
        raw = spare.pop() if spare else self.new_raw_stream(index)
        stream = torch.cuda.ExternalStream(raw, index)
        stream.lease = lease = _Lease()  # type: ignore[attr-defined]
        weakref.finalize(lease, spare.append, raw)
        return stream

    @hookimpl
    def auto_streams(self, replayed: bool) -> int:
        return 8 if replayed else 1  # Without replay the host is the bottleneck, and events only add to its work.

    @hookimpl
    def library_streams(self) -> int:
        return 4  # Each takes a workspace of cuBLAS or hipBLAS: 32 MiB on Hopper.

    @hookimpl
    def new_pool(self, index: int) -> graphs.Pool:
        return graphs.Pool(index)

    @hookimpl
    def pool_bytes(self, pool: graphs.Pool) -> int:
        return pool.size()

    @hookimpl
    def memory_info(self, index: int) -> tuple[int, int]:
        free, total = torch.cuda.mem_get_info(index)
        if torch.cuda.get_allocator_backend() == "native":
            total = int(total * torch.cuda.get_per_process_memory_fraction(index))
        return min(free + torch.cuda.memory_reserved(index), total) - torch.cuda.memory_allocated(index), total

    @hookimpl
    def watch_memory(self, index: int, failed: Callable[[int], None]) -> None:
        def observer(device: int, size: int, *_: int) -> None:
            if device == index and not torch.cuda.is_current_stream_capturing():
                failed(size)

        if torch.cuda.get_allocator_backend() == "native":
            torch._C._cuda_attach_out_of_memory_observer(observer)  # type: ignore[attr-defined]

    @hookimpl
    def replay(self, graph: Any) -> None:
        graph.replay()

    @hookimpl
    def captures_collectives(self, group: Any) -> bool:
        return bool(group._get_backend(torch.device("cuda")).name().startswith("nccl"))

    @hookimpl
    def is_capturing(self) -> bool:
        return torch._C._cuda_isCurrentStreamCapturing()

    @hookimpl
    def abi_table(self) -> int | None:
        torch.cuda.init()
        return self.torch_table

    @hookimpl
    def cpp_preamble(self) -> str:
        return ""  # The defaults call the native table.

    @hookimpl
    def occupy(self, seconds: float) -> None:
        torch.cuda._sleep(int(seconds * 2e9))


class _Lease:
    """Lives as long as one use of a raw stream."""

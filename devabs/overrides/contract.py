"""The contract's version, its markers, and how a backend introduces itself."""

from dataclasses import KW_ONLY, dataclass

import pluggy

CONTRACT_VERSION = 1
PROJECT = "devabs"

hookimpl = pluggy.HookimplMarker(PROJECT)
hookspec = pluggy.HookspecMarker(PROJECT)(firstresult=True)

REQUIRED = (
    "describe",
    "device_count",
    "new_stream",
    "current_stream",
    "set_stream",
    "new_event",
    "record_event",
    "wait_event",
    "synchronize_event",
    "synchronize_device",
)

# Native code stands for these, so it is not used while a plugin wraps any of them.
STREAM_HOOKS = {"current_device", "set_device", "device_guard", "current_stream", "set_stream", "native_handle"}
STREAM_HOOKS |= {"side_stream", "record_stream", "new_event", "record_event", "wait_event", "launch", "drain"}

# A backend has a capability when it implements all of these hooks, and may not implement only some.
CAPABILITIES = {
    "devices": ("current_device", "set_device"),
    "default_stream": ("default_stream",),
    "query": ("query_event",),
    "timing": ("elapsed_time",),
    "priorities": ("priority_range",),
    "native_handle": ("native_handle",),
    "launch": ("launch",),
    "observe": ("observe",),
    "record_stream": ("record_stream",),
    "native": ("native_types",),
    "capture": ("capture", "replay", "is_capturing"),
    "bound_replay": ("bind_replay",),
    "memory_info": ("memory_info",),
    "own_kernels": ("own_kernel",),
    "subgraphs": ("compile_subgraph",),
    "eager_operators": ("runs_eagerly",),
    "early_start": ("kernel_prologue", "start_early"),
    "native_abi": ("abi_table",),
    "cpp": ("cpp_preamble",),
    "binary_kernels": ("load_kernel",),
}
# A backend declares these in ``BackendInfo.binds``.
BINDS = ("draws", "relocation", "resizing")
ALL_CAPABILITIES = frozenset({*CAPABILITIES, *BINDS, "multi_stream_capture"})


@dataclass(frozen=True)
class BackendInfo:
    """What the ``describe`` hook returns.

    Attributes:
        name: What users pass as ``device``.
        torch_device: The torch device type of the backend's tensors: ``"cpu"`` for a simulator.
        contract: The contract version that the plugin was written against. Write the number itself.
        multi_stream_capture: Whether one captured graph may fork to other streams and join them again.
        one_stream: Whether the device runs all work in the order in which it is issued. devabs then adds no streams.
        binds: What its ``BoundGraph`` can set at a launch: the generator's state (``"draws"``), addresses
            (``"relocation"``) and sizes (``"resizing"``). Each is a capability.
        resizes_library_calls: With ``launch``, whether a captured call of a torch operator may get other sizes at each
            replay. If not, matmuls run on padded rows and other such calls need a graph for each size, as on a GPU.
        max_grid: The most blocks along each axis of a ``load_kernel`` binary's launch.
        max_graphs: The most captured graphs that a device can hold at a time, or None. Further calls are not replayed.
    """

    name: str
    _: KW_ONLY
    torch_device: str
    contract: int = 1
    multi_stream_capture: bool = False
    one_stream: bool = False
    binds: tuple[str, ...] = ()
    resizes_library_calls: bool = True
    max_grid: tuple[int, int, int] = (65535, 65535, 65535)
    max_graphs: int | None = None

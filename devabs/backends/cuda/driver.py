"""The few calls into NVIDIA's driver that torch does not expose, through ``cuda-bindings``."""

import contextlib
import ctypes
import functools
from collections.abc import Callable, Iterator, Sequence
from importlib import metadata
from typing import Any

import torch

from devabs.errors import DeviceError

LEGACY_STREAM = 1  # torch's default stream. A setting of the bindings can make 0 mean another.
_STATIC_SHARED = 48 << 10  # A kernel must ask for more bytes than these.
_EDGE_DATA, _PARAMETER_INFO = 12030, 12040  # These are the drivers that brought them.


@functools.cache
def api() -> Any:
    """Import the bindings on first use. torch's builds for CUDA on Linux install those that match them."""
    major = str(torch.version.cuda).partition(".")[0]
    found = next((each.version for each in metadata.distributions(name="cuda-bindings")), "none")
    if found.partition(".")[0] != major:
        raise DeviceError(
            f"devabs needs cuda-bindings {major} beside torch {torch.__version__}, and finds {found}. "
            f"Install it with: pip install 'cuda-bindings=={major}.*'"
        )
    from cuda.bindings import driver

    return driver


def call(name: str, *args: Any) -> Any:
    """Return a function's one result, or the list of them. Bindings for CUDA 13 have dropped the names' versions."""
    status, *results = (getattr(api(), name, None) or getattr(api(), name.rpartition("_v")[0]))(*args)
    if status:
        raise error(name, status)
    return results[0] if len(results) == 1 else results


def error(name: str, status: int) -> RuntimeError:
    text = api().cuGetErrorString(api().CUresult(status))[1]
    return RuntimeError(f"{name}: {(text or b'unknown error').decode()} ({int(status)})")


@contextlib.contextmanager
def bound_to(index: int) -> Iterator[None]:
    with torch.cuda.device(index):
        torch.cuda.mem_get_info(index)  # This runtime call binds the device's context to this thread.
        yield


def load_function(image: bytes, name: str) -> Any:
    """Load a binary or PTX text in the current context, for good."""
    return call("cuModuleGetFunction", call("cuModuleLoadData", image), name.encode())


def load_kernel(image: bytes, name: str, sizes: Sequence[int], shared: int) -> tuple[int, int]:
    """Return the address of ``cuLaunchKernel``, and the kernel's handle in the current context."""
    try:
        function = load_function(image, name)
        if shared > _STATIC_SHARED:
            most = api().CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            call("cuFuncSetAttribute", function, most, shared)
    except RuntimeError as cause:
        raise OSError(f"the driver cannot load {name}: {cause}") from cause
    if call("cuDriverGetVersion") >= _PARAMETER_INFO:
        if (taken := [size for _, size in parameter_layout(function)]) != list(sizes):
            raise OSError(f"{name} takes parameters of {taken} bytes, not {list(sizes)}")
    return _address_of("cuLaunchKernel"), int(function)


def _address_of(name: str) -> int:
    legacy = api().CUdriverProcAddress_flags.CU_GET_PROC_ADDRESS_LEGACY_STREAM
    return int(call("cuGetProcAddress", name.encode(), 12000, int(legacy))[0])


@functools.cache
def direct(name: str, count: int) -> Callable[..., int]:
    """Return a function of so many pointers, which gives its status. The bindings take longer to make that an enum."""
    return ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_void_p] * count)(_address_of(name))


def parameter_layout(function: Any) -> list[tuple[int, int]]:
    """Return the offset and the size of each of a kernel's parameters."""
    taken = list[tuple[int, int]]()
    while not (answer := api().cuFuncGetParamInfo(function, len(taken)))[0]:
        taken.append(answer[1:])
    if answer[0] != api().CUresult.CUDA_ERROR_INVALID_VALUE:  # That is the answer for one past the last.
        raise error("cuFuncGetParamInfo", answer[0])
    return taken


def new_stream(index: int) -> int:
    with bound_to(index):
        return int(call("cuStreamCreate", int(api().CUstream_flags.CU_STREAM_NON_BLOCKING)))


def begin_capture(stream: int) -> None:
    call("cuStreamBeginCapture", stream, api().CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)


def executable_of(graph: Any) -> Any:
    return api().CUgraphExec(graph.raw_cuda_graph_exec())


def nodes(graph: int, which: str = "cuGraphGetNodes") -> list[Any]:
    count = call(which, graph)[1]
    return call(which, graph, count)[0] if count else []


def kernel_launch(function: Any, grid: tuple[int, int], threads: int, parameters: int) -> Any:
    launch = api().CUDA_KERNEL_NODE_PARAMS()
    launch.func, launch.kernelParams, (launch.gridDimX, launch.gridDimY) = function, parameters, grid
    launch.blockDimX, launch.blockDimY, launch.blockDimZ, launch.gridDimZ = threads, 1, 1, 1
    return launch


def put_first(graph: int, launches: Sequence[Any]) -> list[Any]:
    """Add kernels that all of the graph's work waits for, and return their nodes."""
    roots = nodes(graph, "cuGraphGetRootNodes")
    added = [call("cuGraphAddKernelNode", graph, None, 0, launch) for launch in launches]
    for node in added:
        for root in roots:
            call("cuGraphAddDependencies_v2", graph, [node], [root], None, 1)
    return added


def has_edge_data() -> bool:
    return bool(call("cuDriverGetVersion") >= _EDGE_DATA)


def last_nodes(stream: int) -> list[int]:
    """Return the nodes that the next one captured on this stream will depend on."""
    status, _, _, found, *_ = call("cuStreamGetCaptureInfo_v3", stream or LEGACY_STREAM)
    return list(map(int, found)) if status == api().CUstreamCaptureStatus.CU_STREAM_CAPTURE_STATUS_ACTIVE else []


def is_kernel(node: int) -> bool:
    return bool(call("cuGraphNodeGetType", node) == api().CUgraphNodeType.CU_GRAPH_NODE_TYPE_KERNEL)


def depend_on(stream: int, node: int, programmatic: bool) -> None:
    """Make one node all that the stream's next depends on."""
    edge, flags = api().CUgraphEdgeData(), api().CUstreamUpdateCaptureDependencies_flags
    if programmatic:
        edge.from_port = api().CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC
        edge.type = int(api().CUgraphDependencyType.CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC)
    replace = int(flags.CU_STREAM_SET_CAPTURE_DEPENDENCIES)
    call("cuStreamUpdateCaptureDependencies_v2", stream, [api().CUgraphNode(node)], [edge], 1, replace)

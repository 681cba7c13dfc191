"""Gives a process one of the torch devices in native/. The CPU does their work, on real queues."""

import ctypes
import functools
import importlib
import sys
import types
from pathlib import Path

import torch

from devabs.building import shared_library, torch_flags

SOURCES = Path(__file__).parent / "native"


def _loaded(name, *flags):
    flags = [*torch_flags("c10", "torch_cpu"), "-O0", f"-I{SOURCES}", *flags]
    return ctypes.CDLL(shared_library(SOURCES / name, flags, torch.__version__ + (SOURCES / "tensors.hpp").read_text()))


def _generate_no_kernels():
    """None could run, so Inductor's wrappers call operators. As a default, since a setting is for one thread."""
    importlib.import_module("torch._inductor.config")._config["fallback_by_default"].default = True


def install_npu(streams=32, compiles=True):
    """A vendor's "npu" that is shaped like torch's OpenReg example: its module has no streams and no events."""
    from torch._inductor.codegen import common
    from torch._inductor.codegen.cpp import CppScheduling
    from torch._inductor.codegen.wrapper import PythonWrapperCodegen

    library, module = _loaded("accelerator.cpp"), types.ModuleType("npu")
    library.waits.restype = ctypes.c_char_p
    torch.utils.rename_privateuse1_backend("npu")
    library.install_private_use(b"NPU", streams)
    vars(module).update(
        is_available=lambda: True,
        device_count=lambda: 2 if streams > 1 else 1,
        current_device=torch.accelerator.current_device_index,
        device=torch.accelerator.device_index,
        _is_in_bad_fork=lambda: False,
        manual_seed_all=lambda seed: None,
        get_rng_state=lambda *device: torch.zeros(0),
        set_rng_state=lambda *state: None,
        get_amp_supported_dtype=lambda: [torch.bfloat16],
    )
    torch._register_device_module("npu", module)

    class Text(common.DeviceOpOverrides):
        import_get_raw_stream_as = staticmethod(lambda name: "")
        set_device = staticmethod(lambda index: "pass")
        device_guard = staticmethod(lambda index: f"torch.npu.device({index})")

    if compiles:
        _generate_no_kernels()
        common.register_backend_for_device("npu", CppScheduling, PythonWrapperCodegen)
        common.register_device_op_overrides("npu", Text())
    return library


def install_mps():
    """Under torch's own Python layer and Inductor's own wrapper for MPS."""
    _loaded("accelerator.cpp").install_mps()
    torch._C._has_mps, torch._C._mps_is_available, torch._C._mps_is_in_bad_fork = True, lambda: True, lambda: False
    torch._C._mps_get_default_generator = torch.Generator
    torch._C._mps_deviceSynchronize = torch.accelerator.synchronize
    torch.backends.mps.is_available.cache_clear()
    _generate_no_kernels()


class _XpuStream(torch.Stream):
    def __new__(cls, priority=0, **identity):
        return super().__new__(cls, **identity) if identity else super().__new__(cls, "xpu", priority=priority)

    @property
    def sycl_queue(self):
        return torch.Stream.native_handle.__get__(self)


class _XpuEvent(torch.Event):
    """As torch's own, it has a second event beside its base's."""

    sycl_event = 0

    def __new__(cls, enable_timing=False):
        self = super().__new__(cls, "xpu")
        self.event = torch.Event("xpu", enable_timing=enable_timing)
        return self

    def record(self, stream):
        self.event.record(stream)

    def wait(self, stream):
        self.event.wait(stream)

    def query(self):
        return self.event.query()

    def synchronize(self):
        self.event.synchronize()

    def elapsed_time(self, end):
        return self.event.elapsed_time(end.event)


class _XpuGraph:
    """SYCL has no graphs on the CPU, so this lists host tasks. Like torch's, it holds the generator meanwhile."""

    def __new__(cls, keep_graph):
        return super().__new__(cls)

    def capture_begin(self, pool):
        self.state = torch.xpu.default_generators[torch.xpu.current_device()].state
        self.state.is_capturing, self.tasks = True, ctypes.c_void_p(_xpu().graph_begin())

    def capture_end(self):
        self.state.is_capturing = False
        _xpu().graph_end(self.tasks)

    def replay(self):
        _xpu().graph_replay(self.tasks)


class _Generator(torch.Generator):
    def __new__(cls, state=None):
        return super().__new__(cls)

    def __init__(self, state=None):
        self.state = state or types.SimpleNamespace(is_capturing=False)

    def clone_state(self):
        return _Generator()

    def graphsafe_get_state(self):
        return _Generator(self.state)

    def graphsafe_set_state(self, other):
        self.state = other.state


@functools.cache
def _xpu():
    from devabs_sycl.runtime import prepare

    library = _loaded("xpu.cpp", "-DC10_USING_CUSTOM_GENERATED_MACROS", *prepare())
    library.graph_begin.restype = ctypes.c_void_p
    return library


def install_xpu():
    """Bind torch's guard for XPU as a build for it does, and import torch's own Python layer again over that."""
    _xpu().install()
    generic = torch._C

    def exchange(index):
        return generic._accelerator_exchangeDevice(index) if index >= 0 else -1

    def current_stream(index):
        stream = generic._accelerator_getStream(index)
        return stream.stream_id, stream.device_index, stream.device_type

    natives = {
        "_has_xpu": True,
        "_XpuStreamBase": _XpuStream,
        "_XpuEventBase": _XpuEvent,
        "_XpuDeviceProperties": type("Properties", (), {}),
        "_XPUGraph": _XpuGraph,
        "_xpu_memoryStats": lambda index: {"allocated_bytes": {"all": {"current": 512}}},
        "_xpu_init": lambda: None,
        "_xpu_emptyCache": lambda: None,
        "_xpu_isInBadFork": lambda: False,
        "_xpu_getDeviceCount": lambda: 2,
        "_xpu_getDevice": generic._accelerator_getDeviceIndex,
        "_xpu_setDevice": exchange,
        "_xpu_exchangeDevice": exchange,
        "_xpu_maybeExchangeDevice": exchange,
        "_xpu_getCurrentStream": current_stream,
        "_xpu_getCurrentRawStream": lambda index: generic._accelerator_getStream(index).native_handle,
        "_xpu_setStream": lambda **identity: generic._accelerator_setStream(torch.Stream(**identity)),
        "_xpu_synchronize": generic._accelerator_synchronizeDevice,
        "_xpu_isCurrentStreamCapturing": lambda: bool(_xpu().is_capturing()),
        "_xpu_graph_pool_handle": lambda: (0, 1),
        "_xpu_memorySnapshot": lambda pool: {"segments": [{"segment_pool_id": (0, 1), "total_size": 512}]},
    }
    vars(generic).update(natives)
    generic._dynamo.guards._empty_strided_xpu = lambda *shape: torch.empty_strided(
        *shape[:2], dtype=shape[2], device="xpu"
    )
    for name in [name for name in sys.modules if name.startswith("torch.xpu")]:
        del sys.modules[name]
    torch.xpu = importlib.import_module("torch.xpu")
    torch.xpu.default_generators = _Generator(), _Generator()
    torch.xpu._get_device_properties = lambda index: types.SimpleNamespace(total_memory=12 << 30, name="SYCL's CPU")
    importlib.import_module("torch._inductor.scheduler").has_triton = lambda: True
    _generate_no_kernels()

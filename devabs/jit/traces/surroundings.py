"""What a trace and its kernels depend on outside the frame: versions, settings, modes and devices."""

import importlib.util
import platform
from collections.abc import Callable
from typing import Any

import numpy
import torch
from torch._dynamo import utils
from torch._functorch import config as functorch_config
from torch._inductor import config as inductor_config
from torch._inductor.runtime.hints import DeviceProperties
from torch.fx.experimental import _config as shapes_config
from torch.nn.parallel import DistributedDataParallel
from torch.utils import _device

from devabs.compat import settings
from devabs.compat.native import native
from devabs.frontend.descriptions import Describer, Uncheckable, scope_of
from devabs.frontend.guards.hooks import backend_of
from devabs.jit.traces.frame import Frame
from devabs.runtime.device import backend_running, chosen_backend

# These say where logs go and how many processes compile, which changes no result.
_INCIDENTAL = "debug_dir_root", "log_file_name", "compile_threads", "worker_", "trace.", "repro_", "_raise_error_for"


def _versions(frame: Frame) -> object:
    triton = importlib.util.find_spec("triton") and importlib.import_module("triton").__version__
    return str(torch.__version__), torch.version.git_version, triton, numpy.__version__, bool(native())


def _modes(frame: Frame) -> object:
    is_transformed = torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0
    if (
        is_transformed
        or torch._C._len_torch_dispatch_stack()
        or torch._C._autograd._top_saved_tensors_default_hooks(True)
    ):
        raise Uncheckable("it is called under a transform, a dispatch mode or saved-tensor hooks")
    if any(type(mode) is not _device.DeviceContext for mode in utils.get_torch_function_mode_stack()):
        raise Uncheckable("it is called under a torch function mode")
    return (
        torch._C._dynamo.guards.GlobalStateGuard().__getstate__(),
        torch.is_inference_mode_enabled(),
        torch.is_anomaly_enabled(),
        _device.CURRENT_DEVICE,
        torch._C._len_torch_function_stack(),
        DistributedDataParallel._get_active_ddp_module() is None,
    )


def _options(frame: Frame) -> object:
    backend = backend_of(frame)
    inductor = _settled(sorted(backend.inductor.items()))
    return inductor, backend.plans_each_size, frame.one_graph, utils._get_error_on_graph_break()


def _config(module: Any) -> Callable[[Frame], object]:
    current = (name for name, entry in module._config.items() if not getattr(entry, "deprecated", False))
    names = [name for name in current if not name.startswith(_INCIDENTAL)]
    return lambda frame: _settled([(name, getattr(module, name)) for name in names])


def _settled(options: list[tuple[str, Any]]) -> object:
    if hook := next((name for name, value in options if value and "custom" in name and "pass" in name), None):
        raise Uncheckable(f"Inductor's {hook} is set")
    return list(map(Describer().outline, options))


SURROUNDINGS: dict[str, Callable[[Frame], object]] = {
    "the version of torch, Triton or NumPy": _versions,
    "the grad mode, autocast, the default dtype or the count of threads": _modes,
    "its module's name, or a global that hides a builtin,": lambda frame: scope_of(frame.globals),
    "an option of compile": _options,
    "a setting of torch.backends": lambda frame: settings.current(),
    "torch.compiler.config": _config(torch.compiler.config),
    "torch._dynamo.config": _config(torch._dynamo.config),
    "torch._inductor.config": _config(inductor_config),
    "torch._functorch.config": _config(functorch_config),
    "torch.fx.experimental._config": _config(shapes_config),
}


def device(place: torch.device, describer: Describer) -> object:
    """Describe the hardware that kernels are built for, and the backend whose hooks have a say in them."""
    ops = backend_running(place.type, chosen_backend.get())
    backend = ops and (ops.name, sorted(ops.capabilities), describer.whole(type(ops.plugin)))
    if place.type in ("cpu", "meta"):
        features = sorted(torch.cpu.get_capabilities().items())
        return backend, platform.machine(), torch.backends.cpu.get_cpu_capability(), features
    return backend, ops and ops.kernel_prologue(place.index or 0), DeviceProperties.create(place)

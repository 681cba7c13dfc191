"""torch's process-wide settings, which decide the kernels and the precision of library calls."""

import functools
import operator
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

import torch

from devabs.building import torch_flags
from devabs.compat.extensions import extension

Reader = Callable[[], str]


class Getter(NamedTuple):
    python: Callable[[], object]
    cpp: str  # The same call, as a method of ``at::Context``.


def _getters(**methods: str) -> list[Getter]:
    """Return the getters that this build of torch has. Each keyword follows ``_get_`` in its Python name."""
    found = {name: getattr(torch._C, f"_get_{name}", getattr(torch._C, f"_cuda_get_{name}", None)) for name in methods}
    return [Getter(getter, f"{methods[name]}()") for name, getter in found.items() if getter]


def _fp32_precision(operation: str) -> list[Getter]:
    """The older getters for TF32 raise once a program has used the newer setters. Both kinds of setter change these."""
    return [
        Getter(
            functools.partial(getter.python, library, operation),  # type: ignore[call-arg]
            f"float32Precision(at::Float32Backend::{library.upper()}, at::Float32Op::{operation.upper()})",
        )
        for getter in _getters(fp32_precision_getter="float32Precision")
        for library in ("cuda", "mkldnn")
    ]


_DETERMINISM = _getters(
    deterministic_algorithms="deterministicAlgorithms",
    deterministic_algorithms_warn_only="deterministicAlgorithmsWarnOnly",
    deterministic_fill_uninitialized_memory="deterministicFillUninitializedMemory",
    cudnn_deterministic="deterministicCuDNN",
    mkldnn_deterministic="deterministicMkldnn",
)
_LIBRARIES = _getters(
    cudnn_enabled="userEnabledCuDNN", mkldnn_enabled="userEnabledMkldnn", nnpack_enabled="userEnabledNNPACK"
)
_ATTENTION = _getters(
    flash_sdp_enabled="userEnabledFlashSDP",
    fa3_sdp_enabled="userEnabledFA3SDP",
    fa4_sdp_enabled="userEnabledFA4SDP",
    mem_efficient_sdp_enabled="userEnabledMemEfficientSDP",
    math_sdp_enabled="userEnabledMathSDP",
    cudnn_sdp_enabled="userEnabledCuDNNSDP",
    overrideable_sdp_enabled="userEnabledOverrideableSDP",
    math_sdp_allow_fp16_bf16_reduction="allowFP16BF16ReductionMathSDP",
)
_ATTENTION_ORDER = _getters(sdp_priority_order="sDPPriorityOrder")
_MATMUL = _fp32_precision("matmul") + _getters(
    cublas_allow_fp16_accumulation="allowFP16AccumulationCuBLAS",
    onednn_allow_tf32="allowTF32OneDNN",
    cpu_allow_fp16_reduced_precision_reduction="allowFP16ReductionCPU",
    cublas_allow_fp16_reduced_precision_reduction="allowFP16ReductionCuBLAS",
    cublas_allow_bf16_reduced_precision_reduction="allowBF16ReductionCuBLAS",
    blas_preferred_backend="blasPreferredBackend",
    cublaslt_prefer_grouped_gemm="preferCublasltGroupedGemm",
    sm_carveout_experimental="_SMCarveout_EXPERIMENTAL",
)
_CONVOLUTION = _fp32_precision("conv") + _getters(
    cudnn_benchmark="benchmarkCuDNN",
    cudnn_benchmark_limit="benchmarkLimitCuDNN",
    cudnn_depthwise_kernel="cudnnDepthwiseKernel",
    miopen_immediate="immediateMiopen",
)
_OTHERS = _fp32_precision("rnn") + _getters(
    linalg_preferred_backend="linalgPreferredBackend",
    rocm_fa_preferred_backend="getROCmFAPreferredBackend",
    qengine="qEngine",
    native_aot_enabled="allowNativeAot",
    native_aot_unconditional_masked="maskUnconditionalNativeAot",
)
_ALL = _DETERMINISM + _LIBRARIES + _ATTENTION + _MATMUL + _CONVOLUTION + _OTHERS

# What tracing reads for operators of these names. The library that does a convolution decides its result's layout.
_TRACED: dict[str, list[Getter]] = {
    "attention|transformer": _ATTENTION + _ATTENTION_ORDER,
    "conv|batch_norm|instance_norm|lstm|gru|rnn|ctc_loss|grid_sample": _LIBRARIES,
}

_generation: Callable[[], int] | None = None  # The native helper changes this number with any setting.


@functools.cache
def load_helper() -> None:
    """Build the native helper if need be. Until then, and in a process that compiles nothing, Python asks torch."""
    global _generation
    calls = ", ".join(f"context.{getter.cpp}" for getter in _ALL + _ATTENTION_ORDER)
    source, flags = Path(__file__).with_name("context.cpp"), [*torch_flags("c10", "torch_cpu"), f"-DGETTERS={calls}"]
    if library := extension(source, "settings helper", {"settings_generation": 0}, flags, torch.__version__):
        _generation = library.devabs_settings_generation()


def _reader(getters: Iterable[Getter]) -> Reader:
    """Return a function that gives the values as text. It makes the text again only after a change."""
    distinct = [getter.python for getter in dict.fromkeys(getters)]
    last: tuple[object, str] = None, ""

    def ask() -> list[object]:
        return list(map(operator.call, distinct))

    def read() -> str:
        nonlocal last
        while (now := (_generation or ask)()) != last[0]:  # Another thread may change one while they are read.
            last = now, repr(ask())
        return last[1]

    return read


# What a library reads when it is called, and so a captured graph keeps.
current = _reader(_ALL)


def compiled_in(module: torch.fx.GraphModule, has_templates: bool) -> "Traced | None":
    """Return the settings that the code for a graph depends on.

    Inductor's templates stand in for the libraries' kernels.
    """
    graphs = [inner.graph for inner in module.modules() if isinstance(inner, torch.fx.GraphModule)]
    calls = {str(node.target) for graph in graphs for node in graph.nodes if node.op.startswith("call_")}
    names = re.sub("convert", "", " ".join(calls))
    found = Traced(tuple(each for each in (*_TRACED, "einsum") if re.search(each, names)), has_templates)
    return found if found.patterns or has_templates else None


attention_order = _reader(_ATTENTION_ORDER)


def settle_attention_order(place: torch.device, wanted: str) -> None:
    """torch sets its order of attention kernels when a device first chooses one, as tracing makes it do."""
    if attention_order() != wanted:
        torch._fused_sdp_choice(query := torch.empty(1, 1, 8, 8, device=place), query, query)


class Traced:
    """Reads those that tracing does for operators which match these patterns."""

    def __init__(self, patterns: tuple[str, ...], has_templates: bool) -> None:
        self.patterns, self._has_templates = patterns, has_templates
        getters = [getter for pattern in patterns for getter in _TRACED.get(pattern, ())]
        read, einsum = _reader(getters + (_MATMUL + _CONVOLUTION) * has_templates), torch.backends.opt_einsum
        # Those of einsum are Python's.
        self.read = (lambda: f"{read()} {einsum.enabled} {einsum.strategy}") if "einsum" in patterns else read

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return Traced, (self.patterns, self._has_templates)

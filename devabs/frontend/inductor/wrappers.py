"""Loads a wrapper and its kernels from Inductor's cache, without the second that importing the compiler takes."""

import re
from collections.abc import Sequence
from typing import Any

from torch._inductor.async_compile import CompiledTritonKernels
from torch._inductor.codecache import FxGraphCache, code_hash
from torch._inductor.output_code import CompiledFxGraph, CompiledFxGraphConstants
from torch._inductor.triton_bundler import TritonBundler

_IMPORT = "from torch._inductor.select_algorithm import extern_kernels"
_TORCHS = {"mm", "addmm", "bmm", "baddbmm", "convolution"}  # These extern kernels are torch's functions of the name.


class _Loaded(CompiledFxGraph):
    """A call of torch's own class asks the compiler whether it is being debugged."""

    def __call__(self, inputs: Sequence[Any]) -> Any:
        return self.current_callable(inputs)


def load(part: Any, example_inputs: Sequence[Any]) -> CompiledFxGraph:
    """Do what ``part.load`` does for one graph of an entry in AOTAutograd's cache."""
    key, guards = part.fx_graph_cache_info[0], part.fx_graph_guard_expr
    graph, *_ = FxGraphCache.find_guarded_entry(key, True, None, lambda theirs, _: theirs == guards, [])
    libraries = getattr(graph, "extern_libs_key", None)
    if graph is None or (libraries and libraries != FxGraphCache._current_extern_libs_key()):
        raise LookupError("Inductor's cache no longer has its kernels")
    CompiledTritonKernels.cache_clear()
    if graph._triton_bundle:
        TritonBundler.read_and_emit(graph._triton_bundle)
    part.example_inputs, part.constants = example_inputs, CompiledFxGraphConstants()
    source, key = graph.source_code, graph.cache_key
    if _TORCHS.issuperset(re.findall(r"\bextern_kernels\.(\w+)", source)):
        graph.source_code = source.replace(_IMPORT, "import torch as extern_kernels")
        graph.cache_key = code_hash(graph.source_code)
    graph.after_deserialization(part.constants)
    graph.source_code, graph.cache_key, graph.__class__ = source, key, _Loaded
    return graph

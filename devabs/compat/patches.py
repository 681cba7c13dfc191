"""Every patch that devabs makes to torch and Triton. Each passes straight through outside our own compiles.

A patch's body lies with the code that needs it, and takes the original function before that one's arguments.
"""

import contextlib
import dis
import functools
import importlib.util
import inspect
import pkgutil
import re
import threading
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeVar

import torch

from devabs.compat import health
from devabs.compat.versions import holds
from devabs.errors import CompileError

T = TypeVar("T")


# What a patch is needed for. Without one of the first kind nothing compiles. One of the second kind can drop out.
RESULTS, SPEED = "right results", "speed"


class Patch(NamedTuple):
    needed_for: str
    targets: str  # "module:path", with alternatives in braces. In a table of opcodes, the last part is a pattern.
    takes: str  # The body counts on these first parameters of each.
    why: str
    releases: str = "torch"
    needs_cuda: bool = False  # Only a build of torch for CUDA or ROCm has its targets.

    def is_needed(self) -> bool:
        has_targets = not self.needs_cuda or (torch.backends.cuda.is_built() and importlib.util.find_spec("triton"))
        return holds(self.releases) and bool(has_targets)


_VARIABLES = "torch._dynamo.variables:"
_BUILDER = "torch._dynamo.variables.builder:VariableBuilder"
_GUARDS = "torch._dynamo.guards:"
_AOT = "torch._functorch._aot_autograd"
_OPCODES = "torch._dynamo.symbolic_convert:{Inlining,}InstructionTranslator.dispatch_table"
_JUMPS = f"{_OPCODES}.(POP_)?JUMP_[A-Z_]*IF_(TRUE|FALSE)(_OR_POP)?"
_GRAD_HAS_NO_SOURCE = "A .grad that the trace has set gets no source, which Dynamo would leave on its one None."

PATCHES = {
    # torch's own ways in: jit/torch_compile.py, jit/checkpoints.py, frontend/dynamo/convert.py
    "optimize": Patch(
        SPEED, "torch._dynamo:optimize", "args kwargs", 'backend="devabs" gets a compiled function of ours.'
    ),
    "reset": Patch(RESULTS, "torch._dynamo:reset_code_caches", "", "torch.compiler.reset drops captured graphs too."),
    "checkpoint_names": Patch(
        RESULTS,
        "torch.distributed.checkpoint.state_dict:_get_fqns",
        "model name",
        "Distributed checkpoints expect no _orig_mod in the keys of our compiled modules.",
    ),
    "delayed_compile": Patch(
        RESULTS,
        "torch._dynamo.eval_frame:_create_delayed_compile_callback",
        "callback stance",
        "The stances that start in eager find our backend.",
    ),
    # Tracing: frontend/dynamo/bytecode.py
    "wrap": Patch(
        RESULTS,
        f"{_BUILDER}._wrap",
        "self value",
        "Streams, events, optimizers and schedulers get variables of ours, and a sentinel is guarded.",
    ),
    "call_function": Patch(
        RESULTS,
        _VARIABLES + "{UserFunction,SkipFunction,TorchInGraphFunction,UserDefinedClass,TorchCtxManagerClass}"
        "Variable.call_function",
        "self tx args kwargs",
        "The stream API becomes markers, and methods and environment variables are guarded.",
    ),
    "call_method": Patch(
        RESULTS,
        f"{_VARIABLES}UserMethodVariable.call_function",
        "self tx args kwargs",
        "So it is for a bound method, which no longer goes through its function.",
        "torch>=2.15",
    ),
    "call_builtin": Patch(
        RESULTS,
        f"{_VARIABLES}BuiltinVariable.call_function",
        "self tx args kwargs",
        "Streams can be compared, and a size can be rounded to tens.",
    ),
    "call_tensor_method": Patch(
        RESULTS,
        f"{_VARIABLES}TensorVariable.call_method",
        "self tx name args kwargs",
        "record_stream and backward are traced.",
    ),
    "tensor_attribute": Patch(
        RESULTS, f"{_VARIABLES}TensorVariable.var_getattr", "self tx name", _GRAD_HAS_NO_SOURCE, "torch<2.14"
    ),
    "tensor_getattro": Patch(
        RESULTS, f"{_VARIABLES}TensorVariable.tp_getattro_impl", "self tx name", _GRAD_HAS_NO_SOURCE, "torch>=2.14"
    ),
    "constant_attribute": Patch(
        RESULTS,
        f"{_VARIABLES}ConstantVariable.var_getattr",
        "self tx name",
        "`(1).__class__ is int` holds.",
        "torch<2.13",
    ),
    "enter_with": Patch(
        RESULTS,
        "torch._dynamo.symbolic_convert:InstructionTranslatorBase.setup_or_before_with",
        "self inst",
        "A stream is a context.",
    ),
    "load_special": Patch(RESULTS, f"{_OPCODES}.LOAD_SPECIAL", "self inst", "A stream is a context.", "python>=3.14"),
    "jump_on_data": Patch(RESULTS, _JUMPS, "self inst", "`if tensor:` waits for the stream that computes it."),
    "jump_on_truth": Patch(RESULTS, _JUMPS, "self inst", "A stream is true.", "torch<2.13"),
    "run_node": Patch(
        RESULTS,
        "torch._dynamo.utils:run_node",
        "tracer node args kwargs",
        "Each node notes its writes, and what it calls is guarded.",
    ),
    "format_value": Patch(
        RESULTS,
        "torch._dynamo.symbolic_convert:InstructionTranslatorBase._format_value",
        "self fmt_spec flags",
        "A float that varies is formatted after the graph. torch would raise, or leave it a float.",
    ),
    "store_attr": Patch(
        SPEED,
        "torch._dynamo.side_effects:SideEffects.store_attr",
        "self item name value",
        "A checkpoint may set an attribute and put it back, as the layers of Transformers do.",
        "torch>=2.13",
    ),
    "check_new_leaves": Patch(
        SPEED,
        "torch._dynamo.output_graph:OutputGraph._check_requires_grad_intermediate_outputs",
        "self rv tx",
        "requires_grad_() on a frozen model's embeddings does not break its graph.",
        "torch>=2.13",
    ),
    "wrap_float": Patch(
        SPEED,
        "torch._dynamo.variables.builder:VariableBuilder.wrap_symfloat",
        "self value",
        "With dynamic=True, a float that is no argument is a constant until it changes.",
    ),
    "call_logger": Patch(
        SPEED,
        "torch._dynamo.variables.misc:LoggingLoggerVariable.call_method",
        "self tx name args kwargs",
        "A message is logged after the graph.",
    ),
    "format_string": Patch(
        RESULTS,
        "torch._dynamo.variables.misc:StringFormatVariable.__init__",
        "self format_string sym_args sym_kwargs",
        "Text shows a tensor as it was, and not as the graph leaves it.",
    ),
    "load_attr": Patch(
        RESULTS,
        "torch._dynamo.symbolic_convert:InstructionTranslatorBase._load_attr",
        "self attr",
        "A list that is only appended to stays out of the guards.",
    ),
    "end_trace": Patch(
        RESULTS,
        "torch._dynamo.output_graph:OutputGraph.compile_subgraph",
        "self tx",
        "That is undone if the trace has read the list, and a counter becomes symbolic.",
    ),
    "apply_function": Patch(
        RESULTS,
        f"{_VARIABLES}AutogradFunctionVariable.call_apply",
        "self tx args kwargs",
        "torch.func.grad uses a custom backward.",
    ),
    "call_graph": Patch(
        RESULTS,
        "torch._dynamo.codegen:PyCodegen.make_call_generated_code",
        "self fn_name",
        "A frame calls our entry, which loads the weights natively.",
    ),
    "check_results": Patch(
        SPEED,
        "torch._dynamo.output_graph:OutputGraph._validate_outputs_safe_for_autograd_nodes",
        "self rv tx",
        "A step that returns its loss as it is stays one graph.",
    ),
    "graphargs": Patch(
        SPEED, "torch._dynamo.output_graph:OutputGraph.graphargs", "self", "That call passes modules, not weights."
    ),
    # Stored traces: jit/traces/lookup.py, frontend/guards/reads.py, frontend/inductor/adoption.py
    "compile_frame": Patch(
        RESULTS, "torch._dynamo.convert_frame:_compile", "code globals locals", "A stored frame is used, or stored."
    ),
    "run_frame": Patch(
        RESULTS,
        "torch._dynamo.symbolic_convert:InstructionTranslatorBase.run",
        "self",
        "A stored frame depends on all code that was traced.",
    ),
    "wrap_sourceless": Patch(
        RESULTS,
        "torch._dynamo.variables.builder:SourcelessBuilder.create",
        "tx value",
        "It also depends on the objects that have no guard.",
    ),
    "make_resume": Patch(
        RESULTS,
        "torch._dynamo.resume_execution:ContinueExecutionCache.lookup",
        "code lineno",
        "The code after a graph break is made again by the same call.",
    ),
    "graph_key": Patch(
        RESULTS, f"{_AOT}.autograd_cache:autograd_cache_key", "", "A training step gets an entry, for its frame."
    ),
    "save_graph": Patch(
        RESULTS, f"{_AOT}.autograd_cache:AOTAutogradCache.save", "key entry", "A new entry is stored with its frame."
    ),
    "load_graph": Patch(
        RESULTS,
        f"{_AOT}.aot_autograd_result:GenericAOTAutogradResult.wrap_post_compile",
        "self args aot_config fx_config",
        "So is one from AOTAutograd's cache.",
    ),
    # jit/traces/triton_hash.py. This one acts for the whole process, and returns what Triton would.
    "triton_key": Patch(
        SPEED,
        "{triton.runtime.cache,torch._inductor.runtime.triton_compat}:triton_key",
        "",
        "Triton's hash of its own files is kept on disk.",
        needs_cuda=True,
    ),
    # Guards: frontend/guards/hooks.py
    "wrap_sequence": Patch(RESULTS, f"{_BUILDER}.wrap_listlike", "self value", "A list inside a tuple is guarded."),
    "call_module": Patch(
        RESULTS,
        f"{_VARIABLES}UnspecializedNNModuleVariable.call_function",
        "self tx args kwargs",
        "Global hooks are guarded.",
    ),
    "load_builtin": Patch(
        RESULTS,
        "torch._dynamo.symbolic_convert:InstructionTranslatorBase.load_builtin",
        "self inst",
        "A global that comes to hide a builtin is seen.",
    ),
    "has_attribute": Patch(
        RESULTS,
        _VARIABLES + "{PythonModule,UserFunction}Variable.call_obj_hasattr",
        "self tx name",
        "hasattr is guarded.",
    ),
    "instance_has_attribute": Patch(
        RESULTS,
        f"{_VARIABLES}UserDefinedObjectVariable.call_obj_hasattr",
        "self tx name",
        "So it is on an object that the trace made.",
    ),
    "class_attribute": Patch(
        RESULTS,
        f"{_VARIABLES}UserDefinedClassVariable.var_getattr",
        "self tx name",
        "A class's constants are guarded.",
        "torch<2.13",
    ),
    "match_tensor": Patch(
        RESULTS,
        f"{_GUARDS}GuardBuilder.TENSOR_MATCH",
        "self guard",
        "A nested tensor fails a guard, and does not abort.",
    ),
    "match_value": Patch(RESULTS, f"{_GUARDS}GuardBuilder.EQUALS_MATCH", "self guard", "0.0 is told from -0.0."),
    "add_guards": Patch(
        SPEED,
        f"{_GUARDS}GuardBuilder.add_python_lambda_leaf_guard_to_root",
        "self code_parts",
        "A float is compared without making a tensor of it.",
        "torch<2.13",
    ),
    "make_guards": Patch(
        RESULTS,
        f"{_GUARDS}CheckFunctionManager.__init__",
        "self f_code output_graph",
        "Shortcuts that miss changes are off.",
    ),
    "build_guards": Patch(
        RESULTS,
        f"{_GUARDS}CheckFunctionManager.build_guards",
        "self sorted_guards existing_diff_guard_sources f_code output_graph save_guards",
        "The guards on what is unchanged are skipped, and an OrderedDict's order is guarded.",
    ),
    # AOTAutograd and Inductor: frontend/inductor, frontend/aten
    "adopt_cache_hit": Patch(
        RESULTS,
        "torch._inductor.output_code:CompiledFxGraph.post_compile",
        "self",
        "A graph from AOTAutograd's cache gets our wrapper too.",
    ),
    "lean_function": Patch(
        RESULTS,
        "torch._functorch._aot_autograd.runtime_wrappers:RuntimeWrapper.post_compile",
        "self compiled_fn",
        "Training skips loops in Python, and a write through a returned view is seen.",
    ),
    "save_random_results": Patch(
        RESULTS,
        "torch._functorch.partitioners:choose_saved_values_set",
        "joint_graph node_info",
        "A backward repeats no draw and no Python body.",
    ),
    "recomputes_random": Patch(
        RESULTS,
        "torch._functorch.partitioners:has_recomputable_rng_ops",
        "fx_g",
        "Attention without dropout is recomputed with no generator of its own.",
    ),
    "recompute": Patch(
        RESULTS,
        "torch._functorch._activation_checkpointing.remat_using_tags_for_fwd_loss_bwd_graph_pass:"
        "remat_using_tags_for_fwd_loss_bwd_graph",
        "gm",
        "A traced step recomputes its checkpoints, also with dropout in them or with several backwards.",
    ),
    "last_passes": Patch(
        RESULTS, "torch._inductor.compile_fx:post_grad_passes", "gm", "Passes of ours follow all of Inductor's."
    ),
    "fuse_with_store": Patch(
        RESULTS,
        "torch._inductor.scheduler:Scheduler.fusable_weak_dep",
        "self weak_dep node1 node2",
        "A store is not fused with reads of its buffer's other elements.",
        "torch<2.15",
    ),
    # This one acts for the whole process, since sympy caches what it returns. It only leaves a formula as it is.
    "modular_indexing": Patch(
        RESULTS,
        "torch.utils._sympy.functions:ModularIndexing.eval",
        "base divisor modulus",
        "An index does not become negative.",
        "torch<2.14",
    ),
    "print_extremes": Patch(
        RESULTS,
        "torch.utils._sympy.printers:CppPrinter._print_{Min,Max}",
        "self expr",
        "A C++ kernel does not take the least of two floats as integers.",
        "torch<2.13",
    ),
    "fuse_foreach": Patch(
        RESULTS,
        "torch._inductor.scheduler:ForeachKernelSchedulerNode.can_fuse",
        "producer consumer",
        "No part of a foreach kernel reads what another part of it computes.",
    ),
    "reorder_loops": Patch(
        SPEED,
        "torch._inductor.scheduler:FusedSchedulerNode.reorder_loops_by_dep_pair",
        "self self_dep other_dep",
        "A step whose update is fused with a transposed gradient compiles.",
        "torch<2.13",
    ),
    "persistent_reduction": Patch(
        SPEED,
        "torch._inductor.codegen.triton:TritonKernel.should_use_persistent_reduction",
        "self",
        "A short sum whose length has a far bound is not built for that bound.",
    ),
    "match_call": Patch(
        RESULTS,
        "torch._inductor.pattern_matcher:_TargetArgsExpr._match",
        "self node ctx",
        "A pattern drops no keyword of a call.",
    ),
    "apply_patterns": Patch(
        RESULTS,
        "torch._inductor.pattern_matcher:PatternMatcherPass.apply",
        "self gm",
        "Attention is fused only along the pattern's own axes.",
        "torch<2.15",
    ),
    "one_line_nodes": Patch(
        RESULTS, "torch.fx:Node.format_node", "self", "A line break in an argument stays inside Inductor's comment."
    ),
    "name_cpp_sources": Patch(
        SPEED,
        "torch._inductor.codegen.cpp:CppScheduling.codegen_comment",
        "self node_schedule",
        "explain can label a C++ kernel.",
    ),
    "kernel_prologue": Patch(
        SPEED,
        "torch._inductor.codegen.triton:TritonKernel.codegen_kernel",
        "self",
        "Kernels wait by themselves, for programmatic dependent launch.",
    ),
    # frontend/dynamo/lazy_layers.py
    "initialize_lazy": Patch(
        RESULTS, "torch._dynamo.variables.nn_module:initialize_lazy_module", "tx mod", "A lazy layer's draws are noted."
    ),
    "keep_draws": Patch(RESULTS, "torch._dynamo.convert_frame:_compile", "code", "They outlast the trace."),
    # frontend/inductor/cache_keys.py
    "tuning_key": Patch(
        SPEED,
        "torch._inductor.runtime.autotune_cache:AutotuneCache._prepare_key",
        "filename",
        "A kernel's tuning is stored without our tag, so that workers and loaded traces find it.",
    ),
    # Triton: selection/own_builds.py
    "watch_launches": Patch(
        SPEED,
        "triton.runtime.jit:JITFunction.run",
        "self args grid warmup",
        "Own kernels are built without being launched.",
        needs_cuda=True,
    ),
    # compat/ptxas.py. The second acts for the whole process, and changes only what ptxas would get wrong.
    "define_kernel": Patch(
        RESULTS,
        "torch._inductor.codegen.triton:TritonScheduling.define_kernel",
        "self src_code",
        "Inductor's kernels in half precision ask for the next patch, wherever they are compiled.",
    ),
    "assemble": Patch(
        RESULTS,
        "triton.backends.nvidia.compiler:CUDABackend.make_cubin",
        "self src",
        "ptxas drops no mask on a value in half precision.",
        needs_cuda=True,
    ),
    # jit/autograd/inner_results.py. This one acts for the whole process, on results of ours alone.
    "run_backward": Patch(
        RESULTS, "torch.autograd:_engine_run_backward", "t_outputs", "A gradient that would be incomplete is refused."
    ),
    # frontend/inductor/double_backward.py. This one acts for the whole process, on gradients of ours alone.
    "refuse_double_backward": Patch(
        RESULTS, "torch.autograd:_engine_run_backward", "t_outputs", "A second derivative is never silently zero."
    ),
    # jit/ranks.py. This one acts for the whole process, from the first use of capture_collectives=True.
    "shutdown": Patch(
        RESULTS, "torch.distributed:ProcessGroup.shutdown", "", "Graphs with collectives end before their group."
    ),
    # CUDA: backends/cuda/synchronizes.py. This one acts for the whole process, while we capture.
    "synchronize": Patch(
        RESULTS,
        "torch._C:{_cuda_synchronize,_accelerator_synchronizeDevice}",
        "",
        "Another thread's synchronize waits for a capture, and does not fail.",
        needs_cuda=True,
    ),
}

_installed: dict[str, bool] = {}  # A patch that has dropped out is False.
_lock = threading.RLock()


def install(**bodies: Callable[..., Any]) -> None:
    """Make those of these patches that this release needs, once. After an error, none of them is made."""
    with _lock:
        needed = [name for name in bodies if name not in _installed and holds(PATCHES[name].releases)]
        for name, places in [(name, _seams_if_there(name)) for name in needed]:
            for owner, key in places:
                (list.__setitem__ if isinstance(owner, list) else setattr)(
                    owner, key, _around(member(owner, key), bodies[name])
                )
            _installed[name] = bool(places)


def is_made(name: str) -> bool:
    return _installed.get(name, False)


def _seams_if_there(name: str) -> list[tuple[Any, Any]]:
    try:
        return seams(name)
    except CompileError as error:
        if PATCHES[name].needed_for == RESULTS:
            raise
        health.slow_down(f"the patch {name} has dropped out, since {str(error).partition('. ')[0]}")
        return []


def seams(name: str) -> list[tuple[Any, Any]]:
    """Return where a patch goes, as owners and keys. Raises ``CompileError`` if that has moved."""
    patch, found = PATCHES[name], list[tuple[Any, Any]]()
    head, choices, tail = re.fullmatch(r"([^{]*)(?:{(.*)})?(.*)", patch.targets).groups("")  # type: ignore[union-attr]
    for target in (head + choice + tail for choice in choices.split(",")):
        path, attribute = re.fullmatch(r"(.*)[.:](.*)", target).groups()  # type: ignore[union-attr]
        try:
            owner = pkgutil.resolve_name(path)
            keys = _opcodes(attribute, len(owner)) if isinstance(owner, list) else [attribute]
            has_moved = not keys or not all(_takes(member(owner, key), patch.takes.split()) for key in keys)
        except (ImportError, AttributeError) as error:
            raise _moved(target) from error
        if has_moved:
            raise _moved(target)
        found += [(owner, key) for key in keys]
    return found


def _takes(target: Any, names: list[str]) -> bool:
    """torch's functions in C have no signature, so their patches name no parameters."""
    function = getattr(target, "fget", target)
    return callable(function) and (not names or list(inspect.signature(function).parameters)[: len(names)] == names)


def _opcodes(pattern: str, count: int) -> list[Any]:
    return [code for name, code in dis.opmap.items() if re.fullmatch(pattern, name) and code < count]


def member(owner: Any, key: Any) -> Any:
    return owner[key] if isinstance(owner, list) else getattr(owner, key)


def _moved(target: str) -> CompileError:
    return CompileError(
        f"devabs patches {target}, which is not as it expects beside torch {torch.__version__}. "
        "Install a release of torch that this devabs supports, or upgrade devabs."
    )


def _around(wrapped: Any, body: Callable[..., Any]) -> Any:
    if isinstance(wrapped, property):
        return property(_around(wrapped.fget, body))

    @functools.wraps(wrapped)
    def patched(*args: Any, **kwargs: Any) -> Any:
        return body(wrapped, *args, **kwargs)

    return patched


@contextlib.contextmanager
def holding(variable: ContextVar[T], value: T) -> Iterator[None]:
    """Confine a patch to our own compiles, so that ``torch.compile`` beside us is as it was."""
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)

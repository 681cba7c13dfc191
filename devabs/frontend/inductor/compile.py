"""Runs AOTAutograd and Inductor."""

import copy
import inspect
import os
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch._functorch.aot_autograd import make_boxed_func
from torch._guards import TracingContext
from torch._inductor import compile_fx as stock
from torch._inductor import config
from torch._inductor.codegen import common
from torch._inductor.runtime.cache_dir_utils import cache_dir
from torch._ops import OpOverload

from devabs.compat import patches
from devabs.frontend.aten import decompositions, index_checks, recomputation, written_inputs
from devabs.frontend.descriptions import is_literal
from devabs.frontend.fx import cutting, facts
from devabs.frontend.inductor import cache_keys, comments, faults, passes, prologue, unused_outputs
from devabs.frontend.inductor.adoption import Adoption, Compiled, adopting
from devabs.frontend.inductor.lowered import Boxed, Lowered
from devabs.frontend.inductor.options import Kind, settings_of
from devabs.frontend.reader.wrapper import input_names
from devabs.report import progress

# Reuse makes false dependences, and we plan memory ourselves. The rest would wrap the launches out of our sight,
# or rely on their order.
_SETTINGS = {
    "allow_buffer_reuse": False,
    "inplace_buffers": False,
    "memory_planning": False,
    "graph_partition": False,
    "triton.cudagraphs": False,
    "triton.enable_pdl": False,
}
_REORDERS = "reorder_for_peak_memory"


def makes_kernels_for(torch_device: str) -> bool:
    common.init_backend_registration()
    return common.get_scheduling_for_device(torch_device) is not None


class InputWrites:
    """Which of the inputs of Dynamo's graph it writes, by their positions."""

    def __init__(self, module: torch.fx.GraphModule) -> None:
        nodes = module.graph.find_nodes(op="placeholder")
        self._buffers = given = [set(map(facts.buffer_of, facts.tensors_of(node))) for node in nodes]
        seen, parts = facts.written_buffers(module), cutting.partly_written(module)
        self.count = len(nodes)
        self.written = {position for position, buffers in enumerate(given) if buffers & seen}
        self.partly = frozenset(position for position, buffers in enumerate(given) if buffers & parts)
        later = (position for position, node in enumerate(nodes) if node.meta.get(facts.WRITTEN_LATER))
        self.changing = frozenset(self.written).union(later)  # The program writes these, in this graph or after it.

    def add(self, positions: Collection[int], count: int) -> None:
        """Add those that tracing missed, such as a batch norm's statistics, from a graph of so many inputs.

        That numbers them as we do, unless AOTAutograd has merged or added some.
        """
        if positions:
            self.written.update(positions if count == self.count else (p for p, of in enumerate(self._buffers) if of))


class SecondTier(NamedTuple):
    """What takes one of AOTAutograd's graphs that Inductor may not compile, or has failed on."""

    run: Callable[[torch.fx.GraphModule, Mapping[str, Any], str | Exception], Boxed]  # It takes Inductor's keywords.
    keeps_apart: Callable[[str], bool]
    name: str  # This is the backend's, if that names operators which must not be compiled.


def compile_graph(
    module: torch.fx.GraphModule,
    inputs: Sequence[Any],
    options: Mapping[str, Any],
    runner: Callable[[Lowered], Boxed],
    separate: Callable[[Sequence[Any]], Sequence[Any]],
    second_tier: SecondTier,
    kind: Kind | None = None,
    kernel_prologue: prologue.Prologue | None = None,
) -> Compiled:
    """Compile a graph.

    ``runner`` supplies what runs in place of each wrapper, the backward's included. A backward that only hands
    on its inputs has no wrapper, and its results go through ``separate``. With a ``kind``, the checks of indices
    move to the end of a graph that writes no input, and ahead of a step's writes.
    """
    is_step = kind == "step"
    if not os.access(os.path.expanduser("~/."), os.W_OK):  # Triton builds its driver there, before Inductor says where.
        os.environ.setdefault("TRITON_HOME", cache_dir())
    cache_keys.refresh_fake_tensors()
    writes, origins = InputWrites(module), facts.origins_of(module)
    changing, partly = writes.changing, writes.partly
    tag = cache_keys.tag(module, settings_of(module, options)) + repr(sorted(changing)) + second_tier.name
    assumed = cache_keys.float_conditions()

    def adopt(graph: Any) -> None:
        if adoption.adopt(graph, runner) and not graph.fx_kwargs.get("is_backward"):
            writes.add(graph.mutated_input_idxs, len(input_names(graph.source_code)))

    clock = progress.current_clock()  # A backward is compiled later.

    def inner_compile(whole: torch.fx.GraphModule, examples: Sequence[Any], *args: Any, **kwargs: Any) -> Any:
        index_checks.mark_whole(whole)
        kwargs.pop("get_decomp_fn", None)  # Ours has done its work, and Inductor's cache could not make a key of it.
        # A backward that may overwrite what was saved for it refuses retain_graph. Ours reuses no input's memory.
        if (metadata := getattr(TracingContext.try_get(), "fw_metadata", None)) and metadata.bw_donated_idxs:
            metadata.bw_donated_idxs = []
        is_backward = bool(kwargs.get("is_backward"))
        if is_backward and (flags := unused_outputs.add_masks(whole)) is not None:
            examples = [*examples, flags]
        same = not is_backward and len(whole.graph.find_nodes(op="placeholder")) == writes.count
        of_graph = passes.Writes(is_backward, changing if same else frozenset(), bool(partly))
        names = (node.target._schema.name for node in whole.graph.nodes if isinstance(node.target, OpOverload))
        if named := next(filter(second_tier.keeps_apart, names), None):
            writes.add(stored_inputs(whole) if not is_backward else (), len(examples))
            return second_tier.run(whole, kwargs, f"{second_tier.name} runs {named} eagerly")
        spare = _copied(whole) if is_backward else None  # A forward that fails is traced again.
        in_place = sorted(of_graph.inputs & written_inputs.inputs_that_eager_saves(whole.graph))
        # Inductor compiles graphs of its own while it works, to time them.
        with (
            progress.stage("making its backward's kernels" if is_backward else "making its kernels", clock),
            patches.holding(adopting, None),
            comments.writing(),
            faults.avoided(),
            passes.running_last(of_graph),
            cache_keys.tagged(f"{tag}{in_place or ''}"),  # This is set again, for a backward that is compiled later.
            prologue.writing(kernel_prologue),
            # It would put each weight's gradient last, to free what was saved. A captured graph frees none of that.
            config.patch({_REORDERS: options.get(_REORDERS, False)} if is_backward else {}),
        ):
            try:
                graph = stock.compile_fx_inner(whole, examples, *args, **kwargs)
            except Exception as error:
                if not spare:
                    raise
                return second_tier.run(spare, kwargs, error)
        adopt(graph)
        adoption.kept.expect()
        # A hit would have the float's old value built in, and no guard on it.
        if not is_backward and cache_keys.float_conditions() != assumed:
            cache_keys.keep_out(graph)
        if is_backward and inspect.isfunction(graph):
            return make_boxed_func(lambda *given: separate(graph(list(given))))
        return graph

    known = config.get_config_copy()
    chosen = {**options, **{name: value for name, value in _SETTINGS.items() if name in known}}
    keeps_checks = kind == "pure" and (writes.written or not index_checks.has_integers(module))
    chosen |= passes.settings(options, None if keeps_checks else kind)
    if is_step:  # Each weight's gradient would otherwise wait, with its activations, until the update needs it.
        chosen.setdefault("reorder_for_locality", False)
        chosen.setdefault(_REORDERS, False)
    if any(isinstance(value, torch.SymInt) for value in inputs):  # A library finishes those, at each size in its way.
        chosen.setdefault("triton.mix_order_reduction", False)
    if _has_varying_convolutions(module):
        chosen.setdefault("force_layout_optimization", True)
    with config.patch(chosen):
        table = decompositions.table()
    if second_tier.name:
        table = {
            op: how
            for op, how in table.items()
            if not (isinstance(op, OpOverload) and second_tier.keeps_apart(op._schema.name))
        }
    decompositions.check_classes(module)
    adoption = Adoption(writes.count, partly, origins, is_step, {k: v for k, v in chosen.items() if is_literal(v)})
    with (
        adoption.of_each(adopt),
        torch._functorch.config.patch(autograd_settings(inputs)),
        cache_keys.tagged(tag),
        prologue.writing(kernel_prologue),
        recomputation.saving_random_results(),
        faults.avoided(),
    ):
        compiled = stock.compile_fx(module, list(inputs), inner_compile, chosen, table)
    return Compiled(compiled, frozenset(writes.written), adoption)


def stored_inputs(module: torch.fx.GraphModule) -> list[int]:
    stored = {
        store.args[0] for store in module.graph.find_nodes(op="call_function", target=torch.ops.aten.copy_.default)
    }
    return [position for position, node in enumerate(module.graph.find_nodes(op="placeholder")) if node in stored]


def _copied(module: torch.fx.GraphModule) -> torch.fx.GraphModule:
    return torch.fx.GraphModule(module, copy.deepcopy(module.graph))


def _has_varying_convolutions(module: torch.fx.GraphModule) -> bool:
    """This counts those in half precision, for inference.

    Inductor makes those channels-last only at fixed sizes, and ours need that.
    """
    nodes = [node for node in module.graph.nodes if facts.name_of(node) == "conv2d"]
    outputs = [tensor for node in nodes for tensor in facts.tensors_of(node)]
    if any(out.is_cpu or out.requires_grad or out.element_size() > 2 for out in outputs):
        return False
    return any(isinstance(size, torch.SymInt) for out in outputs for size in out.shape)


def autograd_settings(inputs: Sequence[Any]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    # By default a backward is traced under its forward's autocast, also where the forward had switched that off.
    if torch._functorch.config.backward_pass_autocast == "same_as_forward":
        found["backward_pass_autocast"] = "off"
    if cache_keys.is_unfit(inputs):
        found |= {"enable_autograd_cache": False, "enable_remote_autograd_cache": False}
    return found

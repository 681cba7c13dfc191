"""Runs AOTAutograd alone, and takes each graph that it makes as it is."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.partitioners import default_partition
from torch._guards import TracingContext, detect_fake_mode
from torch._inductor.virtualized import V
from torch.fx import Graph, GraphModule, Node

from devabs.frontend.aten import decompositions, partial_writes, recomputation, written_inputs
from devabs.frontend.eager import in_place, lookups, subgraphs, wrapper
from devabs.frontend.fx import facts
from devabs.frontend.inductor import autograd, cache_keys, unused_outputs
from devabs.frontend.inductor.adoption import Compiled
from devabs.frontend.inductor.compile import InputWrites, autograd_settings, stored_inputs
from devabs.frontend.inductor.lowered import Boxed, Lowered, gradients_among
from devabs.frontend.inductor.options import Kind
from devabs.overrides import DeviceOpOverrides

aten = torch.ops.aten
# As ``index_put``, these can be stored in part.
_BY_INDEX = aten.index_copy.default, aten.index_add.default, aten.index_fill.int_Scalar, aten.index_fill.int_Tensor


@dataclass(frozen=True)
class EagerKernels:
    """Compiles for the second tier. ``why`` is the reason to report, and is empty if this tier was asked for."""

    runner: Callable[[Lowered], Boxed]
    ops: DeviceOpOverrides | None
    why: str

    def compile(self, module: GraphModule, inputs: Sequence[Any], kind: Kind | None) -> Compiled:
        cache_keys.refresh_fake_tensors()
        writes, origins = InputWrites(module), facts.origins_of(module)

        def forward(graph: GraphModule, saves: bool) -> Boxed:
            count = len(graph.graph.find_nodes(op="placeholder"))
            writes.add(stored_inputs(graph), count)
            is_same = count == writes.count
            written_inputs.copy_what_outlives_a_write(graph.graph, writes.changing if is_same else (), False)
            if kind == "pure" and not saves and self.ops and "capture" in self.ops.capabilities:
                with _faking(graph):
                    lookups.defer_checks(graph.graph)
            if metadata := getattr(TracingContext.try_get(), "fw_metadata", None):
                metadata.bw_donated_idxs = []  # With anything else, also None, a later backward refuses retain_graph.
            return self.run(
                graph,
                saves=saves,
                is_step=kind == "step" and not saves,
                static=frozenset(metadata.static_input_indices if metadata else ()),
                partly_written=writes.partly if is_same else frozenset(),
                origins=origins,
            )

        def backward(graph: GraphModule, _: object) -> Boxed:
            unused_outputs.add_masks(graph)
            written_inputs.copy_what_outlives_a_write(graph.graph, (), True)
            return self.run(graph, is_backward=True, origins=origins)

        table = decompositions.table() if writes.partly else {}
        compiler = aot_autograd(
            inference_compiler=lambda graph, _: forward(graph, False),
            fw_compiler=lambda graph, _: forward(graph, True),
            bw_compiler=backward,
            partition_fn=_partition,
            decompositions={op: table[op] for op in _BY_INDEX if op in table},
            keep_inference_input_mutations=True,
        )
        with (
            torch._functorch.config.patch(autograd_settings(inputs) | {"donated_buffer": False}),
            autograd.lean_functions(),
            recomputation.saving_random_results(),
        ):
            return Compiled(compiler(module, list(inputs)), frozenset(writes.written))

    def take_over(self, module: GraphModule, keywords: Mapping[str, Any]) -> Boxed:
        """Run a graph that was meant for Inductor, whose other graph may give it tensors in any layout."""
        for node in module.graph.find_nodes(op="call_function", target=aten.view.default):
            node.target = aten.reshape.default
        is_backward = bool(keywords.get("is_backward"))
        written_inputs.copy_what_outlives_a_write(module.graph, (), is_backward)
        return self.run(module, is_backward=is_backward, saves=not (is_backward or keywords.get("is_inference")))

    def run(self, module: GraphModule, **fields: Any) -> Boxed:
        """Return what runs one of AOTAutograd's graphs. The ``fields`` are those of its ``Lowered``."""
        graph = module.graph
        in_place.write_in_place(graph)
        with _faking(module):
            partial_writes.narrow_stores(graph)
        _drop_proved_checks(graph)
        graph.eliminate_dead_code()
        places = {tensor.device for node in graph.nodes for tensor in facts.tensors_of(node)}
        if self.ops and "subgraphs" in self.ops.capabilities:
            subgraphs.offer(module, self.ops)
        module.recompile()
        source, namespace = wrapper.write(module)
        lowered = Lowered(
            source,
            namespace,
            stock=lambda args: module.forward(*args),
            device_types=frozenset(place.type for place in places),
            device_indices=frozenset(place.index for place in places if place.index is not None),
            arity=len(graph.find_nodes(op="placeholder")),
            gradients=gradients_among(source) if fields.get("is_backward") else (),
            why_eager_kernels=self.why,
            **fields,
        )
        runner = unused_outputs.with_flags(self.runner(lowered), lowered)

        def boxed(args: list[Any]) -> Sequence[Any]:
            return runner(args)

        vars(boxed)["_boxed_call"] = True
        return boxed


def _drop_proved_checks(graph: Graph) -> None:
    """Each would run on the host, and cut the graph."""
    for node in graph.find_nodes(op="call_function", target=aten._assert_scalar.default):
        condition = node.args[0].meta.get("val") if isinstance(node.args[0], Node) else node.args[0]
        if condition is True or (isinstance(condition, torch.SymBool) and condition.node.expr is sympy.true):
            graph.erase_node(node)


def _faking(module: GraphModule) -> Any:
    return V.set_fake_mode(
        detect_fake_mode([node.meta.get("val") for node in module.graph.find_nodes(op="placeholder")])
    )


def _partition(joint: GraphModule, *args: Any, **kwargs: Any) -> Any:
    """This saves what eager does, since nothing would fuse a recomputation."""
    written_inputs.mark_inputs_that_eager_saves(joint.graph)
    recomputation.keep_random_results(joint.graph)
    return default_partition(joint, *args, **kwargs)

"""Keeps a value apart from an input that is written, where the program's value is not in that input's memory.

In AOTAutograd's graph an input stands for its old value, and the stores come last. Inductor drops copies, and works in
place in a written input, with too little regard for that. So a swap could store one value twice, a returned clone
could be the input itself, and a backward could read what its forward has since overwritten.
"""

import operator
from collections.abc import Container
from typing import Any

import torch
from torch._functorch._aot_autograd.schemas import OutputType
from torch._guards import TracingContext
from torch._inductor.fx_passes import reinplace
from torch.fx import Graph, Node

from devabs.frontend.aten.editing import add_call, bases_of, is_view

aten = torch.ops.aten
_VIEW_SCATTERS = aten.slice_scatter, aten.select_scatter, aten.diagonal_scatter, aten.as_strided_scatter
_EAGER_SAVES = "devabs_eager_saves"
_ALIASES = OutputType.alias_of_input, OutputType.is_input


def mark_inputs_that_eager_saves(joint: Graph) -> None:
    """Eager's backward reads these where they are, so it sees a later write to them through ``.data``."""
    for node in joint.nodes:
        if node.meta.get("partitioner_tag") == "is_backward" and not is_view(node):
            for source in set().union(*(_inputs_behind(each, False) for each in node.all_input_nodes)):
                source.meta[_EAGER_SAVES] = True


def inputs_that_eager_saves(forward: Graph) -> frozenset[int]:
    return frozenset(n for n, node in enumerate(forward.find_nodes(op="placeholder")) if _EAGER_SAVES in node.meta)


def copy_what_outlives_a_write(graph: Graph, written: Container[int], is_backward: bool) -> None:
    """This runs just before Inductor reinplaces. ``written`` has inputs that may also be written after the graph."""
    stores = graph.find_nodes(op="call_function", target=aten.copy_.default)
    stored = set().union(*(_inputs_behind(store.args[0], False) for store in stores))
    changing = stored | {
        node for position, node in enumerate(graph.find_nodes(op="placeholder")) if position in written
    }
    copies: dict[Node, Node] = {}

    def apart(value: Any, own: Container[Node] = ()) -> Any:
        holders = (_inputs_behind(value, False) & changing) | (_inputs_behind(value, True) & stored)
        if all(holder in own for holder in holders) or not isinstance(like := value.meta.get("val"), torch.Tensor):
            return value
        if value not in copies:
            first = next(node for node in graph.nodes if node.op != "placeholder")
            with graph.inserting_before(first if value.op == "placeholder" else value.next):
                copies[value] = graph.call_function(aten.clone.default, (value,))
            copies[value].meta["val"] = like.new_empty_strided(like.shape, like.stride())
        return copies[value]

    for store in stores:
        store.update_arg(1, apart(store.args[1], _inputs_behind(store.args[0], False)))
    output: Any = graph.output_node()
    if changing and isinstance(results := output.args[0], list | tuple):
        rebuilt, count = (set(), len(results)) if is_backward else _forward_results(len(results))
        in_place = {node for node in changing - stored if _EAGER_SAVES in node.meta}
        kept = (each if n in rebuilt else apart(each, in_place if n >= count else ()) for n, each in enumerate(results))
        output.args = (type(results)(kept),)


def copy_what_is_scattered_into_itself(graph: Graph) -> None:
    """Inductor would work in place in a tensor from which the same operator also takes its values."""
    for node in graph.find_nodes(op="call_function", target=aten.index_put.default):
        target, _, values = node.args[:3]
        if bases_of(values)[-1] is bases_of(target)[-1]:
            with graph.inserting_before(node):
                node.update_arg(2, add_call(graph, aten.clone.default, values))


def _forward_results(total: int) -> tuple[set[int], int]:
    """Return the results that AOTAutograd makes again as views of an input, and how many precede the saved ones."""
    metadata: Any = getattr(TracingContext.try_get(), "fw_metadata", None)
    if metadata is None:
        return set(), total
    first = len(metadata.tokens) + metadata.num_mutated_inp_runtime_indices
    rebuilt = {first + number for number, info in enumerate(metadata.output_info) if info.output_type in _ALIASES}
    return rebuilt, first + len(metadata.output_info) + metadata.num_intermediate_bases


def _inputs_behind(value: Any, in_place: bool) -> set[Node]:
    """Return the inputs of which a value is a view. With ``in_place``, also those in which it may come to be made."""
    found, seen, pending = set[Node](), set[Node](), [value] * isinstance(value, Node)
    while pending:
        if (node := pending.pop()) in seen:
            continue
        seen.add(node)
        if node.op == "placeholder":
            found.add(node)
        elif is_view(node):
            pending.append(node.args[0])
        elif in_place:
            pending += _may_work_in(node)
    return found


def _may_work_in(node: Any) -> list[Node]:
    if node.target is operator.getitem:
        whole = node.args[0]
        if whole.target in reinplace.inplaceable_foreach_ops:
            return [whole.args[0][node.args[1]]]
        if bases := whole.kwargs.get("_all_bases"):  # The new values of what an operator writes follow its results.
            first = len(whole.meta["val"]) - len(bases)
            return [bases[node.args[1] - first]] if node.args[1] >= first else whole.all_input_nodes
        return whole.all_input_nodes if "functional" in getattr(whole.target, "__name__", "") else []
    is_scatter = getattr(node.target, "overloadpacket", None) in _VIEW_SCATTERS
    return node.all_input_nodes[:1] if is_scatter or node.target in reinplace.inplaceable_ops else []

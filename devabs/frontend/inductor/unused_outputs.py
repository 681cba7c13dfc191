"""Gives eager's gradients when some of a compiled forward's outputs take no part in a backward.

Autograd hands such an output's gradient over as zeros. A weight behind it would then get zeros where eager gives None,
and a zero times an infinite activation would put NaN into weights that it shares with the other outputs.
"""

import ast
import functools
import operator
import re
import threading
from collections.abc import Sequence
from typing import Any

import torch
from torch._functorch._aot_autograd.schemas import OutputType
from torch.fx import Graph, GraphModule, Node

from devabs.frontend.aten.editing import is_view
from devabs.frontend.fx import facts
from devabs.frontend.inductor.lowered import Boxed, Lowered
from devabs.frontend.reader.expressions import callee, names
from devabs.frontend.reader.wrapper import input_names

aten, prims = torch.ops.aten, torch.ops.prims
# A backward's last input may say which of its gradients are there. Its name gives its length and its device, since
# nothing but the wrapper's text comes back from Inductor's cache.
_FLAGS = re.compile(r"used_of_(\d+)_on_(\w+)")

_SIZE = re.compile(r"(torch\.ops\.)?aten\.sym_(size|stride|numel|storage_offset)")
# These turn zeros into zeros, whatever else they are given.
_KEEP_ZEROS = {aten.add, aten.sub, aten.neg, aten.sum, aten.clone, aten.cat, aten.constant_pad_nd, aten.where}
_KEEP_ZEROS |= {aten.slice_scatter, aten.select_scatter, aten._to_copy, prims.convert_element_type}
_DIFFERENTIABLE = OutputType.non_alias, OutputType.unsafe_view_alias, OutputType.custom_function_view

_next_backward = threading.local()  # A context variable would be lost, since torch 2.16 swaps in the caller's context.


def _tangents(graph: Graph) -> list[Node]:
    return [node for node in graph.find_nodes(op="placeholder") if _is_tangent(str(node.target))]


def _is_tangent(name: str) -> bool:
    return name.startswith("tangents_") and not name.startswith("tangents_token")


def _sources(graph: Graph) -> dict[Node, frozenset[int]]:
    """For each node of a backward, return the incoming gradients that it is made of."""
    found = {node: frozenset([number]) for number, node in enumerate(_tangents(graph))}
    for node in graph.nodes:
        inputs = () if _SIZE.match(str(node.target)) else node.all_input_nodes
        found.setdefault(node, frozenset[int]().union(*map(found.__getitem__, inputs)))
    return found


def add_masks(module: GraphModule) -> torch.Tensor | None:
    """Zero each value that joins other gradients if its own are all absent. Return an example of the new input.

    A gradient that only joins others as it came, such as that of the logits beside a loss, needs no mask.
    """
    graph, sources = module.graph, _sources(module.graph)
    may_be_nan, joins = set[Node](), list[tuple[Node, Node]]()
    for node in (each for each in graph.nodes if each.op == "call_function" and sources[each]):
        risky = [each for each in node.all_input_nodes if each in may_be_nan]
        masked = [each for each in risky if sources[each] != sources[node] and _is_float(each)]
        joins += [(node, each) for each in masked]
        if len(masked) < len(risky) or not _keeps_zeros(node):
            may_be_nan.add(node)
    if not joins:
        return None
    like = joins[0][1].meta["val"]
    with like.fake_mode:
        example = torch.empty(len(_tangents(graph)), dtype=torch.bool, device=like.device)
    with graph.inserting_after(graph.find_nodes(op="placeholder")[-1]):
        name = f"used_of_{len(example)}_on_{str(like.device).replace(':', '_')}"
        (flags := graph.placeholder(name)).meta["val"] = example

    def call(op: Any, *args: Any, **kwargs: Any) -> Node:
        node = graph.call_function(op, args, kwargs)
        with like.fake_mode:
            node.meta["val"] = op(*torch.fx.map_arg(args, facts.value_of), **kwargs)
        return node

    for user, value in joins:
        dtype, device = value.meta["val"].dtype, value.meta["val"].device
        with graph.inserting_before(user):
            picked = (call(aten.select.int, flags, 0, number) for number in sorted(sources[value]))
            is_there = functools.reduce(functools.partial(call, aten.logical_or.default), picked)
            is_there = is_there if device == like.device else call(prims.device_put.default, is_there, device)
            zero = call(aten.full.default, [], 0, dtype=dtype, device=device)
            user.replace_input_with(value, call(aten.where.self, is_there, value, zero))
    module.recompile()
    return example


def _is_float(node: Node) -> bool:
    return isinstance(value := node.meta.get("val"), torch.Tensor) and value.is_floating_point()


def _keeps_zeros(node: Node) -> bool:
    return is_view(node) or node.target is operator.getitem or getattr(node.target, "overloadpacket", 0) in _KEEP_ZEROS


def with_flags(run: Boxed, lowered: Lowered) -> Boxed:
    """Return what adds the input of ``add_masks`` to a backward's arguments, if it has that."""
    if not (found := _FLAGS.fullmatch("".join(input_names(lowered.source)[-1:]))):
        return run
    count, device = int(found[1]), found[2].replace("_", ":")

    @functools.lru_cache(64)
    def flags(unused: frozenset[int]) -> torch.Tensor:
        with torch.inference_mode(False):
            return torch.tensor([number not in unused for number in range(count)], device=device)

    def masked(args: list[Any]) -> Any:
        args.append(flags(vars(_next_backward).pop("unused", frozenset())))
        return run(args)

    vars(masked)["lowered"] = lowered
    return masked


def watch(function: Any) -> None:
    """Have one of AOTAutograd's Functions note which gradients it gets, and give None where it owes none."""
    positions = _positions_of_tangents(function.metadata)
    if len(set(positions)) < 2:
        return
    forward, backward = function.forward, function.backward

    @functools.cache
    def left_out(unused: frozenset[int]) -> list[int]:
        results = _sources_of_results(function._lazy_backward_info)
        metas = getattr(function.maybe_subclass_metadata, "grad_input_metas", None) or results
        flat = iter(results[: len(results) - function.metadata.num_backward_tokens])
        merged = (frozenset[int]().union(*(next(flat, ()) for _ in range(_leaves(meta)))) for meta in metas)
        return [position for position, each in enumerate(merged) if each and each <= unused]

    def noting_forward(ctx: Any, *args: Any) -> Any:
        ctx.devabs_unused = noted = list[int]()

        def note(gradients: Sequence[Any]) -> None:
            noted[:] = [number for number, position in enumerate(positions) if gradients[position] is None]

        ctx.register_prehook(note)
        return forward(ctx, *args)

    def sparing_backward(ctx: Any, *gradients: Any) -> Any:
        if not (unused := frozenset(ctx.devabs_unused)):
            return backward(ctx, *gradients)
        _next_backward.unused = unused
        try:
            results = list(backward(ctx, *gradients))
        finally:
            vars(_next_backward).clear()
        for position in left_out(unused):
            results[position] = None
        return tuple(results)

    function.forward, function.backward = staticmethod(noting_forward), staticmethod(sparing_backward)


def _sources_of_results(backward: Any) -> list[frozenset[int]]:
    """This is ``_sources`` on the backward's text, since torch cannot rebuild a cached graph whose sizes vary."""
    if hasattr(backward, "bw_module"):
        text = backward.bw_module.graph.python_code("self").src
    else:
        text = backward.bw_module_fn.__self__.args[0]["_code"]
    definition: Any = ast.parse(text).body[-1]
    found = {name: frozenset([n]) for n, name in enumerate(filter(_is_tangent, (a.arg for a in definition.args.args)))}

    def sources(value: ast.expr) -> frozenset[int]:
        used = () if _SIZE.match(callee(value)) else names(value)
        return frozenset[int]().union(*(found.get(name, ()) for name in used))

    for line in definition.body:
        if isinstance(line, ast.Assign) and not isinstance(line.value, ast.Constant):  # The others free a variable.
            found[ast.unparse(line.targets[0])] = sources(line.value)
    return list(map(sources, definition.body[-1].value.elts))


def _leaves(meta: Any) -> int:
    """A tensor subclass stands for several of the graph's values."""
    return int(getattr(meta, "arg_count", 1))


def _positions_of_tangents(metadata: Any) -> list[int]:
    """For each gradient that the backward's graph takes, return its place among the Function's outputs."""
    written = (metadata.input_info[index] for index in metadata.mutated_inp_runtime_indices)
    has_one = [info.mutates_data and info.requires_grad for info in written]
    for info in metadata.output_info:
        has_one.append(
            info.output_type in _DIFFERENTIABLE and getattr(info, "requires_grad_for_backward", info.requires_grad)
        )
    has_one += [True] * metadata.num_intermediate_bases
    places = [position for position, has in enumerate(has_one) if has]
    return [place for place, meta in zip(places, metadata.subclass_tangent_meta) for _ in range(_leaves(meta))]

"""Takes out of a graph the results that follow from Python's numbers alone, such as a count or a running loss.

Left in, a count would make the graph's sizes vary, and each value of a float would be compiled for.
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, cast

import torch
from torch._guards import TracingContext
from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental.symbolic_shapes import free_symbols

from devabs.frontend.fx import facts
from devabs.frontend.fx.copies import copied_whole
from devabs.frontend.recipes import made_by

_NUMBERS = torch.SymInt, torch.SymFloat, torch.SymBool
Run = Callable[..., Sequence[Any]]


def apart(module: GraphModule, inputs: Sequence[Any], compile_rest: Callable[[GraphModule, list[Any]], Run]) -> Run:
    """Return what works those out in Python, and calls the rest of the graph if there is any."""
    if not (on_host := _on_host(module.graph)):
        return compile_rest(module, list(inputs))
    results: Any = module.graph.output_node().args[0]
    places = [position for position, each in enumerate(results) if each in on_host]
    numbers = _only(module, [results[position] for position in places])
    kept = [n for n, node in enumerate(module.graph.find_nodes(op="placeholder")) if node not in on_host]
    rest = copied_whole(module)
    twins, output = dict(zip(module.graph.nodes, rest.graph.nodes)), rest.graph.output_node()
    output.args = (tuple(twins.get(each, each) for each in results if each not in on_host),)
    for node in sorted(on_host, reverse=True):
        rest.graph.erase_node(twins[node])
    rest.recompile()
    has_work = output.args[0] or any(node.op.startswith("call_") for node in rest.graph.nodes)
    with _hiding(_floats(on_host) - _floats(rest.graph.nodes)):
        compiled = compile_rest(rest, [inputs[position] for position in kept]) if has_work else None
    return _joined(compiled, kept, numbers, places)


def _joined(compiled: Run | None, kept: list[int], numbers: GraphModule, places: list[int]) -> Run:
    def run(*args: Any) -> Sequence[Any]:
        found = list(compiled(*map(args.__getitem__, kept))) if compiled else []
        for position, number in zip(places, numbers.forward(*args)):
            found.insert(position, number)
        return found

    return made_by(run, _joined, compiled, kept, numbers, places)


def _floats(nodes: Iterable[Node]) -> set[Any]:
    values = (value for value in map(facts.value_of, nodes) if isinstance(value, torch.SymFloat))
    return {symbol for value in values for symbol in free_symbols(value) if not symbol.is_integer}


@contextlib.contextmanager
def _hiding(floats: set[Any]) -> Iterator[None]:
    """AOTAutograd would have Dynamo build in each float that it knows of and does not find in the graph."""
    known = cast(Any, TracingContext.get().fake_mode).shape_env.backed_var_to_val
    hidden = {symbol: known.pop(symbol) for symbol in floats if symbol in known}
    try:
        yield
    finally:
        known.update(hidden)


def _on_host(graph: Graph) -> set[Node]:
    """Return the numbers that reach no tensor and no size of one, if a result is among them."""
    found = set[Node]()
    for node in graph.nodes:
        if node.op == "placeholder":
            is_number = isinstance(facts.value_of(node), _NUMBERS) or getattr(
                node.meta.get("grapharg"), "pass_arg_as_tensor", False
            )
        else:  # Dynamo hands a float on as a tensor.
            is_number = isinstance(facts.value_of(node), _NUMBERS) or node.target is torch.scalar_tensor
            is_number = is_number and "device" not in node.kwargs and found.issuperset(node.all_input_nodes or [node])
        found.update([node] * is_number)
    if found.isdisjoint(graph.output_node().all_input_nodes):
        return set()
    sizes = {symbol for node in graph.nodes for tensor in facts.tensors_of(node) for symbol in free_symbols(tensor)}
    for node in reversed(graph.nodes):
        is_a_size = isinstance(value := facts.value_of(node), torch.SymInt) and not sizes.isdisjoint(
            free_symbols(value)
        )
        if is_a_size or any(user not in found and user.op != "output" for user in node.users):
            found.discard(node)
    return set() if found.isdisjoint(graph.output_node().all_input_nodes) else found


def _only(module: GraphModule, results: list[Node]) -> GraphModule:
    """Return a graph that takes all of this one's inputs."""
    graph, twins = Graph(), dict[Node, Node]()
    twins.update({node: graph.placeholder(node.name) for node in module.graph.find_nodes(op="placeholder")})

    def copy(node: Node) -> Node:
        if node not in twins:
            twins[node] = graph.node_copy(node, copy)
        return twins[node]

    graph.output(tuple(map(copy, results)))
    return GraphModule(module, graph)

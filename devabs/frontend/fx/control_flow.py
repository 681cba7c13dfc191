"""``torch.cond`` and ``while_loop`` with stream operations inside. The host runs them, over bodies compiled apart."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node

from devabs.frontend.fx.facts import value_of
from devabs.frontend.fx.markers import SLOT, is_marker

Body = Callable[..., Sequence[Any]]


def is_control_flow(target: object) -> bool:
    return isinstance(target, torch._ops.HigherOrderOperator) and target.name() in ("cond", "while_loop")


def _bodies(node: Node) -> list[GraphModule]:
    named = [source for source in node.args if isinstance(source, Node) and source.op == "get_attr"]
    return [getattr(node.graph.owning_module, str(source.target)) for source in named[-2:]]


def holds_markers(node: Node) -> bool:
    nodes = (inner for body in _bodies(node) for inner in body.graph.nodes) if is_control_flow(node.target) else ()
    return any(is_marker(inner) or holds_markers(inner) for inner in nodes)


def label_streams(node: Node) -> None:
    """Say which of the bodies' inputs are streams and events. To Dynamo they were integers."""
    operands = [operand for group in node.args if isinstance(group, tuple | list) for operand in group]
    for body in _bodies(node):
        for placeholder, operand in zip(body.graph.find_nodes(op="placeholder"), operands):
            if isinstance(operand, Node) and SLOT in operand.meta:
                placeholder.meta[SLOT] = operand.meta[SLOT]


def on_host(module: GraphModule, compile_body: Callable[[GraphModule, list[Any]], Body]) -> GraphModule:
    """Rewrite a graph of one such operator to call its compiled bodies."""
    (node,) = filter(holds_markers, module.graph.nodes)
    compiled = []
    for body in _bodies(node):
        output = body.graph.output_node()
        if not isinstance(output.args[0], tuple | list):  # This is a loop's condition.
            output.args = (output.args,)
        compiled.append(compile_body(body, [value_of(given) for given in body.graph.find_nodes(op="placeholder")]))
    first, second = compiled

    def cond(predicate: Any, operands: Sequence[Any]) -> Sequence[Any]:
        return (first if predicate else second)(*operands)

    def while_loop(carried: Sequence[Any], others: Sequence[Any]) -> Sequence[Any]:
        state = carried
        while first(*state, *others)[0]:
            state = second(*state, *others)
        return [v.clone() if isinstance(v, torch.Tensor) else v for v in state] if state is carried else state

    is_cond = node.target is torch.ops.higher_order.cond
    node.target, node.args = (cond, (node.args[0], node.args[3])) if is_cond else (while_loop, node.args[2:])
    module.recompile()
    return module

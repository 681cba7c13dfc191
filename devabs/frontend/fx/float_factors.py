"""Spells a factor that keeps changing, such as the rate in ``weight.add_(update, alpha=-rate)``, as a multiplication.

torch passes a Python float to a compiled graph only where it is an operand, and otherwise compiles for each value.
"""

import re
from typing import Any

import torch
from torch.fx import GraphModule, Node

from devabs.frontend.fx import facts

_SCALING = re.compile(r"(add|sub|addcmul|addcdiv)_?")


def as_multiplications(module: GraphModule) -> None:
    for node in module.graph.nodes:
        name = next((name for name in ("alpha", "value") if isinstance(node.kwargs.get(name), Node)), None)
        if not (name and _SCALING.fullmatch(facts.name_of(node)) and len(node.args) > 1):
            continue
        factor, operand = pair = node.kwargs[name], node.args[1]
        number, tensor = (facts.value_of(each) if isinstance(each, Node) else None for each in pair)
        if not (isinstance(number, torch.SymFloat) and isinstance(tensor, torch.Tensor) and tensor.is_floating_point()):
            continue
        result: Any = facts.value_of(node)
        written = facts.targets_of(node)
        with node.graph.inserting_before(node), result.fake_mode:
            wide = node.graph.call_method("to", (operand, dtype := torch.promote_types(tensor.dtype, result.dtype)))
            scaled = node.graph.call_method("mul", (wide, factor))
            wide.meta["example_value"] = scaled.meta["example_value"] = torch.empty_like(tensor, dtype=dtype)
        node.update_arg(1, scaled)
        node.kwargs = {key: value for key, value in node.kwargs.items() if key != name}
        if written:
            node.meta[facts.WRITTEN] = tuple(map(node.all_input_nodes.index, written))
        module.recompile()

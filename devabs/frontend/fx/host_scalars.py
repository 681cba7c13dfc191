"""Has a kernel take the host's scalar by value, where the program copies it to the device, as with a UNet's timestep.

The copy would make the host wait for the device, and would cut the captured graph in two.
"""

from typing import Any

import torch
from torch._subclasses import FakeTensor
from torch.fx import GraphModule, Node

from devabs.frontend.fx import facts

_EXACT = torch.int32, torch.int64, torch.float32, torch.float64  # A kernel's argument has these types too.
_COPIES = "to", "cuda", "xpu"
_VIEWS = "getitem", "unsqueeze", "view", "reshape", "flatten", "detach"


def pass_by_value(module: GraphModule, inputs: list[Any]) -> list[str]:
    """Return the conditions to guard. A pinned scalar is still copied, since the device may be about to fill it."""
    graph, conditions = module.graph, []
    for scalar, given in zip(graph.find_nodes(op="placeholder"), inputs):
        if not (_is_a_scalar(scalar) and (copies := _only_copies(scalar))):
            continue
        conditions.append(f"{scalar.meta['grapharg'].source.name}.is_pinned() is {given.is_pinned()}")
        for node in () if given.is_pinned() else copies:
            view, copy = facts.value_of(node.all_input_nodes[0]), facts.value_of(node)
            with graph.inserting_before(node), copy.fake_mode:
                ones = facts.add_call(graph, torch.ones, view.shape, dtype=view.dtype, device=copy.device)
                node.update_arg(0, facts.add_call(graph, torch.mul, ones, scalar))
            module.recompile()
    return conditions


def _is_a_scalar(node: Node) -> bool:
    """The tensor that stands for a Python number has no source that a guard could ask."""
    value, argument = facts.value_of(node), node.meta.get("grapharg")
    is_given = type(value) is FakeTensor and argument and not argument.pass_arg_as_tensor
    return bool(is_given and value.is_cpu and value.dtype in _EXACT and not value.dim())


def _only_copies(node: Node) -> list[Node] | None:
    """Return the copies to a device of a scalar and its views, or None if the graph has another use for it."""
    found, value = list[Node](), facts.value_of(node)
    for user in node.users:
        name, result = facts.name_of(user), facts.value_of(user)
        if type(result) is not FakeTensor or not user.args or user.args[0] is not node:
            return None
        is_a_view = facts.buffer_of(result) == facts.buffer_of(value) and result.dtype == value.dtype
        if name in _COPIES and not (result.is_cpu or result.is_meta):
            found.append(user)
        elif name in _VIEWS and is_a_view and (further := _only_copies(user)) is not None:
            found += further
        else:
            return None
    return found

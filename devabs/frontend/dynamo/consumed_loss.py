"""Lets a traced step hand out its loss as it is, with ``requires_grad``, though the backward has freed its graph.

Dynamo would break the graph at the backward. We detach such a result, and give it a node that refuses a backward.
"""

from collections.abc import Container
from typing import Any

import torch
from torch._dynamo.variables import TensorVariable
from torch.fx import Node

from devabs.frontend.dynamo import training
from devabs.frontend.fx import facts

_CONSUMED = "devabs_consumed"
_SECOND_TIME = "Trying to backward through the graph a second time. Pass retain_graph=True to the compiled backward()"
_refuse: Any = torch._C._functions.DelayedError(_SECOND_TIME, 1)  # type: ignore[attr-defined]


def check_results(original: Any, output: Any, results: list[Any], tx: Any) -> None:
    if (consumed := output.autograd_grad_consumed_grad_fns) and training.is_on(tx):
        tensors = [each for each in results if isinstance(each, TensorVariable) and each.requires_grad]
        for node in (each.as_proxy().node for each in tensors if type(each) is TensorVariable):
            node.meta[_CONSUMED] = _is_consumed(facts.value_of(node).grad_fn, consumed)
        results = [each for each in tensors if not is_consumed(each.as_proxy().node)]
    original(output, results, tx)


def is_consumed(node: object) -> bool:
    return isinstance(node, Node) and bool(node.meta.get(_CONSUMED))


def as_in_eager(detached: torch.Tensor) -> torch.Tensor:
    if torch.is_grad_enabled():
        return _refuse(detached.detach().requires_grad_())  # Another result may be the same tensor.
    with torch.enable_grad():
        return as_in_eager(detached)


def _is_consumed(last: Any, consumed: Container[Any]) -> bool:
    """Say whether it reaches each leaf through the backward's nodes, and a backward from it would raise in eager."""
    seen, pending, is_freed = set[Any](), [(last, False)], False
    while pending:
        node, is_behind = entry = pending.pop()
        if node is not None and entry not in seen:
            seen.add(entry)
            if not (is_behind := is_behind or node in consumed) and not node.next_functions:
                return False
            is_freed = is_freed or (is_behind and _is_freed(node))
            pending += [(earlier, is_behind) for earlier, _ in node.next_functions]
    return is_freed


def _is_freed(node: Any) -> bool:
    """Autograd tells that only by refusing to give what the node has saved."""
    try:
        for name in dir(node):
            if name.startswith("_raw_saved_"):
                getattr(node, name.removeprefix("_raw"))
    except RuntimeError as error:
        return "a second time" in str(error)
    return False

"""Refuses to show the gradient of a result from which its own graph computes another result.

Autograd sees the two as separate outputs of one node. The gradient that flows from the later to the earlier stays
inside the compiled backward, so a hook, ``retain_grad`` or ``autograd.grad`` on the earlier one would miss it.
"""

import weakref
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node

from devabs.compat import patches
from devabs.compat.tensors import Edge, edge_of, edges_behind
from devabs.errors import CompileError
from devabs.frontend.fx import facts


def find(module: GraphModule) -> dict[int, tuple[str, list[int]]]:
    """By their positions, return the results that others are computed from, each with its source line and those."""
    results: Any = module.graph.output_node().args[0]
    values: list[Any] = [facts.value_of(each) if isinstance(each, Node) else None for each in results]
    edges = {n: edge_of(value) for n, value in enumerate(values) if getattr(value, "grad_fn", None) is not None}
    behind = {n: edges_behind([edge]) - {edge} for n, edge in edges.items() if len(edges) > 1}
    later = {n: [other for other in behind if edge in behind[other]] for n, edge in edges.items()}
    if found := {n: (facts.source_line(results[n]), others) for n, others in later.items() if others}:
        install()
        return found
    return {}


def install() -> None:
    patches.install(run_backward=_run_backward)


def watch(results: Sequence[Any], inner: Mapping[int, tuple[str, list[int]]]) -> None:
    for position, (where, later) in inner.items():
        tensor = results[position]
        others = (results[n] for n in later if results[n]._base is not tensor and results[n] is not tensor)
        edges = {edge_of(each if each._base is None else each._base) for each in others if each.grad_fn}
        if edges and tensor.grad_fn and tensor._backward_hooks is None:
            tensor._backward_hooks = hooks = _Hooks(tensor, where, edges)
            for node in {node for node, _ in edges}:
                node.register_prehook(hooks.check)


class _Hooks(OrderedDict[int, Callable[..., Any]]):
    """Takes the place of the dict that ``register_hook`` would make, and outlives the tensor as that would."""

    def __init__(self, tensor: torch.Tensor, where: str, edges: set[Edge]) -> None:
        super().__init__()
        self._tensor, self._where, self._users = weakref.ref(tensor), where, set[int]()
        self.edges = {(node._sequence_nr(), number) for node, number in edges}  # Holding a node would make a cycle.

    def __setitem__(self, key: int, hook: Callable[..., Any]) -> None:
        if not self and (tensor := self._tensor()) is not None:
            tensor.grad_fn._register_hook_dict(tensor)  # type: ignore[union-attr]
        # torch's own hooks, such as FSDP's, only want to know that the backward has come.
        if str(getattr(getattr(hook, "func", hook), "__module__", "")).startswith("torch."):
            return super().__setitem__(key, hook)
        self._users.add(key)
        return super().__setitem__(key, lambda gradient: None if gradient is None else hook(gradient))

    def check(self, gradients: Sequence[Any]) -> None:
        is_watched = not self._users.isdisjoint(self) or getattr(self._tensor(), "retains_grad", False)
        if is_watched and any(gradients[number] is not None for _, number in self.edges):
            raise self.refusal()

    def refusal(self) -> CompileError:
        return CompileError(
            f"The gradient of the tensor from {self._where} cannot be seen whole, because its compiled graph also "
            "computes another result from it. Call torch._dynamo.graph_break() just after that line."
        )


def _run_backward(original: Any, outputs: Sequence[Any], *args: Any, **kwargs: Any) -> Any:
    wanted = args[3] if len(args) > 3 else kwargs.get("inputs") or ()
    for hooks in (each._backward_hooks for each in wanted if isinstance(each, torch.Tensor)):
        if isinstance(hooks, _Hooks):
            reached = {(node._sequence_nr(), number) for node, number in edges_behind(map(edge_of, outputs))}
            if reached & hooks.edges:
                raise hooks.refusal()
    return original(outputs, *args, **kwargs)

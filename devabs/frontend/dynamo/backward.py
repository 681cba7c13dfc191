"""Has Dynamo trace ``loss.backward()`` and ``torch.autograd.grad``, where that does all that autograd would."""

import functools
import inspect
import itertools
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch._dynamo import config
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import AttrSource
from torch._dynamo.variables import TensorVariable
from torch._dynamo.variables.lazy import LazyVariableTracker
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.nn.parallel import DistributedDataParallel
from torch.utils.hooks import RemovableHandle

from devabs.compat.tensors import saving_is_hooked
from devabs.frontend.dynamo import data_parallel
from devabs.frontend.dynamo.consumed_loss import is_consumed
from devabs.frontend.dynamo.training import check_place, is_on, refuse, restart_without, why_refused
from devabs.frontend.fx import facts
from devabs.frontend.guards.conditions import guard

_CALL = "backward()"
_OF_GRAD = list(inspect.signature(torch.autograd.grad).parameters)
_UNSET = "_backward_hooks", "_post_accumulate_grad_hooks", "grad_fn"
_SPARSE = {  # This says where the flag is among the arguments of each function that can give a sparse gradient.
    torch.nn.functional.embedding: 6,
    torch.nn.functional.embedding_bag: 7,
    torch.embedding: 4,
    torch.embedding_bag: 5,
}


def trace(tx: Any, args: Sequence[Any], kwargs: Mapping[str, Any], as_torch_does: Callable[[], Any]) -> Any:
    """torch's own tracing would skip the leaves' hooks, and do nothing for a loss that is the graph's input."""
    check_place(tx, _CALL, "backward")
    if reason := "it creates a graph" if _creates_graph(args[2:3], kwargs) else _why_apart(tx, accumulates=True):
        refuse(_CALL, reason)
    result, added = _traced(tx, as_torch_does)
    for node in added:
        data_parallel.after_backward(tx, _reached(node, _leaves(tx).values()))
    return result


def trace_grad(tx: Any, args: Sequence[Any], kwargs: Mapping[str, Any], original: Callable[..., Any]) -> Any:
    """Trace ``torch.autograd.grad``. Where we cannot, torch decides how much of the frame must run in eager."""
    LazyVariableTracker.realize_all((args, kwargs))
    named = {**dict(zip(_OF_GRAD[2:], args[2:])), **kwargs}  # torch looks for its flags among the keywords alone.
    as_torch_does, creates_graph = functools.partial(original, tx, args[:2], named), _creates_graph((), named)
    is_opaque = creates_graph and facts.has_opaque_backward(tx.output.graph)
    is_split = DistributedDataParallel._get_active_ddp_module() is not None or not tx.output.is_root_tracer()
    if is_opaque or is_split or why_refused(tx, "grad") or _why_apart(tx, accumulates=False):
        return as_torch_does()
    result, added = _traced(tx, as_torch_does)
    for node in added:
        node.meta[facts.CREATES_GRAPH] = creates_graph
    return result


def check_grads(module: torch.fx.GraphModule) -> None:
    """After a graph break, another gradient could be asked for of what the graph has computed on its way."""
    has_break = getattr(getattr(module, "compile_subgraph_reason", None), "graph_break", False)
    if has_break and any(facts.CREATES_GRAPH in node.meta for node in module.graph.nodes):
        results = itertools.filterfalse(is_consumed, module.graph.output_node().all_input_nodes)
        if any(tensor.requires_grad for node in results for tensor in facts.tensors_of(node)):
            restart_without("a graph break follows it", ["grad"])


def _creates_graph(by_position: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    flag = by_position[0] if by_position else kwargs.get("create_graph")
    return flag is not None and not (flag.is_python_constant() and not flag.as_python_constant())


def _leaves(tx: Any) -> dict[Any, Any]:
    given = tx.output.input_source_to_var.items()
    return {source: each for source, each in given if isinstance(each, TensorVariable) and each.requires_grad}


def _why_apart(tx: Any, accumulates: bool) -> str | None:
    """Return why autograd would do more than a trace of it, or else guard that it does not."""
    is_watched, leaves = _is_watched(), _leaves(tx)
    guard(f"___devabs_watched() == {is_watched}", ___devabs_watched=_is_watched)
    if is_watched:
        return "anomaly detection or saved-tensor hooks are on"
    if tx.output.side_effects.tensor_hooks:
        return "the function has put a hook on a tensor"
    if any(map(_has_sparse_gradient, tx.output.graph.nodes)):
        return "a gradient is sparse"
    for source, leaf in leaves.items():
        if leaf.has_grad_fn:
            return "its forward began before this graph"
        value = leaf.get_real_value()
        if _has_hooks(value, is_held=not accumulates or data_parallel.owns(tx, value)):
            return f"{source.name} has hooks"
        install_guard(AttrSource(source, "grad_dtype").make_guard(GuardBuilder.CONSTANT_MATCH))
        if value.grad_dtype != value.dtype:
            return f"{source.name} has a grad_dtype of its own"
        install_guard(*(AttrSource(source, name).make_guard(GuardBuilder.NONE_MATCH) for name in _UNSET))
    names = [source.name for source, leaf in leaves.items() if not data_parallel.owns(tx, leaf.get_real_value())]
    if names and accumulates:
        condition = f"___devabs_unhooked.still({names[0]}) or ___devabs_unhooked.check({', '.join(names)})"
        guard(condition, ___devabs_unhooked=_Unhooked())
    return None


def _traced(tx: Any, as_torch_does: Callable[[], Any]) -> tuple[Any, list[torch.fx.Node]]:
    """Return the call's result, and the nodes of ``autograd.grad`` that it has added."""
    find = functools.partial(tx.output.graph.find_nodes, op="call_function", target=torch.autograd.grad)
    earlier = find()
    with config.patch(trace_autograd_ops=True):
        result = as_torch_does()
    for node in (added := [node for node in find() if node not in earlier]):
        facts.mark_backward(node)
    return result, added


def _is_watched() -> bool:
    return torch.is_anomaly_enabled() or saving_is_hooked()


def _reached(node: Any, leaves: Iterable[Any]) -> set[int]:
    """The ids of the leaves that a traced backward gives a gradient."""
    given = {each for each, grad in zip(node.args[1], facts.value_of(node)) if grad is not None}
    return {id(leaf.get_real_value()) for leaf in leaves if leaf.as_proxy().node in given}


def _has_sparse_gradient(node: torch.fx.Node) -> bool:
    by_position = node.args[_SPARSE[node.target] :][:1] if node.target in _SPARSE else ()
    return bool(any(by_position) or node.kwargs.get("sparse") or node.kwargs.get("sparse_grad"))


class _Unhooked:
    """The guard on the nodes that accumulate gradients. It looks again only once a hook has been put on anything."""

    _checked = 0, 0

    def __reduce__(self) -> Any:
        return _Unhooked, ()

    def still(self, first: torch.Tensor) -> bool:
        return self._checked == (RemovableHandle.next_id, id(first))

    def check(self, *leaves: torch.Tensor) -> bool:
        if any(map(_has_hooks, leaves)):
            return False
        self._checked = RemovableHandle.next_id, id(leaves[0])
        return True


def _has_hooks(leaf: torch.Tensor, is_held: bool = False) -> bool:
    """Those on the node that accumulates its gradient cannot be seen, but whoever has put one there holds the node."""
    if not leaf.requires_grad or any(getattr(leaf, name) is not None for name in _UNSET):
        return True
    if is_held:
        return False
    with unset_fake_temporarily(), torch.enable_grad():
        fresh = torch.zeros(1, device="cpu", requires_grad=True)
        node, unheld = (torch.autograd.graph.get_gradient_edge(each).node for each in (leaf, fresh))
    return sys.getrefcount(node) > sys.getrefcount(unheld)


def check_new_leaves(original: Any, output: Any, results: list[Any], tx: Any) -> None:
    """Spare the graph where ``requires_grad_()`` makes a leaf whose gradient nobody can see.

    Transformers does that to a frozen model's embeddings. Each result must need a gradient for an input's sake too.
    """
    leaves = {each.as_proxy().node for each in output.leaf_var_creation_order if each.is_tensor() and not each.source}
    if not (leaves and is_on(tx)) or output.side_effects.tensor_hooks:
        return original(output, results, tx)
    trained, buffers = set[Any](), {facts.buffer_of(facts.value_of(leaf)) for leaf in leaves}
    for node in output.graph.nodes:
        is_leaf = any(facts.buffer_of(tensor) in buffers for tensor in facts.tensors_of(node))
        if any(name in facts.name_of(node) for name in ("hook", "autograd_function", "retain_grad")):
            return original(output, results, tx)
        has_gradient = not is_leaf and any(tensor.requires_grad for tensor in facts.tensors_of(node))
        trained.update(
            [node] * (has_gradient and (node.op == "placeholder" or not trained.isdisjoint(node.all_input_nodes)))
        )
    return original(
        output, [each for each in results if not (each.is_tensor() and each.as_proxy().node in trained)], tx
    )

"""Takes off attention a mask that hides nothing, or only whole rows. For the latter, torch would take its math path."""

from typing import Any

import torch
from torch._inductor import config
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.fx import GraphModule, Interpreter, Node
from torch.nn.functional import scaled_dot_product_attention as attention

from devabs.frontend.fx import facts

_FROM_SIZES = {"arange", "ones", "add", "sub", "ge", "gt", "le", "lt", "and_", "or_", "getitem", "expand", "unsqueeze"}


def simplify(module: GraphModule) -> None:
    graph, hides_nothing = module.graph, dict[Node, bool]()
    for node in graph.find_nodes(op="call_function", target=attention):
        mask = node.args[3] if len(node.args) > 3 else node.kwargs.get("attn_mask")
        if not isinstance(mask, Node) or not _is_by_rows(facts.value_of(mask)) or not _is_plain(node):
            continue
        if mask not in hides_nothing:
            hides_nothing[mask] = _is_all_true(module, mask)
        node.update_arg(3, None) if len(node.args) > 3 else node.update_kwarg("attn_mask", None)
        if not hides_nothing[mask]:
            _zero_rows(node, mask)
        module.recompile()


def _is_by_rows(mask: torch.Tensor) -> bool:
    is_broadcast = mask.dim() > 0 and type(mask.stride(-1)) is int and mask.stride(-1) == 0
    return is_broadcast and mask.dtype == torch.bool and not mask.is_cpu


def _is_plain(node: Node) -> bool:
    """Another kernel would drop other scores, which matters where the user has asked for eager's random numbers."""
    given = dict(zip(("dropout_p", "is_causal"), node.args[4:])) | dict(node.kwargs)
    is_seeded_as_eager = given.get("dropout_p") and config.fallback_random
    return not (given.get("is_causal") or is_seeded_as_eager or facts.is_inside_transform(node))


def _is_all_true(module: GraphModule, mask: Node) -> bool:
    """Say whether it follows from fixed sizes alone, and is true everywhere."""
    sources, written, interpreter = [mask], facts.written_buffers(module), Interpreter(module)
    for node in sources:
        if not node.op.startswith("call_") or facts.name_of(node) not in _FROM_SIZES:
            return False
        if not written.isdisjoint(map(facts.buffer_of, facts.tensors_of(node))):
            return False
        sources += (each for each in node.all_input_nodes if each not in sources)
    with unset_fake_temporarily():
        for node in sorted(sources):  # They are made on the host, which then need not wait for the device.
            args, options = interpreter.fetch_args_kwargs_from_env(node)
            options = {**options, "device": "cpu"} if "device" in options else options
            interpreter.env[node] = getattr(interpreter, node.op)(node.target, args, options)
        return bool(interpreter.env[mask].all())


def _zero_rows(node: Node, mask: Node) -> None:
    """As the math path does. The libraries' kernels differ in what they give for a query that sees no key."""
    graph, users = node.graph, list(node.users)
    with graph.inserting_before(node.next):
        rows = graph.call_method("narrow", (mask, -1, 0, 1))
        zeroed: Any = graph.call_function(torch.where, (rows, node, 0))
    zeroed.meta["example_value"] = facts.value_of(node)
    for user in users:
        user.replace_input_with(node, zeroed)

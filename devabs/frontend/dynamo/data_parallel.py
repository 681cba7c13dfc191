"""Traces ``DistributedDataParallel`` as its module and its collectives, so that its training step is one graph.

Those are the very collectives that its reducer would start, so a rank that falls back to the reducer stays in step.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.variables.base import VariableTracker
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.nn.parallel import DistributedDataParallel
from torch.utils._pytree import tree_map_only

from devabs.frontend.dynamo import training
from devabs.frontend.dynamo.variables import constant
from devabs.frontend.guards.conditions import guard
from devabs.frontend.guards.hooks import backend_of

_CALL = "DistributedDataParallel"
_OPTIONS = (
    "find_unused_parameters",
    "static_graph",
    "mixed_precision",
    "_use_python_reducer",
    "_delay_all_reduce_params",
)
_OWNED = "_devabs_reduced"  # Dynamo's output has the ids of their parameters under this name.
collectives = torch.ops._c10d_functional


def why_not_traced(ddp: Any) -> str | None:
    """Give a reason among those that can change between calls."""
    if chosen := next((name for name in _OPTIONS if getattr(ddp, name)), None):
        return f"it was made with {chosen.removeprefix('_')}"
    if ddp._comm_hooks or hasattr(ddp, "buffer_hook") or ddp._join_config.enable:
        return "it has a communication hook, or is in a join"
    return None


def is_traced(tx: Any, variable: Any) -> bool:
    """Answer for a call of a module's ``forward``."""
    is_wanted = getattr(backend_of(tx.output), "traces_ranks", False) is True and torch.is_grad_enabled()
    return is_wanted and type(getattr(variable, "value", None)) is DistributedDataParallel and bool(variable.source)


def forward(tx: Any, variable: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    ddp = variable.value
    training.check_place(tx, _CALL, "backward")
    if reason := why_not_traced(ddp):
        training.refuse(_CALL, reason)
    if ddp._get_ddp_logging_data().get("comm_hook") or not ddp._has_rebuilt_buckets:
        training.refuse(_CALL, "it has a communication hook, or has not yet settled on its buckets")
    buffers = _buffers(ddp) if getattr(ddp, "forward_sync_buffers", ddp.broadcast_buffers) else ()
    if any(hasattr(weight, "_in_backward_optimizers") for weight in ddp.parameters()) or buffers is None:
        training.refuse(_CALL, "it steps its optimizer in the backward, or has very large buffers")
    guard(f"___devabs_same({variable.source.name})", ___devabs_same=functools.partial(_is_still, id(ddp.reducer)))
    place = torch.device(ddp.device_type, ddp.device_ids[0]) if ddp.device_ids else None
    inputs = _inlined(
        tx, _before, variable, *map(constant, (buffers, ddp.process_group.group_name, place)), *args, **kwargs
    )
    output, syncs = _inlined(tx, _forward, variable, *inputs.items).items
    vars(tx.output).setdefault(_OWNED, set()).update(map(id, ddp.parameters()))
    known = _seen(tx.output)
    known[id(ddp)] = variable, syncs.as_python_constant() or known.get(id(ddp), (None, False))[1]
    return output


def owns(tx: Any, leaf: torch.Tensor) -> bool:
    """Say whether a reducer that this trace stands for is who holds the node that accumulates a gradient."""
    return id(leaf) in vars(tx.output).get(_OWNED, ())


def after_backward(tx: Any, reached: set[int]) -> None:
    """``reached`` has the ids of the leaves that it has given a gradient."""
    waiting = [variable for variable, syncs in _seen(tx.output).values() if syncs]
    for variable in waiting:
        buckets, named = _buckets(variable.value), dict(variable.value.module.named_parameters())
        if not any(is_reached := [id(named[each]) in reached for bucket in buckets for each in bucket]):
            continue
        others = (
            weight for other in waiting if other.value is not variable.value for weight in other.value.parameters()
        )
        if not all(is_reached) or not reached.isdisjoint(map(id, others)):
            training.refuse(_CALL, "one backward reaches two of them, or only some of one's parameters")
        group = variable.value.process_group
        _inlined(tx, _average, variable, *map(constant, (buckets, group.group_name, group.size())))
        _seen(tx.output)[id(variable.value)] = variable, False


def check_averaged() -> None:
    """The backend calls this.

    The reducer has not been told of the forward, so a later backward would average nothing.
    """
    if any(syncs for _, syncs in _seen(InstructionTranslator.current_tx().output).values()):
        training.restart_without("its graph ends between the forward and the backward of DistributedDataParallel")


def _seen(output: Any) -> dict[int, tuple[Any, bool]]:
    """Return each one's variable by its id, and whether its next backward averages."""
    return vars(output).setdefault("_devabs_data_parallel", {})


def _is_still(reducer: int, ddp: Any) -> bool:
    return id(ddp.reducer) == reducer and not why_not_traced(ddp)


def _inlined(tx: Any, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return tx.inline_user_function_return(VariableTracker.build(tx, function), list(args), kwargs)


def _buckets(ddp: Any) -> tuple[tuple[str, ...], ...]:
    names = {weight: name for name, weight in ddp.module.named_parameters()}
    with unset_fake_temporarily():
        return tuple(
            tuple(map(names.__getitem__, each.parameters())) for each in ddp.reducer._get_zeros_like_grad_buckets()
        )


def _buffers(ddp: Any) -> tuple[tuple[str, ...], ...] | None:
    """Return the buffers' names by dtype, as DDP broadcasts them, or None if they would fill a bucket."""
    named = {name: each for name, each in ddp.module.named_buffers() if name not in ddp.parameters_to_ignore}
    if sum(each.nbytes for each in named.values()) >= ddp.broadcast_bucket_size:
        return None
    with unset_fake_temporarily():
        tensors = list(named.values())
        groups = (
            torch.distributed._compute_bucket_assignment_by_size(tensors, [ddp.broadcast_bucket_size])[0]
            if named
            else ()
        )
    return tuple(tuple(list(named)[number] for number in group) for group in groups)


# Dynamo traces the rest.


def _before(ddp: Any, groups: Any, name: str, place: Any, /, *args: Any, **kwargs: Any) -> Any:
    if groups and ddp.require_forward_param_sync:
        named = dict(ddp.module.named_buffers())
        with torch.no_grad():
            for group in groups:
                flat = torch.cat([named[each].reshape(-1) for each in group])
                flat = collectives.wait_tensor(collectives.broadcast(flat, 0, name))
                for each, part in zip(group, flat.split([named[each].numel() for each in group])):
                    named[each].copy_(part.view(named[each].shape))
    return (args, kwargs) if place is None else tree_map_only(torch.Tensor, lambda x: x.to(place), (args, kwargs))


def _forward(ddp: Any, args: Any, kwargs: Any) -> Any:
    output = ddp.module(*args, **kwargs)
    ddp.require_forward_param_sync = ddp.require_backward_grad_sync
    return output, ddp.require_backward_grad_sync


def _average(ddp: Any, buckets: Any, name: str, ranks: int) -> None:
    """A bucket has each gradient in its parameter's layout."""
    named, started = dict(ddp.module.named_parameters()), []
    with torch.no_grad():
        for bucket in buckets:
            flat = torch.cat([named[each].grad.permute(_order(named[each])).reshape(-1) for each in bucket])
            started.append(collectives.all_reduce(flat * (1 / ranks), "sum", name))
        for bucket, flat in zip(buckets, started):
            for each, part in zip(
                bucket, collectives.wait_tensor(flat).split([named[each].numel() for each in bucket])
            ):
                weight, order = named[each], _order(named[each])
                laid_out = part.view([weight.shape[dim] for dim in order])
                weight.grad.copy_(laid_out.permute([order.index(dim) for dim in range(len(order))]))


def _order(weight: torch.Tensor) -> list[int]:
    return sorted(range(weight.dim()), key=lambda dim: -weight.stride()[dim])

"""Traces a ``GradScaler``, so that a step in float16 is one graph.

What it keeps between ``unscale_`` and ``update`` stays in the trace, so all of those calls must be in one graph.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.variables import ListVariable
from torch._dynamo.variables.base import VariableTracker
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.amp import GradScaler

from devabs.frontend.dynamo import training
from devabs.frontend.dynamo.variables import constant
from devabs.frontend.guards import reads
from devabs.frontend.guards.conditions import guard

_OPEN, _KIND = "_devabs_scalers", "scaler"  # Dynamo's output has each scaler's ``_Round`` under the first name.
_METHODS = "scale", "unscale_", "step", "update"
_INSIDE = "_unscale_grads_", "_maybe_opt_step", "_check_inf_per_device"


@dataclass
class _Round:
    """What has happened since the last ``update``, by the optimizers' ids."""

    found_inf: dict[int, Any] = field(default_factory=dict)
    stepped: set[int] = field(default_factory=set)


def trace(tx: Any, called: Any, args: list[Any], kwargs: dict[str, Any]) -> VariableTracker | None:
    """Return None for a call of anything else."""
    name = next((name for name in _METHODS if called is getattr(GradScaler, name)), None)
    if not (name and training.is_on(tx) and (scaler := args[0].realize()).source):
        return None
    guard(f"bool({scaler.source.name}._enabled) is {bool(scaler.value._enabled)}")
    if name == "scale":
        return _scale(tx, scaler, [*args[1:], *kwargs.values()])
    if not scaler.value._enabled:
        return _inline(tx, _step_plainly, *args[1:], **kwargs) if name == "step" else constant(None)
    training.check_place(tx, call := f"GradScaler.{name}()", _KIND)
    guard(f"___devabs_ready({scaler.source.name}) is {_is_ready(scaler.value)}", ___devabs_ready=_is_ready)
    rounds = vars(tx.output).setdefault(_OPEN, {})
    if not _is_ready(scaler.value):
        training.refuse(call, "the scaler is of another class, or an earlier graph has begun its step")
    if kwargs or len(args) != 1 + (name != "update"):
        training.refuse(call, "it takes further arguments")
    state, optimizer = rounds.get(id(scaler.value), _Round()), args[-1].realize()
    if name == "update":
        reason = _update(tx, scaler, state)
    elif isinstance(optimizer, training.TracedOptimizer) and optimizer.own:
        reason = (
            _unscale(tx, scaler, optimizer, state, False) if name == "unscale_" else _step(tx, scaler, optimizer, state)
        )
    else:
        reason = "its optimizer wraps another"
    if reason:
        training.refuse(call, reason)
    rounds[id(scaler.value)] = _Round() if name == "update" else state
    return constant(None)


def check_updated() -> None:
    """This is for the end of a trace."""
    if any(each.found_inf for each in vars(InstructionTranslator.current_tx().output).get(_OPEN, {}).values()):
        training.restart_without("the graph ends before the scaler's update", [_KIND])


def _is_ready(scaler: Any) -> bool:
    is_torchs = all(getattr(type(scaler), name) is getattr(GradScaler, name) for name in (*_METHODS, *_INSIDE))
    return is_torchs and scaler._enabled and scaler._scale is not None and not scaler._per_optimizer_states


def _scale(tx: Any, scaler: Any, given: list[Any]) -> VariableTracker | None:
    """The scale is made ahead of the trace, so that the first call needs no graph of its own."""
    if len(given) != 1 or not given[0].is_tensor():
        return None
    reads.depend_on(reads.Call(_make_scale, (device := given[0].realize().device,), subject=scaler.source))
    if scaler.value._enabled and scaler.value._scale is None:
        with unset_fake_temporarily():
            _make_scale(scaler.value, device)
        training.restart_without("the scaler has made its scale", [])
    return _inline(tx, _scaled, scaler, given[0]) if scaler.value._enabled else given[0]


def _make_scale(scaler: Any, device: torch.device) -> None:
    if scaler._enabled and scaler._scale is None:
        scaler._lazy_init_scale_growth_tracker(device)


def _scaled(scaler: Any, loss: torch.Tensor) -> torch.Tensor:
    return loss * scaler._scale.to(loss.device)


def _step_plainly(optimizer: Any, *args: Any, **kwargs: Any) -> Any:
    return optimizer.step(*args, **kwargs)


def _inline(tx: Any, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return tx.inline_user_function_return(VariableTracker.build(tx, function), list(args), kwargs)


def _unscale(tx: Any, scaler: Any, optimizer: Any, state: _Round, is_in_the_kernel: bool) -> str | None:
    grads = [grad for group in optimizer.pairs(tx) for _, grad in group if grad.is_tensor()]
    if id(optimizer.value) in state.found_inf:
        return "it has unscaled that optimizer's gradients already"
    if not grads or any(each.dtype == torch.float16 or each.device != scaler.value._scale.device for each in grads):
        return "there is no gradient, or one is in float16 or on another device"
    state.found_inf[id(optimizer.value)] = _inline(
        tx, _unscaled, scaler, ListVariable(grads), constant(is_in_the_kernel)
    )
    return None


def _unscaled(scaler: Any, grads: list[torch.Tensor], is_in_the_kernel: bool) -> torch.Tensor:
    """A fused optimizer unscales in its kernel, which does nothing on an overflow."""
    with torch.no_grad():
        greatest = torch._foreach_norm([grad for grad in grads if grad.numel()], torch.inf)
        found_inf, inverse = ~torch.stack(greatest).isfinite().all(), scaler._scale.double().reciprocal().float()
        torch._foreach_mul_(grads, torch.where(found_inf, 1.0, inverse) if is_in_the_kernel else inverse)
    return found_inf


def _step(tx: Any, scaler: Any, optimizer: Any, state: _Round) -> str | None:
    if (key := id(optimizer.value)) in state.stepped:
        return "it has stepped that optimizer already"
    is_fused = getattr(optimizer.value, "_step_supports_amp_scaling", False)
    if key not in state.found_inf and (reason := _unscale(tx, scaler, optimizer, state, is_fused)):
        return reason
    training.check_place(tx, "GradScaler.step()", "optimizer")
    state.stepped.add(key)
    return optimizer.traced_step(tx, state.found_inf[key])


def _update(tx: Any, scaler: Any, state: _Round) -> str | None:
    if not state.found_inf:
        return "no step comes before it in this graph"
    _inline(tx, _updated, scaler, ListVariable(list(state.found_inf.values())))
    return None


def _updated(scaler: Any, found: list[torch.Tensor]) -> None:
    overflowed, scale, count = torch.stack(found).any(), scaler._scale, scaler._growth_tracker + 1
    is_due, grown = count == scaler._growth_interval, scale * scaler._growth_factor
    scale.copy_(
        torch.where(overflowed, scale * scaler._backoff_factor, torch.where(is_due & grown.isfinite(), grown, scale))
    )
    scaler._growth_tracker.copy_(torch.where(overflowed | is_due, 0, count))

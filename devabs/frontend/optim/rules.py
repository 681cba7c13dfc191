"""The update of each optimizer that devabs knows, with its hyperparameters in a tensor, so that they may change."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

Group = Mapping[str, Any]
Flags = frozenset[str]
Tensors = Mapping[str, Tensor]  # A parameter's state by torch's keys, with its "weight" and its "grad".
OVERWRITES_GRAD = "overwrites_grad"


class Rule(NamedTuple):
    switches: tuple[str, ...]  # These are the settings of a group whose truth changes the kernels.
    numbers: tuple[str, ...]  # These are those that it reads as numbers.
    # These are the keys of the tensors that it keeps for each parameter, beside a step.
    state: Callable[[Flags], list[str]]
    counts: bool  # This says whether it keeps a step.
    row: Callable[[Group, float], list[float]]  # It takes the number of this step, if the host knows that.
    # It takes flags, the old tensors and the row's items, and gives the new values of those that change.
    update: Callable[..., Tensors]
    # This names torch's fused kernel for a group, if it has one, with the settings that are built into a call.
    fused: Callable[[Flags, Group], tuple[str, dict[str, Any]] | None] = lambda flags, group: None


def _descent(flags: Flags, old: Tensors, decay: Tensor) -> Tensor:
    grad = -old["grad"] if "maximize" in flags else old["grad"]
    return grad + old["weight"] * decay if "weight_decay" in flags and "decoupled_weight_decay" not in flags else grad


def _sgd_row(group: Group, step: float) -> list[float]:
    return [group["lr"], group["weight_decay"], group["momentum"], 1 - group["dampening"] * (step > 1)]


def _sgd(flags: Flags, old: Tensors, *row: Tensor) -> Tensors:
    rate, decay, momentum, share = row
    grad, new = _descent(flags, old, decay), {}
    if "momentum" in flags:
        new["momentum_buffer"] = buffer = old["momentum_buffer"] * momentum + grad * share
        grad = grad + buffer * momentum if "nesterov" in flags else buffer
    if OVERWRITES_GRAD in flags:
        new["grad"] = grad
    return {**new, "weight": old["weight"] - grad * rate}


def _adam_row(group: Group, step: float) -> list[float]:
    rate, decay, (first, second) = group["lr"], group["weight_decay"], group["betas"]
    logs = [math.log(beta) if beta else -math.inf for beta in (first, second)]
    return [rate, decay, 1 - rate * decay, 1 - first, second, 1 - second, group["eps"], *logs, step]


def _adam(flags: Flags, old: Tensors, *row: Tensor) -> Tensors:
    rate, decay, shrink, first_share, second, second_share, eps, first_log, second_log, step = row
    grad, step, new = _descent(flags, old, decay), old.get("step", step), {}
    new["exp_avg"] = mean = old["exp_avg"] + (grad - old["exp_avg"]) * first_share
    new["exp_avg_sq"] = square = old["exp_avg_sq"] * second + grad * grad * second_share
    if "amsgrad" in flags:
        new["max_exp_avg_sq"] = square = torch.maximum(old["max_exp_avg_sq"], square)
    shrunk = old["weight"] * shrink if {"weight_decay", "decoupled_weight_decay"} <= flags else old["weight"]
    size, correction = rate / -torch.expm1(step * first_log), (-torch.expm1(step * second_log)).sqrt()
    return {**new, "weight": shrunk - mean / (square.sqrt() / correction + eps) * size}


def _fused_sgd(flags: Flags, group: Group) -> tuple[str, dict[str, Any]] | None:
    """Without dampening, a first step on a momentum of zeros is like any other."""
    settings = {name: float(group[name]) for name in ("weight_decay", "momentum", "dampening")}
    settings |= {"nesterov": "nesterov" in flags, "maximize": "maximize" in flags, "is_first_step": False}
    return None if group["dampening"] or OVERWRITES_GRAD in flags else ("_fused_sgd_", settings)


def _fused_adam(flags: Flags, group: Group) -> tuple[str, dict[str, Any]]:
    settings: dict[str, Any] = dict(zip(("beta1", "beta2"), map(float, group["betas"])))
    settings |= {name: float(group[name]) for name in ("weight_decay", "eps")}
    settings |= {name: name in flags for name in ("amsgrad", "maximize")}
    return "_fused_adamw_" if "decoupled_weight_decay" in flags else "_fused_adam_", settings


def _rmsprop_row(group: Group, step: float) -> list[float]:
    return [group["lr"], group["weight_decay"], group["alpha"], 1 - group["alpha"], group["eps"], group["momentum"]]


def _rmsprop(flags: Flags, old: Tensors, *row: Tensor) -> Tensors:
    rate, decay, alpha, share, eps, momentum = row
    grad, new = _descent(flags, old, decay), {}
    new["square_avg"] = square = old["square_avg"] * alpha + grad * grad * share
    if "centered" in flags:
        new["grad_avg"] = mean = old["grad_avg"] + (grad - old["grad_avg"]) * share
        square = square - mean * mean
    grad = grad / (square.sqrt() + eps)
    if "momentum" in flags:
        new["momentum_buffer"] = grad = old["momentum_buffer"] * momentum + grad
    return {**new, "weight": old["weight"] - grad * rate}


def _keys(*always: str, **by_flag: str) -> Callable[[Flags], list[str]]:
    return lambda flags: [*always, *(key for flag, key in by_flag.items() if flag in flags)]


_COMMON = "maximize", "weight_decay", "differentiable"
_ADAM = Rule(
    (*_COMMON, "amsgrad", "decoupled_weight_decay", "fused", "capturable"),
    ("lr", "weight_decay", "eps"),
    _keys("exp_avg", "exp_avg_sq", amsgrad="max_exp_avg_sq"),
    True,
    _adam_row,
    _adam,
    _fused_adam,
)
RULES: dict[type, Rule] = {
    torch.optim.Adam: _ADAM,
    torch.optim.AdamW: _ADAM,
    torch.optim.SGD: Rule(
        (*_COMMON, "momentum", "nesterov"),
        ("lr", "weight_decay", "momentum", "dampening"),
        _keys(momentum="momentum_buffer"),
        False,
        _sgd_row,
        _sgd,
        _fused_sgd,
    ),
    torch.optim.RMSprop: Rule(
        (*_COMMON, "momentum", "centered", "capturable"),
        ("lr", "weight_decay", "alpha", "eps", "momentum"),
        _keys("square_avg", momentum="momentum_buffer", centered="grad_avg"),
        True,
        _rmsprop_row,
        _rmsprop,
    ),
}

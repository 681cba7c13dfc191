"""The update of each optimizer that devabs knows, with its hyperparameters in a tensor, so that they may change."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

Group = Mapping[str, Any]
Flags = frozenset[str]


class Rule(NamedTuple):
    switches: tuple[str, ...]  # the settings of a group whose truth changes the kernels
    numbers: tuple[str, ...]  # those that it reads as numbers
    state: Callable[[Flags], list[str]]  # the keys of the tensors that it keeps for each parameter, beside a step
    counts: bool  # whether it keeps a step
    row: Callable[[Group, float], list[float]]  # from the number of this step, if the host knows that
    update: Callable[..., None]  # given flags, the parameter, its gradient, its state and the row's items


def _descent(flags: Flags, weight: Tensor, grad: Tensor, decay: Tensor) -> Tensor:
    grad = -grad if "maximize" in flags else grad
    return grad + weight * decay if "weight_decay" in flags and "decoupled_weight_decay" not in flags else grad


def _sgd_row(group: Group, step: float) -> list[float]:
    return [group["lr"], group["weight_decay"], group["momentum"], 1 - group["dampening"] * (step > 1)]


def _sgd(flags: Flags, weight: Tensor, grad: Tensor, state: Mapping[str, Tensor], *row: Tensor) -> None:
    rate, decay, momentum, share = row
    grad = _descent(flags, weight, grad, decay)
    if "momentum" in flags:
        buffer = state["momentum_buffer"].copy_(state["momentum_buffer"] * momentum + grad * share)
        grad = grad + buffer * momentum if "nesterov" in flags else buffer
    weight.sub_(grad * rate)


def _adam_row(group: Group, step: float) -> list[float]:
    rate, decay, (first, second) = group["lr"], group["weight_decay"], group["betas"]
    logs = [math.log(beta) if beta else -math.inf for beta in (first, second)]
    return [rate, decay, 1 - rate * decay, 1 - first, second, 1 - second, group["eps"], *logs, step]


def _adam(flags: Flags, weight: Tensor, grad: Tensor, state: Mapping[str, Tensor], *row: Tensor) -> None:
    rate, decay, shrink, first_share, second, second_share, eps, first_log, second_log, step = row
    grad, step = _descent(flags, weight, grad, decay), state.get("step", step)
    mean = state["exp_avg"].add_((grad - state["exp_avg"]) * first_share)
    square = state["exp_avg_sq"].copy_(state["exp_avg_sq"] * second + grad * grad * second_share)
    if "amsgrad" in flags:
        square = state["max_exp_avg_sq"].copy_(torch.maximum(state["max_exp_avg_sq"], square))
    shrunk = weight * shrink if {"weight_decay", "decoupled_weight_decay"} <= flags else weight
    size, correction = rate / -torch.expm1(step * first_log), (-torch.expm1(step * second_log)).sqrt()
    weight.copy_(shrunk - mean / (square.sqrt() / correction + eps) * size)


def _rmsprop_row(group: Group, step: float) -> list[float]:
    return [group["lr"], group["weight_decay"], group["alpha"], 1 - group["alpha"], group["eps"], group["momentum"]]


def _rmsprop(flags: Flags, weight: Tensor, grad: Tensor, state: Mapping[str, Tensor], *row: Tensor) -> None:
    rate, decay, alpha, share, eps, momentum = row
    grad = _descent(flags, weight, grad, decay)
    square = state["square_avg"].copy_(state["square_avg"] * alpha + grad * grad * share)
    if "centered" in flags:
        mean = state["grad_avg"].add_((grad - state["grad_avg"]) * share)
        square = square - mean * mean
    grad = grad / (square.sqrt() + eps)
    if "momentum" in flags:
        grad = state["momentum_buffer"].copy_(state["momentum_buffer"] * momentum + grad)
    weight.sub_(grad * rate)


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

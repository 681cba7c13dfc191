"""Keeps the random numbers that a lazy layer draws for its weights while it is traced.

Dynamo winds the generators back after a trace, so the next such model would get the very same weights.
"""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import torch

from devabs.compat import patches
from devabs.frontend.guards.hooks import is_ours

_states: ContextVar[dict[torch.device, torch.Tensor]] = ContextVar("devabs_generator_states")


def install() -> None:
    patches.install(initialize_lazy=_initialize, keep_draws=_compile)


def _compile(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with patches.holding(_states, {}):
        try:
            return original(*args, **kwargs)
        finally:
            _restore()


def _initialize(original: Callable[..., Any], tx: Any, module: torch.nn.Module, *args: Any) -> None:
    if not (is_ours(tx.output) and "_initialize_hook" in vars(module)):
        return original(tx, module, *args)
    _restore()  # The trace may have started again since the last layer.
    original(tx, module, *args)
    for place in {torch.device("cpu"), *(each.device for each in module.parameters() if not each.is_meta)}:
        _states.get({})[place] = _state_of(place)
    return None


def _state_of(place: torch.device) -> torch.Tensor:
    return torch.get_rng_state() if place.type == "cpu" else torch.get_device_module(place).get_rng_state(place)


def _restore() -> None:
    for place, state in _states.get({}).items():
        if place.type == "cpu":
            torch.set_rng_state(state)
        else:
            torch.get_device_module(place).set_rng_state(state, place)

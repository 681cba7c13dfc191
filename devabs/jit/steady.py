"""Loads the native function of ``steady.cpp``, which takes a compiled function's calls once they have settled."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from devabs.building import in_background
from devabs.compat import settings
from devabs.compat.extensions import extension
from devabs.compat.tensors import count_function_modes
from devabs.execution.call import Call, current_call
from devabs.execution.speculation.prediction import arguments_at
from devabs.jit.route import entries_of
from devabs.runtime.device import chosen_backend

Enter = Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]


class _NativeCall(Call):
    """The native function makes these. To the rest of the code, such a call has launched nothing."""


def start_building() -> None:
    in_background(_built)


def native_call() -> Enter | None:
    in_background(_built).join()
    return _built()


@functools.cache
def _built() -> Enter | None:
    if not (library := extension(Path(__file__).with_suffix(".cpp"), "native call", {"steady": 1, "confirm": 1})):
        return None
    variables = current_call, chosen_backend
    shared = _NativeCall, torch.Tensor, *variables, count_function_modes, arguments_at, entries_of, settings.current
    _NativeCall.confirm = library.devabs_confirm(shared)
    return library.devabs_steady(shared)

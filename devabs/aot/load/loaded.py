"""What ``devabs.load`` returns."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import torch

from devabs.aot import structure
from devabs.aot.contents import Contents
from devabs.aot.file import Stored, checked_path
from devabs.aot.load.entry import Entry
from devabs.aot.load.sizes import Sizes
from devabs.compat.tensors import (
    count_function_modes,
    layout_check,
    without_function_modes,
)
from devabs.errors import DeviceError, UsageError
from devabs.execution import finding
from devabs.execution.options import Options
from devabs.execution.state import FunctionState
from devabs.overrides import DeviceOpOverrides
from devabs.report.stats import Stats
from devabs.runtime import device as devices
from devabs.runtime.opaque import opaque


def load_file(path: object, device: devices.DeviceLike, options: Options) -> "Loaded":
    stored = Stored(checked_path(path))
    if device is None and devices.default_backend().info.torch_device != stored.torch_device:
        device = stored.contents.backend
    ops, index = devices.resolve(device)
    if ops.info.torch_device != stored.torch_device:
        raise DeviceError(
            f"{path} was exported for {stored.contents.backend}, and cannot run on {ops.name}. "
            f"Load it there, or export it again with device={ops.name!r}."
        )
    with torch.inference_mode(False):
        weights = stored.weights(devices.name_of(ops, index).torch_device)
    return Loaded(stored.contents, weights, ops, index, dataclasses.replace(options, streams=stored.contents.streams))


@opaque
class Loaded:
    """An exported function. It is called as the original was, with tensors of the exported shapes and dtypes."""

    def __init__(
        self, contents: Contents, weights: list[torch.Tensor], ops: DeviceOpOverrides, index: int, options: Options
    ) -> None:
        self._contents, self._weights, self._state = contents, weights, FunctionState(options)
        self._layouts = list(map(_layout, weights))
        self._is_unchanged: Callable[..., bool] | None = None  # This is set once the user has the weights.
        self._entries = [Entry(each, weights, ops, index, self._state) for each in (contents, *contents.others)]
        self._sizes = Sizes(contents) if contents.sizing else None

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if count_function_modes():
            return without_function_modes(self, *args, **kwargs)
        contents, given = self._contents, list[tuple[Any, str]]()
        positional, named = contents.given[1]
        structure.take(positional, args, "args", given)
        if kwargs or named[1]:
            structure.take(named, kwargs, "kwargs", given)
        if self._is_unchanged and not self._is_unchanged(*self._weights):
            self._check_weights()
        number, layouts, numbers = self._sizes.find(given) if self._sizes else (0, contents.inputs, {})
        return self._entries[number](given, layouts, numbers)

    def _check_weights(self) -> None:
        for weight, tensor, layout in zip(self._contents.weights, self._weights, self._layouts):
            if _layout(tensor) != layout:
                raise UsageError(
                    f"The weight {weight.names[0]!r} was given another shape, layout, dtype or device, and the kernels "
                    f"need {layout}. Put that back, and pass new values to load_state_dict()."
                )
        self._is_unchanged = layout_check(self._weights)

    def state_dict(self) -> dict[str, torch.Tensor]:
        """Return the weights that the function reads, by name. They are the live tensors, not copies."""
        self._is_unchanged = self._is_unchanged or layout_check(self._weights)
        return self._named()

    def _named(self) -> dict[str, torch.Tensor]:
        return {name: tensor for weight, tensor in zip(self._contents.weights, self._weights) for name in weight.names}

    def load_state_dict(self, state_dict: Mapping[str, torch.Tensor], strict: bool = True) -> None:
        """Copy new weights in, on the current stream: all of them or, after an error, none.

        With ``strict=False``, some may be left out. An unknown name is always an error.
        """
        own = self._named()
        if not isinstance(state_dict, Mapping):
            raise UsageError(f"Pass a dict of tensors by name, not a {type(state_dict).__name__}.")
        if unknown := [name for name in state_dict if name not in own and name not in self._contents.unused]:
            raise UsageError(f"There is no weight {unknown[0]!r}. state_dict() has the names.")
        missing = [w.names[0] for w in self._contents.weights if w.names and state_dict.keys().isdisjoint(w.names)]
        if strict and missing:
            raise UsageError(f"{missing[0]!r} is missing, of {len(missing)}. Add it, or pass strict=False.")
        pairs = [_copy_of(name, own[name], new) for name, new in state_dict.items() if name in own]
        with torch.no_grad():
            for target, new in pairs:
                target.copy_(new)

    def stats(self) -> Stats:
        return finding.stats(self)

    def freeze(self) -> None:
        finding.freeze(self)

    def release(self) -> None:
        finding.release(self)


def _layout(tensor: torch.Tensor) -> tuple[Any, ...]:
    return tuple(tensor.shape), tensor.stride(), tensor.dtype, tensor.device


def _copy_of(name: str, target: torch.Tensor, new: Any) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the two sides of a copy that cannot fail."""
    if not isinstance(new, torch.Tensor) or new.shape != target.shape or new.is_meta or new.layout != torch.strided:
        got = f"{tuple(new.shape)} on {new.device}" if isinstance(new, torch.Tensor) else f"a {type(new).__name__}"
        raise UsageError(f"{name!r} takes a dense tensor of shape {tuple(target.shape)}, not {got}.")
    for dim, (size, stride) in enumerate(zip(target.shape, target.stride())):
        if size > 1 and not stride:
            if not torch.equal(new, new.narrow(dim, 0, 1).expand_as(new)):
                raise UsageError(f"{name!r} was exported as a broadcast, so it must repeat along dimension {dim}.")
            target, new = target.narrow(dim, 0, 1), new.narrow(dim, 0, 1)
    return target, new

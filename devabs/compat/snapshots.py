"""Tells, at a few nanoseconds for each, whether a module and the objects under it are just as they were."""

import array
import ctypes
import functools
import struct
import sys
from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
from torch.utils._python_dispatch import _disable_current_modes

from devabs.compat import health
from devabs.compat.native import native, place_of, place_of_impl

# A TensorImpl holds in a row: its rank, five sizes, five strides, its offset, its count of elements, one word for its
# dtype, device and flags, and its dispatch keys. A greater rank keeps its sizes elsewhere.
MAX_RANK, _WORDS = 5, 15

Step = tuple[int, str]  # A step takes an item of the value at a place, or an attribute of the value at its complement.
Snapshot = Callable[[torch.nn.Module], bool]


def available() -> bool:
    return _fields() is not None


def taker(steps: Sequence[Step]) -> Callable[[torch.nn.Module], Snapshot | None]:
    """Return what takes a snapshot of a module, at place 0, and of the value that each step then adds.

    It covers each value's class and attributes, a dict's items and a tensor's all but data. It keeps nothing alive.
    There is none where a step leads through anything but plain attributes and dicts.
    """
    keys, parents = tuple(sys.intern(key) for _, key in steps), array.array("i", [parent for parent, _ in steps])
    plan = keys, parents.tobytes(), *_of_tensors()
    library = native()
    assert library

    def take(module: torch.nn.Module) -> Snapshot | None:
        taken = library.devabs_snapshot(module, plan)
        return taken and functools.partial(library.devabs_is_as, taken)

    return take


class OfState:
    """Of dicts, and of the layouts of tensors. Each must be in a dict before it. It keeps nothing alive.

    Both methods take the first dict. Where no snapshot can be taken, they always answer that it has changed.
    """

    def __init__(self, holders: list[Any], tensors: list[torch.Tensor]) -> None:
        self._library = cast(Any, native())
        fits = available() and all(tensor.dim() <= MAX_RANK for tensor in tensors)
        self._taken = fits and self._library.devabs_snapshot_of([*holders, *tensors], (0, 0, *_of_tensors()))
        self._count = len(tensors)

    def is_current(self, first: Any) -> bool:
        return bool(self._taken and self._library.devabs_is_as(self._taken, first))

    def tensors(self, first: Any) -> list[torch.Tensor] | None:
        """Whatever their layouts are now, or None if a dict has changed."""
        return self._library.devabs_last_tensors(self._taken, first, self._count) if self._taken else None


def _of_tensors() -> tuple[Any, ...]:
    return _fields(), torch.Tensor, vars(torch._C.TensorBase)["requires_grad"]


@functools.cache
def _fields() -> bytes | None:
    """Return where a tensor's object points to its ``TensorImpl``, and where those words start.

    None if a probe fails.
    """
    if native() is None:
        return None
    found = _probe()
    health.probed("tensor layouts", not found and "torch lays a tensor out in an unknown way")
    return found


def _probe() -> bytes | None:
    with _disable_current_modes(), torch._C.DisableTorchFunction():
        probe = torch.empty(11, 13, 17, device="cpu")
        keys = torch._C._dispatch_keys(probe).raw_repr()
    pointer, start = place_of_impl(probe), place_of((3, 11, 13, 17), probe._cdata, 96)
    if min(pointer, start) < 0:
        return None
    words = struct.unpack(f"{_WORDS}Q", ctypes.string_at(probe._cdata + start, 8 * _WORDS))
    is_as_we_know_it = words[6:9] == probe.stride() and words[12] == probe.numel() and words[-1] == keys
    return struct.pack("2i", pointer, start) if is_as_we_know_it else None

"""A guard on the layouts of weights, for torch before 2.13.

There Dynamo stops checking the weights of a module whose dicts are unchanged, and so misses ``w.data = w.data.T``.
Inductor's wrapper would then raise, but a replay would read the old layout.
"""

import ctypes
import functools
import struct
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import has_free_symbols

from devabs.frontend.tensors import layout_check
from devabs.frontend.variables import guard
from devabs.frontend.weights import Paths, native, path_of

# A TensorImpl holds its rank, five sizes, five strides, its offset, its count of elements and its dtype in a row.
_INLINE_RANK, _BYTES = 5, 13 * 8 + 2


@functools.cache
def _peeker() -> Callable[[list[Any]], bytes] | None:
    """What reads those bytes, which is ten times faster than a check. None if a probe does not find them."""
    probe, library = torch.empty(11, 13, 17, device="meta"), native()
    pointer = ctypes.string_at(id(probe), 40).find(struct.pack("P", probe._cdata))
    start = ctypes.string_at(probe._cdata, 96).find(struct.pack("4q", 3, 11, 13, 17))
    if library is None or pointer < 0 or start < 0:
        return None

    def peek(tensors: list[Any]) -> bytes:
        return library.devabs_peek(tensors, pointer, start, _BYTES)

    fields, other_dtype = struct.unpack("13q", peek([probe])[:-2]), probe.view(torch.int32)
    found = fields[6:9] == probe.stride() and fields[12] == probe.numel()
    return peek if found and peek([probe])[-2:] != peek([other_dtype])[-2:] else None


class _Layouts:
    def __init__(self, paths: Paths, peek: Callable[[list[Any]], bytes] | None) -> None:
        self._paths, self._peek = paths, peek
        self._check: Callable[..., bool] | None = None
        self._passed = b""

    def __call__(self, *modules: Any) -> bool:
        plain = self._paths.plain_arguments(modules)
        seen = self._peek(plain) if plain and self._peek else None
        if seen == self._passed:
            return True
        tensors = plain or self._paths.arguments(modules)
        self._check = self._check or layout_check(tensors)  # Dynamo tries its guards as soon as it has built them
        if passes := self._check(*tensors):
            self._passed = seen or b""
        return passes


def install(graphargs: Sequence[Any]) -> None:
    if torch.__version__ >= "2.13":
        return
    weights = [each for each in graphargs if path_of(each) and not has_free_symbols(each.fake_tensor)]
    paths = Paths(weights)
    modules, paths.given = paths.given[: paths.roots], []
    if modules:
        with torch.utils._python_dispatch._disable_current_modes():
            peek = _peeker() if all(weight.fake_tensor.dim() <= _INLINE_RANK for weight in weights) else None
        names = ", ".join(module.source.name for module in modules)
        guard(f"___devabs_layouts({names})", ___devabs_layouts=_Layouts(paths, peek))

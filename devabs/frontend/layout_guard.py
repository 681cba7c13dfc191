"""A guard on the layouts of weights, for torch before 2.13.

There Dynamo stops checking the tensors in a dict that is unchanged, and so misses ``w.data = w.data.T``.
Inductor's wrapper would then raise, but a replay would read the old layout.
"""

import functools
import re
import struct
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import has_free_symbols

from devabs.frontend.native import native, place_of, place_of_impl
from devabs.frontend.tensors import layout_check
from devabs.frontend.variables import guard
from devabs.frontend.weights import Paths

# A TensorImpl holds its rank, five sizes, five strides, its offset, its count of elements and its dtype in a row.
_INLINE_RANK, _BYTES = 5, 13 * 8 + 2


@functools.cache
def _peeker() -> Callable[[list[Any]], bytes] | None:
    """What reads those bytes, which is ten times faster than a check. None if a probe does not find them."""
    probe, library = torch.empty(11, 13, 17, device="meta"), native()
    pointer, start = place_of_impl(probe), place_of((3, 11, 13, 17), probe._cdata, 96)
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

    def __call__(self, *given: Any) -> bool:
        plain = self._paths.plain_arguments(given)
        seen = self._peek(plain) if plain and self._peek else None
        if seen == self._passed:
            return True
        tensors = plain or self._paths.arguments(given)
        self._check = self._check or layout_check(tensors)  # Dynamo tries its guards as soon as it has built them
        if passes := self._check(*tensors):
            self._passed = seen or b""
        return passes


def _may_be_skipped(argument: Any) -> bool:
    """Whether it is a tensor of fixed sizes that the frame finds in a dict: a module's, an object's or the globals."""
    fake, name = argument.fake_tensor, argument.source.name if argument.source else ""
    if fake is None or argument.pass_arg_as_tensor or fake.layout != torch.strided or fake.is_nested:
        return False
    is_held = re.search(r"\b[LG]\[", name) and not re.fullmatch(r"L\['\w+'\]", name)
    return bool(is_held) and not name.startswith("___from_numpy") and not has_free_symbols(fake)


def install(graphargs: Sequence[Any]) -> None:
    if torch.__version__ >= "2.13":
        return
    weights = list(filter(_may_be_skipped, graphargs))
    paths = Paths(weights)
    given, paths.given = paths.given, []
    if given:
        with torch.utils._python_dispatch._disable_current_modes():
            peek = _peeker() if all(weight.fake_tensor.dim() <= _INLINE_RANK for weight in weights) else None
        names = ", ".join(each.source.name for each in given)
        guard(f"___devabs_layouts({names})", ___devabs_layouts=_Layouts(paths, peek))

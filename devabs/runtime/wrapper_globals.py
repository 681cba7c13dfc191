"""The functions that a printed program calls for its allocations, views and checks.

Inductor's module binds only those that its own text uses, and our passes add others.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch

from devabs.ir.sizes import PAD_ROWS

EMPTY_STRIDED = "empty_strided_"  # An allocating function is named by this and its device type.
_GUARDS: Any = torch._C._dynamo.guards


class EmptyStrided(NamedTuple):
    """Allocates on a device type for which torch has no fast function."""

    device_type: str

    def __call__(self, sizes: Any, strides: Any, dtype: torch.dtype) -> torch.Tensor:
        return torch.empty_strided(sizes, strides, dtype=dtype, device=self.device_type)


def assert_tensor_metadata(
    tensor: torch.Tensor | None, sizes: Any, strides: Any, dtype: torch.dtype, op: str = ""
) -> None:
    if tensor is not None:
        if tensor.dtype != dtype:
            raise RuntimeError(f"{op} gave {tensor.dtype}, and the kernels expect {dtype}. Correct its fake kernel.")
        _GUARDS.assert_size_stride(tensor, sizes, strides, op)


def pad_rows(source: torch.Tensor, target: torch.Tensor) -> None:
    target[: len(source)] = source
    target[len(source) :] = 0


def wrapper_globals(device_types: Iterable[str]) -> dict[str, Any]:
    found = {
        "aten": torch.ops.aten,
        "reinterpret_tensor": _GUARDS._reinterpret_tensor,
        "assert_size_stride": _GUARDS.assert_size_stride,
        "assert_alignment": _GUARDS.assert_alignment,
        "assert_tensor_metadata": assert_tensor_metadata,
        PAD_ROWS: pad_rows,
    }
    for kind in device_types:
        found[EMPTY_STRIDED + kind] = getattr(_GUARDS, f"_{EMPTY_STRIDED}{kind}", EmptyStrided(kind))
    return found

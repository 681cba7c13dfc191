"""How a wrapper allocates on a device for which Inductor has no function of its own."""

from typing import Any, NamedTuple

import torch

PREFIX = "empty_strided_"  # of that function's name, before the device's type


class EmptyStrided(NamedTuple):
    device_type: str

    def __call__(self, sizes: Any, strides: Any, dtype: torch.dtype) -> torch.Tensor:
        return torch.empty_strided(sizes, strides, dtype=dtype, device=self.device_type)

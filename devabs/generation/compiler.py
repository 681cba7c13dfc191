"""What generation asks of the compiler, and how it tells Dynamo which sizes will vary."""

from collections.abc import Callable, Hashable
from typing import Any, Protocol

import torch


class Compiler(Protocol):
    def compiled(self, fn: Callable[..., Any], variant: Hashable, plans_each_size: bool = False) -> Callable[..., Any]:
        """Return ``fn`` compiled with the model's settings. Each variant has Dynamo's limit of compiles to itself.

        With ``plans_each_size`` only marked sizes vary. Their kernels are compiled once, and then chosen, scheduled and
        captured for each set of values, as if those were fixed.
        """

    def repeating(self, compiled: Any, *fixed: Any) -> Callable[[torch.Tensor], torch.Tensor]:
        """Return what calls it with a tensor and these arguments, and takes it that nothing else changes meanwhile."""

    def note(self, reason: str) -> None:
        """Report why a request goes through Transformers' own loop."""


def varying(tensor: torch.Tensor, *dims: int) -> torch.Tensor:
    """Mark a tensor of ours, so that the first compile serves any size but 1 in these dimensions."""
    for dim in dims:
        if tensor.shape[dim] > 1:
            torch._dynamo.maybe_mark_dynamic(tensor, dim)
    return tensor

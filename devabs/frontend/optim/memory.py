"""What a traced step remembers of one optimizer, so that a call need not go through its state in Python."""

import ctypes
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from devabs.compat import addresses, snapshots
from devabs.compat.tensors import mark_set_late


class Table:
    """The hyperparameters on the device. They are sent only when they change."""

    def __init__(self, dtype: torch.dtype, device: Any) -> None:
        self._dtype, self._device, self._rows = dtype, device, list[list[float]]()
        self._tensor: Tensor | None = None

    def holding(self, rows: list[list[float]]) -> Tensor:
        if self._tensor is None or rows != self._rows:
            with torch.inference_mode(False):
                given, self._rows = torch.tensor(rows, dtype=self._dtype, device="cpu"), []
                if self._tensor is None:
                    self._tensor = mark_set_late(torch.empty_like(given, device=self._device))
                self._tensor.copy_(given, non_blocking=True)
            self._rows = rows
        return self._tensor


class Counts:
    """The steps that a cohort's parameters have taken, in tensors on the host."""

    def __init__(self, steps: Sequence[Tensor]) -> None:
        self._steps, self._where = list(steps), addresses.reader(range(len(steps)))
        self._places = b""

    def _numbers(self) -> list[Any]:
        """Read the tensors' values from their memory, which spares an operator call on each."""
        if (places := self._where(self._steps)) != self._places:
            kind = ctypes.c_double if self._steps[0].dtype == torch.float64 else ctypes.c_float
            self._found, self._places = [kind.from_address(place) for place in memoryview(places).cast("Q")], places
        return self._found

    def addresses(self) -> Sequence[int]:
        return memoryview(self._where(self._steps)).cast("Q")

    def common(self) -> float | None:
        first, *rest = {number.value for number in self._numbers()}
        return None if rest else first

    def advance(self) -> None:
        for number in self._numbers():
            number.value += 1


class Known:
    """A state that has passed the checks. Of what is on the device, it keeps only its table alive."""

    def __init__(self, optimizer: Any, states: list[Any], tensors: list[Tensor], steps: Any, table: Table) -> None:
        self.counts, self.table = [Counts(each) if each else None for each in steps], table
        self.new_cohorts: Collection[Any] = ()  # The latest call has made their state.
        self._weights = [list(map(id, group["params"])) for group in optimizer.param_groups]
        holders = [optimizer.state, *states, *(step for each in steps for step in each)]
        self.state: snapshots.OfState | None = snapshots.OfState(holders, tensors)

    def is_current(self, optimizer: Any) -> bool:
        weights = [list(map(id, group["params"])) for group in optimizer.param_groups]
        return weights == self._weights and self.state is not None and self.state.is_current(optimizer.state)

"""Replays a graph whole, though its kernels take numbers out of the host's tensors.

A resizable graph takes them as it takes sizes. Otherwise each set of values gets a capture, and once they vary, the
kernels that take them are cut out.
"""

import struct
from collections.abc import Callable, Sequence
from typing import Any

import torch

from devabs.execution.status import Status
from devabs.execution.work import Run
from devabs.ir.operands import Operand, Symbol
from devabs.ir.program import Program

_MAX_VALUES = 4  # So many sets of them get a capture each.


class ByValue:
    """``whole`` runs ``program``, which takes numbers at ``positions``. ``bind_cut`` gives what takes the tensors."""

    def __init__(
        self, positions: list[int], program: Program, whole: Run, status: Status, bind_cut: Callable[[], Run]
    ) -> None:
        self._positions, self._whole, self._status, self._bind_cut = positions, whole, status, bind_cut
        self._cut: Run | None = None
        self._pack, self._seen = struct.Struct(f"{len(positions)}d").pack, set[bytes]()
        places: dict[Operand, int] = {
            Symbol(program.inputs[position]): place for place, position in enumerate(positions)
        }
        self._returned = [(at, places[result]) for at, result in enumerate(program.results) if result in places]

    def __call__(self, args: list[Any]) -> Sequence[Any]:
        tensors = list(map(args.__getitem__, self._positions))
        numbers = list(map(torch.Tensor.item, tensors))
        if (key := self._pack(*numbers)) not in self._seen and len(self._seen) >= _MAX_VALUES:
            self._cut = self._cut or self._bind_cut()
            return self._cut(args)
        for position, number in zip(self._positions, numbers):
            args[position] = number
        replays = self._status.replays
        results = list(self._whole(args))
        if self._status.replays == replays:
            self._seen.add(key)
        for at, place in self._returned:
            results[at] = tensors[place]
        return results

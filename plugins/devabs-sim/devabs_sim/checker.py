"""Finds unordered accesses by vector clocks, whatever order the work happened to run in."""

from collections.abc import Sequence
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import torch
from torch.multiprocessing.reductions import StorageWeakRef

from devabs_sim.errors import UnorderedAccess
from devabs_sim.machine import Stream

# This is address, shape, strides and element size, in bytes.
Layout = tuple[int, tuple[int, ...], tuple[int, ...], int]
_VIEWS = 1024  # of one storage, that are remembered. A resizable graph's buffer has one for each size.


@dataclass(frozen=True)
class _Access:
    name: str
    stream: str
    count: int


class Checker:
    def __init__(self) -> None:
        # The latest access to each view of each storage, by stream and kind.
        self._history: dict[StorageWeakRef, dict[tuple[Layout, int, bool], _Access]] = {}
        self._sweep_at = 256

    def observe(self, stream: Stream, name: str, reads: Sequence[torch.Tensor], writes: Sequence[torch.Tensor]) -> None:
        stream.clock[stream.number] = count = stream.clock.get(stream.number, 0) + 1
        problem = None
        for tensor, is_write in [(t, False) for t in reads] + [(t, True) for t in writes]:
            if not tensor.numel() or tensor.device.type != "cpu":
                continue
            unit = tensor.element_size()
            layout = (tensor.data_ptr(), tuple(tensor.shape), tuple(s * unit for s in tensor.stride()), unit)
            history = self._history.setdefault(StorageWeakRef(tensor.untyped_storage()), {})
            for (other, number, wrote), access in history.items():
                if (is_write or wrote) and stream.clock.get(number, 0) < access.count and _overlap(layout, other):
                    problem = (
                        f"{name} {'writes' if is_write else 'reads'} a tensor of shape {layout[1]} on {stream}, and "
                        f"{access.name} {'writes' if wrote else 'reads'} it on {access.stream}, with nothing to "
                        "order them. Make one stream wait for the other."
                    )
            history[layout, stream.number, is_write] = _Access(name, repr(stream), count)
            if len(history) > _VIEWS:
                del history[next(iter(history))]
        if len(self._history) > self._sweep_at:
            self._history = {storage: h for storage, h in self._history.items() if not storage.expired()}
            self._sweep_at = 256 + 2 * len(self._history)
        if problem:
            raise UnorderedAccess(problem)


def _overlap(first: Layout, second: Layout) -> bool:
    def array(address: int, shape: tuple[int, ...], strides: tuple[int, ...], unit: int) -> np.ndarray:
        interface = {"data": (address, True), "shape": shape, "strides": strides, "typestr": f"|V{unit}", "version": 3}
        return np.asarray(SimpleNamespace(__array_interface__=interface))

    return bool(np.shares_memory(array(*first), array(*second)))

"""Predictions for a function whose sizes vary: one for each set of sizes that has been through its guards.

A size that is new is not launched ahead, since only the guards know whether the kernels are right for it.
"""

import weakref
from collections.abc import Sequence
from typing import Any

import torch

from devabs.execution.call import Call
from devabs.execution.replay.graph import CapturedGraph
from devabs.execution.replay.sizes import REMEMBERED
from devabs.execution.speculation.prediction import Prediction, arguments_at

_NUMBERS = int, float, bool
_TENSORS = torch.Tensor, torch.nn.Parameter


class BySize:
    """Stands in for a ``Prediction``. ``keys`` say where a call has the graphs' inputs."""

    def __init__(self, call: Call, keys: Sequence[Any]) -> None:
        self.keys, self.goes_first = list(keys), True
        self.of_graph: weakref.WeakKeyDictionary[CapturedGraph, Prediction] = weakref.WeakKeyDictionary()
        given = (*enumerate(call.args), *call.kwargs.items())
        self._places = [*keys, *(key for key, value in given if type(value) in _NUMBERS)]
        self._known: dict[object, Prediction] = {}

    def key_of(self, call: Call) -> object:
        key = []
        for value in arguments_at(call, self._places) or ():
            if type(value) in _TENSORS and not value.is_nested:
                key.append(value.shape)
            elif type(value) in _NUMBERS:
                key.append(value)
        return tuple(key)

    def launch(self, call: Call, backend: object) -> None:
        if prediction := self._known.get(self.key_of(call)):
            prediction.launch(call, backend)

    def learn(self, key: object, prediction: Prediction) -> None:
        if len(self._known) >= REMEMBERED:
            del self._known[next(iter(self._known))]
        self._known[key] = prediction
        self.goes_first &= prediction.goes_first

    def forget(self, site: int) -> None:
        """A call has gone elsewhere, or by another route."""
        self._known = {key: each for key, each in self._known.items() if each.site != site}
        self.of_graph.clear()

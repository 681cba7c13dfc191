"""Lists a model's parameters from a snapshot, since a training loop asks for them several times in each step."""

from collections import OrderedDict
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn import Module

from devabs.compat import snapshots
from devabs.frontend.guards.lookups import Bound, Lookups, Uncovered

_PATIENCE = 16  # A snapshot is taken once in so many walks, since it takes as long as several.


class Parameters:
    """It keeps neither the model nor its parameters alive."""

    def __init__(self) -> None:
        self._snapshot: snapshots.Snapshot | None = None
        self._walks = 0

    def of(self, model: Module) -> Iterator[torch.nn.Parameter]:
        if self._snapshot and (found := self._snapshot(model)) is not False:
            return (each for each in found)
        self._walks += 1
        self._snapshot = _snapshot(model) if not self._walks % _PATIENCE and snapshots.available() else None
        return model.parameters()


def _snapshot(model: Module) -> snapshots.Snapshot | None:
    """Claim all that torch's walk reads. A module that has a walk of its own rules that out."""
    lookups, seen, pending = Lookups(model), set[int](), [model]

    def check_inherited(module: Module, name: str) -> None:
        found = lookups.attribute(module, name)
        if type(found) is not Bound or found.parts["__func__"] is not getattr(Module, name):
            raise Uncovered

    def values(module: Module, name: str) -> list[Any]:
        if type(table := lookups.attribute(module, name)) not in (dict, OrderedDict):
            raise Uncovered
        return [lookups.item(table, key) for key in lookups.keys(table)]

    try:
        for name in ("parameters", "named_parameters", "_named_members"):
            check_inherited(model, name)
        while pending:
            if (module := pending.pop()) is not None and id(module) not in seen:
                seen.add(id(module))
                check_inherited(module, "named_modules")
                values(module, "_parameters")
                pending += values(module, "_modules")
    except Uncovered:
        return None
    return lookups.snapshot(list(model.parameters()))

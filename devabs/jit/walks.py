"""Remembers what torch's walks over a model's modules find, since loops and libraries repeat them for each step."""

from collections import Counter, OrderedDict
from collections.abc import Callable, Hashable, Iterator
from typing import Any

from torch.nn import Module

from devabs.compat import snapshots
from devabs.frontend.guards.lookups import Bound, Lookups, Uncovered

_PATIENCE = 16  # A snapshot is taken once in so many walks, since it takes as long as several.


class Walks:
    """Each method returns None unless a snapshot shows that its answer still holds. It keeps nothing alive."""

    def __init__(self) -> None:
        self._snapshots: dict[Hashable, snapshots.Snapshot | None] = {}
        self._counts = Counter[Hashable]()

    def members(self, model: Module, kind: str) -> list[Any] | None:
        """Return what ``Module.parameters`` or ``Module.buffers`` yields, as ``kind`` names it."""
        return self._recalled(model, _members, kind)

    def with_own_train(self, model: Module, mode: bool) -> list[Module] | None:
        """Return the outermost modules below it whose ``train`` may do more than to set a mode that they have."""
        return self._recalled(model, _with_own_train, mode) if type(mode) is bool else None

    def _recalled(self, model: Module, walk: Callable[[Lookups, Module, Any], list[Any]], given: Any) -> Any:
        if (snapshot := self._snapshots.get(key := (id(model), given))) and (found := snapshot(model)) is not False:
            return found
        self._counts[key] += 1
        if not self._counts[key] % _PATIENCE and snapshots.available():
            try:
                self._snapshots[key] = (lookups := Lookups(model)).snapshot(walk(lookups, model, given))
            except Uncovered:
                self._snapshots[key] = None
        return None


def _members(lookups: Lookups, model: Module, kind: str) -> list[Any]:
    """A module that has a walk of its own rules a snapshot out."""
    if not _inherits(lookups, model, f"named_{kind}", "_named_members"):
        raise Uncovered
    seen, pending = set[int](), [model]
    while pending:
        if id(module := pending.pop()) not in seen:
            seen.add(id(module))
            if not _inherits(lookups, module, "named_modules"):
                raise Uncovered
            _values(lookups, module, f"_{kind}")
            pending += _values(lookups, module, "_modules")
    return list(getattr(Module, kind)(model))


def _with_own_train(lookups: Lookups, model: Module, mode: bool) -> list[Module]:
    def below(module: Module) -> Iterator[Module]:
        for child in {id(each): each for each in _values(lookups, module, "_modules")}.values():
            if _inherits(lookups, child, "train", "children", "named_children", "__setattr__"):
                if lookups.attribute(child, "training") is not mode:
                    raise Uncovered
                yield from below(child)
            else:
                yield child

    if not _inherits(lookups, model, "children", "named_children"):
        raise Uncovered
    return list(below(model))


def _inherits(lookups: Lookups, module: Module, *names: str) -> bool:
    found = {name: lookups.attribute(module, name) for name in names}
    return all(type(each) is Bound and each.parts["__func__"] is getattr(Module, name) for name, each in found.items())


def _values(lookups: Lookups, module: Module, name: str) -> list[Any]:
    if type(table := lookups.attribute(module, name)) not in (dict, OrderedDict):
        raise Uncovered
    return [value for key in lookups.keys(table) if (value := lookups.item(table, key)) is not None]

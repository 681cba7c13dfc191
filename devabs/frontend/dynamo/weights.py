"""Has Dynamo's code for a frame pass a graph its modules, in place of loading each of their weights.

That bytecode takes longer than the guards do. We follow the same paths natively.
"""

import array
import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch._dynamo.variables.builder import GraphArg

from devabs.compat.native import native

_HOLDERS = ("_parameters", "_buffers")
GIVEN = "_devabs_graphargs"  # This is set on Dynamo's output while it writes the call.


class Paths:
    """How a graph's arguments follow from what the frame passes: the modules, then all that is no weight."""

    def __init__(self, graphargs: Sequence[Any], can_pass_modules: bool) -> None:
        library = native() if can_pass_modules else None
        found = [path_of(argument) if library else None for argument in graphargs]
        roots = {path[0].name: path[0] for path in found if path}
        others = [argument for argument, path in zip(graphargs, found) if not path]
        self.given = [*(GraphArg(source, None, False, None, False) for source in roots.values()), *others]
        self.roots, self._first = len(roots), len(self.given)
        self.picks: list[int] = []  # For each argument, this has its place among what is given and the steps' values.
        steps: dict[tuple[int, str], int] = {}
        places, other = {name: place for place, name in enumerate(roots)}, iter(range(self.roots, self._first))
        for path in found:
            at = places[path[0].name] if path else next(other)
            for holder, key in path[1] if path else ():
                at = steps.setdefault((~at, holder), self._first + len(steps))
                at = steps.setdefault((at, sys.intern(key)), self._first + len(steps))
            self.picks.append(at)
        self._steps = list(steps)
        self.__setstate__({})

    def __getstate__(self) -> dict[str, Any]:
        return {name: vars(self)[name] for name in ("roots", "picks", "_first", "_steps")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        library = native() if self.roots else None
        parents = array.array("i", [at for at, _ in self._steps])
        keys = tuple(sys.intern(key) for _, key in self._steps)
        route = keys, parents.tobytes(), array.array("i", self.picks).tobytes()
        plan = *route, (torch.nn.Parameter, torch.Tensor), self.roots
        self._follow = library and library.devabs_following((*plan, library.devabs_new_memory()))

    def arguments(self, given: tuple[Any, ...]) -> list[Any]:
        if not self.roots:
            return list(given)
        if self._follow and len(given) == self._first and (found := self._follow(given)) is not None:
            return found
        values = list(given)
        for parent, key in self._steps:
            values.append(values[parent][key] if parent >= 0 else getattr(values[~parent], key))
        return [values[pick] for pick in self.picks]


def path_of(argument: Any) -> tuple[Any, list[tuple[str, str]]] | None:
    """Return the source of a weight's outermost module, and the dicts and keys that lead from there."""
    source = argument.source
    if source is None or argument.pass_arg_as_tensor or not source.name.endswith("']"):
        return None
    steps, name = list[tuple[str, str]](), source.name
    for holders in (_HOLDERS, *[("_modules",)] * name.count("._modules[")):
        holder = max(holders, key=lambda holder: name.rfind(f".{holder}['"))
        base, found, key = name.rpartition(f".{holder}['")
        if not (found and key.endswith("']") and key[:-2].replace("-", "").replace("_", "a").isalnum()):
            break
        steps.insert(0, (holder, key[:-2]))
        name = base
    while source is not None and source.name != name:
        source = getattr(source, "base", None)
    return (source, steps) if steps and source is not None else None

"""Traces a function at the example's sizes, and again for each part of the declared ranges that this does not cover.

Dynamo and Inductor compile apart for a size of 1, and wherever the code or a kernel asks about a size.
"""

import copy
import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from devabs.aot.contents import Dimension
from devabs.aot.load.sizes import first_failure
from devabs.aot.write import dimensions
from devabs.aot.write.conditions import Assumed
from devabs.aot.write.dimensions import Sizes
from devabs.aot.write.examples import with_tensors
from devabs.aot.write.tracing import Seen, refusal, trace
from devabs.ir.operands import SizeOp, Symbol
from devabs.jit.settings import Settings

_MOST_TRACES = 16


class Example:
    """The user's call, with copies of its tensors, so that no two overlap, as they need not in a later call."""

    def __init__(self, args: Any, kwargs: Any, tensors: list[torch.Tensor], varying: Sequence[Dimension]) -> None:
        self._given, self._tensors, self.dimensions, self.attributes = (args, kwargs), tensors, varying, set[str]()
        self._take(dimensions.sizes_of(tensors, varying))

    def _take(self, sizes: Sizes) -> None:
        self.sizes, self.inputs = sizes, dimensions.resized(self._tensors, self.dimensions, sizes)
        self._arguments = with_tensors(self._given, iter(self.inputs), self.attributes)

    def at(self, sizes: Sizes) -> "Example":
        (other := copy.copy(self))._take(sizes)
        return other

    def call(self, fn: Callable[..., Any]) -> Any:
        return fn(*self._arguments[0], **self._arguments[1])

    def nearest(self) -> list[Sizes]:
        """Return sizes all over the ranges, by their distance from its own."""
        found = dimensions.samples(self.dimensions, self.sizes) if self.dimensions else []
        return sorted(found, key=lambda sizes: sum(abs(math.log(a / b)) for a, b in zip(sizes, self.sizes)))

    def test_of(self, assumed: Assumed) -> Callable[[Sizes], str | None]:
        if None in assumed.conditions or None in dict(assumed.numbers).values():
            raise refusal("a size that varies depends on something that is no input's size", "Keep that size fixed")
        return first_failure(self.dimensions, assumed.conditions)

    def neighbours(self, assumed: Assumed) -> Iterator["Example"]:
        fails, unmoved = self.test_of(assumed), set(range(len(self.sizes)))
        for sizes in self.nearest():
            if (moved := {n for n in unmoved if sizes[n] != self.sizes[n]}) and not fails(sizes):
                unmoved -= moved
                yield self.at(sizes)


def traces(fn: Callable[..., Any], example: Example, settings: Settings) -> list[Seen]:
    found = [trace(fn, example, settings)]
    tests, left = [example.test_of(found[0].assumed)], _wanted(example, found[0].assumed)
    for _ in range(_MOST_TRACES):
        if not (left := list(filter(tests[-1], left))):
            return found
        try:
            found.append(trace(fn, example.at(sizes := left[0]), settings))
        except (RuntimeError, ValueError, IndexError) as error:
            _warn(example, sizes, f"tracing there fails: {error}".partition("\n")[0])
            left = [other for other in left if any(test(other) != test(sizes) for test in tests)]
        else:
            tests.append(example.test_of(found[-1].assumed))
    if left := list(filter(tests[-1], left)):
        _warn(example, left[0], f"it has been traced {_MOST_TRACES} more times, and is not yet right for all sizes")
    return found


def _wanted(example: Example, assumed: Assumed) -> list[Sizes]:
    """``Dim.AUTO`` lets the function fix a size."""
    wanted = example.nearest()
    for number, (each, size) in enumerate(zip(example.dimensions, example.sizes)):
        fixes: Any = [(Symbol(each.symbol), size), (size, Symbol(each.symbol))]
        if any(SizeOp("==", sides) in assumed.conditions for sides in fixes):
            if each.name.startswith("AUTO:"):
                wanted = [sizes for sizes in wanted if sizes[number] == size]
            elif size > 1:
                problem = f"it works only where dimension {each.dim} of its tensor {each.input} is {size}"
                raise refusal(problem, "Leave that out of dynamic_shapes, or give Dim.AUTO")
    return wanted


def _warn(example: Example, sizes: Sizes, why: str) -> None:
    shapes = [tuple(tensor.shape) for tensor in example.at(sizes).inputs]
    warnings.warn(f"The export will refuse the shapes {shapes} and those like them, because {why}", stacklevel=1)

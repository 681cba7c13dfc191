"""Checks a call's sizes against the ranges of an export, and finds the program that is right for them."""

import functools
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from devabs.aot.contents import Contents, Dimension, Layout
from devabs.compat.tensors import is_plain
from devabs.errors import UsageError
from devabs.execution.replay.buckets import REMEMBERED
from devabs.ir.printer import python
from devabs.pipeline.formulas import function


class Found(NamedTuple):
    entry: int
    layouts: list[Layout]
    numbers: dict[int, int]  # These are the program's arguments that are sizes, by position.


class Sizes:
    def __init__(self, contents: Contents) -> None:
        self._cases = [(each, each.sizing) for each in (contents, *contents.others) if each.sizing]
        self._dimensions, self._examples = self._cases[0][1].dimensions, contents.inputs
        symbols = [each.symbol for each in self._dimensions]
        self._numbers = [function(symbols, list(sizing.numbers.values()), {}) for _, sizing in self._cases]
        self._conditions = [first_failure(self._dimensions, sizing.conditions) for _, sizing in self._cases]
        self._found = functools.lru_cache(REMEMBERED)(self._find)

    def find(self, given: Sequence[tuple[Any, str]]) -> Found:
        """``given`` has each tensor with its place among the arguments."""
        sizes = []
        for each in self._dimensions:
            tensor, where = given[each.input]
            if not is_plain(tensor) or tensor.dim() != len(self._examples[each.input].shape):
                got = f"has {tensor.dim()}" if is_plain(tensor) else f"is a {type(tensor).__name__} of another kind"
                rank = len(self._examples[each.input].shape)
                raise UsageError(f"{where} was exported as a dense tensor of {rank} dimensions, and {got}. Pass one.")
            sizes.append(tensor.shape[each.dim])
        if isinstance(found := self._found(tuple(sizes)), Found):
            return found
        places = {each.symbol: f"{given[each.input][1]}.shape[{each.dim}]" for each in self._dimensions}
        raise UsageError(re.sub(r"\bsize\d+_\d+\b", lambda symbol: places[symbol[0]], found))

    def _find(self, sizes: tuple[int, ...]) -> Found | str:
        if problem := outside_the_range(self._dimensions, sizes):
            return f"{problem}. Pass such a tensor, or export again with other dynamic_shapes."
        failed = [first_failed(sizes) for first_failed in self._conditions]
        if None not in failed:
            now = ", ".join(f"{each.symbol} is {size}" for each, size in zip(self._dimensions, sizes))
            return (
                f"The function was traced where {failed[0]}, but {now}. To get a program for these sizes too, "
                "export it again with a Dim whose min and max take them in."
            )
        contents, sizing = self._cases[number := failed.index(None)]
        shapes = [list(layout.shape) for layout in contents.inputs]
        for each, size in zip(self._dimensions, sizes):
            shapes[each.input][each.dim] = size
        numbers = zip(map(contents.program.inputs.index, sizing.numbers), self._numbers[number](sizes))
        return Found(number, list(map(_resized, contents.inputs, shapes)), dict(numbers))


def first_failure(dimensions: Sequence[Dimension], conditions: Sequence[Any]) -> Callable[[Sequence[int]], str | None]:
    """Return what gives the first condition that some sizes fail, as text. A later one may count on it."""
    symbols = [each.symbol for each in dimensions]
    tests = [(python(condition), function(symbols, [condition], {})) for condition in conditions]
    return lambda sizes: next((text for text, test in tests if not test(sizes)[0]), None)


def outside_the_range(dimensions: Sequence[Dimension], sizes: Sequence[int]) -> str | None:
    first: dict[str, tuple[Dimension, int]] = {}
    for each, size in zip(dimensions, sizes):
        root, rest = divmod(size - each.shift, each.scale)
        if rest or root < each.least or (each.most is not None and root > each.most):
            least, most = (each.scale * (bound or 0) + each.shift for bound in (each.least, each.most))
            span = f"{least} or more" if each.most is None else f"from {least} to {most}"
            return (
                f"{each.symbol} is {size}, and was exported as {span}{f', in steps of {each.scale}' * (each.scale > 1)}"
            )
        other, theirs = first.setdefault(each.name, (each, root))
        if root != theirs:
            wanted = each.scale * theirs + each.shift
            return f"{each.symbol} is {size}, and must be {wanted}, since it shares {each.name!r} with {other.symbol}"
    return None


def dim_order(shape: Sequence[int], strides: Sequence[int]) -> list[int]:
    """Return the dimensions from the outermost in memory. Tracing and loading must agree on this order."""
    return sorted(range(len(shape)), key=lambda dim: (-strides[dim], shape[dim] == 1))


def _resized(example: Layout, shape: Sequence[int]) -> Layout:
    """Return a dense layout of this shape, with its dimensions in the example's order."""
    if tuple(shape) == example.shape:
        return example
    strides = torch.empty_permuted(shape, dim_order(example.shape, example.strides), device="meta").stride()
    return example._replace(shape=tuple(shape), strides=strides)

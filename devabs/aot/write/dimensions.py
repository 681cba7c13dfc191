"""Reads ``dynamic_shapes``, as ``torch.export`` spells it, and makes up calls at other sizes of those ranges."""

import inspect
import itertools
import math
import random
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from devabs.aot.contents import Dimension
from devabs.aot.load.sizes import dim_order, outside_the_range
from devabs.errors import UsageError

Sizes = tuple[int, ...]  # There is one for each dimension.
_TRIED, _NEAR = 4096, 17  # So many sets of sizes are tried, with so many from each end of a range.


def declared(fn: Any, args: Any, kwargs: Any, shapes: Any, examples: Sequence[torch.Tensor]) -> tuple[Dimension, ...]:
    """``examples`` are the tensors among the arguments, in their order."""
    if isinstance(shapes, torch.export.ShapesCollection | torch.export.AdditionalInputs):
        shapes = shapes.dynamic_shapes(fn, args, kwargs)
    if not isinstance(shapes, Mapping | tuple | list | None):
        raise UsageError(f"dynamic_shapes is a dict by argument's name, or a tuple, not a {type(shapes).__name__}.")
    if not shapes:
        return ()
    numbers = itertools.count()
    numbered = [_numbered(each, numbers) for each in (args, kwargs)]
    signature = inspect.signature(fn.forward if isinstance(fn, torch.nn.Module) else fn)
    bound = signature.bind(*numbered[0], **numbered[1]).arguments
    rest = [name for name in bound if signature.parameters[name].kind is inspect.Parameter.VAR_KEYWORD]
    if rest and isinstance(shapes, Mapping) and rest[0] not in shapes:
        bound |= bound.pop(rest[0])
    given = dict(bound) if isinstance(shapes, Mapping) else list(bound.values())
    found = tuple(sorted(_dimensions(given, shapes, "dynamic_shapes", examples)))
    if problem := outside_the_range(found, sizes_of(examples, found)):
        raise UsageError(f"The example does not fit dynamic_shapes: {problem}, counting its tensors from 0.")
    return found


class _Input(int):
    """A tensor's number."""


def _numbered(value: Any, numbers: Iterator[int]) -> Any:
    if isinstance(value, Mapping):
        return {key: _numbered(item, numbers) for key, item in value.items()}
    if isinstance(value, tuple | list):
        return [_numbered(item, numbers) for item in value]
    return _Input(next(numbers)) if isinstance(value, torch.Tensor) else None


def _dimensions(given: Any, spec: Any, where: str, examples: Sequence[torch.Tensor]) -> Iterator[Dimension]:
    if spec is None:
        return
    if given is None:
        raise UsageError(f"{where} is for an argument that is no tensor, whose value is fixed. Pass None there.")
    if not isinstance(spec, Mapping | tuple | list):
        raise UsageError(f"{where} must be a dict, a tuple or None, not {spec!r:.60}.")
    items = dict(spec) if isinstance(spec, Mapping) else dict(enumerate(spec))
    if isinstance(given, _Input):
        shape = examples[given].shape
        is_valid = all(type(dim) is int and -len(shape) <= dim < len(shape) for dim in items)
        if not is_valid or not (isinstance(spec, Mapping) or len(spec) == len(shape)):
            raise UsageError(f"{where} is for a tensor of {len(shape)} dimensions, and names {list(items)}.")
        found = (_dimension(int(given), dim % len(shape), each, shape[dim], where) for dim, each in items.items())
        yield from filter(None, found)
        return
    parts = given if isinstance(given, dict) else dict(enumerate(given))
    if isinstance(given, dict) and not isinstance(spec, Mapping):
        parts = dict(enumerate(given.values()))
    if parts.keys() != items.keys():
        raise UsageError(f"{where} must have the entries {list(parts)}, not {list(items)}. None keeps one fixed.")
    for key, part in parts.items():
        yield from _dimensions(part, items[key], f"{where}[{key!r}]", examples)


def _dimension(number: int, dim: int, spec: Any, size: int, where: str) -> Dimension | None:
    if spec is None or type(spec) is int or spec == torch.export.Dim.STATIC or hasattr(spec, "value"):
        return None
    if isinstance(spec, type(torch.export.Dim.AUTO)):
        return Dimension(number, dim, f"{spec.type.name}:{number}:{dim}", 1, 0, max(spec.min or 0, 1), spec.max)
    if not isinstance(spec, torch.export.Dim):
        raise UsageError(f"{where} must give a torch.export.Dim or None for dimension {dim}, not {spec!r:.60}.")
    root, derive = getattr(spec, "root", spec), getattr(spec, "fn", lambda size: size)
    scale, shift = derive(1) - derive(0), derive(0)
    least = max(root.min, -((shift - 1) // scale))  # No size is 0.
    return Dimension(number, dim, root.__name__, scale, shift, least, root.max if type(root.max) is int else None)


def is_hint(dimension: Dimension) -> bool:
    """``Dim.AUTO`` and ``Dim.DYNAMIC`` leave it to tracing to find how a size depends on the others."""
    return not dimension.name.isidentifier()


def sizes_of(tensors: Sequence[torch.Tensor], dimensions: Sequence[Dimension]) -> Sizes:
    return tuple(tensors[each.input].shape[each.dim] for each in dimensions)


def samples(dimensions: Sequence[Dimension], example: Sizes) -> list[Sizes]:
    """Return sizes all over the ranges, the smallest first.

    One without a maximum is tried to a little past the example's.

    Hints that are equal in the example stay equal.
    """
    roots = [(size - each.shift) // each.scale for each, size in zip(dimensions, example)]
    names: list[object] = [root if is_hint(each) else each.name for each, root in zip(dimensions, roots)]
    draw, choices = random.Random(0), dict[object, list[int]]()
    for each, name, root in zip(dimensions, names, roots):
        span = range(each.least, (root + _NEAR if each.most is None else each.most) + 1)
        choices[name] = sorted({root, *span[:_NEAR], *span[-_NEAR:], *draw.choices(span, k=4 * _NEAR)})
    if math.prod(map(len, choices.values())) <= _TRIED:
        points = list(itertools.product(*choices.values()))
    else:
        points = list(itertools.product(*({values[0], values[-1]} for values in choices.values())))[:_TRIED]
        points += [tuple(map(draw.choice, choices.values())) for _ in range(_TRIED)]
    named = (dict(zip(choices, point)) for point in points)
    found = {tuple(each.scale * at[name] + each.shift for each, name in zip(dimensions, names)) for at in named}
    valid = (sizes for sizes in found if not outside_the_range(dimensions, sizes))
    return sorted(valid, key=lambda sizes: (math.prod(sizes), sizes))


def resized(tensors: Sequence[torch.Tensor], dimensions: Sequence[Dimension], sizes: Sizes) -> list[torch.Tensor]:
    """Return new tensors in the same order of dimensions, which repeat the values of these.

    Dynamo takes them as varying.
    """
    found = list(tensors)
    for each, size in zip(dimensions, sizes):
        tensor = found[each.input]
        found[each.input] = tensor.index_select(each.dim, torch.arange(size).to(tensor.device) % tensor.shape[each.dim])
    for number, (tensor, like) in enumerate(zip(found, tensors)):
        order = dim_order(like.shape, like.stride())
        new = torch.empty_permuted(tensor.shape, order, dtype=like.dtype, device=like.device)
        found[number] = like.clone() if tensor.shape == like.shape else new.copy_(tensor)
    for each in dimensions:
        torch._dynamo.maybe_mark_dynamic(found[each.input], each.dim)
    return found

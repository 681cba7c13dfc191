"""Format 1 of an export's description, field by field. Every release must read it, whatever becomes of the classes.

Its code is Python text, which becomes a ``Source`` with the effects that are stored beside it. Its sizes are fixed.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from devabs.aot.codecs import CODE, JSON, SET, TUPLE, Codec, by_name, each, record
from devabs.aot.contents import Contents, Layout, Weight
from devabs.ir.operands import RAW_STREAM, Source
from devabs.ir.printer import listed, python
from devabs.ir.program import Allocation, Launch, Program
from devabs.ir.region import Region
from devabs.runtime.binaries import Binary

OPTIONAL = "shared", "partly_written", "strided", "addressed", "uses_atomics"


def _layout(dtype: Any, shape: tuple[int, ...], strides: tuple[int, ...], on_host: bool) -> Layout:
    if not isinstance(dtype, torch.dtype) or len(shape) != len(strides) or min((0, *shape, *strides)) < 0:
        raise ValueError(f"no tensor has the layout {dtype, shape, strides}")
    return Layout(dtype, shape, strides, on_host)


def _source(text: str) -> Source:
    return Source(text, frozenset([RAW_STREAM] * (f"stream={RAW_STREAM}" in text)))


def contents(program: Program, returns_flag: bool, **rest: Any) -> Contents:
    return Contents(program=replace(program, returns_flag=returns_flag), **rest)


_DTYPE = Codec(lambda dtype, _: str(dtype).removeprefix("torch."), lambda name, _: getattr(torch, name))
_LAYOUT = record(_layout, dtype=_DTYPE, shape=TUPLE, strides=TUPLE, on_host=JSON)
_REGIONS = each(record(Region, buffer=JSON, offset=JSON, dims=each(TUPLE)))
_PYTHON = Codec(lambda node, _: python(node), lambda text, _: _source(text))
_ARGUMENTS = Codec(lambda operands, _: listed(operands), lambda text, _: (Source(text),))


def program(node: Codec, layout: Codec) -> Codec:
    """Its code may name RAW_STREAM, DEVICE and the file's imports. The user's source lines stay out."""
    launch = record(
        Launch,
        name=JSON,
        code=each(node),
        reads=_REGIONS,
        writes=_REGIONS,
        uses=SET,
        defines=TUPLE,
        barrier=JSON,
        on_host=JSON,
        random=JSON,
        total=JSON._replace(attribute="cannot_fault"),
        collective=JSON,
        uncapturable=JSON,
        touched=each(each(node)),
        early=JSON._replace(attribute="programmatic"),
    )
    allocation = record(Allocation, code=node._replace(attribute="value"), shape_class=JSON, layout=layout, small=JSON)
    return record(
        Program,
        inputs=TUPLE,
        launches=each(launch),
        results=each(node),
        result_uses=SET,
        prologue=each(node),
        allocations=by_name(allocation),
        aliases=by_name(SET),
        scalars=SET,
    )


FIELDS = {
    "backend": JSON,
    "streams": JSON,
    "given": JSON,
    "returned": JSON,
    "inputs": each(_LAYOUT, list),
    "weights": each(record(Weight, names=JSON, layout=_LAYOUT, variable=JSON), list),
    "unused": JSON,
    "arguments": JSON,
    "program": program(_PYTHON, _ARGUMENTS),
    "returns_flag": JSON,
    "imports": by_name(JSON),
    "operators": JSON,
    "libraries": by_name(CODE),
    "binaries": by_name(record(Binary, name=JSON, image=CODE, threads=JSON, shared=JSON, parameters=JSON)),
    "measurements": by_name(by_name(JSON)),
    **dict.fromkeys(OPTIONAL, JSON),
}
CONTENTS = record(contents, OPTIONAL, **FIELDS)


def decode(stored: Mapping[str, Any], code: list[bytes]) -> Contents:
    return CONTENTS.read(stored, code)

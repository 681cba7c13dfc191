"""Format 2: format 1 with code as trees, which a pass can rewrite, and with sizes that vary.

A node is ``[kind, ...]`` with the fields that are listed here, ``["", ...]`` for a tuple, ``["set", ...]``,
``["literal", text]`` for what JSON lacks, or any other JSON value for itself.
"""

import ast
from collections.abc import Mapping
from typing import Any

from devabs.aot import format1
from devabs.aot.codecs import JSON, Codec, by_name, each, record
from devabs.aot.contents import Contents, Dimension, Sizing
from devabs.ir import operands, statements
from devabs.ir.variants import Variant, Variants

_KINDS = {
    "Symbol": "name",
    "SizeOp": "operator operands",
    "Constant": "value",
    "Global": "path",
    "Buffer": "name",
    "View": "base sizes strides offset",
    "Bitcast": "base dtype",
    "Items": "values is_list",
    "Item": "whole index",
    "Empty": "place sizes strides dtype",
    "LibraryCall": "function args kwargs",
    "MethodCall": "tensor method args kwargs",
    "Source": "text paths",
    "CppCall": "kernel args types runs_alone",
    "BinaryCall": "kernel grid args",
    "Assign": "target value",
    "LayoutCheck": "tensor sizes strides dtype origin",
    "AlignmentCheck": "tensor alignment origin",
    "SizeCheck": "failed message",
    "If": "test then otherwise",
}
_CLASSES = {kind: getattr(operands, kind, None) or getattr(statements, kind) for kind in _KINDS}


def _written(node: Any) -> Any:
    if isinstance(node, tuple | frozenset):
        return ["", *map(_written, node)] if isinstance(node, tuple) else ["set", *sorted(node)]
    if isinstance(node, complex | bytes | type(...)):
        return ["literal", ast.unparse(ast.Constant(node))]
    if isinstance(node, int | float | str | None):
        return node
    kind = type(node).__name__
    return [kind, *(_written(getattr(node, name)) for name in _KINDS[kind].split())]


def _read(stored: Any) -> Any:
    if not isinstance(stored, list):
        return stored
    kind, parts = stored[0], map(_read, stored[1:])
    if kind in ("", "set"):
        return frozenset(parts) if kind else tuple(parts)
    if kind == "literal":
        return ast.literal_eval(*parts)
    return _CLASSES[kind](**dict(zip(_KINDS[kind].split(), parts, strict=True)))


_NODE = Codec(lambda node, _: _written(node), lambda stored, _: _read(stored))
_PROGRAM = format1.program(_NODE, _NODE)
_DIMENSION = record(Dimension, input=JSON, dim=JSON, name=JSON, scale=JSON, shift=JSON, least=JSON, most=JSON)
_VARIANTS = record(
    Variants,
    load=_NODE._replace(attribute="row_count"),
    each=each(record(Variant, most=JSON._replace(attribute="most_rows"), program=_PROGRAM, requirements=_NODE)),
)
_SIZING = record(Sizing, dimensions=each(_DIMENSION), conditions=_NODE, numbers=by_name(_NODE), variants=_VARIANTS)
_FIELDS = format1.FIELDS | {
    "program": _PROGRAM,
    "sizing": Codec(lambda sizing, code: sizing and _SIZING.write(sizing, code), _SIZING.read),
    "others": each(Codec(lambda *given: _CONTENTS.write(*given), lambda *given: _CONTENTS.read(*given))),
}
_CONTENTS: Codec = record(format1.contents, (*format1.OPTIONAL, "sizing", "others"), **_FIELDS)


def encode(contents: Contents) -> tuple[dict[str, Any], list[bytes]]:
    """Return the description, for JSON, and the code that it refers to by number."""
    code: dict[bytes, int] = {}
    return _CONTENTS.write(contents, code), list(code)


def decode(stored: Mapping[str, Any], code: list[bytes]) -> Contents:
    return _CONTENTS.read(stored, code)

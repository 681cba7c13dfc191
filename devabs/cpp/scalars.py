"""Python's arithmetic on sizes, as C++."""

import math
import string
from collections.abc import Mapping
from typing import Literal, NamedTuple

from devabs.cpp.text import variable
from devabs.ir.operands import Constant, Item, Operand, SizeOp, Symbol
from devabs.ir.printer import python
from devabs.ir.statements import Statement

Type = Literal["int64_t", "double", "bool", "sizes"]

_PRINTED = string.ascii_letters + string.digits + " .:_,()<=>"
_EXTREMES = {"min": "least", "max": "greatest", "torch.sym_min": "least", "torch.sym_max": "greatest"}
_ROUNDINGS = {"int": "trunc", "math.trunc": "trunc", "math.floor": "floor", "math.ceil": "ceil", "round": "nearbyint"}


class Untranslatable(Exception):
    """A wrapper holds something that has no form in C++."""


class Scalar(NamedTuple):
    text: str
    type: Type


def untranslatable(node: Operand | Statement) -> Untranslatable:
    return Untranslatable(f"`{python(node).partition(chr(10))[0]:.60}` has no form in C++")


def quoted(text: str) -> str:
    """Return a string literal. Whatever the text holds, it stays inside."""
    plain = (chr(byte) if chr(byte) in _PRINTED else f"\\{byte:03o}" for byte in text.encode())
    return f'"{"".join(plain)}"'


def literal(value: object) -> Scalar | None:
    if isinstance(value, bool):
        return Scalar(str(value).lower(), "bool")
    if isinstance(value, int) and abs(value) < 2**63:
        return Scalar(f"{value}L", "int64_t")
    if isinstance(value, float) and math.isfinite(value):
        return Scalar(repr(value), "double")
    return None


def _common(parts: list[Scalar]) -> Type:
    return "double" if any(part.type == "double" for part in parts) else "int64_t"


def scalar(node: Operand, types: Mapping[str, Type]) -> Scalar:
    match node:
        case int(value) | Constant(value) if found := literal(value):
            return found
        case Symbol(name) if types.get(name) not in (None, "sizes"):
            return Scalar(variable(name), types[name])
        case Item(Symbol(name), index) if types.get(name) == "sizes":
            return Scalar(f"{variable(name)}.at({index})", "int64_t")
        case SizeOp(operator, [_, *_] as parts) if found := _operation(
            operator, [scalar(part, types) for part in parts]
        ):
            return found
    raise untranslatable(node)


def _operation(operator: str, parts: list[Scalar]) -> Scalar | None:
    kind, texts = _common(parts), [part.text for part in parts]
    match operator:
        case "neg":
            return Scalar(f"(-{texts[0]})", kind)
        case "not":
            return Scalar(f"(!{texts[0]})", "bool")
        case "+" | "-" | "*":
            return Scalar(f"({f' {operator} '.join(texts)})", kind)
        case "==" | "!=" | "<" | "<=" | ">" | ">=":
            return Scalar(f"({f' {operator} '.join(texts)})", "bool")
        case "and" | "or" if all(part.type == "bool" for part in parts):
            return Scalar(f"({(' && ' if operator == 'and' else ' || ').join(texts)})", "bool")
        case "if" if parts[1].type == parts[2].type:
            return Scalar("({} ? {} : {})".format(*texts), parts[1].type)
        case "/":
            return Scalar(f"true_div({', '.join(texts)})", "double")
        case "//" | "%" if kind == "int64_t":
            return Scalar(f"floor_{'mod' if operator == '%' else 'div'}({', '.join(texts)})", kind)
        case "**" if kind == "double":
            return Scalar(f"std::pow({', '.join(texts)})", kind)
        case "**" if texts[1] in ("1L", "2L", "3L", "4L"):
            return Scalar(f"({' * '.join(texts[:1] * int(texts[1][0]))})", kind)
    return _function(operator, parts)


def _function(name: str, arguments: list[Scalar]) -> Scalar | None:
    kind, text = _common(arguments), arguments[0].text
    if name in _EXTREMES and len(arguments) > 1 and len({argument.type for argument in arguments}) == 1:
        for other in arguments[1:]:
            text = f"{_EXTREMES[name]}<{kind}>({text}, {other.text})"
        return Scalar(text, kind)
    if len(arguments) > 1:
        return None
    if name in _ROUNDINGS:
        return Scalar(
            f"int64_t(std::{_ROUNDINGS[name]}({text}))" if kind == "double" else f"int64_t({text})", "int64_t"
        )
    if name in ("float", "torch.sym_float", "math.sqrt"):
        return Scalar(f"std::sqrt(double({text}))" if name == "math.sqrt" else f"double({text})", "double")
    return Scalar(f"std::abs({text})", kind) if name == "abs" else None

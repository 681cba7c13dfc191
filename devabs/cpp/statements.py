"""Translates a program's statements, and collects what they refer to."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from devabs.cpp import operators
from devabs.cpp.scalars import Type, Untranslatable, quoted, scalar, untranslatable
from devabs.cpp.text import RAW, CppText, variable
from devabs.frontend.reader import generated
from devabs.ir.operands import (
    Bitcast,
    Buffer,
    Constant,
    Empty,
    Global,
    Item,
    Items,
    LibraryCall,
    MethodCall,
    Operand,
    Symbol,
    View,
)
from devabs.ir.printer import python
from devabs.ir.program import Program
from devabs.ir.statements import (
    AlignmentCheck,
    Assign,
    BinaryCall,
    CppCall,
    If,
    LayoutCheck,
    SizeCheck,
    Statement,
    variables,
)
from devabs.runtime.binaries import C_TYPES, LoadedKernel

_TYPES: dict[type, Type] = {int: "int64_t", float: "double", bool: "bool"}
_EXAMPLES = {"int64_t": 0, "double": 0.0, "bool": False}
_CALLER = "The caller"
_MAKERS = {"int64_t": "integer", "double": "real", "bool": "boolean"}


@dataclass(frozen=True)
class Translation:
    text: CppText
    variables: int
    functions: list[int]  # These are addresses.
    constants: list[Any]
    sites: list[tuple[str, str, list[Any]]]


def translate(program: Program, namespace: Mapping[str, Any], args: Sequence[object]) -> Translation:
    """Raise ``Untranslatable`` for what C++ cannot do. ``args`` are one call's, of which only the classes count."""
    return _Translator(program, namespace).run(args)


class _Translator:
    def __init__(self, program: Program, namespace: Mapping[str, Any]) -> None:
        self.program, self.namespace = program, namespace
        self.declarations: list[str] = []
        self.slots: dict[str, int] = {}
        self.types: dict[str, Type] = {}
        self.functions: list[int] = []
        self.constants: dict[str, Any] = {}
        self.sites: list[tuple[str, str, list[Any]]] = []

    def run(self, args: Sequence[object]) -> Translation:
        program, prologue = self.program, []
        for name, value in zip(program.inputs, args):
            if (kind := _TYPES.get(type(value))) is None:
                if not isinstance(value, torch.Tensor | None):
                    raise Untranslatable(f"the graph takes a {type(value).__name__}")
                self.slot(name)
            else:
                prologue.append(
                    self.read(name, kind, f"variable({self.slots.setdefault(f'<{name}>', len(self.slots))})")
                )
        prologue += self.block(program.prologue)
        for name in program.allocations:
            self.slot(name)
        launches = tuple(tuple(self.block(launch.code)) for launch in program.launches)
        allocations, layouts = {}, {}
        for name, allocation in program.allocations.items():
            allocations[name], layouts[name] = self.allocation(name, allocation.value)
        results = tuple(map(self.value, program.results))
        text = CppText(tuple(self.declarations), tuple(prologue), launches, allocations, layouts, results)
        return Translation(text, len(self.slots), self.functions, list(self.constants.values()), self.sites)

    def slot(self, name: str) -> str:
        if name not in self.slots:
            self.declarations.append(f"static constexpr Arg {variable(name)} = variable({len(self.slots)})")
            self.slots[name] = len(self.slots)
        return variable(name)

    def constant(self, name: str, value: object) -> str:
        if name not in self.constants:
            self.declarations.append(f"static constexpr Arg c_{name} = constant({len(self.constants)})")
            self.constants[name] = value
        return f"c_{name}"

    def assigned(self, name: str, kind: Type, text: str) -> str:
        if name not in self.types:
            self.declarations.append(f"{'std::vector<int64_t>' if kind == 'sizes' else kind} {variable(name)}{{}}")
        if self.types.setdefault(name, kind) != kind:
            raise Untranslatable(f"{name} changes its type")
        return f"{variable(name)} = {text}"

    def read(self, name: str, kind: Type, holder: str) -> str:
        return self.assigned(name, kind, f"frame.as_{'real' if kind == 'double' else 'integer'}({holder})")

    def is_fixed(self, node: Operand) -> bool:
        return not any(name in self.slots or name in self.types for name in variables(node))

    def evaluated(self, node: Operand) -> Any:
        return eval(python(node), {"torch": torch}, self.namespace)

    def is_tensor(self, node: Operand) -> bool:
        if isinstance(node, Global):
            return isinstance(self.namespace.get(node.path), torch.Tensor)
        return getattr(node, "name", None) in self.slots or isinstance(node, View | Bitcast)

    def example(self, node: Operand) -> object:
        if self.is_tensor(node):
            return torch.empty(0, device="meta")
        if isinstance(node, Items):
            return list(map(self.example, node.values))
        return self.evaluated(node) if self.is_fixed(node) else _EXAMPLES[scalar(node, self.types).type]

    def ints(self, values: Sequence[Operand]) -> str:
        return f"{{{', '.join(map(self.integer, values))}}}"

    def integer(self, node: Operand) -> str:
        if (found := scalar(node, self.types)).type != "int64_t":
            raise untranslatable(node)
        return found.text

    def dtype(self, node: Operand) -> str:
        if not (self.is_fixed(node) and isinstance(found := self.evaluated(node), torch.dtype)):
            raise untranslatable(node)
        return self.constant(str(found).removeprefix("torch."), found)

    def value(self, node: Operand, as_type: Type | None = None) -> str:
        """Return an ``Arg``."""
        match node:
            case Buffer(name) | Symbol(name) if name in self.slots:
                return variable(name)
            case Global(name) if self.is_tensor(node):
                return self.constant(name, self.namespace[name])
            case Constant(None):
                return "none"
            case View(base, sizes, strides, offset):
                return f"view({self.value(base)}, {self.ints(sizes)}, {self.ints(strides)}, {self.integer(offset)})"
            case Bitcast(base, dtype):
                return f"as_type({self.value(base)}, {self.dtype(dtype)})"
            case Items(items):
                return f"list({{{', '.join(self.value(item, as_type) for item in items)}}})"
        found = scalar(node, self.types)
        return f"{_MAKERS[as_type or found.type]}({found.text})"

    def allocation(self, name: str, node: Operand) -> tuple[str, str]:
        if not (isinstance(node, Empty) and (kind := re.fullmatch(r"([a-z]+)(_pinned)?", node.place))):
            raise untranslatable(node)
        layout, pinned = f"{self.ints(node.sizes)}, {self.ints(node.strides)}", str(bool(kind[2])).lower()
        device = self.constant(kind[1], torch.device(kind[1]))
        return f"frame.allocate({variable(name)}, {layout}, {self.dtype(node.dtype)}, {device}, {pinned})", layout

    def block(self, code: Sequence[Statement]) -> list[str]:
        return list(map(self.statement, code))

    def statement(self, statement: Statement) -> str:
        match statement:
            case Assign(name, value):
                return self.assignment(name, value)
            case SizeCheck(failed, message):
                return f"if ({scalar(failed, self.types).text}) fail({quoted(message)})"
            case If(test, then, otherwise):
                first, second = ("; ".join(self.block(part)) for part in (then, otherwise))
                return f"if ({scalar(test, self.types).text}) {{ {first}; }} else {{ {second}; }}"
            case AlignmentCheck(tensor, size, origin):
                return f"frame.check_alignment({self.value(tensor)}, {self.integer(size)}, {quoted(origin or _CALLER)})"
            case LayoutCheck(tensor, sizes, strides, dtype, origin):
                kind, layout = (
                    "none" if dtype is None else self.dtype(dtype),
                    f"{self.ints(sizes)}, {self.ints(strides)}",
                )
                return f"frame.check_layout({self.value(tensor)}, {layout}, {kind}, {quoted(origin or _CALLER)})"
            case CppCall():
                return self.cpp_kernel(statement)
            case BinaryCall():
                return self.binary_kernel(statement)
            case LibraryCall() | MethodCall():
                return self.operator(statement, "")
        raise untranslatable(statement)

    def assignment(self, name: str, value: Operand) -> str:
        match value:
            case MethodCall(base, "size" | "stride" as what, (), ()) if self.is_tensor(base):
                return self.assigned(name, "sizes", f"frame.{what}s({self.value(base)})")
            case MethodCall(base, "size" | "stride" as what, [dim], ()) if self.is_tensor(base):
                return self.assigned(name, "int64_t", f"frame.{what}s({self.value(base)}).at({self.integer(dim)})")
            case MethodCall(base, "item", (), ()) if kind := re.fullmatch(r"(u|zuf)\d+", name):
                return self.read(name, "int64_t" if kind[1] == "u" else "double", self.value(base))
            case Item(Buffer(whole), index) if whole in self.slots:
                if name not in self.program.scalars:
                    return f"frame.item({self.slot(name)}, {variable(whole)}, {index})"
            case _ if self.is_tensor(value) or value == Constant(None):
                return f"frame.set({self.slot(name)}, {self.value(value)})"
            case _ if name in self.program.scalars:
                found = scalar(value, self.types)
                return self.assigned(name, found.type, found.text)
            case LibraryCall() | MethodCall():
                return self.operator(value, name)
        raise untranslatable(value)

    def parameters(self, types: Sequence[str], arguments: Sequence[Operand]) -> list[str]:
        def passed(kind: str, node: Operand) -> str:
            match node:
                case MethodCall(base, "item", (), ()) if self.is_tensor(base):  # This gives a number on the host.
                    reader = "as_real" if kind.endswith(("float", "double")) else "as_integer"
                    return f"static_cast<{kind}>(frame.{reader}({self.value(base)}))"
            if not kind.endswith("*"):
                return f"static_cast<{kind}>({scalar(node, self.types).text})"
            return "static_cast<void*>(nullptr)" if node == Constant(None) else f"frame.address({self.value(node)})"

        return [passed(kind, node) for kind, node in zip(types, arguments, strict=True)]

    def cpp_kernel(self, call: CppCall) -> str:
        if not all(re.fullmatch(r".*\*|(const )?(u?int(32|64)_t|float|double)", kind) for kind in call.types):
            raise Untranslatable(f"{call.kernel} takes {', '.join(call.types)}")
        if (address := generated.address_of(self.namespace[call.kernel])) is None:
            raise Untranslatable(f"{call.kernel} has no plain entry point")
        self.functions.append(address)
        head = [str(len(self.functions) - 1), str(call.runs_alone).lower()]
        return f"/* {call.kernel} */ frame.kernel({', '.join(head + self.parameters(call.types, call.args))})"

    def binary_kernel(self, call: BinaryCall) -> str:
        kernel: LoadedKernel = self.namespace[call.kernel]
        binary, types = kernel.binary, [C_TYPES[letter] for letter in kernel.binary.parameters]
        self.functions += [kernel.function, kernel.launcher]
        head = [str(len(self.functions) - 2), self.ints(call.grid), str(binary.threads), str(binary.shared), RAW]
        return f"frame.launch({', '.join(head + self.parameters(types, call.args))})"

    def operator(self, call: LibraryCall | MethodCall, target: str) -> str:
        schema, given = operators.match(call, self.namespace, self.example)
        fixed, passed = [], []
        for parameter, node in zip(schema.arguments, given):
            if node is None or self.is_fixed(node):
                fixed.append(parameter.default_value if node is None else self.evaluated(node))
                continue
            kind = str(parameter.type)
            if "Tensor" in kind and isinstance(self.example(node), int | float):
                raise untranslatable(call)
            fixed.append(...)
            passed.append(self.value(node, "double" if "float" in kind else None))
        self.sites.append((schema.name, schema.overload_name, fixed))
        into, label = f", {self.slot(target)}" if target else "", quoted(schema.name)[1:-1]
        return f"/* {label} */ frame.call({len(self.sites) - 1}, {{{', '.join(passed)}}}{into})"

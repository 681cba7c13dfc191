"""Writes a graph of ATen operators in the style of Inductor's wrapper, so that one reader makes programs of both."""

import math
import operator
from typing import Any

import sympy
import torch
from torch._ops import OpOverload
from torch.fx import GraphModule, Node
from torch.utils._sympy.printers import PythonPrinter

from devabs.frontend.reader.expressions import IN_RANGE, SUBGRAPH, VIEW, VIEW_ITEM

aten = torch.ops.aten
_SYMBOLIC = torch.SymInt, torch.SymFloat, torch.SymBool
_LITERAL = bool, int, float, str, type(None), torch.dtype, torch.layout, torch.memory_format, torch.device
_GLOBALS = {"torch": torch, "math": math, "inf": math.inf, "nan": math.nan, "device": torch.device}
_GLOBALS |= {VIEW: aten, VIEW_ITEM: operator.getitem, IN_RANGE: torch.ops}
_TOLD_APART = "tangents_", "used_of_"  # Such inputs of a backward are known by their names.
IS_SUBGRAPH = "devabs_is_subgraph"  # A node with this key in its meta calls what a backend has compiled.
IS_IN_RANGE = "devabs_is_in_range"  # A lookup with this key cannot fault.


def _is_aten_view(node: Node) -> bool:
    op = node.target
    return isinstance(op, OpOverload) and op.namespace == "aten" and (op.is_view or op is aten._unsafe_view.default)


def write(module: GraphModule) -> tuple[str, dict[str, Any]]:
    """Return the text and its globals. A view launches nothing, so it is written out wherever it is used."""
    writer = _Writer(module)
    return writer.source(), writer.namespace


class _Writer:
    def __init__(self, module: GraphModule) -> None:
        self.namespace: dict[str, Any] = dict(_GLOBALS)
        self._module = module
        self._lines: list[str] = []
        self._texts: dict[Node, str] = {}
        self._symbols: set[sympy.Symbol] = set()

    def source(self) -> str:
        graph = self._module.graph
        if inputs := graph.find_nodes(op="placeholder"):
            self._texts = {
                node: node.name if node.name.startswith(_TOLD_APART) else f"arg{n}" for n, node in enumerate(inputs)
            }
            self._lines.append(f"{', '.join(self._texts.values())}, = args")
        for node in inputs:
            self._define_symbols(node)
        for node in graph.nodes:
            if node.op == "get_attr":
                self._texts[node] = self._global("constant", operator.attrgetter(str(node.target))(self._module))
            elif node.op == "output":
                self._lines.append(f"return {self._text(tuple(node.args[0]), False)}")  # type: ignore[arg-type]
            elif node.op != "placeholder":
                self._texts[node] = self._call(node)
        return "def call(args):\n" + "".join(f"    {line}\n" for line in self._lines)

    def _define_symbols(self, node: Node) -> None:
        value, text = node.meta.get("val"), self._texts[node]
        found = [(value, text)]
        if isinstance(value, torch.Tensor) and value.layout is torch.strided:
            found += [(size, f"{text}.size({dim})") for dim, size in enumerate(value.shape)]
        for number, expression in found:
            symbol = number.node.expr if isinstance(number, _SYMBOLIC) else None
            if isinstance(symbol, sympy.Symbol) and symbol not in self._symbols:
                self._symbols.add(symbol)
                self._lines.append(f"{symbol} = {expression}")

    def _call(self, node: Node) -> str:
        """Write any statement that a node needs, and return the text that stands for its value."""
        op, value = node.target, node.meta.get("val")
        if isinstance(value, _SYMBOLIC) and value.node.expr.free_symbols <= self._symbols:
            return f"({PythonPrinter().doprint(value.node.expr)})"
        keeps_lists = not isinstance(op, OpOverload)
        arguments = [self._text(each, keeps_lists) for each in node.args]
        arguments += [f"{key}={self._text(each, keeps_lists)}" for key, each in node.kwargs.items()]
        if _is_aten_view(node):
            return f"{VIEW}.{op.__name__}({', '.join(arguments)})"  # type: ignore[union-attr]
        if op is operator.getitem:
            if _is_aten_view(node.all_input_nodes[0]):
                return f"{VIEW_ITEM}({', '.join(arguments)})"
            call = "{}[{}]".format(*arguments)
        else:
            kind = SUBGRAPH if IS_SUBGRAPH in node.meta else "function"
            home = IN_RANGE if IS_IN_RANGE in node.meta else "torch.ops"
            callee = f"{home}.{op}" if isinstance(op, OpOverload) else self._global(kind, op)
            call = f"{callee}({', '.join(arguments)})"
        if isinstance(op, OpOverload) and (
            not op._schema.returns or torch.Tag.inplace_view in op.tags or _works_in_place(op)
        ):
            self._lines.append(call)
            return arguments[0] if op._schema.returns else "None"
        symbol = value.node.expr if isinstance(value, _SYMBOLIC) else None
        name = str(symbol) if isinstance(symbol, sympy.Symbol) else f"buf{len(self._lines)}"
        self._symbols |= {symbol} if isinstance(symbol, sympy.Symbol) else set()
        self._lines.append(f"{name} = {call}")
        return name

    def _text(self, value: Any, keeps_lists: bool) -> str:
        if isinstance(value, Node):
            return self._texts[value]
        if isinstance(value, list | tuple):
            items = "".join(f"{self._text(item, keeps_lists)}, " for item in value)
            return f"[{items}]" if keeps_lists and isinstance(value, list) else f"({items})"
        if isinstance(value, dict):
            return "{" + "".join(f"{key!r}: {self._text(item, True)}, " for key, item in value.items()) + "}"
        return repr(value) if type(value) in _LITERAL else self._global("constant", value)

    def _global(self, kind: str, value: object) -> str:
        self.namespace[name := f"{kind}{len(self.namespace)}"] = value
        return name


def _works_in_place(op: OpOverload) -> bool:
    (result, *others) = op._schema.returns
    return not others and op._schema.name.endswith("_") and bool(result.alias_info and result.alias_info.is_write)

"""Spells out, as calls of operators, the chain of methods with which Inductor finishes a mixed-order reduction."""

import ast
import math
import re

_CHAIN = re.compile(
    r"(?P<target>\w+)(?P<store> = |\.copy_\()(?P<workspace>\w+)\[(?P<start>[\d *+()]+):[\d *+()]+\]"
    r"\.view\((?P<rows>\d+), (?P<columns>\d+)\)\.(?P<how>sum|amax|amin)\(dim=0\)"
    r"(\.view\(\[(?P<shape>[\d, ]*)\]\))?(\.to\((?P<dtype>torch\.\w+)\))?\)?"
)


class SpellOut(ast.NodeTransformer):
    def _statement(self, node: ast.stmt) -> ast.stmt | list[ast.stmt]:
        if not any(isinstance(each, ast.Slice) for each in ast.walk(node)) or not (
            chain := _CHAIN.fullmatch(ast.unparse(node))
        ):
            return node
        target, rows, columns = chain["target"], int(chain["rows"]), int(chain["columns"])
        parts = f"reinterpret_tensor({chain['workspace']}, {rows, columns}, {columns, 1}, {eval(chain['start'])})"
        operator = "sum.dim_IntList" if chain["how"] == "sum" else f"{chain['how']}.default"
        lines = [f"{(total := f'{target}_total')} = aten.{operator}({parts}, [0])"]
        if chain["dtype"]:
            lines.append(f"{target}_cast = aten._to_copy.default({total}, dtype={chain['dtype']})")
            total = f"{target}_cast"
        shape = (columns,) if chain["shape"] is None else tuple(map(int, re.findall(r"\d+", chain["shape"])))
        value = (
            f"reinterpret_tensor({total}, {shape}, {tuple(math.prod(shape[n + 1 :]) for n in range(len(shape)))}, 0)"
        )
        lines.append(f"{target} = {value}" if "=" in chain["store"] else f"{target}.copy_({value})")
        return [ast.copy_location(each, node) for each in ast.parse("\n".join(lines)).body]

    visit_Assign = visit_Expr = _statement

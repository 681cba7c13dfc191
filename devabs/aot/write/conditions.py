"""What a trace has assumed of the sizes that vary, and which of them its graph takes, as formulas."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import sympy
import torch
from torch.utils._sympy.printers import PythonPrinter

from devabs.aot.contents import Dimension
from devabs.frontend.reader.typed import parsed
from devabs.ir.operands import Operand, SizeOp, Symbol


class Assumed(NamedTuple):
    conditions: tuple[Operand | None, ...] = ()  # One that involves anything else is None.
    numbers: tuple[tuple[int, Operand | None], ...] = ()  # by position among the graph's inputs. None if not known.


def assumed(values: Sequence[Any], inputs: Sequence[Any], dimensions: Sequence[Dimension]) -> Assumed:
    """``values`` are the graph's fake inputs. Ask once it is compiled, since Inductor adds guards too."""
    mode = next(value for value in values if isinstance(value, torch.Tensor)).fake_mode  # type: ignore[attr-defined]
    fakes = [(each, mode.fake_tensor_converter._get_memo(inputs[each.input])) for each in dimensions]
    sizes = [(each, fake.shape[each.dim]) for each, fake in fakes if fake is not None]  # Nothing looked at the others.
    env, names = mode.shape_env, dict[str, Operand]()
    for each, size in sizes:
        if isinstance(size, torch.SymInt):
            names.setdefault(str(size.node._expr), Symbol(each.symbol))

    def formula(value: Any) -> Operand | None:
        expression = sympy.sympify(value.node._expr if isinstance(value, torch.SymInt) else value)
        is_known = all(str(symbol) in names for symbol in expression.free_symbols)
        return parsed(PythonPrinter().doprint(expression), names) if is_known else None

    found: list[Any] = []
    for each, size in sizes:
        ours = Symbol(each.symbol)
        found += [SizeOp("==", (ours, theirs)) for theirs in [formula(size)] if theirs != ours and theirs is not None]
    for symbol, span in env.var_to_range.items():
        bounds = [(">=", span.lower), ("<=", span.upper)] if str(symbol) in names else []
        found += [SizeOp(test, (names[str(symbol)], int(bound))) for test, bound in bounds if bound.is_Integer]
    found += [formula(guard.expr) for guard in env.guards if {*map(str, guard.expr.free_symbols)} & names.keys()]
    numbers = tuple(
        (position, formula(value)) for position, value in enumerate(values) if isinstance(value, torch.SymInt)
    )
    return Assumed(tuple(dict.fromkeys(found)), numbers)

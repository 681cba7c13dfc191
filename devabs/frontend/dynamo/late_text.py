"""Text that shows a tensor is made after the graph, so the graph must end before anything that it shows changes."""

from collections.abc import Iterable, Iterator
from typing import Any

from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.variables import ConstDictVariable
from torch._dynamo.variables.lists import BaseListVariable

from devabs.frontend.dynamo import training
from devabs.frontend.fx import facts
from devabs.frontend.guards.hooks import is_ours
from devabs.frontend.optim.nodes import is_step

_SHOWN, _KIND = "_devabs_shown", "text"  # Dynamo's output has what was shown under the first name.


def format_string(original: Any, variable: Any, text: str, args: Any, kwargs: Any, **rest: Any) -> None:
    original(variable, text, args, kwargs, **rest)
    if is_ours((tx := InstructionTranslator.current_tx()).output):
        note(tx, [*args, *kwargs.values()])


def note(tx: Any, shown: Iterable[Any]) -> None:
    parts = list(_changeable(shown))
    if parts and (reason := training.why_refused(tx, _KIND)):
        training.refuse("formatting", reason)
    last = next(iter(reversed(tx.output.root_tracer.graph.nodes)), None)
    vars(tx.output).setdefault(_SHOWN, []).extend((each, _items(each), last) for each in parts)


def check(output: Any) -> None:
    """This is for the end of a trace."""
    for variable, items, last in vars(output).get(_SHOWN, ()):
        if list(map(id, items)) != list(map(id, _items(variable))) or _is_written(variable, output.graph, last):
            training.restart_without("it shows something that the function changes afterwards", [_KIND])


def _changeable(variables: Iterable[Any]) -> Iterator[Any]:
    """To realize a number or a string would guard on it."""
    kept = (each for each in variables if each.is_realized() or type(each.peek_value()) not in (int, float, str))
    for variable in (each.realize() for each in kept):
        if variable.is_tensor() or isinstance(variable, BaseListVariable | ConstDictVariable):
            yield variable
            yield from _changeable(_items(variable))


def _items(variable: Any) -> list[Any]:
    if isinstance(variable, ConstDictVariable):
        return list(variable.items.values())
    return list(variable.items) if isinstance(variable, BaseListVariable) else []


def _is_written(variable: Any, graph: Any, last: Any) -> bool:
    if not variable.is_tensor():
        return False
    buffers = set(map(facts.buffer_of, facts.tensors_of(variable.as_proxy().node)))
    for node in (each for each in graph.nodes if last is None or each > last):
        written = node.all_input_nodes if is_step(node) else facts.targets_of(node)
        if any(facts.buffer_of(tensor) in buffers for each in written for tensor in facts.tensors_of(each)):
            return True
    return False

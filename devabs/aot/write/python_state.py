"""What a trace has read and changed of the Python objects around its graph. None of that is in a file."""

import collections
import contextlib
import re
import types
from collections.abc import Iterable
from typing import Any

from torch._dynamo.source import TempLocalSource
from torch._dynamo.symbolic_convert import InstructionTranslator

_IN_ARGUMENTS = re.compile(r"L\['(kw)?args'\]\[")
_MADE = TempLocalSource | None


class Trace:
    """The one that Dynamo is compiling."""

    def __init__(self) -> None:
        self._output = output = InstructionTranslator.current_tx().output
        effects = output.side_effects
        found = [(value, effects.id_to_variable.get(id(value))) for value in effects.keepalive]
        # An object that the trace has made, such as a result, has a temporary source.
        existing = [(value, v) for value, v in found if v is not None and not isinstance(v.source, _MADE)]
        self._changed = [(value, v.source) for value, v in existing if effects.is_modified(v)]

    def changes_an_argument(self) -> bool:
        return any(_IN_ARGUMENTS.search(source.name) for _, source in self._changed)

    def reads_order(self) -> bool:
        """Say whether it went through the keys of a dict among the arguments."""
        return any(_IN_ARGUMENTS.search(source.name) for source in self._output.guard_on_key_order)

    def attribute_read(self, names: Iterable[str]) -> str | None:
        """Return one of these attributes, if the trace has read it on an argument."""
        paths = [guard.name for guard in self._output.guards if _IN_ARGUMENTS.search(guard.name)]
        words = {word for path in paths for word in re.findall(r"(?:\.|__dict__\[')(\w+)", path)}
        return min(words.intersection(names), default=None)

    def undo_changes(self, on_exit: contextlib.ExitStack) -> None:
        """Have the objects that its calls will change put back as they are now."""
        for value, _ in self._changed:
            if isinstance(value, types.CellType):
                with contextlib.suppress(ValueError):  # It is still empty.
                    on_exit.callback(setattr, value, "cell_contents", value.cell_contents)
            elif isinstance(value, type):
                on_exit.callback(_reset_class, value, dict(vars(value)))
            else:
                for holder in (value, vars(value) if type(value).__dictoffset__ else None):
                    if isinstance(holder, dict | list | set | collections.deque):
                        on_exit.callback(_refill, holder, dict(holder) if isinstance(holder, dict) else list(holder))


def _refill(holder: Any, items: Any) -> None:
    if isinstance(holder, dict):  # It is never empty meanwhile, since it may be a module's globals.
        for key in holder.keys() - items.keys():
            del holder[key]
        holder.update(items)
    else:
        holder.clear()
        (holder.update if isinstance(holder, set) else holder.extend)(items)


def _reset_class(cls: type, members: dict[str, Any]) -> None:
    for name in vars(cls).keys() - members.keys():
        delattr(cls, name)
    for name, member in members.items():
        if vars(cls).get(name, cls) is not member:
            setattr(cls, name, member)

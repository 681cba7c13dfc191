"""Guards the order of each ``OrderedDict`` that a frame goes through.

Dynamo guards the order in which the keys were put in, which ``move_to_end`` leaves as it was.
"""

from collections import OrderedDict
from typing import Any

from torch._dynamo.guards import _get_closure_vars


def install_order(builder: Any, guard: Any) -> None:
    if issubclass(type(table := builder.get(guard)), OrderedDict) and len(table) > 1:
        scope = {**_get_closure_vars(), "___devabs_order": _order}
        condition = f"___devabs_order({guard.name}) == {_order(table)}"
        builder.add_python_lambda_leaf_guard_to_root([condition], [condition], closure_vars=scope)


def _order(table: OrderedDict[Any, Any]) -> list[int]:
    """Return when each key in turn was put in."""
    places = {id(key): place for place, key in enumerate(dict.keys(table))}
    return [places[id(key)] for key in OrderedDict.keys(table)]

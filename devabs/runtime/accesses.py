"""Reports what eager operators touch, for backends that check accesses."""

import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

Observer = Callable[[str, Sequence[torch.Tensor], Sequence[torch.Tensor], bool], object]

_INDEXED = re.compile(r"aten::_?(index|scatter|masked|put|gather|take|embedding)")


class observing(TorchDispatchMode):
    """A context that calls ``observer(name, reads, writes, waits)`` after each eager operator of this thread."""

    supports_higher_order_operators = True

    def __init__(self, observer: Observer) -> None:
        super().__init__()
        self._observer = observer

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if not isinstance(func, torch._ops.OpOverload) or func.is_view or func.namespace in ("inductor", "profiler"):
            return result
        name, reads, writes = func._schema.name, list[torch.Tensor](), list[torch.Tensor]()
        values = {**dict(zip((a.name for a in func._schema.arguments), args)), **(kwargs or {})}
        # Which elements an index picks depends on its data, so the tensor that it picks from is left out.
        for argument in func._schema.arguments[bool(_INDEXED.match(name)) :]:
            is_written = argument.alias_info is not None and argument.alias_info.is_write
            (writes if is_written else reads).extend(_tensors(values.get(argument.name)))
        if "empty" not in name and "view" not in name and "lift" not in name:
            only_shape = name.endswith("_like") or name.startswith("aten::new_")
            waits = bool({torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(func.tags))
            made = [] if func._schema.is_mutable else _tensors(result)
            self._observer(name, [] if only_shape else reads, writes + made, waits and name != "aten::index")
        return result


def _tensors(value: object) -> list[torch.Tensor]:
    plain = (torch.Tensor, torch.nn.Parameter)
    return [leaf for leaf in tree_leaves(value) if type(leaf) in plain and leaf.layout == torch.strided]

"""A frame that Dynamo is about to compile."""

import types
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Frame:
    """The fields are the arguments of Dynamo's ``_compile``."""

    code: types.CodeType
    globals: dict[str, Any]
    locals: dict[str, Any]
    builtins: dict[str, Any]
    closure: Any
    compiler_fn: Any
    one_graph: bool
    hooks: Any
    cache_entries: Any
    cache_size: Any
    frame: Any
    compile_id: Any

    def __str__(self) -> str:
        return f"{self.code.co_name} ({self.code.co_filename}:{self.code.co_firstlineno})"

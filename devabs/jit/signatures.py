"""The arguments that a code object takes."""

import inspect
from types import CodeType

STARRED = inspect.CO_VARARGS | inspect.CO_VARKEYWORDS


def argument_names(code: CodeType) -> tuple[str, ...]:
    """Return them in the order of the frame's locals, with any starred ones last."""
    return code.co_varnames[: code.co_argcount + code.co_kwonlyargcount + (code.co_flags & STARRED).bit_count()]

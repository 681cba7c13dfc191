"""Lets a closure be stored with a trace, as the call that makes it. So none of its state reaches another process."""

from collections.abc import Callable
from typing import Any, TypeVar

F = TypeVar("F", bound=Callable[..., Any])

_RECIPE = "_devabs_recipe"


def made_by(closure: F, maker: Callable[..., Any], *args: Any) -> F:
    vars(closure)[_RECIPE] = id(closure), maker, args  # A wrapper copies the attributes of what it wraps.
    return closure


def recipe_of(function: Any) -> tuple[Callable[..., Any], tuple[Any, ...]] | None:
    owner, maker, args = vars(function).get(_RECIPE, (None, None, None))
    return (maker, args) if owner == id(function) else None

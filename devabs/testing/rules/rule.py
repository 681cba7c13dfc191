"""What a rule is, and the table of them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from devabs.overrides.validate import SPECS

if TYPE_CHECKING:
    from devabs.testing.probe import Probe

    Check = Callable[[Probe], None]


class Broken(Exception):
    """A backend did not keep a rule."""


@dataclass(frozen=True)
class Rule:
    name: str
    hooks: tuple[str, ...]
    text: str
    check: Check
    needs: tuple[str, ...]  # capabilities, or "compile", or "two_devices"
    generated: str | None = None  # the hook that is called through its codegen twin's text


RULES: dict[str, Rule] = {}


def rule(hooks: str, needs: str = "") -> Callable[[Check], Check]:
    """Enter a check, whose docstring is the rule. It is entered again for each of its hooks that has a codegen twin."""

    def enter(check: Check) -> Check:
        name, text = check.__name__, (check.__doc__ or check.__name__).strip()
        RULES[name] = plain = Rule(name, tuple(hooks.split()), text, check, tuple(needs.split()))
        for hook in plain.hooks:
            if (twin := f"codegen_{hook}") in SPECS and "compile" not in plain.needs:
                own = f"{name}_by_{twin}"
                RULES[own] = replace(plain, name=own, hooks=(twin,), generated=hook)
        return check

    return enter


def expect(holds: object, otherwise: str) -> None:
    if not holds:
        raise Broken(otherwise)

"""What a rule is, and the table of them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from devabs.overrides.validate import SPECS

if TYPE_CHECKING:
    from devabs.testing.controls import Control
    from devabs.testing.probe import Probe

    Check = Callable[[Probe], None]


class Broken(Exception):
    """A backend did not keep a rule."""


class Inapplicable(Exception):
    """A backend has said that it lacks what a rule is about."""


@dataclass(frozen=True)
class Rule:
    name: str
    hooks: tuple[str, ...]
    text: str
    check: Check
    needs: tuple[str, ...]  # Each is a capability, or "compile", "two_devices" or "streams".
    control: tuple[Check, Control] | None = None  # A rule of ordering has a check, and a fault that it must notice.
    generated: str | None = None  # This is the hook that is called through its codegen twin's text.


RULES: dict[str, Rule] = {}


def rule(hooks: str, needs: str = "", control: Control | str | None = None) -> Callable[[Check], Check]:
    """Enter a check, whose docstring is the rule. It is entered again for each of its hooks that has a codegen twin.

    Where a fault could crash the process, ``control`` names an earlier rule whose control shows the same race.
    """

    def enter(check: Check) -> Check:
        name, text = check.__name__, (check.__doc__ or check.__name__).strip()
        shown = RULES[control].control if isinstance(control, str) else (check, control) if control else None
        RULES[name] = plain = Rule(name, tuple(hooks.split()), text, check, tuple(needs.split()), shown)
        for hook in plain.hooks:
            if (twin := f"codegen_{hook}") in SPECS and "compile" not in plain.needs:
                own = f"{name}_by_{twin}"
                RULES[own] = replace(plain, name=own, hooks=(twin,), generated=hook)
        return check

    return enter


def expect(holds: object, otherwise: str) -> None:
    if not holds:
        raise Broken(otherwise)

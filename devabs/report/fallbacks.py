"""A slower path that was taken, and what the user can do about it."""

from collections.abc import Iterable
from typing import Literal, NamedTuple

Kind = Literal[
    "eager",
    "recompile",
    "no replay",
    "stock loop",
    "graph break",
    "eager op",
    "new capture",
    "split graph",
    "eager kernels",
    "slow path",
    "copy",
    "python wrapper",
    "one stream",
]
_NOTHING = "Nothing needs to change."
# These are for a fallback that names no remedy of its own. The kinds that usually cost most come first.
_REMEDIES: dict[Kind, str] = {
    "eager": "Move that code out of the compiled function, or compile the parts around it.",
    "recompile": "Keep it the same from call to call, or pass it as a tensor.",
    "no replay": "Move that work out of the compiled function.",
    "stock loop": "Leave that argument out, if the result allows it.",
    "graph break": "Move that line out of the compiled function, or write it with torch's operators.",
    "eager op": "Move that operator out of the compiled function.",
    "new capture": "Keep to a few sizes and to the same buffers.",
    "split graph": _NOTHING,
    "eager kernels": _NOTHING,
    "slow path": "Run `devabs doctor`, and report what it prints.",
    "copy": "Clear the gradients with zero_grad(set_to_none=True) before the backward.",
    "python wrapper": _NOTHING,
    "one stream": _NOTHING,
}


class Advice(NamedTuple):
    """Each part may be empty."""

    remedy: str = ""
    where: str = ""  # This is a source line, of the user's own where there is one.
    what: str = ""  # This puts a reason of torch's in plain words.
    is_expected: bool = False  # The device or the user wants it so, and nobody is warned of it.


NO_ADVICE, EXPECTED = Advice(), Advice(_NOTHING, is_expected=True)


class Fallback(str):
    """A slower path that was taken, as ``"kind: reason"``."""

    kind: Kind
    reason: str
    advice: Advice

    def __new__(cls, kind: Kind, reason: str, advice: Advice = NO_ADVICE) -> "Fallback":
        self = super().__new__(cls, f"{kind}: {reason}")
        self.kind, self.reason = kind, reason
        self.advice = advice._replace(remedy=advice.remedy or _REMEDIES[kind], what=advice.what or reason)
        return self

    def __getnewargs__(self) -> tuple[Kind, str]:  # type: ignore[override]
        return self.kind, self.reason


# It is the sum of other causes, and so is listed only where there are none.
ALL_IN_EAGER = Fallback(
    "graph break",
    "no compiled graph ran in a call, so all of it ran in eager",
    Advice("Compile the code that calls torch's operators, and see that torch.compiler.disable is not on it."),
)


def costliest(fallbacks: Iterable[Fallback]) -> list[Fallback]:
    """Return each cause once, under the costliest kind that it has, and the costliest first."""
    order = list(_REMEDIES)
    causes: dict[tuple[str, str], Fallback] = {}
    for each in sorted(fallbacks, key=lambda each: (each.advice.is_expected, order.index(each.kind))):
        if each != ALL_IN_EAGER or not any(found.kind == "eager" for found in causes.values()):
            causes.setdefault((each.advice.what, each.advice.where), each)
    return list(causes.values())

"""What a run of the conformance suite found, and its capability table. Imports no torch."""

from collections import Counter
from collections.abc import Sequence
from typing import Literal, NamedTuple

Status = Literal["passed", "failed", "known failure", "unproven", "skipped"]

ABSENT = "is unavailable"
UNPROVEN = "unproven if it also passes without its wait: the device's queues take turns, or work ends at once"
_VERDICTS: dict[Status, str] = {"failed": "FAILS", "known failure": "partly", "unproven": "unproven"}


class Outcome(NamedTuple):
    rule: str
    capability: str  # This is the one that the rule is about.
    status: Status
    message: str = ""


def strict(outcome: Outcome, known: str | None) -> Outcome:
    """Apply an author's note that a rule is known to fail. If it no longer does, the note is the failure."""
    if known is None or outcome.status in ("skipped", "unproven"):
        return outcome
    if outcome.status == "failed":
        return outcome._replace(status="known failure", message=f"{known}. {outcome.message}")
    return outcome._replace(status="failed", message="It is listed as a known failure, and passes. Unlist it.")


def proven(outcome: Outcome) -> Outcome:
    """For an author who takes nothing less."""
    return outcome._replace(status="failed") if outcome.status == "unproven" else outcome


def nothing_ran(outcomes: Sequence[Outcome]) -> bool:
    return all(outcome.status == "skipped" for outcome in outcomes)


def table(outcomes: Sequence[Outcome]) -> list[str]:
    lines = []
    for capability in sorted({outcome.capability for outcome in outcomes}, key=lambda name: (name != "required", name)):
        own = [outcome for outcome in outcomes if outcome.capability == capability]
        counts = Counter(outcome.status for outcome in own)
        verdict = next((word for status, word in _VERDICTS.items() if counts[status]), "yes")
        detail = ", ".join(f"{count} {status}" for status, count in sorted(counts.items()))
        lines.append(
            f"{capability:22}" + (f"{'no':10}{own[0].message}" if nothing_ran(own) else f"{verdict:10}{detail}")
        )
    return lines

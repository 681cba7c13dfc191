"""The conformance suite as a pytest class."""

from collections.abc import Callable, Mapping

import pytest

from devabs.overrides import get_backend
from devabs.overrides.registry import find_backend
from devabs.testing.judge import TIMEOUT, capability_of, check_names, judge
from devabs.testing.outcomes import ABSENT, proven, strict
from devabs.testing.rules import RULES, Rule


class Conformance:
    """Subclass it under a name that starts with ``Test``. Each rule is a method, ``test_<rule>``.

    Attributes:
        backend: The name of an installed or registered backend. If its device is absent, every test is skipped.
        known_failures: Rules that are known to fail, each with the reason. One that passes is a failure.
        must_prove: Whether a rule that is unproven fails. Otherwise it is skipped.
        timeout: The seconds after which a rule counts as hanging. A rule that compiles gets 20 times as long.
    """

    backend: str
    known_failures: Mapping[str, str] = {}
    must_prove: bool = False
    timeout: float = TIMEOUT


def _test(rule: Rule) -> Callable[[Conformance], None]:
    def test(self: Conformance) -> None:
        check_names(self.known_failures)
        if reason := find_backend(self.backend).why_absent():
            pytest.skip(f"{self.backend} {ABSENT}: {reason}")
        outcome = strict(judge(rule, get_backend(self.backend), self.timeout), self.known_failures.get(rule.name))
        outcome = proven(outcome) if self.must_prove else outcome
        if outcome.status == "failed":
            pytest.fail(outcome.message, pytrace=False)
        elif outcome.status != "passed":
            (pytest.xfail if outcome.status == "known failure" else pytest.skip)(outcome.message)

    test.__doc__, test.devabs_rule = rule.text, (rule.name, capability_of(rule))  # type: ignore[attr-defined]
    return test


for _rule in RULES.values():
    setattr(Conformance, f"test_{_rule.name}", _test(_rule))

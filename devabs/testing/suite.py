"""The conformance suite as a pytest class."""

from collections.abc import Callable, Mapping

import pytest

from devabs.overrides import get_backend
from devabs.testing.judge import TIMEOUT, capability_of, check_names, judge
from devabs.testing.outcomes import strict
from devabs.testing.rules import RULES, Rule


class Conformance:
    """Subclass it under a name that starts with ``Test``. Each rule is a method, ``test_<rule>``.

    Attributes:
        backend: The name of an installed or registered backend. If it is unavailable, every test fails.
        known_failures: Rules that are known to fail, each with the reason. One that passes is a failure.
        timeout: The seconds after which a rule counts as hanging. A rule that compiles gets 20 times as long.
    """

    backend: str
    known_failures: Mapping[str, str] = {}
    timeout: float = TIMEOUT


def _test(rule: Rule) -> Callable[[Conformance], None]:
    def test(self: Conformance) -> None:
        check_names(self.known_failures)
        outcome = strict(judge(rule, get_backend(self.backend), self.timeout), self.known_failures.get(rule.name))
        if outcome.status == "failed":
            pytest.fail(outcome.message, pytrace=False)
        elif outcome.status != "passed":
            (pytest.skip if outcome.status == "skipped" else pytest.xfail)(outcome.message)

    test.__doc__, test.devabs_rule = rule.text, (rule.name, capability_of(rule))  # type: ignore[attr-defined]
    return test


for _rule in RULES.values():
    setattr(Conformance, f"test_{_rule.name}", _test(_rule))

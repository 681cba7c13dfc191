"""Ends a pytest run that held conformance tests with their capability table. Imports no torch."""

from collections import defaultdict
from typing import Any

import pytest

from devabs.testing.outcomes import ABSENT, UNPROVEN, Outcome, Status, nothing_ran, table

_KEY = "devabs_conformance"


class Summary:
    def __init__(self) -> None:
        self._outcomes: dict[str, list[Outcome]] = defaultdict(list)

    def pytest_itemcollected(self, item: Any) -> None:
        if rule := getattr(getattr(item, "function", None), "devabs_rule", None):
            item.user_properties.append((_KEY, [getattr(item.cls, "backend", item.cls.__name__), *rule]))

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        about: Any = dict(report.user_properties).get(_KEY)
        if about and (report.when == "call" or not report.passed):
            status: Status = "known failure" if hasattr(report, "wasxfail") else report.outcome
            reason = report.longrepr[2].removeprefix("Skipped: ") if isinstance(report.longrepr, tuple) else ""
            self._outcomes[about[0]].append(
                Outcome(about[1], about[2], "unproven" if reason == UNPROVEN else status, reason)
            )

    def _all_skipped(self) -> bool:
        """Though a device was there."""
        runs = [each for name, each in self._outcomes.items() if not each[0].message.startswith(f"{name} {ABSENT}")]
        return bool(runs) and all(map(nothing_ran, runs))

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if self._all_skipped() and session.exitstatus == pytest.ExitCode.OK:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        for backend, outcomes in sorted(self._outcomes.items()):
            terminalreporter.section(f"capabilities of {backend}")
            for line in [f"not run: {outcomes[0].message}"] if nothing_ran(outcomes) else table(outcomes):
                terminalreporter.line(line)
        if self._all_skipped():
            terminalreporter.line("Every conformance test was skipped, which fails the run.", red=True)

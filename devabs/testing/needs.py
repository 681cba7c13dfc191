"""What the markers on a test ask for. Imports no torch."""

import difflib
from collections.abc import Collection
from typing import Any

import pytest

from devabs.overrides import BackendStatus
from devabs.overrides.contract import ALL_CAPABILITIES
from devabs.testing.outcomes import ABSENT


def _as_list(value: Any) -> list[str]:
    return [] if value is None else [value] if isinstance(value, str) else list(value)


class Needs:
    """``names`` are the backends', and ``declared`` the markers that pytest's settings and plugins have registered."""

    def __init__(self, node: Any, names: Collection[str], declared: Collection[str]) -> None:
        self._test, self._names, self._declared = node.nodeid, names, declared
        self.backends: dict[str, None] = {}  # The closest marker's come first.
        self.capabilities: list[str] = []
        self.devices, self.is_marked = 1, False
        for marker in node.iter_markers():
            if marker.name == "devabs":
                self._add(*marker.args, **marker.kwargs)
            elif marker.name in names:
                self._add(marker.name, *marker.args, **marker.kwargs)
            elif marker.name not in declared and difflib.get_close_matches(marker.name, names, 1, 0.75):
                raise self._misspelt(marker.name)

    def _misspelt(self, name: object) -> pytest.UsageError:
        return pytest.UsageError(
            f"{self._test}: no backend is named {name!r}. Use one of {', '.join(sorted(self._names))}. "
            "If it is a plugin that may be absent, or a marker of your own, list it under markers in pytest's settings."
        )

    def _add(self, backend: Any = None, capability: Any = None, devices: int = 1, **unknown: Any) -> None:
        if unknown:
            raise pytest.UsageError(
                f"{self._test}: the marker takes backend, capability and devices, not {min(unknown)}."
            )
        if typos := set(_as_list(capability)) - ALL_CAPABILITIES:
            raise pytest.UsageError(
                f"{self._test}: {min(typos)!r} is not one of {', '.join(sorted(ALL_CAPABILITIES))}."
            )
        for name in _as_list(backend):
            if name not in self._names and name not in self._declared:
                raise self._misspelt(name)
        self.backends |= dict.fromkeys(_as_list(backend))
        self.capabilities += _as_list(capability)
        self.devices, self.is_marked = max(self.devices, devices), True

    def unmet_by(self, status: BackendStatus) -> str | None:
        if status.reason:
            return f"{status.name} {ABSENT}: {status.reason}"
        if missing := [capability for capability in self.capabilities if capability not in status.capabilities]:
            return f"{status.name} lacks the capability {missing[0]}"
        if status.devices < self.devices:
            return f"{status.name} has {status.devices} of the {self.devices} devices needed"
        return None

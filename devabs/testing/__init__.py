"""The kit for backend authors: pytest markers and fixtures, and the conformance suite."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from devabs.runtime.accesses import observing
    from devabs.testing.suite import Conformance

__all__ = ["Conformance", "observing"]

_HOMES = {"Conformance": "devabs.testing.suite", "observing": "devabs.runtime.accesses"}


def __getattr__(name: str) -> Any:
    # pytest imports this package in every project, where it must not import torch.
    if name not in _HOMES:
        raise AttributeError(f"module 'devabs.testing' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)

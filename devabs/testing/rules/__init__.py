"""The rules of the contract, each with the check that a backend keeps it."""

import importlib

from devabs.testing.rules.rule import RULES, Rule

__all__ = ["RULES", "Rule"]

# From the ground up, so that the first failure is the one to fix first.
for _topic in ("streams", "events", "devices", "launches", "graphs", "compiled", "kernels", "native", "cpp"):
    importlib.import_module(f"{__name__}.{_topic}")

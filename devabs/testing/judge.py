"""Runs one rule against one backend."""

import difflib
import threading
import traceback
from collections.abc import Iterable

from torch._subclasses import FakeTensorMode

from devabs.api import why_no_compiler
from devabs.errors import UsageError
from devabs.overrides import DeviceOpOverrides
from devabs.testing.outcomes import Outcome
from devabs.testing.probe import Probe
from devabs.testing.rules import RULES, Rule
from devabs.testing.rules.rule import Broken

TIMEOUT = 30.0  # seconds
HANGS = "it hangs"


def time_limit(rule: Rule, timeout: float) -> float:
    return timeout * (20 if {"compile", "native_abi", "cpp"} & set(rule.needs) else 1)


def capability_of(rule: Rule) -> str:
    return rule.needs[0] if rule.needs else "required"


def check_names(names: Iterable[str]) -> None:
    for name in set(names) - RULES.keys():
        close = difflib.get_close_matches(name, RULES, 1, 0)[0]
        raise UsageError(f"The suite has no rule {name!r}. Did you mean {close}?")


def failure(rule: Rule, what: str) -> Outcome:
    return Outcome(rule.name, capability_of(rule), "failed", f"{' or '.join(rule.hooks)}: {what}. Rule: {rule.text}")


def _unmet(need: str, ops: DeviceOpOverrides) -> str | None:
    if need == "compile":
        return why_no_compiler(ops.info.torch_device)
    if need == "two_devices":
        return None if ops.device_count() > 1 else "it has one device"
    return None if need in ops.capabilities else f"it lacks the capability {need}"


def judge(rule: Rule, ops: DeviceOpOverrides, timeout: float, probe: type[Probe] = Probe) -> Outcome:
    """Check a rule on a thread of its own, which starts from the default device and stream and may be left hanging."""
    for need in rule.needs:
        if reason := _unmet(need, ops):
            return Outcome(rule.name, capability_of(rule), "skipped", reason)
    if "compile" in rule.needs:
        # Without a GPU, the first thread to enter this mode lends all others a CUDA guard, and they crash once it ends.
        with FakeTensorMode():
            pass
    found = [failure(rule, f"{HANGS}, with no answer in {time_limit(rule, timeout):g} s")]

    def run() -> None:
        try:
            first = ops.current_stream(0)
            try:
                rule.check(probe(ops, rule.generated))
            finally:  # a broken backend may share these between threads
                ops.set_stream(first)
                ops.set_device(0)
            ops.synchronize_device(0)
        except Broken as broken:
            found[0] = failure(rule, str(broken))
        except BaseException as error:
            place = traceback.extract_tb(error.__traceback__)[-1]
            found[0] = failure(rule, f"it raised {error!r} at {place.filename}:{place.lineno}")
        else:
            found[0] = Outcome(rule.name, capability_of(rule), "passed")

    thread = threading.Thread(target=run, name=rule.name, daemon=True)
    thread.start()
    thread.join(time_limit(rule, timeout))
    return found[0]

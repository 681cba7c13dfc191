"""Runs one rule against one backend."""

import difflib
import threading
import time
import traceback
import weakref
from collections.abc import Callable, Iterable

from torch._subclasses import FakeTensorMode

from devabs.compat.versions import why_untested
from devabs.errors import UsageError
from devabs.overrides import DeviceOpOverrides
from devabs.testing.leftovers import leftovers
from devabs.testing.outcomes import UNPROVEN, Outcome
from devabs.testing.probe import DELAY, Probe
from devabs.testing.rules import RULES, Rule
from devabs.testing.rules.rule import Broken, Inapplicable

TIMEOUT = 30.0  # This counts seconds.
HANGS = "it hangs"


def time_limit(rule: Rule, timeout: float) -> float:
    return timeout * (20 if {"compile", "native_abi", "cpp"} & set(rule.needs) else 1)


def capability_of(rule: Rule) -> str:
    return next((need for need in rule.needs if need != "streams"), "required")


def check_names(names: Iterable[str]) -> None:
    for name in set(names) - RULES.keys():
        close = difflib.get_close_matches(name, RULES, 1, 0)[0]
        raise UsageError(f"The suite has no rule {name!r}. Did you mean {close}?")


def failure(rule: Rule, what: str) -> Outcome:
    return Outcome(rule.name, capability_of(rule), "failed", f"{' or '.join(rule.hooks)}: {what}. Rule: {rule.text}")


def _unmet(need: str, ops: DeviceOpOverrides) -> str | None:
    if need == "compile":
        return why_untested()
    if need == "streams":
        return "it has one stream" if ops.info.one_stream else None
    if need == "two_devices":
        return None if ops.device_count() > 1 else "it has one device"
    return None if need in ops.capabilities else f"it lacks the capability {need}"


def judge(rule: Rule, ops: DeviceOpOverrides, timeout: float) -> Outcome:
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
        time.sleep(0.01 * ("capture" in rule.needs))  # A capture may be refused until the calling thread is idle.
        try:
            seconds = _shown_by(rule, ops) if rule.control else DELAY
            _checked(rule.check, Probe(ops, rule.generated, seconds or DELAY))
        except Broken as broken:
            found[0] = failure(rule, str(broken))
        except Inapplicable as reason:
            found[0] = Outcome(rule.name, capability_of(rule), "skipped", str(reason))
        except BaseException as error:
            place = traceback.extract_tb(error.__traceback__)[-1]
            found[0] = failure(rule, f"it raised {error!r} at {place.filename}:{place.lineno}")
        else:
            found[0] = Outcome(rule.name, capability_of(rule), *(("passed", "") if seconds else ("unproven", UNPROVEN)))

    thread = threading.Thread(target=run, name=rule.name, daemon=True)
    thread.start()
    thread.join(time_limit(rule, timeout))
    return found[0]


def _checked(check: Callable[[Probe], None], p: Probe) -> None:
    ops, first = p.plain, p.plain.current_stream(0)
    try:
        check(p)
    finally:  # A broken backend may share these between threads.
        ops.set_stream(first)
        ops.set_device(0)
    ops.synchronize_device(0)


_shown: weakref.WeakKeyDictionary[DeviceOpOverrides, dict[object, float | None]] = weakref.WeakKeyDictionary()


def _shown_by(rule: Rule, ops: DeviceOpOverrides) -> float | None:
    """Return the seconds of slow work with which the rule's control fails, if any.

    It runs first: a cold device waits more.
    """
    assert rule.control
    known, (check, control) = _shown.setdefault(ops, {}), rule.control

    def fails(seconds: float) -> bool:
        try:
            with control(p := Probe(ops, None, seconds)):
                _checked(check, p)
        except Exception:  # It should raise, and a backend that checks for races has its own errors.
            list(leftovers(ops))
            return True
        return False

    if rule.control not in known:
        known[rule.control] = next(filter(fails, (DELAY, 2 * DELAY, 6 * DELAY)), None)
    return known[rule.control]

"""``devabs check``: the conformance suite in a child process, so that a crash or a hang is only a failure."""

import multiprocessing
import pkgutil
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from multiprocessing.connection import Connection
from typing import Any

import devabs
from devabs.overrides import DeviceOpOverrides, get_backend
from devabs.testing.judge import HANGS, capability_of, check_names, failure, judge, time_limit
from devabs.testing.outcomes import UNPROVEN, Outcome, nothing_ran, proven, strict, table
from devabs.testing.rules import RULES

_MAX_RESTARTS = 3


def check(target: str, names: list[str], known_failures: Sequence[str], timeout: float, must_prove: bool) -> bool:
    """Print each failure and the capability table, and say whether the backend conforms."""
    check_names(known_failures)
    outcomes = []
    for found in _outcomes(target, names, timeout):
        outcome = strict(found, "Listed as known" if found.rule in known_failures else None)
        outcomes.append(outcome := proven(outcome) if must_prove else outcome)
        if outcome.status in ("failed", "known failure"):
            print(f"{outcome.status.upper()} {outcome.rule}\n    {outcome.message}", flush=True)
        elif outcome.status == "unproven":
            print(f"UNPROVEN {outcome.rule}", flush=True)
        if sys.stderr.isatty():
            print(f"{len(outcomes)} of {len(names)} rules\r", end="", file=sys.stderr, flush=True)
    print("", *table(outcomes), "", sep="\n")
    counts = Counter(outcome.status for outcome in outcomes)
    failed, known = counts["failed"], counts["known failure"]
    if nothing_ran(outcomes):
        print(f"No rule ran, so nothing is known of {target}. Widen --only.")
    elif failed:
        print(f"{target} breaks {failed} of {len(names)} rules.")
    elif unproven := counts["unproven"]:
        print(f"{target} breaks no rule{f' but {known} known to fail' * bool(known)}, and {unproven} are unproven.")
        print(f"A rule is {UNPROVEN}.")
    else:
        print(f"{target} keeps the chosen rules" if len(names) < len(RULES) else f"{target} conforms", end="")
        print(f", with {known} known to fail." if known else ".")
    return not failed and not nothing_ran(outcomes)


def _outcomes(target: str, names: list[str], timeout: float) -> Iterator[Outcome]:
    pending, context = list(names), multiprocessing.get_context("spawn")
    for _ in range(_MAX_RESTARTS):
        ours, theirs = context.Pipe()
        child = context.Process(target=_work, args=(target, pending, timeout, theirs))
        child.start()
        theirs.close()
        try:
            loaded = _receive(ours, 20 * timeout)
            if loaded is not None:
                raise devabs.PluginError(loaded if loaded.endswith(".") else f"Loading {target} failed: {loaded}.")
            while pending:
                rule = RULES[pending.pop(0)]
                answer = _receive(ours, time_limit(rule, timeout) + 30)
                yield failure(rule, answer) if isinstance(answer, str) else answer
                if isinstance(answer, str) or HANGS in answer.message:
                    break
            else:
                child.join(timeout)  # It then cleans up.
        finally:
            child.kill()
            child.join()
        if not pending:
            return
    for name in pending:
        yield Outcome(name, capability_of(RULES[name]), "skipped", f"not run after {_MAX_RESTARTS} hangs or crashes")


def _receive(pipe: Connection, seconds: float) -> Any:
    """Return the child's next message, or why there is none."""
    try:
        return pipe.recv() if pipe.poll(seconds) else HANGS
    except EOFError:
        return "it ended the process"


def _work(target: str, names: list[str], timeout: float, pipe: Connection) -> None:
    try:
        ops = _backend(target)
    except devabs.DevabsError as error:
        pipe.send(str(error))
        return
    pipe.send(None)
    for name in names:
        pipe.send(judge(RULES[name], ops, timeout))


def _backend(target: str) -> DeviceOpOverrides:
    module, _, attribute = target.partition(":")
    if not attribute or attribute.isdigit():
        return get_backend(module)
    sys.path.insert(0, "")
    try:
        plugin = pkgutil.resolve_name(target)
    except (ImportError, AttributeError, ValueError) as error:
        raise devabs.UsageError(f"Cannot import {target}: {error}. Give a backend's name, or module:Class.") from error
    return get_backend(devabs.register(plugin).describe().name)  # type: ignore[attr-defined]

"""Tells which of the helpers, probes and parsers that only give speed are working.

One that fails costs time and no correctness. It is reported as a ``slow path`` fallback, and by ``devabs doctor``.
"""

import contextlib
import logging
from collections.abc import Iterator
from contextvars import ContextVar

# By name, what is slower without each.
PROBES = {
    "native helper": "each call loads its weights and checks their guards in Python",
    "native call": "a predicted graph is launched from Python",
    "dict versions": "all guards run on each call",
    "tensor layouts": "all guards run on each call",
    "tensor addresses": "each call asks torch for the address of each weight",
    "reference counts": "each forward asks torch whether its saved tensors are still in use",
    "settings helper": "each call asks torch for its settings from Python",
    "kernel prologue": "Inductor's kernels do not start early",
    "call stack": "no call is speculated",
}
PARSERS = {
    "wrapper": "Inductor's own wrapper runs, with no replay",
    "kernel arguments": "it counts as writing all of its arguments, and its graph is not speculated",
    "kernel binary": "the sizes that it takes need graphs of their own",
    "epilogue": "it is not fused with the kernel before it",
    "producer": "it is not fused with the kernel after it",
}

states: dict[str, str | None] = {}  # Each part that has been tried has its latest problem here, or None.
for_all: dict[str, None] = {}  # These problems slow every function of the process.
_for_a_graph: ContextVar[dict[str, None] | None] = ContextVar("devabs_slow_paths", default=None)


def probed(name: str, problem: object) -> None:
    """Note the outcome of a probe. ``problem`` is false if it has worked."""
    states[name] = str(problem) if problem else None
    if problem:
        slow_down(f"the probe for the {name} has failed ({problem}), so {PROBES[name]}")


def slow_down(reason: str) -> None:
    if reason not in for_all:
        for_all[reason] = None
        logging.getLogger("devabs").warning("%s. Run `devabs doctor` for a report.", reason)


def parsed(name: str, kernel: str, problem: object = None) -> None:
    """Note the outcome of reading one kernel. ``problem`` says what was not understood, if anything."""
    states[name] = f"{kernel}: {problem}" if problem else states.get(name)
    if problem and (found := _for_a_graph.get()) is not None:
        found[f"devabs cannot parse {kernel} ({problem}), so {PARSERS[name]}"] = None


@contextlib.contextmanager
def collecting(problems: dict[str, None]) -> Iterator[None]:
    """Add the kernels that cannot be parsed within the block to one graph's problems."""
    token = _for_a_graph.set(problems)
    try:
        yield
    finally:
        _for_a_graph.reset(token)

"""Each hook of the simulator and of the SYCL backend is made wrong, and the suite must notice."""

import contextlib
import dataclasses
import itertools
import threading
import types
from importlib import import_module, util

import pytest
from devabs_sim.backend import SimBackend
from helpers import registered

from devabs import hookimpl
from devabs.overrides import DeviceOpOverrides, get_backend
from devabs.overrides.validate import SPECS, arguments, marked_hooks
from devabs.testing.judge import judge
from devabs.testing.rules import RULES

BASES = {"sim": SimBackend} | (
    {"sycl": import_module("devabs_sycl").SyclBackend} if util.find_spec("devabs_sycl") else {}
)


def empty(ops, real, *args):
    pass


def first_answer(ops, real, *args):
    return vars(ops.plugin).setdefault("first", real(*args))


def once(ops, real, target, *rest):
    if target not in (seen := vars(ops.plugin).setdefault("seen", [])):
        seen.append(target)
        real(target, *rest)


def on_the_current_stream(position):
    return lambda ops, real, *args: real(*args[:position], ops.current_stream(0), *args[position + 1 :])


def of_the_other_streams(ops, real, index):
    for stream in ops.plugin.made:
        ops.synchronize_stream(stream, index)


def of_the_default_stream(ops, real, index):
    ops.synchronize_stream(ops.default_stream(index), index)


def swallowing(ops, real, *args):
    with contextlib.suppress(ZeroDivisionError):
        real(*args)


def and_run(ops, real, fn, streams, index, pool):
    ops.replay(graph := real(fn, streams, index, pool), ops.current_stream(index))
    ops.synchronize_device(index)
    return graph


def at_once(ops, real, stream, fn):
    inside = vars(ops.plugin).setdefault("inside", set())

    def outer():
        inside.add(threading.get_ident())
        try:
            fn()
        finally:
            inside.discard(threading.get_ident())

    fn() if threading.get_ident() in inside else real(stream, outer)


def answers(value):
    return lambda ops, real, *args: value


calls = itertools.count()


def bound_with(**changes):
    def bind(ops, real, *args):
        bound = real(*args)
        vars(bound).update({name: value and types.MethodType(value, bound) for name, value in changes.items()})
        return bound

    return bind


MUTANTS = {
    "describe": {"varies": lambda ops, real: dataclasses.replace(real(), contract=-next(calls))},
    "device_count": {"varies": lambda ops, real: real() + next(calls) % 2},
    "current_device": {"zero": answers(0)},
    "set_device": {"empty": empty},
    "new_stream": {"shared": first_answer},
    "default_stream": {"current": lambda ops, real, index: ops.current_stream(index)},
    "current_stream": {"default": lambda ops, real, index: ops.default_stream(index)},
    "set_stream": {"empty": empty},
    "native_handle": {"shared": first_answer, "text": answers("0")},
    "auto_streams": {"zero": answers(0)},
    "library_streams": {"zero": answers(0)},
    "launch": {"empty": empty, "elsewhere": on_the_current_stream(0), "nested at once": at_once},
    "drain": {"empty": empty},
    "observe": {"writes": lambda ops, real, name, reads, writes, waits: [each.add_(1) for each in writes]},
    "new_event": {"shared": first_answer},
    "record_event": {"empty": empty, "elsewhere": on_the_current_stream(1), "once": once},
    "wait_event": {"empty": empty, "elsewhere": on_the_current_stream(0)},
    "synchronize_event": {"empty": empty, "swallows": swallowing},
    "synchronize_device": {
        "empty": empty,
        "skips the default": of_the_other_streams,
        "only the default": of_the_default_stream,
        "swallows": swallowing,
    },
    "query_event": {"yes": answers(True), "blocks": lambda ops, real, event: ops.synchronize_event(event) or True},
    "query_stream": {"yes": answers(True), "blocks": lambda ops, real, *args: ops.synchronize_stream(*args) or True},
    "elapsed_time": {f"times {by}": lambda ops, real, *args, by=by: real(*args) * by for by in (0.01, 100)},
    "capture": {"runs": and_run},
    "replay": {"empty": empty, "once": once},
    "is_capturing": {"no": answers(False), "yes": answers(True)},
    "bind_graph": {
        "stays": bound_with(move=lambda bound, stream, tensors: None),
        "draws ahead": bound_with(
            replay=lambda bound, stream, values, _: type(bound).replay(bound, stream, values, False)
        ),
        "keeps its sizes": bound_with(_sizes=None),
        "copies nothing": bound_with(_copy_in=lambda bound, inputs, values: None),
    },
    "memory_info": {"swapped": lambda ops, real, index: (real(index)[1] + 1, real(index)[0])},
    "watch_memory": {"false alarm": lambda ops, real, index, failed: failed(1)},
}
HOOKS = {name: sorted(marked_hooks(base())[0]) for name, base in BASES.items()}


def mutant(base, hook, mutation):
    """A plugin around a sound backend, whose own calls of that hook stay right."""
    sound, plugin = DeviceOpOverrides(base(), "test"), types.ModuleType("mutant")
    hooks, plugin.made = {name: getattr(sound, name) for name in marked_hooks(sound.plugin)[0]}, []
    hooks["describe"] = lambda: dataclasses.replace(sound.describe(), name="mutant")
    hooks["new_stream"] = lambda *args: plugin.made.append(made := sound.new_stream(*args)) or made

    def forwarding(name):
        def run(ops, *args):
            return mutation(ops, hooks[name], *args) if name == hook else hooks[name](*args)

        taken = arguments(SPECS[name])
        passed = taken if "ops" in taken else ["None"]
        return hookimpl(eval(f"lambda {', '.join(taken)}: run({', '.join(passed)})", {"run": run}))

    vars(plugin).update({name: forwarding(name) for name in hooks})
    return plugin


def failures(rules):
    outcomes = (judge(rule, get_backend("mutant"), 10) for rule in rules if not rule.generated)
    return (outcome for outcome in outcomes if outcome.status == "failed")


@pytest.mark.parametrize(
    ("backend", "hook", "change"),
    [
        pytest.param(backend, hook, change, marks=getattr(pytest.mark, backend))
        for backend, hooks in HOOKS.items()
        for hook in hooks
        for change in MUTANTS[hook]
    ],
)
def test_a_mutant_is_caught_by_a_rule_of_its_hook(backend, hook, change):
    with registered(mutant(BASES[backend], hook, MUTANTS[hook][change])):
        assert next(failures(rule for rule in RULES.values() if hook in rule.hooks), None)


@pytest.mark.parametrize("backend", [pytest.param(name, marks=getattr(pytest.mark, name)) for name in BASES])
def test_the_plugin_around_them_is_sound(backend):
    with registered(mutant(BASES[backend], None, None)):
        assert not list(failures(rule for rule in RULES.values() if "compile" not in rule.needs))

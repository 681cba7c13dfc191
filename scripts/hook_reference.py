"""Prints docs/hooks.md, from the hook specifications and the rules of the conformance suite."""

import inspect
import re
from collections.abc import Iterable
from itertools import chain

from devabs.overrides import Bindings, BoundGraph, KernelUpdate
from devabs.overrides.contract import BINDS, CAPABILITIES, CONTRACT_VERSION, REQUIRED, BackendInfo
from devabs.overrides.validate import SPECS, arguments
from devabs.testing.rules import RULES

HEAD = f"""\
# Hook reference

<!-- Made by: python scripts/hook_reference.py > docs/hooks.md -->

Contract version {CONTRACT_VERSION}. An implementation is marked `@devabs.hookimpl` and takes any subset of its hook's
arguments, by name. `ops` is the backend's bound hooks. Streams and events are whatever objects the backend likes.
Under each hook are the rules that `devabs check` holds it to. [backends.md](backends.md) is the guide.
"""

INDEX = """\
Each capability is optional. A backend has one when it implements its hooks.

| capability | gives | hooks | optional with it |
|---|---|---|---|"""

# By topic and capability: what it gives, and the hooks with a default that go with it.
TOPICS = {
    "Streams, events and devices": {
        "devices": ("several devices", "device_guard"),
        "default_stream": ("`devabs.default_stream`",),
        "query": ("queries that do not block", "query_stream"),
        "timing": ("`Event.elapsed_time`, and times in `explain`", "occupy"),
        "priorities": ("streams with a priority",),
        "native_handle": ("a stream that kernels can name",),
        "native": ("streams and events that torch accepts",),
        "record_stream": ("safe memory under a caching allocator",),
    },
    "Kernels that run on the host": {
        "launch": ("queues of host functions", "drain"),
        "observe": ("tools that check for races",),
    },
    "Graphs": {
        "capture": (
            "replay",
            "new_pool",
            "pool_bytes",
            "trim_memory",
            "library_streams",
            "bind_graph",
            "last_kernel",
            "settings_key",
            "captures_collectives",
        ),
        "bound_replay": ("a replay that copies its own inputs",),
        "memory_info": ("graphs that give way when memory is short", "watch_memory"),
    },
    "Kernels": {
        "own_kernels": ("kernels in place of library calls",),
        "subgraphs": ("a compiler of your own",),
        "eager_operators": ("operators that are neither compiled nor captured",),
        "early_start": ("programmatic dependent launch",),
        "binary_kernels": ("Triton's kernels in an export and in C++", "binary_format"),
    },
    "Native code": {
        "native_abi": ("the C ABI without the GIL",),
        "cpp": ('`wrapper="cpp"`',),
    },
}

BOUND = "random kernels inside graphs, graphs that follow a cache, and one graph for many sizes"

TWINS = """\
## Codegen hooks

Each takes Python expressions as strings, and returns the expression that stands for its runtime hook in a generated
wrapper, where `ops` and `torch` are in scope. The default calls the runtime hook. The suite runs each rule of a hook
a second time through this text, as `<rule>_by_codegen_<hook>`. `codegen_imports()` returns the import lines that the
text needs.

| hook | default |
|---|---|"""

CPP = """
## C++ codegen hooks

With the capability `cpp`, each takes C++ expressions as strings, and returns the expression for its step of a
[C++ wrapper](native.md#the-c-wrapper). `backend`, a `devabs::Backend`, is in scope, and so is `guard`, the value of
`cpp_device_guard`. The defaults call the C ABI. A stream is whatever `cpp_current_stream` and `cpp_side_stream` give.

| hook | meaning | default |
|---|---|---|"""


def prose(owner: object) -> str:
    return (inspect.getdoc(owner) or "").replace("``", "`")


def described(kind: type) -> str:
    text = prose(kind).replace("\n        ", " ").replace("\n    ", "\n- ")
    return f"#### {kind.__name__}\n\n{text}\n"


def entry(name: str) -> str:
    signature = str(inspect.signature(SPECS[name])).replace("'", "").replace("self", "ops", 1)
    signature = re.sub(r"(\w+\.)+", "", signature)
    rules = [f"- `{rule.name}`: {rule.text}" for rule in RULES.values() if name in rule.hooks]
    return "\n".join([f"#### {name}\n", f"`{name}{signature}`\n", f"{prose(SPECS[name])}\n", *rules, ""])


def links(names: Iterable[str]) -> str:
    return ", ".join(f"[`{name}`](#{name})" for name in names)


def main() -> None:
    rows = {name: row for topic in TOPICS.values() for name, row in topic.items()}
    assert rows.keys() == CAPABILITIES.keys()
    grouped = {*REQUIRED, *chain(*CAPABILITIES.values()), *chain(*(optional for _, *optional in rows.values()))}
    others = [name for name in SPECS if name not in grouped and not name.startswith(("codegen_", "cpp_"))]
    print(HEAD, f"Ten are required: {links(REQUIRED)}.\n", INDEX, sep="\n")
    for name, (gives, *optional) in rows.items():
        print(f"| `{name}` | {gives} | {links(CAPABILITIES[name])} | {links(optional)} |")
    print(
        f"| {', '.join(f'`{name}`' for name in BINDS)} | {BOUND} | {links(['bind_graph'])}, and `BackendInfo.binds` | |"
    )
    print(f"\nAny backend may also tune {links(others)}.\n")
    print("## Required\n", *map(entry, REQUIRED), sep="\n")
    print(described(BackendInfo))
    for topic, capabilities in TOPICS.items():
        print(f"## {topic}\n")
        for name, (_, *optional) in capabilities.items():
            print(f"### Capability `{name}`\n", *map(entry, [*CAPABILITIES[name], *optional]), sep="\n")
    print("## Binding a graph\n\nThese classes are in `devabs.overrides`.\n")
    print(*map(described, (Bindings, KernelUpdate, BoundGraph)), sep="\n")
    for method in (BoundGraph.launch, BoundGraph.replay, BoundGraph.commit_rng, BoundGraph.move):
        print(f"`{method.__name__}({', '.join(arguments(method)[1:])})`: {prose(method)}\n")
    print("## Tuning\n", *map(entry, others), TWINS, sep="\n")
    for name, spec in SPECS.items():
        if name.startswith("codegen_") and (given := arguments(spec)[1:]):
            print(f"| `{name}({', '.join(given)})` | `{spec(None, *given)}` |")
    print(CPP)
    for name, spec in SPECS.items():
        if name.startswith("cpp_") and (given := arguments(spec)[1:]):
            default = f"`{text}`" if (text := spec(None, *given)) else "none"
            print(f"| `{name}({', '.join(given)})` | {prose(spec)} | {default} |")


if __name__ == "__main__":
    main()

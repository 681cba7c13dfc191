"""Prints docs/hooks.md, from the hook specifications and the rules of the conformance suite."""

import inspect

from devabs.overrides.contract import CAPABILITIES, CONTRACT_VERSION, REQUIRED, BackendInfo
from devabs.overrides.validate import SPECS, arguments
from devabs.testing.rules import RULES

HEAD = f"""\
# Hook reference

<!-- Made by: python scripts/hook_reference.py > docs/hooks.md -->

Contract version {CONTRACT_VERSION}. An implementation is marked `@devabs.hookimpl` and takes any subset of its hook's
arguments, by name. `ops` is the backend's bound hooks. Streams and events are whatever objects the backend likes.
Under each hook are the rules that `devabs check` holds it to. [backends.md](backends.md) is the guide.
"""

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


def entry(name: str) -> str:
    signature = str(inspect.signature(SPECS[name])).replace("'", "")
    rules = [f"- `{rule.name}`: {rule.text}" for rule in RULES.values() if name in rule.hooks]
    return "\n".join([f"### {name}\n", f"`{name}{signature}`\n", f"{prose(SPECS[name])}\n", *rules, ""])


def main() -> None:
    grouped = {*REQUIRED, *(name for names in CAPABILITIES.values() for name in names)}
    print(HEAD, "## BackendInfo\n", prose(BackendInfo).replace("\n    ", "\n- ") + "\n", sep="\n")
    print("## Required\n", *map(entry, REQUIRED), sep="\n")
    for capability, names in CAPABILITIES.items():
        print(f"## Capability `{capability}`\n", *map(entry, names), sep="\n")
    others = [name for name in SPECS if name not in grouped and not name.startswith(("codegen_", "cpp_"))]
    print("## With a default\n", *map(entry, others), TWINS, sep="\n")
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

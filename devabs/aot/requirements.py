"""What an exported file's code was built for, and whether this process is that."""

import re
import sysconfig
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from devabs.compat.versions import release

# Features of a processor that a compiler uses under -march=native.
_INSTRUCTIONS = re.compile(
    r"s?sse.*|pni|avx.*|amx.*|fma4?|f16c|bmi\d|abm|popcnt|movbe|gfni|xop|tbm|asimd.*|s[vm]e.*|fphp|bf16|i8mm|atomics"
)


def _instructions() -> list[str]:
    listing = Path("/proc/cpuinfo")
    line = re.search(r"^(flags|Features)\s*:(.*)", listing.read_text(), re.MULTILINE) if listing.exists() else None
    return sorted(filter(_INSTRUCTIONS.fullmatch, line[2].split())) if line else []


def of_this_process(has_host_code: bool) -> dict[str, Any]:
    found: dict[str, Any] = {"torch": release("torch")}
    if has_host_code:
        found |= {"Python": release("python"), "platform": sysconfig.get_platform(), "instructions": _instructions()}
    return found


def unmet(stored: Mapping[str, Any]) -> str | None:
    here = of_this_process("instructions" in stored)
    for name in ("torch", "Python", "platform"):
        if stored.get(name) != here.get(name):
            return f"was exported for {name} {stored.get(name)}, and this is {here.get(name)}"
    missing = sorted(set(stored.get("instructions", ())) - set(here.get("instructions", ())))
    return f"has kernels for a processor with {', '.join(missing)}, which this one lacks" if missing else None

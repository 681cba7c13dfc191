"""Works around a fault of NVIDIA's assembler, which Triton ships. ptxas 12.8 to 13.0 have it, and 13.3 does not.

Where two floats are converted to half precision, masked with a constant and packed, it drops the first one's mask.
LLVM writes ``abs`` that way, and so does code that takes a half's bits. We give ptxas the mask as an OR and an XOR.

Inductor's kernels import this module, because other processes may compile them.
"""

import re
from typing import Any

from devabs.compat import patches

_INSTRUCTION = re.compile(r"\b(cvt|mov|and)\.([\w.]+)\s+(%\w+),\s*(%\w+)(?:,\s*(-?\w+))?;")
_TO_HALF, _SAME_BITS = re.compile(r"(\w+\.)*b?f16\.\w+"), re.compile(r"b\d+|[su]\d+\.[su]\d+")


def mended(ptx: str) -> str:
    """Return the same program, with no AND of a constant and a value that was converted to half precision."""
    halves = set[str]()

    def mend(instruction: re.Match[str]) -> str:
        name, types, target, source, mask = instruction.groups()
        if name != "and":
            if _TO_HALF.fullmatch(types) or (source in halves and _SAME_BITS.fullmatch(types)):
                halves.add(target)
        elif source in halves:
            cleared = ~int(mask, 0) % (1 << int(types[1:]))
            return f"or.{types} {target}, {source}, {cleared}; xor.{types} {target}, {target}, {cleared};"
        return instruction[0]

    return _INSTRUCTION.sub(mend, ptx)


def _make_cubin(original: Any, backend: Any, ptx: str, *args: Any, **kwargs: Any) -> bytes:
    return original(backend, mended(ptx), *args, **kwargs)


def install() -> None:
    patches.install(assemble=_make_cubin)

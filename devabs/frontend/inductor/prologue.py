"""Adds lines to the Triton kernels that Inductor writes for us: a backend's ``kernel_prologue``, and a fix for ptxas.

Inductor's own ``triton.enable_pdl`` waits only before what the previous kernel of its own order touches, and our order
is another.
"""

import contextlib
import math
import re
import textwrap
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple

from devabs.compat import health, patches
from devabs.frontend.inductor.cache_keys import tagged
from devabs.frontend.reader.generated import PROLOGUE_MARK

_LAST_DEFINITION = re.compile(r"@triton\.jit\ndef .*\n(?![\s\S]*@triton\.jit)")
_HALF_PRECISION = re.compile(r"\*(bf|fp)16|float16")
_SIZE_HINTS = re.compile(r"size_hints=\{(.*?)\}")
_LARGE = 1 << 23  # With more elements a kernel gains next to nothing by starting early, and each block pays for it.
_MEND_PTX = "import devabs.compat.ptxas\ndevabs.compat.ptxas.install()\n"


class Prologue(NamedTuple):
    device_type: str
    text: str


_current: ContextVar[Prologue | None] = ContextVar("devabs_prologue", default=None)
_is_ours = ContextVar("devabs_kernels", default=False)


def _starting_with(lines: str, source: str) -> str:
    return _LAST_DEFINITION.sub(lambda found: found[0] + textwrap.indent(lines, "    "), source)


def _codegen_kernel(original: Any, *args: Any, **kwargs: Any) -> str:
    source, prologue = original(*args, **kwargs), _current.get()
    if not prologue or f"type='{prologue.device_type}'" not in source or "cooperative_grid': True" in source:
        return source
    hints = _SIZE_HINTS.search(source)
    if hints and math.prod(map(int, re.findall(r": (\d+)", hints[1]))) > _LARGE:
        return source
    health.probed("kernel prologue", not _LAST_DEFINITION.search(source) and "a kernel begins in an unknown way")
    return _starting_with(f"{prologue.text}\n{PROLOGUE_MARK}\n", source)


def _define_kernel(original: Any, scheduling: Any, source: str, *args: Any, **kwargs: Any) -> str:
    """The new statement keeps Triton's cache from giving back a binary that was assembled without the fix."""
    if _is_ours.get() and "type='cuda'" in source and _HALF_PRECISION.search(source):
        source = _MEND_PTX + _starting_with("devabs_mends_ptx = 1\n", source)
    return original(scheduling, source, *args, **kwargs)


@contextlib.contextmanager
def writing(prologue: Prologue | None) -> Iterator[None]:
    patches.install(define_kernel=_define_kernel, kernel_prologue=_codegen_kernel)
    with (
        patches.holding(_is_ours, True),
        patches.holding(_current, prologue),
        tagged(prologue.text if prologue else ""),
    ):
        yield

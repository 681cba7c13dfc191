"""Triton's cache goes by a hash of its own files, half a gigabyte that each process would read again."""

import functools
import sys
from collections.abc import Callable
from pathlib import Path

from devabs.compat import patches
from devabs.frontend.inductor.options import cache_folder
from devabs.pipeline import cache


def install() -> None:
    if "triton" in sys.modules:
        patches.install(triton_key=_remembered)


@functools.cache
def _remembered(hash_files: Callable[[], str]) -> str:
    """The hash stands for as long as none of the files has been touched."""
    home, folder = Path(sys.modules["triton"].__path__[0]), cache_folder()
    found = ((path, path.stat()) for pattern in ("*.py", "*.so") for path in sorted(home.rglob(pattern)))
    stamps = [(str(path), each.st_size, each.st_mtime_ns, each.st_ctime_ns) for path, each in found]
    entry = folder and folder / cache.digest("triton", stamps)
    if (known := cache.load(entry)) is None:
        cache.store(entry, known := hash_files())
    return known

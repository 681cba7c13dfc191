"""Builds and loads the native helpers that take and return Python's objects."""

import ctypes
import sys
import sysconfig
from collections.abc import Mapping, Sequence
from pathlib import Path

from devabs.building import shared_library
from devabs.compat import health


def extension(
    source: Path, title: str, arguments: Mapping[str, int], flags: Sequence[str] = ("-O2",), salt: str = ""
) -> ctypes.PyDLL | None:
    """Build C++ whose functions each take so many of Python's objects. A failure is reported under the title."""
    try:
        path = shared_library(source, [*flags, f"-I{sysconfig.get_path('include')}"], salt + sys.version)
        library = ctypes.PyDLL(str(path))
    except OSError as error:
        health.probed(title, error)
        return None
    health.probed(title, None)
    for name, count in arguments.items():
        function = getattr(library, f"devabs_{name}")
        function.argtypes, function.restype = [ctypes.py_object] * count, ctypes.py_object
    return library

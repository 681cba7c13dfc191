"""Builds and calls the C++ in tests/native."""

import ctypes
import sys
from pathlib import Path

from devabs.building import shared_library

SOURCES = Path(__file__).parent / "native"


class Refused(Exception):
    pass


class Client:
    """client.cpp. With ``holding_gil``, the GIL is not released around a call."""

    def __init__(self, holding_gil=False):
        self._library = (ctypes.PyDLL if holding_gil else ctypes.CDLL)(shared_library(SOURCES / "client.cpp"))

    def __call__(self, name, *args, results=0):
        def convert(value):
            if isinstance(value, int):
                return ctypes.c_int64(value)
            return value.encode() if isinstance(value, str) else value and ctypes.CFUNCTYPE(None)(value)

        function, seen = getattr(self._library, name), (ctypes.c_int64 * results)()
        function.restype = ctypes.c_char_p
        if caught := function(*map(convert, args), seen):
            raise Refused(caught.decode())
        return list(seen)


def example():
    """The example extension's module."""
    sys.path.append(str(Path(__file__).parents[2] / "examples/extension"))
    import scale

    return scale

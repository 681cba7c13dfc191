"""Takes this machine's paths out of compiled kernels, which hold them for debuggers and for error messages."""

import os
import re

_NOT_FILES = {b"dev", b"proc", b"sys"}  # Code may open these, and they are the same everywhere.
_SOURCE = re.compile(rb"[^/]*\.(h|hpp|cpp|py)$")


def without_paths(image: bytes) -> bytes:
    """Each path is overwritten where it stands, so that nothing in the binary moves."""
    tops = sorted(re.escape(name) for name in os.listdir(b"/") if name not in _NOT_FILES and len(name) > 2)
    return re.sub(rb"/(?:%b)(?:/[^\0\n\"]*|(?=[\0\"]))" % b"|".join(tops), _blank, image)


def _blank(path: re.Match[bytes]) -> bytes:
    """A source file keeps its name. A folder becomes the root, since the loader may search it for libraries."""
    name = _SOURCE.search(path[0])
    return name[0].rjust(len(path[0]), b"_") if name else b"/" * len(path[0])

"""The stored frames on disk: a folder for each frame, and a file for each entry.

Loading one runs code, so only a folder that is the user's own, and closed to all others, is read.
"""

import functools
import glob
import hashlib
import os
import pickle
import stat
import sys
import time
import types
from pathlib import Path
from typing import NamedTuple

from devabs.building import PACKAGE
from devabs.frontend.descriptions import digest, name_of
from devabs.frontend.inductor.options import cache_folder
from devabs.jit.traces.entry import Header
from devabs.jit.traces.frame import Frame
from devabs.pipeline import cache

_NAME = "traces"
_MOST = 32  # A frame keeps so many entries.


class Entry(NamedTuple):
    header: Header
    command: str  # This stands for the program that stored it.
    data: bytes
    graphs: list[bytes]


def root() -> Path | None:
    """Return None if torch's caches are off. Raises ``OSError`` if the folder cannot be used."""
    if not (outer := cache_folder()):
        return None
    (folder := outer / _NAME).mkdir(0o700, parents=True, exist_ok=True)
    if (found := folder.lstat()).st_uid != os.getuid() or stat.S_IMODE(found.st_mode) & 0o077:
        raise PermissionError(f"{folder} is not private to this user")
    return folder


def of(frame: Frame, folder: Path) -> Path:
    """Many frames have a decorator's code, and the classes of their arguments tell them apart."""
    kinds = (value if type(value) is types.FunctionType else type(value) for value in frame.locals.values())
    code = frame.code
    return folder / digest((code.co_filename, code.co_qualname, sorted(map(name_of, kinds)), makers()))


def entries(folder: Path) -> list[Path]:
    """Return the latest first."""
    return [path for path, _ in cache.by_last_use(folder)]


def load(path: Path) -> Entry | None:
    return pickle.loads(data) if (data := cache.load_bytes(path)) else None


def store(folder: Path, entry: Entry) -> Path:
    """Raises ``OSError``. An entry replaces one that depends on the same things."""
    header = entry.header  # The length tells apart two that differ only in a guard's own condition.
    name = digest(([step.digest for step in header.steps], header.varied, header.conditions, len(entry.data)))
    if root():  # The cache may have been cleared meanwhile.
        cache.store_bytes(folder / name, pickle.dumps(entry))
    for old in entries(folder)[_MOST:]:
        old.unlink(missing_ok=True)
    return folder / name


def prune() -> None:
    """This is for the end of a trace, whose time hides that of the walk. It runs once a minute at most."""
    _prune(cache_folder(), time.monotonic() // 60)


@functools.lru_cache(1)
def _prune(folder: Path | None, minute: float) -> None:
    if folder:
        cache.prune(folder)


@functools.cache
def command() -> str:
    script = Path(getattr(sys.modules["__main__"], "__file__", None) or "")
    return digest((sys.orig_argv, script.is_file() and script.read_bytes()))


@functools.cache
def makers() -> str:
    sources = sorted(glob.glob("**/*.py", root_dir=PACKAGE, recursive=True))
    return cache.digest(
        sys.version, hashlib.sha256(b"".join((PACKAGE / name).read_bytes() for name in sources)).digest()
    )

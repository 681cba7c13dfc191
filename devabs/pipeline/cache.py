"""Traces, plans, measurements and verdicts on disk, beside Inductor's kernels.

An entry is a checksum and its data, written whole or not at all. A plan's name covers all that it was made from,
the planner's code included, so a stale one is never found.
"""

import contextlib
import functools
import hashlib
import json
import logging
import os
import tempfile
import time
from pathlib import Path
from typing import Any

from devabs.building import PACKAGE

LIMIT = 512 << 20  # These are bytes.

log = logging.getLogger("devabs")


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


@functools.cache
def _version() -> str:
    makers = [path for folder in ("ir", "passes", "pipeline") for path in (PACKAGE / folder).rglob("*.py")]
    return digest(*(path.read_bytes() for path in sorted(makers)))


def path_for(folder: Path, *key: object) -> Path:
    return folder / digest(key, _version())


def load(path: Path | None) -> Any:
    """Return what was stored, or None."""
    return (text := load_bytes(path)) and json.loads(text)


def store(path: Path | None, value: Any) -> None:
    store_bytes(path, json.dumps(value, separators=(",", ":")).encode())


def load_bytes(path: Path | None) -> bytes | None:
    if path is None or not path.exists():
        return None
    try:
        checksum, _, data = path.read_bytes().partition(b"\n")
        if (found := path.stat()).st_uid == os.getuid() and os.access(path, os.W_OK):
            os.utime(path, ns=(time.time_ns(), found.st_mtime_ns))  # Few file systems note a read themselves.
    except OSError as error:
        log.info("cannot read an entry of the cache, so it is made again: %s", error)
        return None
    if checksum != _checksum(path, data):
        log.info("the cache's entry %s is damaged, so it is made again", path)
        return None
    return data


def store_bytes(path: Path | None, data: bytes) -> None:
    if path is None:
        return
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent, prefix=".") as scratch:
            (written := Path(scratch, path.name)).write_bytes(_checksum(path, data) + b"\n" + data)
            os.replace(written, path)
    except OSError as error:
        log.info("cannot store an entry of the cache, so the next process will make it again: %s", error)


def _checksum(path: Path, data: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + data).hexdigest()[:32].encode()


def by_last_use(folder: Path) -> list[tuple[Path, int]]:
    """Return the entries under a folder with their sizes, the latest first. Other processes may be deleting some."""
    found = []
    for directory, inner, names in os.walk(folder):
        inner[:] = [name for name in inner if not name.startswith(".")]  # An entry is being written there.
        for path in (Path(directory, name) for name in names):
            with contextlib.suppress(FileNotFoundError):
                found.append((path.stat(), path))
    return [(path, of.st_size) for of, path in sorted(found, key=lambda each: -each[0].st_atime_ns)]


def prune(folder: Path) -> None:
    """Delete the entries that have gone unused longest, beyond the limit."""
    held = 0
    for path, size in by_last_use(folder):
        if (held := held + size) > LIMIT:
            try:
                path.unlink(missing_ok=True)
                if path.parent != folder and not any(path.parent.iterdir()):
                    path.parent.rmdir()
            except OSError as error:
                log.info("cannot delete an old entry of the cache: %s", error)

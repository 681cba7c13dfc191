"""Builds our small native helpers on first use, with the compiler that Inductor needs anyway."""

import hashlib
import os
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path


def shared_library(source: Path, flags: Sequence[str], salt: str) -> Path:
    """Return the build of a C++ file, from ``~/.cache/devabs``. Raises ``OSError`` if it cannot be made."""
    digest = hashlib.sha256(source.read_bytes() + salt.encode()).hexdigest()[:16]
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "devabs")
    target = folder / f"{source.stem}-{digest}.so"
    if not target.exists():
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            built = Path(scratch, target.name)
            command = [
                os.environ.get("CXX", "g++"),
                "-std=c++17",
                "-shared",
                "-fPIC",
                *flags,
                "-o",
                str(built),
                str(source),
            ]
            if (done := subprocess.run(command, capture_output=True, text=True)).returncode:
                raise OSError(f"{source.name} does not compile: {done.stderr.strip()[:300]}")
            built.replace(target)
    return target

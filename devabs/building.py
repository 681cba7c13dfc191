"""Builds native code on first use, with the compiler that Inductor needs anyway."""

import functools
import hashlib
import os
import subprocess
import tempfile
import threading
from collections.abc import Callable, Sequence
from pathlib import Path

PACKAGE = Path(__file__).parent


def get_include() -> str:
    """Return the folder to put on a compiler's include path, for ``<devabs/abi.h>`` and ``<devabs/devabs.hpp>``."""
    return str(PACKAGE / "include")


@functools.cache
def _headers() -> bytes:
    return b"".join(path.read_bytes() for path in sorted([*PACKAGE.rglob("*.h"), *PACKAGE.rglob("*.hpp")]))


def shared_library(source: Path, flags: Sequence[str] = (), salt: str = "") -> Path:
    """Return the build of a C++ file, from ``~/.cache/devabs``. Raises ``OSError`` if it cannot be made."""
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "devabs")
    return built(source.stem, source.read_text("utf-8"), flags, salt, folder)


def built(name: str, text: str, flags: Sequence[str], salt: str, folder: Path) -> Path:
    """The same for C++ text, from a folder that processes may share."""
    digest = hashlib.sha256(_headers() + repr((text, flags, salt)).encode()).hexdigest()[:16]
    target = folder / f"{name}-{digest}.so"
    if not target.exists():
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            (source := Path(scratch, f"{name}.cpp")).write_text(text, "utf-8")
            compiler = [os.environ.get("CXX", "g++"), "-std=c++17", "-shared", "-fPIC", f"-I{get_include()}"]
            command = [*compiler, f"-I{PACKAGE.parent}", source.name, *flags, "-o", target.name]
            if (done := subprocess.run(command, capture_output=True, text=True, cwd=scratch)).returncode:
                raise OSError(f"{source.name} does not compile: {done.stderr.strip()[:600]}")
            Path(scratch, target.name).replace(target)
    return target


@functools.cache
def in_background(build: Callable[[], object]) -> threading.Thread:
    """Start a function that caches what it builds, once. Join the thread before calling it."""
    (builder := threading.Thread(target=build, name="devabs build")).start()
    return builder


def torch_flags(*libraries: str) -> list[str]:
    """What code that uses torch's own headers and these of its libraries is built with."""
    import torch

    home = Path(torch.__file__).parent
    return ["-std=c++20", "-O2", f"-I{home / 'include'}", f"-L{home / 'lib'}", *(f"-l{name}" for name in libraries)]

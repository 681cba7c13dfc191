"""Builds native code on first use, with the compiler that Inductor needs anyway."""

import functools
import hashlib
import logging
import os
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Sequence
from pathlib import Path

import platformdirs

PACKAGE = Path(__file__).parent


def get_include() -> str:
    """Return the folder to put on a compiler's include path, for ``<devabs/abi.h>`` and ``<devabs/devabs.hpp>``."""
    return str(PACKAGE / "include")


def cpp_compiler() -> str:
    return os.environ.get("CXX", "g++")


@functools.cache
def _headers() -> bytes:
    return b"".join(path.read_bytes() for path in sorted([*PACKAGE.rglob("*.h"), *PACKAGE.rglob("*.hpp")]))


def shared_library(source: Path, flags: Sequence[str] = (), salt: str = "") -> Path:
    """Return the build of a C++ file, from the user's cache folder. Raises ``OSError`` if it cannot be made.

    It is built again when its text, the compiler's ``flags`` or ``salt``, such as a library's version, changes.
    """
    try:
        folder = platformdirs.user_cache_path("devabs", appauthor=False)
    except RuntimeError as error:  # There is no home folder.
        logging.getLogger("devabs").info("%s, so each process builds its helpers", error)
        folder = Path(_private_folder().name)
    return built(source.stem, source.read_text("utf-8"), flags, salt, folder)


def built(name: str, text: str, flags: Sequence[str], salt: str, folder: Path) -> Path:
    """This is the same for C++ text, from a folder that processes may share.

    A library's name ends in its checksum, since loading one that is cut short kills the process.
    """
    stem = f"{name}-{_checksum(_headers() + repr((text, flags, salt)).encode())}"
    if found := _whole(folder, stem):
        return found
    if not _is_writable(folder):
        folder = Path(_private_folder().name)
        if found := _whole(folder, stem):
            return found
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        (source := Path(scratch, f"{name}.cpp")).write_text(text, "utf-8")
        compiler = [cpp_compiler(), "-std=c++17", "-shared", "-fPIC", f"-I{get_include()}"]
        if sys.platform == "darwin":  # Python's symbols come from the process that loads the library.
            compiler += ["-undefined", "dynamic_lookup"]
        command = [*compiler, f"-I{PACKAGE.parent}", source.name, *flags, "-o", "library.so"]
        if (done := subprocess.run(command, capture_output=True, text=True, cwd=scratch)).returncode:
            raise OSError(f"{source.name} does not compile: {done.stderr.strip()[:600]}")
        library = Path(scratch, "library.so")
        return library.replace(folder / f"{stem}-{_checksum(library.read_bytes())}.so")


def _checksum(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]


def _whole(folder: Path, stem: str) -> Path | None:
    readable = folder.glob(f"{stem}-*.so") if os.access(folder, os.R_OK) else ()
    return next((path for path in readable if path.stem == f"{stem}-{_checksum(path.read_bytes())}"), None)


def _is_writable(folder: Path) -> bool:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        logging.getLogger("devabs").info("cannot write to %s, so each process builds its helpers: %s", folder, error)
        return False
    return True


@functools.cache
def _private_folder() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="devabs-")


@functools.cache
def in_background(build: Callable[[], object]) -> threading.Thread:
    """Start a function that caches what it builds, once. Join the thread before calling it."""
    # The lambda puts the thread's target in this module, by which a capture knows that it runs no user's code.
    (builder := threading.Thread(target=lambda: build(), name="devabs build")).start()
    return builder


def torch_flags(*libraries: str) -> list[str]:
    """Return what code that uses torch's own headers and these of its libraries is built with."""
    import torch

    home = Path(torch.__file__).parent
    return ["-std=c++20", "-O2", f"-I{home / 'include'}", f"-L{home / 'lib'}", *(f"-l{name}" for name in libraries)]

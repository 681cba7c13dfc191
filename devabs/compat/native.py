"""Loops over a graph's weights that run on each call, and are too slow in Python."""

import ctypes
import functools
import struct
from pathlib import Path
from typing import Any

import torch

from devabs.building import in_background
from devabs.compat import health, settings
from devabs.compat.extensions import extension

_ARGUMENTS = {"probe": 2, "new_memory": 0}  # This has how many objects each function takes.
_ARGUMENTS |= dict.fromkeys(("following", "snapshot", "remembering", "place_of_attributes"), 1)
_ARGUMENTS |= dict.fromkeys(("addressing", "comparing", "same_methods"), 1)


def start_building() -> None:
    """Let the compiler work while Dynamo traces."""
    in_background(_library)
    in_background(settings.load_helper)


def native() -> ctypes.PyDLL | None:
    """Return the library, which this builds if need be."""
    in_background(_library).join()
    return _library()


@functools.cache
def _library() -> ctypes.PyDLL | None:
    if library := extension(Path(__file__).with_suffix(".cpp"), "native helper", _ARGUMENTS):
        health.probed("dict versions", not _notices_changes(library) and "this Python does not report changes to dicts")
    return library


def _notices_changes(library: ctypes.PyDLL) -> bool:
    """Python keeps an object's attributes outside its dict where it can, and is quicker at a store that recurs."""

    class Probe:
        def store(self) -> None:
            self.value = object()

    (probe := Probe()).store()
    stores: list[Any] = [probe.store] * 64
    others = [lambda: setattr(probe, "other", 1), lambda: delattr(probe, "other"), lambda: vars(probe).update(value=1)]
    return library.devabs_probe(probe, stores + others)


def loaded() -> ctypes.PyDLL | None:
    """Return the library, if a compile has asked for it. A loaded export needs no compiler."""
    return _library() if _library.cache_info().currsize else None


def place_of(words: tuple[int, ...], start: int, length: int) -> int:
    """Return how many bytes after an address these words lie in a row, or -1."""
    return ctypes.string_at(start, length).find(struct.pack(f"{len(words)}Q", *words))


def place_of_impl(tensor: torch.Tensor) -> int:
    """Return where a tensor's Python object points to its ``TensorImpl``, or -1."""
    return place_of((tensor._cdata,), id(tensor), 40)

"""Kernels as binaries, which can be launched with neither Triton nor Inductor."""

import ctypes
import hashlib
import importlib.util
import os
import tempfile
from collections.abc import Callable
from ctypes import c_uint, c_void_p
from pathlib import Path
from typing import Any, NamedTuple

import torch

from devabs.errors import DeviceError
from devabs.overrides import DeviceOpOverrides

# This gives a parameter's type by its letter in the struct module.
C_TYPES = {"P": "void*", "f": "float", "d": "double"} | {
    letter: f"{'u' * letter.isupper()}int{8 << size}_t"
    for size, pair in enumerate(["bB", "hH", "iI", "qQ"])
    for letter in pair
}
_CTYPES = {
    letter: getattr(ctypes, f"c_{kind.removesuffix('_t').replace('*', '_p')}") for letter, kind in C_TYPES.items()
}
_Launcher = ctypes.CFUNCTYPE(ctypes.c_int, c_void_p, *[c_uint] * 7, c_void_p, c_void_p, c_void_p)


class Binary(NamedTuple):
    name: str
    image: bytes
    threads: int
    shared: int  # This counts bytes.
    parameters: str


_libraries: dict[str, Callable[..., None]] = {}


def load_library(image: bytes) -> Callable[..., None]:
    """Return the kernel in one of Inductor's C++ libraries, which is a Python extension."""
    if (key := hashlib.sha256(image).hexdigest()[:32]) not in _libraries:
        reader = torch._C._dynamo.guards._torchinductor_pyobject_tensor_data_ptr  # type: ignore[attr-defined]
        os.environ["_TORCHINDUCTOR_PYOBJECT_TENSOR_DATA_PTR"] = str(reader)  # Inductor passes it so.
        with tempfile.TemporaryDirectory(prefix="devabs-") as scratch:
            (path := Path(scratch, f"{key}.so")).write_bytes(image)
            spec: Any = importlib.util.spec_from_file_location(f"{key}.kernel", path)
            spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
        _libraries[key] = module.kernel
    return _libraries[key]


class LoadedKernel:
    """Called as ``kernel(x, y, z, *parameters, stream=handle)``, with its device current."""

    def __init__(self, binary: Binary, ops: DeviceOpOverrides, index: int) -> None:
        sizes = [ctypes.sizeof(_CTYPES[letter]) for letter in binary.parameters]
        self.binary = binary
        self.launcher, self.function = ops.load_kernel(binary.image, binary.name, sizes, binary.shared, index)
        self._launch = _Launcher(self.launcher)

    def __call__(self, x: int, y: int, z: int, *parameters: Any, stream: int) -> None:
        if min(x, y, z) <= 0:
            return
        values = [
            _CTYPES[letter](value.data_ptr() if letter == "P" and value is not None else value)
            for letter, value in zip(self.binary.parameters, parameters, strict=True)
        ]
        pointers = (c_void_p * len(values))(*map(ctypes.addressof, values))
        threads, shared = self.binary.threads, self.binary.shared
        if status := self._launch(self.function, x, y, z, threads, 1, 1, shared, stream, pointers, None):
            raise DeviceError(f"The driver refused to launch {self.binary.name}, with status {status}.")

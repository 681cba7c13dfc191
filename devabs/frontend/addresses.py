"""Where many tensors are, at a few nanoseconds for each. Probes find torch's fields, and failing that we ask it."""

import array
import ctypes
import functools
import struct
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy
import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import _disable_current_modes

from devabs.frontend import native

_WORD = 8  # bytes


class _Fields(NamedTuple):
    """Places in a tensor's object, its ``TensorImpl`` and its ``StorageImpl``, in bytes, and one deleter's address."""

    impl: int
    storage: int
    offset: int
    data: int
    copy_on_write: int
    size: int


def reader(positions: Sequence[int]) -> Callable[[Sequence[Any]], bytes]:
    """Return what gives the ``data_ptr`` of each argument at these positions, as 64-bit words."""
    if not (library := native.loaded()) or not (fields := _fields()):
        return lambda args: array.array("Q", map(torch.Tensor.data_ptr, map(args.__getitem__, positions))).tobytes()
    plan = struct.pack("6Q", *fields), array.array("i", positions).tobytes(), (torch.nn.Parameter, torch.Tensor)
    read = library.devabs_addresses
    return lambda args: read(args, plan)


def still_there(tensors: Sequence[torch.Tensor]) -> Callable[[], bool]:
    """Return a test that the tensors' storages have not been freed, moved or resized. It keeps no memory alive."""
    storages, fields = [tensor.untyped_storage() for tensor in tensors], _fields()
    read = _Words(storages, (fields.data, fields.size)) if storages and fields else _asking(storages)
    then = read()
    if isinstance(read, _Words) and (library := native.loaded()):
        pairs = numpy.stack([read.places, numpy.frombuffer(read(), numpy.int64)], axis=1)
        return library.devabs_comparing((pairs.tobytes(), read))
    return lambda: read() == then


class _Words:
    """Reads fields of each ``StorageImpl``. A weak reference keeps that in place after its memory has gone."""

    def __init__(self, storages: Sequence[torch.UntypedStorage], fields: Sequence[int]) -> None:
        self._held = list(map(StorageWeakRef, storages))
        self.places = places = numpy.array([storage._cdata + field for storage in storages for field in fields])
        self._words = (places - places.min()) // _WORD
        between = (ctypes.c_uint64 * (int(self._words.max()) + 1)).from_address(int(places.min()))
        self._take = numpy.frombuffer(memoryview(between), numpy.uint64).take

    def __call__(self) -> bytes:
        return self._take(self._words).tobytes()


def _asking(storages: Sequence[torch.UntypedStorage]) -> Callable[[], object]:
    references = list(map(weakref.ref, storages))
    return lambda: [None if (s := each()) is None else (s.data_ptr(), s.nbytes()) for each in references]


@functools.cache
def _fields() -> _Fields | None:
    with _disable_current_modes(), torch._C.DisableTorchFunction():
        probe = torch.empty(1237, device="cpu")[19:]
        storage, shared = probe.untyped_storage(), torch._lazy_clone(torch.empty(1, device="cpu")).untyped_storage()
        impl, offset = native.place_of_impl(probe), native.place_of((19, probe.numel()), probe._cdata, 176)
        holder = native.place_of((storage._cdata,), probe._cdata, 64)
        data, size = (native.place_of((word,), storage._cdata, 64) for word in (storage.data_ptr(), storage.nbytes()))
    if min(impl, holder, offset, data, size) < 0:
        return None
    deleter, copy_on_write = (ctypes.c_uint64.from_address(s._cdata + data + _WORD).value for s in (storage, shared))
    are_both_code = abs(deleter - copy_on_write) < 1 << 24
    address = _Words([storage], [data])
    del probe, storage
    is_as_we_know_it = are_both_code and deleter != copy_on_write and not any(address())
    return _Fields(impl, holder, offset, data, copy_on_write, size) if is_as_we_know_it else None

"""Where many tensors are, at a few nanoseconds for each. Probes find torch's fields, and failing that we ask it."""

import array
import ctypes
import functools
import struct
import sys
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy
import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import _disable_current_modes

from devabs.compat import health, native

_WORD = 8  # A word has so many bytes.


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
    return library.devabs_addressing(plan)


def still_there(tensors: Sequence[torch.Tensor]) -> Callable[[], bool]:
    """Return a test that the tensors' storages have not been freed, moved or resized. It keeps no memory alive."""
    storages, fields = [tensor.untyped_storage() for tensor in tensors], _fields()
    if storages and fields:
        places = [storage._cdata + field for storage in storages for field in (fields.data, fields.size)]
        return _unchanged(places, _in_place(storages))
    read = _asking(storages)
    then = read()
    return lambda: read() == then


def _unchanged(places: list[int], holder: object) -> Callable[[], bool]:
    """Return a test that the words at these addresses are as they are now. ``holder`` keeps the addresses valid."""
    read = _taker(addresses := numpy.array(places))
    then = read().tobytes()
    if library := native.loaded():
        pairs = numpy.stack([addresses, numpy.frombuffer(then, numpy.int64)], axis=1)
        return library.devabs_comparing((pairs.tobytes(), holder))
    return lambda _=holder: read().tobytes() == then  # type: ignore[misc]


def _in_place(storages: Sequence[torch.UntypedStorage]) -> object:
    """A weak reference keeps a ``StorageImpl`` where it is after its memory has gone."""
    return list(map(StorageWeakRef, storages))


def reference_counter(tensors: list[torch.Tensor]) -> Callable[[], int]:
    """Return what counts the references to these tensors, from Python and from C++, and to their memory."""
    # These are held, since each one's object is a reference.
    storages = list({tensor.untyped_storage() for tensor in tensors})
    holders: list[Any] = [*tensors, *storages]

    count = (_reading_counts if can_read_counts() else _asking_counts)(holders)
    return lambda: count() + sum(map(sys.getrefcount, holders[: len(tensors)]))


def _asking_counts(holders: list[Any]) -> Callable[[], int]:
    def ask(holder: Any) -> int:
        is_storage = isinstance(holder, torch.UntypedStorage)
        return torch._C._storage_Use_Count(holder._cdata) if is_storage else holder._use_count()

    return lambda: sum(map(ask, holders))


def _reading_counts(holders: list[Any]) -> Callable[[], int]:
    """An intrusive pointer's target has its count in the low half of its second word."""
    words = _taker(numpy.array([holder._cdata + _WORD for holder in holders]))
    return lambda _=holders: int(words().astype(numpy.uint32).sum())  # type: ignore[misc]


@functools.cache
def can_read_counts() -> bool:
    with _disable_current_modes(), torch._C.DisableTorchFunction(), torch.inference_mode(False):
        base = torch.empty(5, device="cpu")
        holders, _views = [base, base.untyped_storage()], list(base)
    agree = _reading_counts(holders)() == _asking_counts(holders)()
    health.probed("reference counts", not agree and "torch counts references in an unknown way")
    return agree


def _taker(places: Any) -> Callable[[], Any]:
    """Return what gives the words at an array of addresses."""
    words = (places - places.min()) // _WORD
    between = (ctypes.c_uint64 * (int(words.max()) + 1)).from_address(int(places.min()))
    return functools.partial(numpy.frombuffer(memoryview(between), numpy.uint64).take, words)


def _asking(storages: Sequence[torch.UntypedStorage]) -> Callable[[], object]:
    references = list(map(weakref.ref, storages))
    return lambda: [None if (s := each()) is None else (s.data_ptr(), s.nbytes()) for each in references]


def can_read_addresses() -> bool:
    return _fields() is not None


@functools.cache
def _fields() -> _Fields | None:
    found = _probe()
    health.probed("tensor addresses", not found and "torch lays a storage out in an unknown way")
    return found


def _probe() -> _Fields | None:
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
    _held, address = _in_place([storage]), ctypes.c_uint64.from_address(storage._cdata + data)
    del probe, storage
    is_as_we_know_it = are_both_code and deleter != copy_on_write and not address.value
    return _Fields(impl, holder, offset, data, copy_on_write, size) if is_as_we_know_it else None

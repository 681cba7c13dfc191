"""Tells, at a few nanoseconds for each, whether some of Python's objects are as they were.

A snapshot is a list of *claims*, most of them that a word of memory has a value. It keeps no object alive but
constants. So each object must be claimed after the one that holds it, whose claim shows that it is still there.
"""

import array
import ctypes
import functools
import struct
import weakref
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
from torch.utils._python_dispatch import _disable_current_modes

from devabs.compat import health
from devabs.compat.native import native, place_of, place_of_impl

# A TensorImpl holds in a row: its rank, five sizes, five strides, its offset, its count of elements, one word for its
# dtype, device and flags, and its dispatch keys. A greater rank keeps its sizes elsewhere.
MAX_RANK, _WORDS = 5, 15
ABSENT: Any = object()  # This is the value of a key that a dict lacks.

_ITEMS, _ANSWER, _RANGE = range(3)  # These are as in native.cpp.
_WORD, _HEAD, _ANY = 8, object.__basicsize__, 1
_SCALARS = {type(None), bool, int, float, str, bytes, torch.dtype, torch.device, torch.layout, torch.memory_format}

Snapshot = Callable[[Any], Any]  # It takes the first object, and is false unless all its claims hold.


def available() -> bool:
    return _fields() is not None


def is_constant(value: Any) -> bool:
    kind = type(value)
    return kind in _SCALARS or (kind in (tuple, frozenset, torch.Size) and all(map(is_constant, value)))


class _Items:
    def __init__(self, table: dict[Any, Any]) -> None:
        self.table, self.values, self.is_strict = table, dict[Any, Any](), False
        self.keys: list[Any] | None = None

    def packed(self) -> tuple[object, ...]:
        if self.keys is None:
            words = [0 if value is ABSENT else id(value) for value in self.values.values()]
        else:
            values = (id(self.values[key]) if key in self.values else _ANY for key in self.keys)
            words = [word for pair in zip(map(id, self.keys), values) for word in pair]
        keys = tuple(self.values) if self.keys is None else None
        return id(self.table), keys, array.array("Q", words).tobytes(), self.is_strict


class Claims:
    """Each method reads something, and claims that it stays so. Its argument is a root, or from an earlier one.

    Whoever uses the snapshot must know that the roots after the first are alive.
    """

    def __init__(self, *roots: Any) -> None:
        self._first, self._library = roots[0], cast(Any, native())
        self._words, self._dicts = array.array("Q"), dict[int, _Items]()
        self._held: list[Any] = []  # The snapshot holds these too.
        self._met: dict[int, Any] = {}
        self._made: dict[tuple[int, int], Any] = {}  # Nothing is read twice, since another thread may change it.
        for root in roots:
            self.meet(root)

    def snapshot(self, picks: Sequence[Any] | None = None) -> Snapshot | None:
        """Return None if a claim has failed meanwhile. With ``picks``, it returns those in place of True."""
        dicts = tuple(each.packed() for each in self._dicts.values())
        picked = None if picks is None else array.array("Q", map(id, picks)).tobytes()
        found = self._library.devabs_snapshot((id(self._first), self._words.tobytes(), dicts, picked, self._held))
        return found if found and found(self._first) is not False else None

    def meet(self, value: Any) -> Any:
        """Another object may take a dead one's address. So a constant is held, and any other has its type claimed."""
        if value is not ABSENT and id(value) not in self._met:
            self._met[id(value)] = value
            if is_constant(value):
                self._held.append(value)
            else:
                self._range(id(value) + _HEAD - _WORD, [id(type(value))])
        return value

    def alive(self, value: Any) -> None:
        """Claim that no other object has taken its address. It needs no earlier claim."""
        if (id(value), 0) not in self._made:
            self._made[id(value), 0] = value
            self._held.append(reference := weakref.ref(value))
            self._range(id(reference) + _HEAD, [id(value)])

    def answer(self, asks: Any, of: Any) -> Any:
        """Return what a native descriptor gets from an object, or what a native function returns for it."""
        if (key := (id(of), id(asks))) not in self._made:
            is_descriptor = hasattr(asks, "__get__")
            found = self._made[key] = asks.__get__(of) if is_descriptor else asks(of)
            self._held += [] if is_descriptor else [asks]  # A descriptor would keep its class alive.
            self._words.extend((_ANSWER, id(asks), id(of), id(found)))
        return self.meet(self._made[key])

    def attributes(self, owner: Any) -> dict[str, Any] | None:
        if not (place := self._library.devabs_place_of_attributes(owner)):
            return None
        found = ctypes.cast(place, ctypes.POINTER(ctypes.py_object))[0] if _read(place, 1)[0] else None
        self._range(place, [0 if found is None else id(found)])
        return self.meet(found)

    def item(self, table: dict[Any, Any], key: Any) -> Any:
        """The key is a constant, unless the dict's ``keys`` are claimed too."""
        values = self._items(table).values
        if key not in values:
            values[key] = dict.get(table, key, ABSENT)
        return self.meet(values[key])

    def keys(self, table: dict[Any, Any]) -> list[Any]:
        items = self._items(table)
        if items.keys is None:
            items.keys = list(dict.keys(table))
            self._held += filter(is_constant, items.keys)
            if isinstance(table, OrderedDict) and len(items.keys) > 1:  # It counts the changes of its own order.
                items.is_strict, start = True, id(table) + dict.__basicsize__
                self._range(start, _read(start, (OrderedDict.__basicsize__ - dict.__basicsize__) // _WORD))
        return items.keys

    def unchanged(self, table: dict[Any, Any]) -> None:
        self._items(table).is_strict = True
        for key in self.keys(table):
            self.item(table, key)

    def elements(self, sequence: list[Any] | tuple[Any, ...]) -> list[Any]:
        """None of them has been met yet."""
        if (key := (id(sequence), 0)) not in self._made:
            is_list, start = isinstance(sequence, list), id(sequence) + _HEAD
            found = self._made[key] = list(cast(Any, list if is_list else tuple).__iter__(sequence))
            first = _read(start, 2)[1] if is_list else id(sequence) + tuple.__basicsize__
            self._range(start, [len(found), first][: 1 + is_list])
            self._range(first, list(map(id, found)))
        return self._made[key]

    def layout(self, tensor: torch.Tensor) -> int:
        """Claim all of a tensor but its data and whether it requires a gradient. Return its dispatch keys."""
        (pointer, start), impl = cast(Any, _fields()), tensor._cdata
        self._range(id(tensor) + pointer, [impl])
        self._range(impl + start, words := _read(impl + start, _WORDS))
        return words[-1]

    def _items(self, table: dict[Any, Any]) -> _Items:
        if id(table) not in self._dicts:
            self._dicts[id(table)] = _Items(table)
            self._words.append(_ITEMS)
        return self._dicts[id(table)]

    def _range(self, address: int, words: Sequence[int]) -> None:
        self._words.extend((_RANGE + len(words), address, *words))


def _read(address: int, count: int) -> Sequence[int]:
    return memoryview(ctypes.string_at(address, count * _WORD)).cast("Q")


class OfState:
    """Of dicts, and of the layouts of tensors. Each must be in a dict before it.

    Both methods take the first dict. Where no snapshot can be taken, they always answer that it has changed.
    """

    def __init__(self, holders: list[Any], tensors: list[torch.Tensor]) -> None:
        self._tensors = self._whole = None
        if available() and all(tensor.dim() <= MAX_RANK for tensor in tensors):
            claims = Claims(holders[0])
            for holder in filter(lambda holder: isinstance(holder, dict), holders):
                claims.unchanged(holder)
            self._tensors = claims.snapshot(tensors)
            for tensor in filter(torch.is_tensor, (*holders, *tensors)):
                claims.layout(tensor)
            self._whole = claims.snapshot()

    def is_current(self, first: Any) -> bool:
        return bool(self._whole and self._whole(first))

    def tensors(self, first: Any) -> list[torch.Tensor] | None:
        """Whatever their layouts are now, or None if a dict has changed."""
        found = self._tensors and self._tensors(first)
        return found if isinstance(found, list) else None


@functools.cache
def _fields() -> tuple[int, int] | None:
    """Return where a tensor's object points to its ``TensorImpl``, and where those words start.

    None if a probe fails.
    """
    if native() is None:
        return None
    found = _probe()
    health.probed("tensor layouts", not found and "torch lays a tensor out in an unknown way")
    return found


def _probe() -> tuple[int, int] | None:
    with _disable_current_modes(), torch._C.DisableTorchFunction():
        probe = torch.empty(11, 13, 17, device="cpu")
        keys = torch._C._dispatch_keys(probe).raw_repr()
    pointer, start = place_of_impl(probe), place_of((3, 11, 13, 17), probe._cdata, 96)
    if min(pointer, start) < 0:
        return None
    words = struct.unpack(f"{_WORDS}Q", ctypes.string_at(probe._cdata + start, 8 * _WORDS))
    is_as_we_know_it = words[6:9] == probe.stride() and words[12] == probe.numel() and words[-1] == keys
    return (pointer, start) if is_as_we_know_it else None

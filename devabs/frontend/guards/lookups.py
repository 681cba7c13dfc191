"""Looks an attribute up as Python would, and claims all that the answer depends on."""

import functools
import gc
import types
from collections import OrderedDict, defaultdict
from typing import Any

from torch import Tensor
from torch.nn import Module

from devabs.compat.snapshots import ABSENT, Claims, is_constant
from devabs.compat.tensors import is_plain
from devabs.frontend.descriptions import IMMUTABLE

_HOLDERS = "_parameters", "_buffers", "_modules"
_ASKS_THE_HOLDERS, _MRO = Module.__getattr__, vars(type)["__mro__"]
# The getters of these classes return what a field holds.
_FIELDS = {object, type, types.FunctionType, types.CellType, types.MethodType}
_OF_TENSORS = {"grad_fn", "grad_dtype", "requires_grad", "is_leaf", "_backward_hooks", "_post_accumulate_grad_hooks"}
# These classes look attributes up as ``object`` does.
_GENERIC = {object, dict, OrderedDict, defaultdict, tuple, list, property, staticmethod, classmethod, functools.partial}
_GENERIC |= {types.CellType, types.FunctionType, types.BuiltinFunctionType, types.ModuleType, types.SimpleNamespace}
_NOT_TRACED = type, types.ModuleType, Module, Tensor  # Dynamo may go round the ``__getattribute__`` of these.
_NATIVE_METHODS = types.MethodDescriptorType, types.WrapperDescriptorType


class Uncovered(Exception):
    """No claim could stand for this, since it runs Python or reads what a snapshot cannot."""


class Bound:
    """A method that a look-up makes. Nothing holds it, so nothing can be claimed of it."""

    def __init__(self, function: Any, receiver: Any) -> None:
        self.parts = {"__func__": function, "__self__": receiver}


class Lookups(Claims):
    def __init__(self, *roots: Any) -> None:
        super().__init__(*roots)
        self._members: dict[tuple[int, str], Any] = {}
        self._own: dict[int, Any] = {}

    def attribute(self, owner: Any, name: str) -> Any:
        """Return ``ABSENT`` where ``getattr`` would raise."""
        kind = type(owner)
        if kind is Bound:
            return owner.parts[name] if name in owner.parts else self._of_function(owner.parts["__func__"], name)
        if kind is types.MethodType:
            if name in ("__func__", "__self__"):
                return self.answer(vars(kind)[name], owner)
            return self._of_function(self.attribute(owner, "__func__"), name)
        if kind is types.CodeType and is_constant(found := getattr(owner, name, None)):
            self.alive(owner)
            return self.meet(found)
        finder = self._member(kind, "__getattribute__")
        if type(finder) is types.FunctionType and not issubclass(kind, _NOT_TRACED):
            return self._behind_a_method(owner, name)
        if finder is not type.__getattribute__ and getattr(finder, "__objclass__", None) not in _GENERIC:
            raise Uncovered
        found, fallback = self.generic(owner, name), self._member(kind, "__getattr__")
        if issubclass(kind, Module) and self.item(self.own(owner), name) is ABSENT:
            # Dynamo's guards look among these even where the class has the name.
            holders = [self.item(self.own(owner), holder) for holder in _HOLDERS]
            if not all(type(each) in (dict, OrderedDict) for each in holders):
                raise Uncovered
            held = [each for holder in holders if (each := self.item(holder, name)) is not ABSENT]
            if fallback is _ASKS_THE_HOLDERS and (found is ABSENT or not held):
                return held[0] if held else found
            if held:
                raise Uncovered
        if found is ABSENT and issubclass(kind, types.ModuleType) and fallback is ABSENT:
            fallback = self.item(self.own(owner), "__getattr__")
        if found is ABSENT and fallback is not ABSENT:
            raise Uncovered
        return found

    def _behind_a_method(self, owner: Any, name: str) -> Any:
        """Dynamo has traced this ``__getattribute__`` and guards what it read, but for names that the object lacked."""
        self.keys(self.own(owner))
        found = self.generic(owner, name)
        if self._member(type(owner), "__getattr__") is not ABSENT or found is not getattr(owner, name, ABSENT):
            raise Uncovered
        return found

    def _of_function(self, function: Any, name: str) -> Any:
        if type(function) is not types.FunctionType or hasattr(types.MethodType, name):
            raise Uncovered
        return self.attribute(function, name)

    def generic(self, owner: Any, name: str) -> Any:
        """This is ``object.__getattribute__``, or for a class that of ``type``."""
        member = self._member(type(owner), name)
        if name == "__dict__" and type(member) is not property and not issubclass(type(owner), type):
            return self.own(owner)
        if issubclass(type(owner), type):
            own = self._member(owner, name)
        else:
            own = self.item(table, name) if (table := self._attributes(owner)) is not None else ABSENT
        if own is ABSENT or (member is not ABSENT and self._defines(member, "__set__", "__delete__")):
            return self._bound(member, owner, type(owner))
        return self._bound(own, ABSENT, owner) if issubclass(type(owner), type) else own

    def _bound(self, member: Any, owner: Any, cls: type) -> Any:
        """Return what a class's member gives an instance, or with no ``owner`` the class."""
        kind = type(member)
        if member is ABSENT or not self._defines(member, "__get__"):
            return member
        if kind in (staticmethod, classmethod):
            function = self.answer(vars(kind)["__func__"], member)
            if kind is staticmethod or type(function) is types.FunctionType:
                return function if kind is staticmethod else Bound(function, self.meet(cls))
        elif kind is types.FunctionType or kind in _NATIVE_METHODS:
            return member if owner is ABSENT else Bound(member, owner)
        elif owner is ABSENT:
            if kind in (property, types.MemberDescriptorType, types.GetSetDescriptorType):
                return member
        elif kind is types.MemberDescriptorType or (
            kind is types.GetSetDescriptorType and member.__objclass__ in _FIELDS
        ):
            return self._field(member, owner)
        elif kind is types.GetSetDescriptorType and is_plain(owner) and member.__name__ in _OF_TENSORS:
            if is_constant(member.__get__(owner)):
                return self.answer(member, owner)
        raise Uncovered

    def _field(self, descriptor: Any, owner: Any) -> Any:
        try:
            found = descriptor.__get__(owner)
        except (AttributeError, ValueError, TypeError):  # It is empty, or its owner is None.
            raise Uncovered from None
        if found is descriptor.__get__(owner):
            return self.answer(descriptor, owner)
        if issubclass(type(owner), type) and owner.__flags__ & IMMUTABLE and is_constant(found):
            return self.meet(found)
        raise Uncovered

    def _defines(self, member: Any, *names: str) -> bool:
        return any(self._member(type(member), name) is not ABSENT for name in names)

    def _member(self, cls: type, name: str) -> Any:
        if (key := (id(cls), name)) not in self._members:
            found = (self.member_of(base, name) for base in self.bases(cls))
            self._members[key] = next((each for each in found if each is not ABSENT), ABSENT)
        return self._members[key]

    def bases(self, cls: Any) -> list[type]:
        if cls.__flags__ & IMMUTABLE:
            return list(_MRO.__get__(cls))
        self.alive(cls)
        return self.elements(self.answer(_MRO, cls))

    def member_of(self, cls: Any, name: str) -> Any:
        members = self.members(cls)
        return self.meet(members.get(name, ABSENT)) if cls.__flags__ & IMMUTABLE else self.item(members, name)

    def members(self, cls: Any) -> dict[str, Any]:
        """Return the dict behind a class's ``__dict__``."""
        if id(cls) not in self._own:
            self.alive(cls)
            self._own[id(cls)] = gc.get_referents(vars(type)["__dict__"].__get__(cls))[0]
        return self._own[id(cls)]

    def _attributes(self, owner: Any) -> dict[str, Any] | None:
        if id(owner) not in self._own:
            self._own[id(owner)] = self.attributes(owner)
        return self._own[id(owner)]

    def own(self, owner: Any) -> dict[str, Any]:
        if issubclass(type(owner), type | Bound) or (found := self._attributes(owner)) is None:
            raise Uncovered
        return found

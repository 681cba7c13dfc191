"""Skips Dynamo's guards on a module for as long as all that they read is as it was when they last passed.

Those guards go into a tree of their own. Dynamo's tree gets one guard in their place, which looks at a snapshot of the
module, and runs that tree unless nothing has changed. So it is always Dynamo's guards that decide.
"""

import functools
import inspect
import re
import types
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch._C import _dispatch_tls_local_exclude_set, _dispatch_tls_local_include_set
from torch._dynamo import config
from torch._dynamo.guards import guards_log
from torch._dynamo.source import AttrSource, TypeSource
from torch.nn import Module

from devabs.compat import snapshots
from devabs.compat.tensors import is_plain

_ROOT = re.compile(r"([LG])\['(\w+)'\]")
_STEP = re.compile(r"\.(\w+)|\['([^'\\]*)'\]")
_HOLDERS = "_parameters", "_buffers", "_modules"
_CONSTANTS = type(None), bool, int, float, str, torch.dtype, torch.device
_ON_MODULES = {"TYPE_MATCH", "NOT_PRESENT_IN_GENERIC_DICT", "HASATTR"}
_ON_DICTS = {"TYPE_MATCH", "SEQUENCE_LENGTH", "DICT_KEYS_MATCH", "DICT_CONTAINS", "DICT_NOT_CONTAINS"}
_ON_CONSTANTS = {"TYPE_MATCH", "SEQUENCE_LENGTH", "CONSTANT_MATCH", "EQUALS_MATCH"}
_ON_TENSORS = {"TYPE_MATCH", "TENSOR_MATCH"}
_ON_NO_HOOKS = {"EMPTY_NN_MODULE_HOOKS_DICT"}
_KINDS = _ON_NO_HOOKS | _ON_MODULES | _ON_DICTS | _ON_CONSTANTS | _ON_TENSORS
_RETRY = 64  # A module that keeps changing gets a snapshot after so many calls.


def exact() -> Any:
    """Return a context in which Dynamo builds guards without its own shortcuts, which would skip ours too.

    Before torch 2.13 they also miss ``w.data = w.data.T``, after which a replay would read the old layout. Another
    leaves out the guards that a module has no hooks.
    """
    shortcuts = "use_recursive_dict_tags_for_guards", "skip_tensor_guards_with_matching_dict_tags"
    return config.patch(dict.fromkeys([*shortcuts, "skip_nnmodule_hook_guards"], False))


def build(guards: list[Any], output: Any, dynamos: Callable[[list[Any]], tuple[Any, Any]]) -> tuple[Any, Any]:
    """Return a builder and its tree of guards, as ``dynamos`` does."""
    names = {guard.name for guard in guards if guard.create_fn_name() in _ON_NO_HOOKS}
    needless = names & {f"{name}_with_kwargs" for name in names}  # They say how to call hooks that are not there.
    guards = [guard for guard in guards if guard.name not in needless]
    if not snapshots.available():
        return dynamos(guards)
    finder = _Finder({"L": output.local_scope, "G": output.global_scope})
    rest = [guard for guard in guards if not finder.takes(guard)]
    trees = []
    for group in filter(lambda group: group.guards, finder.groups):
        builder, tree = dynamos(group.guards)
        guards_log.debug("While %s is unchanged, devabs skips %s", group.source.name, tree)
        # These are compared with the frame's other tensors, so they stay there too.
        compared = set(builder.no_tensor_aliasing_names)
        rest += [guard for guard in group.guards if guard.name in compared]
        trees.append((group, tree.root))
    builder, whole = dynamos(rest)
    for group, root in trees:
        passes = _Remembered(root, group.local, snapshots.taker(list(group.steps)))
        reason = f"Dynamo's guards on {group.source.name}"
        builder.get_guard_manager_from_source(group.source).add_lambda_guard(passes, [reason], None)
    whole.check_verbose = functools.partial(_first_failure, [*(root for _, root in trees), whole.root])
    return builder, whole


def _first_failure(roots: Iterable[Any], frame: dict[str, Any]) -> Any:
    """Return the reason that Dynamo gives for a recompile."""
    for root in roots:
        if not (found := root.check_verbose(frame)).result:
            break
    return found


class _Group:
    """The guards under one of the frame's modules that a snapshot can stand for, and the steps to what they read."""

    def __init__(self, source: Any, local: str | None) -> None:
        self.source, self.local = source, local
        self.guards: list[Any] = []
        self.steps: dict[snapshots.Step, int] = {}

    def step(self, parent: int, key: str) -> int:
        return self.steps.setdefault((parent, key), len(self.steps) + 1)


_Found = tuple[_Group, int, Any] | None  # This is a value, after its place among a group's.


class _Finder:
    def __init__(self, scopes: dict[str, dict[str, Any]]) -> None:
        self.groups: list[_Group] = []
        self._scopes = scopes
        self._found: dict[str, _Found] = {}

    def takes(self, guard: Any) -> bool:
        kind, source = guard.create_fn_name(), guard.originating_source
        attribute = getattr(guard.create_fn, "keywords", {}).get("attr", "")
        if kind == "HASATTR" and not attribute and isinstance(source, AttrSource):  # Older versions put it so.
            source, attribute = source.base, source.member
        if kind == "HASATTR" and isinstance(source, TypeSource):  # A snapshot has a module's classes too.
            source = source.base
        if kind not in _KINDS or not (found := self._find(source)):
            return False
        group, place, value = found
        if kind not in _covered(value):
            return False
        if kind == "HASATTR":
            method = inspect.getattr_static(type(value), attribute, None)
            if type(value).__getattr__ is not Module.__getattr__ or not isinstance(method, types.FunctionType | None):
                return False
            if any(type(vars(value).get(holder)) is not dict for holder in _HOLDERS):
                return False
            for holder in _HOLDERS:
                group.step(~place, holder)
        group.guards.append(guard)
        return True

    def _find(self, source: Any) -> _Found:
        if source.name not in self._found:
            self._found[source.name] = self._follow(source)
        return self._found[source.name]

    def _follow(self, source: Any) -> _Found:
        if root := _ROOT.fullmatch(source.name):
            if not _is_module(module := self._scopes[root[1]].get(root[2])):
                return None
            self.groups.append(group := _Group(source, root[2] if root[1] == "L" else None))
            return group, 0, module
        base = getattr(source, "base", None)
        if base is None or not source.name.startswith(base.name):
            return None
        if source.name == base.name:
            return self._follow(base)
        if not (step := _STEP.fullmatch(source.name, len(base.name))) or not (found := self._find(base)):
            return None
        (group, place, parent), (attribute, key) = found, step.groups()
        if attribute and _is_module(parent) and attribute in vars(parent) and not hasattr(type(parent), attribute):
            place, key, value = ~place, attribute, vars(parent)[attribute]
        elif not attribute and type(parent) is dict and key in parent:
            value = parent[key]
        else:
            return None
        return (group, group.step(place, key), value) if _covered(value) else None


def _covered(value: Any) -> set[str]:
    """Return the kinds of guard on this value that read no more than a snapshot holds."""
    if _is_module(value):
        return _ON_MODULES
    if type(value) is dict:  # An OrderedDict's order can change with no trace.
        return _ON_DICTS if all(type(key) is str for key in value) else set()
    if type(value) is OrderedDict and not value:
        return _ON_NO_HOOKS
    if is_plain(value):
        return _ON_TENSORS if value.dim() <= snapshots.MAX_RANK else set()
    parts = value if type(value) is tuple else (value,)
    return _ON_CONSTANTS if all(type(part) in _CONSTANTS for part in parts) else set()


def _is_module(value: Any) -> bool:
    kind: Any = type(value)
    return issubclass(kind, Module) and kind.__getattribute__ is object.__getattribute__


@dataclass(slots=True)
class _Memory:
    module: weakref.ref[Module]
    snapshot: snapshots.Snapshot | None = None
    modes: tuple[int, int] | None = None
    changes: int = 0  # So many passing calls in a row have found the snapshot out of date.


class _Remembered:
    """One guard for a tree of them. It remembers each module apart, since a model's blocks share their code."""

    def __init__(self, root: Any, local: str | None, take: Callable[[Module], snapshots.Snapshot | None]) -> None:
        self._root, self._local, self._take = root, local, take
        self._memories: dict[int, _Memory] = {}

    def __call__(self, module: Module) -> bool:
        memory = self._memories.get(id(module))
        modes = _dispatch_tls_local_include_set().raw_repr(), _dispatch_tls_local_exclude_set().raw_repr()
        if memory and memory.snapshot and memory.modes == modes and memory.snapshot(module):
            memory.changes = 0
            return True
        frame = {self._local: module} if self._local else {}
        if not self._root.check(frame):
            return False
        if memory is None:
            forget = functools.partial(self._memories.pop, id(module))
            memory = self._memories[id(module)] = _Memory(weakref.ref(module, forget))
        memory.changes += 1
        if memory.changes <= 2 or not memory.changes % _RETRY:
            snapshot = self._take(module)
            # It is checked again, since another thread may have changed it before the snapshot.
            if not self._root.check(frame):
                return False
            memory.snapshot, memory.modes = snapshot, modes
        return True

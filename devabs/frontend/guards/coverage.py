"""Says what each of Dynamo's sources and guards reads, as steps that make claims.

A step takes the value of an earlier one. It raises ``Uncovered`` for a value that it does not know.
"""

import operator
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._dynamo import source as sources

from devabs.compat.snapshots import ABSENT, MAX_RANK, is_constant
from devabs.compat.tensors import is_plain, layout_check
from devabs.frontend.guards.lookups import Bound, Lookups, Uncovered
from devabs.frontend.guards.state_guards import asked_by

Step = tuple[Callable[..., Any], tuple[Any, ...]]  # This is a method of ``Reader``, and its further arguments.
_REQUIRES_GRAD = vars(torch._C.TensorBase)["requires_grad"]


class Reader(Lookups):
    def __init__(self, *roots: Any) -> None:
        super().__init__(*roots)
        self._key_sets: set[int] = set()

    def present(self, owner: Any, name: str) -> Any:
        return _present(self.attribute(owner, name))

    def generically(self, owner: Any, name: str) -> Any:
        if issubclass(type(owner), type | Bound | types.MethodType):
            raise Uncovered
        return _present(self.generic(owner, name))

    def kind(self, value: Any) -> type:
        return types.MethodType if type(value) is Bound else self.meet(type(value))

    def class_dict(self, cls: Any) -> dict[str, Any]:
        return self.members(_of_kind(cls, type))

    def entry(self, table: Any, key: Any) -> Any:
        if not is_constant(key):
            raise Uncovered
        return self.item(_of_kind(table, dict), key)

    def value(self, table: Any, key: Any) -> Any:
        return _present(self.entry(table, key))

    def key_at(self, table: Any, index: int) -> Any:
        return _at(self.order(table), index)

    def value_at(self, table: Any, index: int) -> Any:
        return self.value(table, self.key_at(table, index))

    def element(self, sequence: Any, index: int) -> Any:
        return self.meet(_at(self.elements(_of_kind(sequence, list | tuple)), index))

    def referent(self, reference: Any) -> Any:
        if type(reference) is not weakref.ref:
            raise Uncovered
        return self.answer(operator.call, reference)

    def order(self, table: Any) -> list[Any]:
        if not all(map(is_constant, keys := self.keys(_of_kind(table, dict)))):
            raise Uncovered
        return keys

    def length(self, value: Any) -> None:
        if issubclass(type(value), dict):
            self.keys(value)
        elif type(value) in (list, tuple):
            self.elements(value)
        else:
            self.contents(value)

    def contents(self, value: Any) -> None:
        if not is_constant(value) and type(value) is not types.CodeType:
            if type(value) not in (list, tuple):
                raise Uncovered
            for each in self.elements(value):
                self.contents(self.meet(each))

    def identity(self, value: Any) -> None:
        if type(value) is Bound:
            raise Uncovered

    def code(self, value: Any) -> None:
        self.identity(self.present(value, "__code__") if type(value) is types.FunctionType else value)

    def absent_itself(self, owner: Any, name: str) -> None:
        self.item(self.own(owner), name)

    def tensor(self, value: Any) -> None:
        """Its guard also depends on the thread's dispatch modes, which one tensor with the same keys can show."""
        if not is_plain(value) or value.dim() > MAX_RANK:
            raise Uncovered
        if (keys := self.layout(value)) not in self._key_sets:
            self._key_sets.add(keys)
            self.answer(layout_check([value]), value)
        self.answer(_REQUIRES_GRAD, value)
        if (marks := self._attributes(value)) is not None:
            self.keys(marks)


def _of_kind(value: Any, kind: Any) -> Any:
    if not issubclass(type(value), kind):
        raise Uncovered
    return value


def _present(value: Any) -> Any:
    if value is ABSENT:
        raise Uncovered
    return value


def _at(values: list[Any], index: Any) -> Any:
    if type(index) is not int or not -len(values) <= index < len(values):
        raise Uncovered
    return values[index]


def steps_to(source: Any) -> Iterator[Step]:
    """Yield the way from the value of a source's base to its own."""
    match type(source).__name__:
        case _ if isinstance(source, sources.NNModuleSource | sources.OptimizerSource):
            return
        case _ if isinstance(source, sources.AttrSource):
            yield Reader.present, (source.member,)
        case "GenericAttrSource":
            yield Reader.generically, (source.member,)
        case "CodeSource" | "ClosureSource" | "TypeMROSource":
            yield Reader.present, (source._name_template.rpartition(".")[2],)
        case "TypeSource":
            yield Reader.kind, ()
        case "TypeDictSource":
            yield Reader.class_dict, ()
        case "DefaultsSource":
            yield Reader.present, (source.field,)
            yield Reader.value if source.is_kw else Reader.element, (source.idx_key,)
        case "GetItemSource" | "ListGetItemSource" if not source.index_is_slice:
            yield Reader.element, (source.index,)
        case "DictGetItemSource" | "DictSubclassGetItemSource":
            key = source.index
            yield (
                (Reader.value_at, (key.index,))
                if isinstance(key, sources.ConstDictKeySource)
                else (Reader.value, (key,))
            )
        case "ConstDictKeySource":
            yield Reader.key_at, (source.index,)
        case "WeakRefCallSource":
            yield Reader.referent, ()
        case "GlobalSource" | "GlobalWeakRefSource":
            yield Reader.value, (source.global_name,)
            yield from [(Reader.referent, ())] * isinstance(source, sources.GlobalWeakRefSource)
        case _:
            raise Uncovered


_READS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("ID_MATCH", "CLASS_MATCH", "MODULE_MATCH", "FUNCTION_MATCH", "BUILTIN_MATCH"), Reader.identity),
    **dict.fromkeys(
        ("BOOL_MATCH", "NONE_MATCH", "NOT_NONE_MATCH", "WEAKREF_ALIVE", "DUPLICATE_INPUT"), Reader.identity
    ),
    **dict.fromkeys(("CONSTANT_MATCH", "EQUALS_MATCH"), Reader.contents),
    **dict.fromkeys(("SEQUENCE_LENGTH", "EMPTY_NN_MODULE_HOOKS_DICT"), Reader.length),
    **dict.fromkeys(("DICT_KEYS_MATCH", "install_order"), Reader.order),
    **dict.fromkeys(("DICT_CONTAINS", "DICT_NOT_CONTAINS"), Reader.entry),
    "TYPE_MATCH": Reader.kind,
    "CLOSURE_MATCH": Reader.code,
    "TENSOR_MATCH": Reader.tensor,
    "HASATTR": Reader.attribute,
    "NOT_PRESENT_IN_GENERIC_DICT": Reader.absent_itself,
}


def reads_of(guard: Any) -> tuple[list[Any], Step]:
    """Return the sources that a guard looks at, and the step that claims what it reads of each."""
    kind, source, given = guard.create_fn_name(), guard.originating_source, getattr(guard.create_fn, "keywords", {})
    if kind not in _READS:
        raise Uncovered
    arguments = tuple(given[name] for name in ("attr", "key") if name in given)
    if kind == "HASATTR":
        source, name = asked_by(guard)
        if name is None:
            raise Uncovered
        arguments = (name,)
    return [source, given["source_b"]] if kind == "DUPLICATE_INPUT" else [source], (_READS[kind], arguments)

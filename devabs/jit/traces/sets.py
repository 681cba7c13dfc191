"""Tells whether a trace may have built in the order of a set, which for strings differs from process to process."""

import dis
import itertools
import types
from collections.abc import Iterable, Iterator
from typing import Any

from devabs.frontend.descriptions import Describer
from devabs.frontend.guards.reads import Reads


def is_only_searched(source: Any, codes: Iterable[types.CodeType]) -> bool:
    """Say whether the code uses a global or an attribute only on the right of ``in``."""
    name = getattr(source, "member", None) or getattr(source, "global_name", None)
    naming = (code for code in codes if name in code.co_names or name in code.co_consts)
    return bool(name) and {use for value, use in _uses(naming) if value == name} == {"CONTAINS_OP"}


def may_be_walked(reads: Reads, describer: Describer) -> bool:
    """Say whether it may have gone through a set that has no source: a class's own, or one that the code spells out."""
    holding = (code for code in reads.codes.values() if frozenset in map(type, code.co_consts))
    spelled = (value for value, use in _uses(holding) if type(value) is frozenset and use == "GET_ITER")
    held = (each for each in reads.sourceless if type(each) is set and id(each) in describer.numbers)
    return any(len(each) > 1 for each in itertools.chain(spelled, held))


def _uses(codes: Iterable[types.CodeType]) -> Iterator[tuple[Any, str]]:
    """Yield each instruction's argument, with the name of the instruction that follows."""
    for code in codes:
        yield from ((first.argval, then.opname) for first, then in itertools.pairwise(dis.get_instructions(code)))

"""Lets a backward read what its forward saved where the forward's graph left it.

Such a graph lends its memory until autograd lets go of the saved tensors. A later capture in a pool keeps clear of an
earlier one's results, but its own may lie in the earlier one's scratch. So a loan holds up its graph and all that were
captured before it. Steps that repeat never notice, and any other call gets a new capture.
"""

import ast
import functools
import weakref
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

import torch

from devabs.frontend.expressions import names
from devabs.frontend.tensors import reinterpret, saving_is_hooked
from devabs.graph.program import Program

MAX_LENDERS = 4  # graphs of one shape, each with its own saved tensors; further forwards in flight get copies


class Loan:
    """Lives as long as what one forward saved, or its call if none of that is lent."""

    taken = False


# Weak, since queued launches keep copies of the context.
_current: ContextVar[weakref.ref[Loan] | None] = ContextVar("devabs_loan", default=None)
lent_storages: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()


class Saved:
    """The last results of a forward, which only its backward sees. Their number is known after its first call."""

    count = 0

    def lendable(self, whole: Program, part: Program, allocations_only: bool) -> frozenset[int]:
        """The results of a part of the program that point into nothing that the user gets."""
        if not self.count:
            return frozenset()
        tensors = whole.result_uses.union(part.result_uses) - whole.scalars
        buffers = functools.partial(buffers_in, tensors=tensors, program=whole)
        visible = set().union(*map(buffers, whole.results[: -self.count]))
        fixed = {*whole.allocations, *whole.inputs}
        return frozenset(
            position
            for position, found in enumerate(map(buffers, part.results))
            if found and not found & visible and (not allocations_only or found <= fixed)
        )

    def lending(self, run: Callable[[], Sequence[Any]]) -> Sequence[Any]:
        """Run the forward, and tie the loan to a tensor that autograd will save."""
        loan = None if saving_is_hooked() else Loan()  # a hook may keep any one of them
        token = _current.set(weakref.ref(loan) if loan else None)
        try:
            results = list(run())
        finally:
            _current.reset(token)
        if loan and loan.taken:
            for position in reversed(range(len(results) - self.count, len(results))):  # the weights come first
                if type(saved := results[position]) is torch.Tensor and saved.untyped_storage() in lent_storages:
                    # A new tensor, since the graph holds the old one.
                    results[position] = reinterpret(saved, tuple(saved.shape), saved.stride(), 0)
                    results[position]._devabs_loan = loan
                    break
        return results


def buffers_in(result: str, tensors: frozenset[str], program: Program) -> set[str]:
    """The buffers that a result may point into, through these variables."""
    return {buffer for name in names(ast.parse(result)) & tensors for buffer in program.buffers_of(name)}


def current_loan() -> Loan | None:
    """The loan that the running forward offers."""
    loan = _current.get()
    return loan() if loan else None


def loan_among(args: Sequence[Any]) -> Loan | None:
    return next((value._devabs_loan for value in reversed(args) if hasattr(value, "_devabs_loan")), None)

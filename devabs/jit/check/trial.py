"""Tries a compiled graph beside eager, on copies of one call's inputs, so that the user sees no effect."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import GraphModule, Node

from devabs.compat.patches import holding
from devabs.compat.tensors import saving_is_hooked
from devabs.execution.call import Call, current_call
from devabs.frontend.fx import facts
from devabs.jit.check.comparison import aliasing, find_difference
from devabs.jit.check.reference import Rounding, copies_of, run_in_eager

Gradients = Mapping[int, torch.Tensor]  # These go by the positions of their results, or of their inputs.
Autocast = Mapping[str, tuple[bool, torch.dtype]]  # For each type of device, this says whether it is on, and for what.


@dataclass(frozen=True)
class Trial:
    """``module`` is Dynamo's graph, for which ``compiled`` stands. ``autocast`` has the call's modes."""

    module: GraphModule
    compiled: Callable[..., Any]
    names: Sequence[str]  # The user calls its inputs so.
    args: Sequence[Any]
    written: frozenset[int]
    place: torch.device
    autocast: Autocast

    def forward(self) -> str | None:
        """Return how the results, the writes or the aliasing differ from eager's, or None."""
        places = [f"the input {name}" for name in self.names]
        results: Any = self.module.graph.output_node().args[0]
        places += [f"result {number}{_source_of(node)}" for number, node in enumerate(results)]

        def values(run: Callable[..., Any]) -> list[Any]:
            args = copies_of(self.args, self.written)
            with in_modes(self.autocast):
                results = run(*args)
            return [each.detach() if isinstance(each, torch.Tensor) else each for each in (*args, *results)]

        with self._beside_eager(values) as (got, want, compare):
            for place, ours, theirs in zip(places, aliasing(got), aliasing(want)):
                if ours != theirs and not place.startswith("the input"):
                    shared = min(ours, theirs)
                    return (
                        f"{place} {'shares' if shared == ours else 'does not share'} its memory with {places[shared]}"
                    )
            for position in set(range(len(self.names))) - self.written:
                got[position] = want[position] = None
            found = compare()
        return found and f"{places[found[0]]} {found[1]}"

    def backward(self, incoming: Gradients) -> tuple[str | None, Gradients]:
        """Return how the inputs' gradients differ from eager's, or None, and eager's."""
        wanted = [p for p, value in enumerate(self.args) if isinstance(value, torch.Tensor) and value.requires_grad]

        def gradients(run: Callable[..., Any]) -> list[Any]:
            with torch.enable_grad(), in_modes(self.autocast):
                args = copies_of(self.args, self.written)
                edges = [torch.autograd.graph.get_gradient_edge(args[position]) for position in wanted]
                results = run(*args)
            # A copy of each gradient is given, since a backward may work in it.
            given = [gradient.clone() for gradient in incoming.values()]
            with torch.autograd.set_multithreading_enabled(False):
                found = torch.autograd.grad([results[n] for n in incoming], edges, given, allow_unused=True)
            return [torch.zeros_like(args[p]) if each is None else each for p, each in zip(wanted, found)]

        with self._beside_eager(gradients) as (_, want, compare):
            found = compare()
        return found and f"the gradient of {self.names[wanted[found[0]]]} {found[1]}", dict(zip(wanted, want))

    @contextlib.contextmanager
    def _beside_eager(self, values: Callable[[Callable[..., Any]], list[Any]]) -> Iterator[tuple[Any, Any, Any]]:
        """Eager goes first, since that run finds any effect before it happens."""
        trial = Call(None)
        trial.is_trial = True
        with contextlib.ExitStack() as undo:
            undo.enter_context(holding(current_call, trial))
            undo.enter_context(torch.autograd.set_detect_anomaly(False))
            rounding = Rounding(self.place, self.args, undo)

            def in_eager(units: int) -> list[Any]:
                rounding.units = units
                with rounding:
                    return values(lambda *args: run_in_eager(self.module, args))

            want, got = in_eager(0), values(self.compiled)
            yield got, want, functools.partial(find_difference, got, want, in_eager, rounding.is_random)


def autocast_on(device_types: Iterable[str]) -> Autocast:
    kinds = filter(torch.amp.is_autocast_available, {"cpu", *device_types})
    return {kind: (torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind)) for kind in kinds}


@contextlib.contextmanager
def in_modes(autocast: Autocast) -> Iterator[None]:
    """A graph may leave another grad mode behind. Hooks on saved tensors are the user's, and must not see this."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.set_grad_enabled(torch.is_grad_enabled()))
        if saving_is_hooked():
            stack.enter_context(torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda each: each))
        for kind, (is_on, dtype) in autocast.items():
            if is_on or torch.is_autocast_enabled(kind):
                stack.enter_context(torch.autocast(kind, dtype, is_on, cache_enabled=False))
        yield


def _source_of(node: object) -> str:
    return f", at {line}," if isinstance(node, Node) and (line := facts.origin_of(node).line) else ""

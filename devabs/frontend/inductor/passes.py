"""Our passes over AOTAutograd's graphs, by the place in Inductor where they run. Each changes its graph in place."""

import contextlib
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from typing import Any, NamedTuple

from torch._inductor import config
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch.fx import Graph, GraphModule

from devabs.compat import patches
from devabs.frontend.aten import (
    cache_rows,
    casts,
    channels_last,
    decompositions,
    fresh_results,
    index_checks,
    masks,
    norms,
    partial_writes,
    pooling,
    recomputation,
    statistics,
    written_inputs,
)
from devabs.frontend.inductor.options import Kind
from devabs.passes.table import Pass, run_passes


class Writes(NamedTuple):
    """What the passes need to know of the graph that Inductor is working on."""

    is_backward: bool
    inputs: frozenset[int]  # The program writes these, in this graph or after it.
    has_parts: bool  # It writes part of an input.


def _pass(change: Callable[[Graph], object], applies: Callable[[Any], object] = lambda context: True) -> Pass:
    return Pass(change.__name__, lambda graph, _: (change(graph), graph)[1], applies)


# By Inductor's setting. Each table follows the passes that the user has put there.
_BY_SETTING = {
    "joint_custom_pre_pass": [
        _pass(decompositions.refuse_negative_rows),
        _pass(decompositions.scale_by_floats),
        _pass(written_inputs.mark_inputs_that_eager_saves),
        _pass(fresh_results.add_copies),
    ],
    "joint_custom_post_pass": [
        _pass(fresh_results.drop_needless_copies),
        _pass(recomputation.keep_random_results),
        _pass(masks.share_biases),
    ],
}


def _copy_what_outlives_a_write(graph: Graph) -> None:
    if writes := _writes.get():
        written_inputs.copy_what_outlives_a_write(graph, writes.inputs, writes.is_backward)


# For ``post_grad_custom_post_pass``: first for any graph, and then by its kind.
_FOR_ANY_GRAPH = [
    _pass(_copy_what_outlives_a_write),
    _pass(written_inputs.copy_what_is_scattered_into_itself),
    _pass(channels_last.settle_weight_gradients),
]
_FOR_A_PURE_GRAPH = [_pass(index_checks.defer_checks)]
_FOR_A_DECODER = [_pass(cache_rows.store_rows_apart)]
_FOR_A_STEP = [
    _pass(index_checks.defer_checks_of_a_step),
    _pass(pooling.unchecked_pool_indices),
    _pass(channels_last.keep_channels_last),
    _pass(norms.sum_squares_in_place),
    _pass(statistics.store_statistics_last),
    _pass(casts.cast_inputs_together),
]
_BY_KIND = {"pure": _FOR_A_PURE_GRAPH, "decoder": _FOR_A_DECODER, "step": _FOR_A_STEP}
# After all of Inductor's, where no setting offers a place. The context says whether an input is written in part.
_LAST = [_pass(partial_writes.narrow_stores, bool)]

_writes: ContextVar[Writes | None] = ContextVar("devabs_last_passes", default=None)


def settings(options: Mapping[str, Any], kind: Kind | None) -> dict[str, CustomGraphPass]:
    tables = dict(_BY_SETTING, post_grad_custom_post_pass=_FOR_ANY_GRAPH + (_BY_KIND[kind] if kind else []))
    return {name: _After(options.get(name, getattr(config, name)), table) for name, table in tables.items()}


class _After(CustomGraphPass):
    def __init__(self, theirs: Any, table: list[Pass]) -> None:
        self._theirs = list(theirs) if isinstance(theirs, list | tuple) else [theirs] * (theirs is not None)
        self._table = table

    def __call__(self, graph: Graph) -> None:
        for step in self._theirs:
            step(graph)
        if self._table in _BY_SETTING.values() or index_checks.is_whole(graph):
            run_passes(self._table, graph)

    def uuid(self) -> Any:
        """Return None, which keeps the graph out of the caches, if one of the user's passes has no identity."""
        theirs = [step.uuid() if isinstance(step, CustomGraphPass) else None for step in self._theirs]
        return (*(each.name for each in self._table), *theirs) if all(theirs) else None


def running_last(writes: Writes) -> contextlib.AbstractContextManager[None]:
    patches.install(last_passes=_post_grad_passes)
    return patches.holding(_writes, writes)


def _post_grad_passes(original: Any, module: GraphModule, *args: Any, **kwargs: Any) -> None:
    original(module, *args, **kwargs)
    if writes := _writes.get():
        before = list(module.graph.nodes)
        if list(run_passes(_LAST, module.graph, writes.has_parts).nodes) != before:
            module.recompile()

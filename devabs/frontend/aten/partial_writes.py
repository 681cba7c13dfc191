"""Stores no more of an input than the program wrote.

Inductor often works out a written input's new value, and then stores all of it. That undoes what another thread or
stream has written to the rest meanwhile.
"""

import functools
from typing import Any, NamedTuple

import torch
from torch._ops import HigherOrderOperator, OpOverload
from torch.fx import Graph, Node
from torch.utils._pytree import tree_leaves

from devabs.frontend.aten.editing import add_call
from devabs.frontend.fx.facts import buffer_of, tensors_of
from devabs.runtime.store_part import store_part

aten = torch.ops.aten

_VIEW_OF = {
    aten.slice_scatter.default: aten.slice.Tensor,
    aten.select_scatter.default: aten.select.int,
    aten.diagonal_scatter.default: aten.diagonal.default,
}
_RESHAPES = aten.reshape, aten.view, aten._unsafe_view, aten.squeeze, aten.unsqueeze, aten.alias
_PUTS = aten.index_put, aten.index_put_, aten._unsafe_index_put
_SCATTERS = aten.scatter, aten.scatter_, aten.scatter_add, aten.scatter_add_, aten.scatter_reduce, aten.scatter_reduce_

Step = tuple[Any, ...]  # A step is an operator that makes a view, and its arguments after the first.


class _Part(NamedTuple):
    """Elements of what a store covers: those of a view, or those that an operator's indices choose in one."""

    steps: tuple[Step, ...]
    chosen_by: Any = None


def narrow_stores(graph: Graph) -> None:
    for store in graph.find_nodes(op="call_function", target=aten.copy_.default):
        _narrow(graph, store)


def _narrow(graph: Graph, store: Any) -> None:
    """Each part is taken from the new value, and stored by an operator that waits for all earlier work.

    Given several stores of its own into one input, Inductor can put a read of the old value behind them.
    """
    (target, value), changes = store.args[:2], _Changes()
    if store.users or not isinstance(value, Node) or (place := changes.place_of(target)) is None:
        return
    parts = changes.of(value, place, ())
    parts += [part for node in graph.nodes if node is not store for part in changes.made_in_place(node)]
    is_input = target.op == "placeholder"
    while target.op != "placeholder":
        target = target.args[0]
    views: list[Any] = [functools.reduce(_viewed, part.steps, place) for part in parts]  # type: ignore[arg-type]
    start = target.meta["val"].storage_offset()
    layouts: list[Any] = [([*view.shape], [*view.stride()], view.storage_offset() - start) for view in views]
    layouts = [(None, [], 0) if is_input and not part.steps else layout for part, layout in zip(parts, layouts)]
    is_fixed = all(isinstance(number, int | None) for number in tree_leaves(layouts))
    if _Part(()) in parts or not is_fixed or place.dtype != target.meta["val"].dtype:
        return
    with graph.inserting_before(store):
        values = [_values(graph, value, part) for part in parts]
        after = [*(new for new, _, _ in values), *_pending_at(graph, store)]
        for layout, stored in zip(layouts, values):
            add_call(graph, store_part, target, *layout, *stored, after)
    graph.erase_node(store)


def _pending_at(graph: Graph, store: Node) -> list[Node]:
    """The earlier writes, and the tensors that are worked out before a store and used after it."""
    earlier: list[Any] = [node for node in graph.nodes if node < store and node.op == "call_function"]
    return [
        node
        for node in earlier
        if isinstance(node.meta.get("val"), torch.Tensor)
        if any(user > store for user in node.users)
        or (isinstance(node.target, OpOverload) and node.target._schema.is_mutable)
    ]


def _values(graph: Graph, whole: Node, part: _Part) -> tuple[Node, list[Any], int | None]:
    """Return a part's new values, with its indices and their dimension."""
    view = functools.reduce(lambda of, step: add_call(graph, step[0], of, *step[1:]), part.steps, whole)
    if (by := part.chosen_by) is None:
        return add_call(graph, aten.clone.default, view), [], None
    if by.target.overloadpacket in _PUTS:
        return add_call(graph, aten.index.Tensor, view, by.args[1]), [*by.args[1]], None
    return add_call(graph, aten.gather.default, view, *by.args[1:3]), [by.args[2]], by.args[1]


class _Changes:
    """Follows a value back to the input that it is a later state of. A place is a fake view of that input."""

    def __init__(self) -> None:
        self._places: dict[Node, torch.Tensor] = {}  # These are the places of the states that have been followed.
        self._steps: dict[Node, tuple[Step, ...]] = {}

    def place_of(self, node: Any) -> torch.Tensor | None:
        if node.op == "placeholder" or node in self._places:
            return self._places.get(node, node.meta.get("val"))
        is_view = getattr(node.target, "is_view", False) and isinstance(node.meta.get("val"), torch.Tensor)
        if not is_view or (base := self.place_of(node.args[0])) is None:
            return None
        return _viewed(base, (node.target, *node.args[1:]))

    def of(self, node: Any, place: torch.Tensor, steps: tuple[Step, ...]) -> list[_Part]:
        """Return the parts in which a node's value may differ from what its place holds."""
        if _geometry(self.place_of(node)) == _geometry(place):
            return []
        value, packet = node.meta["val"], getattr(node.target, "overloadpacket", None)
        if (
            str(value.shape) != str(place.shape)
            or value.dtype != place.dtype
            or node.kwargs.keys() - {"include_self", "reduce"}
        ):
            return [_Part(steps)]
        if node.target in _VIEW_OF:
            before = self.of(node.args[0], place, steps)
            parts = before + self._through(node.args[1], place, steps, (_VIEW_OF[node.target], *node.args[2:]))
        elif packet in _SCATTERS or (packet in _PUTS and all(map(_holds_integers, node.args[1]))):
            parts = [*self.of(node.args[0], place, steps), _Part(steps, node)]
        elif packet in _RESHAPES and all(type(size) is int for size in node.args[0].meta["val"].shape):
            parts = self._through(node.args[0], place, steps, (aten.reshape.default, [*node.args[0].meta["val"].shape]))
        elif packet is aten.permute:
            order = [dim % value.dim() for dim in node.args[1]]
            parts = self._through(node.args[0], place, steps, (node.target, [*map(order.index, range(len(order)))]))
        else:
            return [_Part(steps)]
        self._places[node], self._steps[node] = place, steps
        return parts

    def made_in_place(self, node: Any) -> list[_Part]:
        """Return what a node changes in one of those states, which Inductor has had it write where it is."""
        is_plain = isinstance(node.target, OpOverload)
        may_write = node.target._schema.is_mutable if is_plain else isinstance(node.target, HigherOrderOperator)
        if node in self._places or not may_write:
            return []
        packet = node.target.overloadpacket if is_plain else None
        is_known = packet in (aten.copy_, *_SCATTERS) or (packet in _PUTS and all(map(_holds_integers, node.args[1])))
        states = {buffer_of(tensor) for state in self._places for tensor in tensors_of(state)}
        written = node.all_input_nodes[:1] if is_known else node.all_input_nodes
        if states.isdisjoint(buffer_of(tensor) for source in written for tensor in tensors_of(source)):
            return []
        steps = self._steps_to(node.args[0]) if is_known else None
        return [_Part(()) if steps is None else _Part(steps, None if packet is aten.copy_ else node)]

    def _steps_to(self, node: Any) -> tuple[Step, ...] | None:
        if node in self._steps or node.op == "placeholder" or self.place_of(node) is None:
            return self._steps.get(node)
        before = self._steps_to(node.args[0])
        return None if before is None else (*before, (node.target, *node.args[1:]))

    def _through(self, node: Node, place: torch.Tensor, steps: tuple[Step, ...], step: Step) -> list[_Part]:
        view = _viewed(place, step)
        return [_Part(steps)] if view is None else self.of(node, view, (*steps, step))


def _viewed(place: Any, step: Step) -> torch.Tensor | None:
    """Return None where that would be a copy."""
    with place.fake_mode:
        view = step[0](place, *torch.fx.node.map_arg(step[1:], lambda size: size.meta["val"]))
    return view if view.untyped_storage() is place.untyped_storage() else None


def _geometry(place: torch.Tensor | None) -> object:
    if place is None:
        return None
    steps = [str(stride) for size, stride in zip(place.shape, place.stride()) if str(size) != "1"]
    return place.untyped_storage()._cdata, str(place.storage_offset()), str(place.shape), steps, place.dtype


def _holds_integers(index: Node | None) -> bool:
    return index is None or index.meta["val"].dtype in (torch.int32, torch.int64)

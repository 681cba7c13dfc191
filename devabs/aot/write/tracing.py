"""Compiles a function as ``compile`` does, and watches a call to learn which tensor is which.

Whatever Python does around the graph is not in the file. So the call is made twice, and anything that the two do
differently, or that the graph does not account for, is refused.
"""

import contextlib
import types
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import torch
from torch.fx import map_arg

from devabs.aot.contents import Dimension
from devabs.aot.write.conditions import Assumed, assumed
from devabs.aot.write.python_state import Trace
from devabs.compat.tensors import flat
from devabs.errors import ExportError
from devabs.execution.call import current_call
from devabs.execution.executable import Executable
from devabs.execution.options import Options
from devabs.frontend.dynamo import convert
from devabs.frontend.fx import cutting, data_writes, facts, markers
from devabs.frontend.fx.control_flow import holds_markers
from devabs.frontend.guards import freezing
from devabs.frontend.inductor.lowered import Lowered
from devabs.frontend.reader.expressions import Unreadable
from devabs.frontend.reader.generated import uses_atomics
from devabs.jit.backend import defers_index_checks
from devabs.jit.graph import GraphRunner
from devabs.jit.segment import Segment
from devabs.jit.settings import Settings
from devabs.jit.state_lookup import StateLookup


class Computed:
    """Stands for a result that is a number, so that it is not taken for a constant."""


@dataclass
class Seen:
    executable: Executable
    arguments: list[Any]
    results: list[Any]
    uses_atomics: bool
    returned: Any = None
    reads_order: bool = False  # The function depends on the order of the keys of a dict among its arguments.
    # For the id of each tensor under as_strided, this says whether an offset is named.
    addressed: dict[int, bool] = field(default_factory=dict)
    # These are the ids of those that a result views only for their strides.
    laid_out: set[int] = field(default_factory=set)
    inputs: Sequence[torch.Tensor] = ()
    assumed: Assumed = field(default_factory=Assumed)
    elsewhere: list["Seen"] = field(default_factory=list)  # These are the same graph's calls at other sizes.


class Example(Protocol):
    """A call to trace."""

    inputs: list[torch.Tensor]
    dimensions: Sequence[Dimension]
    attributes: set[str]  # The function must not read these attributes of its arguments.

    def call(self, fn: Callable[..., Any]) -> Any: ...

    def neighbours(self, assumed: Assumed) -> Iterator["Example"]:
        """Yield calls under these assumptions, among which each size differs from this one's if it can."""


def refusal(problem: str, remedy: str) -> ExportError:
    return ExportError(f"This function cannot be exported: {problem}. {remedy}.")


def _stateful(problem: str) -> ExportError:
    return refusal(problem, "Keep such state in a buffer that it writes in place, or pass it in")


class _Recorder(GraphRunner):
    def __init__(self, lowered: Lowered, states: StateLookup, tracer: "_Tracer") -> None:
        super().__init__(lowered, states)
        self._tracer = tracer

    def __call__(self, args: list[Any]) -> Sequence[Any]:
        if current_call.get().is_trial:
            return super().__call__(args)
        try:
            executable, given = self.executable(args), list(args)
        except Unreadable as reason:
            raise refusal(f"devabs cannot plan Inductor's wrapper, because {reason}", "Use compile") from reason
        for position in executable.program.written_inputs():
            self._tracer.undo.enter_context(restoring(args[position]))
        results = [r if isinstance(r, torch.Tensor | None) else Computed() for r in super().__call__(args)]
        self._tracer.seen.append(Seen(executable, given, results, uses_atomics(self.lowered.source)))
        return results


class _Tracer:
    """A Dynamo backend, and its watcher."""

    __name__ = "devabs"
    traces_devabs_streams = True

    def __init__(self, settings: Settings, example: Example) -> None:
        self._settings, self._example, self._has_compiled = settings, example, False
        self.assumed = Assumed()
        self.reads_order, self.addressed = False, dict[int, bool]()
        self.laid_out = set[int]()
        self.undo_python = contextlib.ExitStack()
        self.seen: list[Seen] = []
        self.undo = contextlib.ExitStack()

    def __call__(self, module: torch.fx.GraphModule, inputs: list[Any]) -> Callable[..., Any]:
        if self._has_compiled:
            raise _stateful("a call changes a Python value that the next one reads")
        states = StateLookup(Options(streams=1, replay=False))
        self._check_python(traced := Trace())
        slots, floats = _drop_streams(module), _return_floats(module)
        data_writes.drop_idle_assignments(module)
        self.reads_order, self.addressed = traced.reads_order(), _check_inputs(module, inputs)
        self.laid_out = set(map(id, _laid_out(module, inputs)))
        values = list(map(facts.value_of, module.graph.find_nodes(op="placeholder")))
        segment = Segment(
            module,
            inputs,
            self._settings.inductor,
            states,
            "pure" if defers_index_checks(inputs) else None,
            lambda lowered: _Recorder(lowered, states, self),
        )
        if reason := segment.why_eager or segment.why_eager_kernels:
            raise refusal(reason, "Use compile")
        if self._example.dimensions:
            self.assumed = assumed(values, self._example.inputs, self._example.dimensions)
        traced.undo_changes(self.undo_python)
        self._has_compiled = True  # This is set only now, since AOTAutograd may have Dynamo trace the same call again.

        def run(*args: Any) -> list[Any]:
            given = [0 if position in slots else value for position, value in enumerate(args)]
            if self._settings.options.check and (fault := segment.checked(given)):
                raise refusal(fault, "Use compile, which then takes eager's kernels")
            results = segment.compiled(*given)
            return [_with_item(result) if p in floats else result for p, result in enumerate(results)]

        return run

    def _check_python(self, traced: Trace) -> None:
        if traced.changes_an_argument():
            raise refusal(
                "it stores a value in an argument, or takes one out", "Return it, or write to a tensor in place"
            )
        if name := traced.attribute_read(self._example.attributes):
            raise refusal(f"it reads the attribute {name!r} of an argument, which is no item", "Pass that as an item")


def _check_inputs(module: torch.fx.GraphModule, inputs: list[Any]) -> dict[int, bool]:
    """Refuse what needs more of a tensor than its elements, and return ``Seen.addressed``."""
    pairs = zip(module.graph.find_nodes(op="placeholder"), inputs)
    given = [(facts.buffer_of(fake), tensor) for node, tensor in pairs for fake in facts.tensors_of(node)]
    addressed: dict[int, bool] = {}
    for node in module.graph.nodes:
        first = cutting.through_writes(node.all_input_nodes[0]) if node.all_input_nodes else node
        if first.op == "placeholder" and facts.RESHAPED in node.meta:
            raise refusal("it changes the shape, the strides or the data of a tensor", "Use a view, or copy_()")
        if not facts.name_of(node).startswith("as_strided"):
            continue
        for buffer, tensor in given:
            if buffer == facts.buffer_of(facts.tensors_of(first)[0]):
                has_offset = facts.names_an_offset(node)
                if facts.addressed_buffer(node, {buffer}) or (has_offset and tensor.storage_offset()):
                    raise refusal(f"{facts.source_line(node)} addresses the memory around a tensor", "Slice it instead")
                addressed[id(tensor)] = has_offset or addressed.get(id(tensor), False)
    return addressed


def _laid_out(module: torch.fx.GraphModule, inputs: list[Any]) -> Iterator[Any]:
    """Yield the inputs that are returned through ``contiguous`` or its like, which copies those with other strides."""
    given = dict(zip(module.graph.find_nodes(op="placeholder"), inputs))
    for node in module.graph.output_node().all_input_nodes:
        buffers, asks = set(map(facts.buffer_of, facts.tensors_of(node))), False
        while node.all_input_nodes and buffers & set(map(facts.buffer_of, facts.tensors_of(node.all_input_nodes[0]))):
            asks |= facts.name_of(node) in ("contiguous", "ravel") or "memory_format" in node.kwargs
            node = node.all_input_nodes[0]
        if asks and node in given:
            yield given[node]


def _return_floats(module: torch.fx.GraphModule) -> set[int]:
    """Dynamo returns a float that follows from sizes in a tensor. Return the number itself, and say where."""
    results: Any = module.graph.output_node().args[0]
    wrapped = (node for node in results if facts.name_of(node) == "scalar_tensor" and len(node.users) == 1)
    floats = {node for node in wrapped if isinstance(map_arg(node.args[0], facts.value_of), torch.SymFloat)}
    for node in floats:
        node.replace_all_uses_with(node.args[0])
        module.graph.erase_node(node)
    module.recompile()
    return {position for position, node in enumerate(results) if node in floats}


def _with_item(number: object) -> object:
    """Dynamo's code asks that tensor for its item."""
    return types.SimpleNamespace(item=lambda: number)


def _drop_streams(module: torch.fx.GraphModule) -> set[int]:
    """Source order is right for a program of one device. Returns the positions of its streams and events."""
    nodes = list(module.graph.nodes)
    if cutting.has_native_streams(module) or any(map(holds_markers, nodes)):
        raise refusal("it uses streams where devabs cannot take them out", "Leave them out, and devabs adds its own")
    if found := list(filter(markers.is_marker, nodes)):
        devices = {tensor.device for node in nodes for tensor in facts.tensors_of(node)}
        if len(devices) > 1 or any(node.users for node in found):
            raise refusal("its streams or events do more than order one device's work", "Move that part outside")
        warnings.warn("The export leaves out the function's own streams and events, and plans its own.", stacklevel=1)
        for node in found:
            module.graph.erase_node(node)
        module.recompile()
    return {p for p, node in enumerate(module.graph.find_nodes(op="placeholder")) if markers.SLOT in node.meta}


@contextlib.contextmanager
def restoring(tensor: torch.Tensor) -> Iterator[None]:
    kept = flat(tensor.data).clone()
    try:
        yield
    finally:
        flat(tensor.data).copy_(kept)


def trace(fn: Callable[..., Any], example: Example, settings: Settings) -> Seen:
    """Every tensor and Python object is as it was afterwards."""
    if freezing.is_on(settings.inductor or {}):
        raise refusal("freezing would fold its weights, which could then not be replaced", "Switch that option off")
    tracer = _Tracer(settings, example)
    run = convert.whole(fn, tracer)

    def watched(given: Example) -> Seen:
        count = len(tracer.seen)
        with tracer.undo:
            returned = given.call(run)
        if len(tracer.seen) != count + 1:
            raise refusal("it does not run as one compiled graph", "Export a function that computes a tensor")
        return replace(tracer.seen[-1], returned=returned, inputs=given.inputs)

    with tracer.undo_python:
        first, second = watched(example), watched(example)
        second.elsewhere = list(map(watched, example.neighbours(tracer.assumed)))
    sizes = dict(tracer.assumed.numbers)
    for position, (before, now) in enumerate(zip(first.arguments, second.arguments)):
        if before is not now and position not in sizes:
            raise _stateful("its graph takes a value that Python makes anew for each call")
    second.reads_order, second.addressed, second.laid_out = tracer.reads_order, tracer.addressed, tracer.laid_out
    second.assumed = tracer.assumed
    return second

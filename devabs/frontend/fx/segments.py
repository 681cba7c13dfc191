"""Compiles the parts of a cut graph, and lists them with the stream operations between them."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch._guards import TracingContext
from torch.fx import GraphModule, Node

from devabs.frontend.fx import control_flow, cutting
from devabs.frontend.fx.cutting import Part
from devabs.frontend.fx.facts import buffer_of, name_of, tensors_of, value_of, variable_name
from devabs.frontend.fx.markers import SLOT
from devabs.ir.trace import Marker, Trace, Work

Compile = Callable[[GraphModule, list[Any]], Any]


@dataclass(frozen=True)
class Segmented:
    trace: Trace
    functions: dict[str, Any]  # For the name of each Work, this has a compiled segment, or a graph to run as it is.
    eager_reasons: tuple[str, ...]
    stream_names: dict[str, str]  # These are what the user calls each stream.


def segment(module: GraphModule, inputs: list[Any], compile_segment: Compile, compile_body: Compile) -> Segmented:
    cutting.forward_in_place_results(module)
    parts = cutting.cut(module, inputs)
    placeholders = module.graph.find_nodes(op="placeholder")
    results = list(module.graph.find_nodes(op="output")[0].args[0])
    if copied := [node for node in dict.fromkeys(results) if isinstance(node, Node) and cutting.is_copied(node)]:
        parts.append(Part("eager", copied))
    # A size such as 2 * n tells Inductor nothing unless n is an input too.
    sizes = [node for node in placeholders if isinstance(value_of(node), torch.SymInt)]

    items: list[Marker | Work] = []
    functions: dict[str, Any] = {}
    jobs: list[tuple[Part, str, list[Node], list[Node]]] = []
    for part in parts:
        if part.kind == "marker":
            operation, *operands = part.nodes[0].args
            names = tuple(_name(o) if isinstance(o, Node) else str(o) for o in operands)
            items.append(Marker(str(operation), names, _name(part.nodes[0])))
            continue
        members = set(part.nodes)
        given = list(dict.fromkeys([*(sizes if part.kind == "compiled" else ()), *cutting.inputs_of(part.nodes)]))
        outputs = [node for node in part.nodes if not members.issuperset(node.users)]
        name = f"{'segment' if part.kind == 'compiled' else part.kind}{len(functions)}"
        if part.holds_streams:
            control_flow.label_streams(part.nodes[0])
        functions[name] = cutting.extract(module, part, given, outputs)
        jobs.append((part, name, given, outputs))
        items.append(_work(part, name, given, outputs))
    _compile_all(jobs, functions, dict(zip(placeholders, inputs)), compile_segment, compile_body)

    trace = Trace(
        inputs=tuple(map(_name, placeholders)),
        items=tuple(items),
        results=tuple(_name(node) if isinstance(node, Node) else repr(node) for node in results),
        streams={_name(n): n.meta[SLOT].device for n in placeholders if SLOT in n.meta and n.meta[SLOT].device},
        events=tuple(_name(n) for n in placeholders if SLOT in n.meta and not n.meta[SLOT].device),
        buffers={_name(node): frozenset(map(buffer_of, tensors_of(node))) for node in module.graph.nodes},
        symbolic=bool(sizes) or any(isinstance(value_of(node), torch.SymFloat) for node in module.graph.nodes),
    )
    reasons = tuple(dict.fromkeys(part.reason for part in parts if part.reason))
    called = {_name(node): variable_name(node) for node in placeholders if _name(node) in trace.streams}
    names_of = {
        name: "a stream made in the function" if "SYNTHETIC" in text else f"`{text}`" for name, text in called.items()
    }
    return Segmented(trace, functions, reasons, names_of)


def _name(node: Node) -> str:
    """Return a variable of the wrapper. The prefix keeps the user's names apart from ours."""
    return f"v_{node.name}"


def _work(part: Part, name: str, given: list[Node], outputs: list[Node]) -> Work:
    written = [(facts, t) for facts in part.facts for target in facts.written for t in tensors_of(target)]
    devices = {device for facts in part.facts for device in facts.devices}
    device = max(devices, key=lambda d: (d.type != "cpu", str(d)), default=None)
    results = [tensor for node in outputs for tensor in tensors_of(node)] + [tensor for _, tensor in written]
    return Work(
        name=name,
        kind=part.kind,  # type: ignore[arg-type]
        label=", ".join(dict.fromkeys(map(name_of, part.nodes))),
        uses=tuple(map(_name, given)),
        defines=tuple(map(_name, outputs)),
        device=(device.type, device.index) if device else None,
        peers=tuple(sorted((peer.type, peer.index) for peer in cutting.accelerators(devices) - {device})),
        accesses=tuple(access for facts in part.facts for access in facts.accesses),
        written=frozenset(buffer_of(tensor) for _, tensor in written),
        waits=any(facts.waits for facts in part.facts),
        hidden_state=any(facts.hidden_state for facts in part.facts),
        records_grad=any(tensor.requires_grad for tensor in results),
        one_device=len(devices) <= 1,
        on_callers_stream=part.on_callers_stream,
        holds_streams=part.holds_streams,
        only_views=part.kind == "eager" and all(facts.is_view for facts in part.facts),
        is_plain=not part.needs_caller and all(facts.is_plain for facts in part.facts),
    )


def _compile_all(
    jobs: list[tuple[Part, str, list[Node], list[Node]]],
    functions: dict[str, Any],
    real: dict[Node, Any],
    compile_segment: Compile,
    compile_body: Compile,
) -> None:
    """Compile each segment under the grad mode, autocast and so on that it will run under."""
    context, values = TracingContext.get(), dict[Any, Any]()
    failure: BaseException | None = None
    for part, name, given, outputs in jobs:
        if part.kind == "state" and not name_of(part.nodes[0]).endswith("_nesting"):
            if all(node in values for node in given):  # This also runs after a failure, so that every context is left.
                values.update(zip(outputs, functions[name](*(values[node] for node in given))))
        elif (part.kind == "compiled" or part.holds_streams) and failure is None:
            examples = [_example(node, real, context.fake_mode) for node in given]
            try:
                with _own_metadata(context):
                    if part.holds_streams:
                        functions[name] = control_flow.on_host(functions[name], compile_body)
                    else:
                        functions[name] = compile_segment(functions[name], examples)
            except BaseException as error:
                failure = error
    if failure is not None:
        raise failure


def _example(node: Node, real: dict[Node, Any], fake_mode: Any) -> Any:
    value = real.get(node, value_of(node))
    if node in real and isinstance(value, torch.Tensor) and value is not value_of(node):
        return value
    value = value_of(node)
    return fake_mode.from_tensor(value) if isinstance(value, torch.Tensor) else value


@contextlib.contextmanager
def _own_metadata(context: Any) -> Any:
    """AOTAutograd leaves notes on the tracing context, which would be taken for the next segment's."""
    context.fw_metadata = None
    try:
        yield
    finally:
        context.fw_metadata = None

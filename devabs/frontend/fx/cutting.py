"""Cuts a Dynamo graph at every stream operation, before AOTAutograd can fuse or move anything across one."""

import operator
import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal

import torch
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.utils._pytree import tree_leaves

from devabs.compat.tensors import is_persistent
from devabs.frontend.fx.control_flow import holds_markers
from devabs.frontend.fx.facts import (
    RESHAPED,
    WRITTEN,
    WRITTEN_LATER,
    Facts,
    addressed_buffer,
    buffer_of,
    facts_of,
    is_inside_transform,
    name_of,
    source_line,
    targets_of,
    tensors_of,
    value_of,
    written_buffers,
)
from devabs.frontend.fx.markers import is_marker

_SCALARS = (torch.SymInt, torch.SymFloat, torch.SymBool)
_SLICING = ("getitem", "narrow", "select", "split", "chunk", "unbind")
_BY_INTEGERS = re.compile("setitem|index_(copy|put|add)_|scatter(_add)?_")
_OPENS = ("_increment_nesting", "enter_dual_level")
_CLOSES = ("_decrement_nesting", "exit_dual_level")


@dataclass
class Part:
    """Nodes that run together: a marker, a change of global state, a compiled segment, or eager operators."""

    kind: Literal["marker", "state", "compiled", "eager"]
    nodes: list[Node] = field(default_factory=list)
    facts: list[Facts] = field(default_factory=list)
    reason: str | None = None  # This is why eager operators are not compiled.
    needs_caller: bool = False  # It depends on state of the calling thread, so it can be neither queued nor captured.
    on_callers_stream: bool = False
    holds_streams: bool = False  # It is one branch or loop, with stream operations inside.


def has_markers(module: GraphModule) -> bool:
    return any(is_marker(node) or holds_markers(node) for node in module.graph.nodes)


def has_native_streams(module: GraphModule) -> bool:
    """Say whether Dynamo's own tracing of streams got in, which Inductor can reorder."""
    return (
        any(
            getattr(node.target, "namespace", None) == "streams"
            or str(getattr(node.target, "_qualified_op_name", "")).startswith("streams::")
            for node in module.graph.nodes
        )
        or len(
            {node.meta["custom"]["stream"] for node in module.graph.nodes if "stream" in node.meta.get("custom", ())}
        )
        > 1
    )


def needs_cutting(module: GraphModule, inputs: list[object]) -> bool:
    """A graph with no streams is cut if it spans accelerators, since a captured graph does not, if it writes part
    of an input, of which Inductor would store all, or if it reaches around an input, which a replay may copy."""
    if has_markers(module):
        return True
    cutter = _Cutter(module, inputs)
    writers = [(node, facts_of(node)) for node in module.graph.nodes if WRITTEN in node.meta]
    given = set(cutter.given)
    partial = any(cutter.writes_part(node, facts, given) for node, facts in writers)
    reaches = any(addressed_buffer(node, cutter.persistent) in given for node in module.graph.nodes)
    return (partial or reaches or cutter.spans) and not any(RESHAPED in node.meta for node in module.graph.nodes)


def partly_written(module: GraphModule) -> set[str]:
    """Return the buffers of which a graph writes some elements, and never all at once."""
    whole, parts = set[str](), set[str]()
    for node in filter(lambda node: WRITTEN in node.meta, module.graph.nodes):
        facts = facts_of(node)
        for target in facts.written:
            is_whole = _origin(target).op == "placeholder" and not (facts.by_index or facts.by_slice)
            (whole if is_whole else parts).update(map(buffer_of, tensors_of(target)))
    return parts - whole


def accelerators(devices: Iterable[torch.device]) -> set[torch.device]:
    return {device for device in devices if device.type not in ("cpu", "meta")}


def cut(module: GraphModule, inputs: list[object]) -> list[Part]:
    return _Cutter(module, inputs).run()


def is_copied(node: Node) -> bool:
    """Say whether a node costs nothing, so that every segment computes it for itself from the graph's inputs."""
    if node.op == "get_attr":
        return True
    if node.op == "placeholder" or not isinstance(value_of(node), _SCALARS) or is_marker(node):
        return False
    if name_of(node) == "item":  # This is how Dynamo passes a Python float.
        return all(
            source.op == "placeholder" and not free_unbacked_symbols(value_of(node)) for source in node.all_input_nodes
        )
    return all(not tensors_of(s) and (s.op == "placeholder" or is_copied(s)) for s in node.all_input_nodes)


def _changes_state(node: Node) -> bool:
    if name_of(node).endswith(_OPENS + _CLOSES):
        return True
    values = tree_leaves([value_of(source) for source in (node, *node.all_input_nodes)])
    if any(isinstance(value, (torch.Tensor, *_SCALARS)) for value in values):
        return False
    return getattr(node.target, "__module__", None) not in ("_operator", "math") and "assert" not in name_of(node)


class _Cutter:
    def __init__(self, module: GraphModule, inputs: list[object]) -> None:
        self.module, self.streamed = module, has_markers(module)
        self.spans = len(accelerators(t.device for node in module.graph.nodes for t in tensors_of(node))) > 1
        placeholders = module.graph.find_nodes(op="placeholder")
        self.given = Counter(buffer_of(tensor) for node in placeholders for tensor in tensors_of(node))
        self.persistent = {
            buffer_of(tensor)
            for node, value in zip(placeholders, inputs)
            for tensor in tensors_of(node)
            if isinstance(value, torch.Tensor) and is_persistent(value)
        }
        self.written = written_buffers(module)
        self.parts: list[Part] = []
        self.close()

    def close(self) -> None:
        self.open: Part | None = None
        self.members: set[Node] = set()
        self.taken: dict[str, set[Node]] = {}  # These are the open segment's inputs, by buffer.
        self.created: set[str] = set()
        self.mutated: set[str] = set()
        self.devices: set[torch.device] = set()

    def run(self) -> list[Part]:
        nodes = [n for n in self.module.graph.nodes if n.op not in ("placeholder", "output") and not is_copied(n)]
        if reshaper := next((node for node in nodes if RESHAPED in node.meta), None):
            self.eagerly(nodes, f"{source_line(reshaper)} changes a tensor's metadata in place")
            return self.parts
        span: list[Node] = []
        between: list[Node] = []  # These are those of the span that no transform is open around.
        depth, awaited = 0, set[Node]()  # A transform's tensors can be used after it has ended, as vjp's are.
        for node in nodes:
            awaited = awaited - {node} | (node.users.keys() if is_inside_transform(node) else set())
            depth += name_of(node).endswith(_OPENS) - name_of(node).endswith(_CLOSES)
            span.append(node)
            between += [node] * (depth == 0 and not name_of(node).endswith(_CLOSES))
            if depth > 0 or awaited:
                continue
            if len(span) == 1:
                self.place(node)
            elif any(map(is_marker, span)):
                self.transform(span)
            else:
                for member in span:
                    self.join(member, facts_of(member))
                self.repeat_changes_of_state(between, after=node)
            span, between = [], []
        self.eagerly(span, "a transform or a dual level is still open at the end of the graph")
        for part in self.parts:
            self.settle(part)
        return self.parts

    def repeat_changes_of_state(self, nodes: list[Node], after: Node) -> None:
        """Compiled code drops them, though one may undo a change that was made ahead of the segment."""
        for node in nodes:
            if _changes_state(node) and not (node.users or node.all_input_nodes):
                with self.module.graph.inserting_after(after):
                    after = self.module.graph.node_copy(node)
                self.alone(Part("state", [after]))

    def transform(self, span: list[Node]) -> None:
        start, reason = len(self.parts), "a stream operation is inside a torch.func transform or a dual level"
        # Between two streams autograd calls record_stream, which a transform's tensors refuse.
        differentiates = any(name_of(node) == "_autograd_grad" for node in span)
        self.eagerly(span, reason + ", whose gradient keeps it on the caller's stream" * differentiates)
        for part in self.parts[start:]:
            part.on_callers_stream = differentiates

    def alone(self, part: Part) -> None:
        self.close()
        self.parts.append(part)

    def eagerly(self, nodes: list[Node], reason: str) -> None:
        for node in nodes:
            if is_marker(node) or _changes_state(node):
                self.alone(Part("marker" if is_marker(node) else "state", [node]))
            elif self.parts and self.parts[-1].reason == reason:
                self.parts[-1].nodes.append(node)
                self.parts[-1].facts.append(facts_of(node))
            else:
                self.alone(Part("eager", [node], [facts_of(node)], reason, needs_caller=True))

    def writes_part(self, node: Node, facts: Facts, among: set[str]) -> bool:
        """Say whether the node writes less than all of a tensor that the segment is given, in one of these buffers."""
        for target in facts.written:
            for buffer in among.intersection(map(buffer_of, tensors_of(target))):
                if facts.by_index and (self.streamed or not self.stores_in_place(node, buffer)):
                    return True
                if facts.by_slice or not any(map(self.is_given_whole, (through_writes(target), _origin(target)))):
                    return True
        return False

    def stores_in_place(self, node: Node, buffer: str) -> bool:
        """Say whether compiled code stores just the elements that a node's indices choose in an input."""
        if buffer in self.persistent:
            return True
        has_mask = any(t.dtype in (torch.bool, torch.uint8) for s in node.all_input_nodes[1:] for t in tensors_of(s))
        return bool(_BY_INTEGERS.fullmatch(name_of(node))) and not has_mask and self.given[buffer] == 1

    def is_given_whole(self, node: Node) -> bool:
        """Before any cut, a segment is given just the graph's inputs."""
        return node.op == "placeholder" or (bool(self.parts) and node not in self.members)

    def place(self, node: Node) -> None:
        if is_marker(node) or _changes_state(node):
            return self.alone(Part("marker" if is_marker(node) else "state", [node]))
        facts = facts_of(node)
        if holds_markers(node):
            reason = f"{source_line(node)} has stream operations inside, so the host runs it over compiled bodies"
            return self.alone(Part("eager", [node], [facts], reason, needs_caller=True, holds_streams=True))
        if (buffer := addressed_buffer(node, self.persistent)) and buffer not in self.created:
            reason = f"{source_line(node)} addresses the memory around a tensor"
            return self.alone(Part("eager", [node], [facts], reason, needs_caller=True))
        # Compiled, it would share the tensor's version counter, and a write through it would upset a backward.
        if (
            name_of(node) == "_get_data_attr"
            and self.written.intersection(map(buffer_of, tensors_of(node))) - self.created
        ):
            return self.alone(Part("eager", [node], [facts], needs_caller=True))
        if self.slices_an_input(node, facts):
            self.parts.insert(len(self.parts) - (self.open is not None), Part("eager", [node], [facts]))
            return None
        if self.devices and accelerators(facts.devices) - self.devices:
            self.close()
        outside = {buffer_of(t) for target in facts.written for t in tensors_of(target)} - self.created
        if self.writes_part(node, facts, outside):
            return self.alone(Part("eager", [node], [facts], f"{source_line(node)} writes part of a tensor"))
        if facts.crosses_devices and (self.streamed or self.spans):
            return self.alone(Part("eager", [node], [facts], f"{source_line(node)} copies between devices"))
        # AOTAutograd would merge a written input with its aliases, and store all of their base.
        if self.has_written_alias(node, outside, self.taken):
            self.close()
            outside = {buffer_of(t) for target in facts.written for t in tensors_of(target)}
            if self.has_written_alias(node, outside, {}) or self.writes_part(node, facts, outside):
                return self.alone(Part("eager", [node], [facts], f"{source_line(node)} reads what it writes"))
        self.join(node, facts)
        self.mutated |= outside
        return None

    def slices_an_input(self, node: Node, facts: Facts) -> bool:
        """Such a slice is taken ahead of the segment, which is then handed, and copies, no more than it uses."""
        sources = node.all_input_nodes
        if not (facts.is_view and name_of(node) in _SLICING and tensors_of(node)) or self.members.intersection(sources):
            return False
        return not any(isinstance(value_of(source), torch.nn.Parameter) for source in sources)

    def has_written_alias(self, node: Node, writing: set[str], taken: dict[str, set[Node]]) -> bool:
        taken = {buffer: set(taken.get(buffer, ())) for buffer in self.mutated | writing}
        self.note_inputs(node, taken)
        return any(len(taken[buffer]) > 1 for buffer in self.mutated | writing)

    def note_inputs(self, node: Node, taken: dict[str, set[Node]]) -> None:
        for source in node.all_input_nodes:
            for tensor in () if source in self.members else tensors_of(source):
                taken.setdefault(buffer_of(tensor), set()).add(source)

    def join(self, node: Node, facts: Facts) -> None:
        if self.open is None:
            self.parts.append(part := Part("compiled"))
            self.open = part
        self.note_inputs(node, self.taken)
        self.open.nodes.append(node)
        self.open.facts.append(facts)
        self.members.add(node)
        self.created |= facts.creates
        self.devices |= accelerators(facts.devices)

    def settle(self, part: Part) -> None:
        """Some segments are not worth compiling, or cannot be."""
        if part.kind != "compiled":
            return
        members = set(part.nodes)
        given = [
            value_of(s) for node in part.nodes for s in node.all_input_nodes if s not in members and not is_copied(s)
        ]
        if all(facts.is_view for facts in part.facts):
            part.kind = "eager"
        elif any(isinstance(v, (torch.Tensor, *_SCALARS)) and free_unbacked_symbols(v) for v in tree_leaves(given)):
            part.kind, part.reason = "eager", f"{source_line(part.nodes[0])} follows a cut and needs a run-time value"


def through_writes(node: Node) -> Node:
    """Return the node whose tensor an in-place operator, or a chain of them, returns."""
    while node.args and isinstance(first := node.args[0], Node) and WRITTEN in node.meta:
        if value_of(node) is not value_of(first):
            break
        node = first
    return node


def _origin(node: Node) -> Node:
    """This is the same, also through operators that have nothing to do, such as ``to`` a tensor's own device."""
    while node.args and isinstance(first := node.args[0], Node) and value_of(node) is value_of(first) is not None:
        node = first
    return node


def forward_in_place_results(module: GraphModule) -> None:
    """Have the users of an in-place operator take its target, so that no segment returns an alias of its input."""
    for node in module.graph.nodes:
        if (target := through_writes(node)) is not node and node.target is not operator.setitem:
            written = {user: targets_of(user) for user in node.users}
            node.replace_all_uses_with(target)
            for user, sources in written.items():
                if sources:
                    renamed = dict.fromkeys(target if source is node else source for source in sources)
                    user.meta[WRITTEN] = tuple(map(user.all_input_nodes.index, renamed))


def extract(module: GraphModule, part: Part, inputs: list[Node], outputs: list[Node]) -> GraphModule:
    """Return a part as a graph of its own."""
    graph, copies, written = torch.fx.Graph(), {}, written_buffers(module)
    for node in inputs:
        copies[node] = graph.placeholder(node.name)
        copies[node].meta.update({key: node.meta[key] for key in ("example_value", "tensor_dict") if key in node.meta})
        copies[node].meta[WRITTEN_LATER] = not written.isdisjoint(map(buffer_of, tensors_of(node)))

    def copy(node: Node) -> Node:
        if node not in copies:
            copies[node] = graph.node_copy(node, copy)
        return copies[node]

    for node in part.nodes:
        copy(node)
    graph.output(tuple(map(copy, outputs)))
    return GraphModule(module, graph)


def inputs_of(nodes: list[Node]) -> list[Node]:
    members, found = set(nodes), dict[Node, None]()
    pending = [source for node in reversed(nodes) for source in reversed(node.all_input_nodes)]
    while pending:
        source = pending.pop()
        if is_copied(source):
            pending += source.all_input_nodes
        elif source not in members:
            found[source] = None
    return list(found)

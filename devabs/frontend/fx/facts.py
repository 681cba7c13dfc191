"""What each node of a Dynamo graph does to memory, from the fake tensors that it was traced with."""

import inspect
import operator
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch._C import _functorch
from torch._ops import HigherOrderOperator
from torch.fx import Graph, GraphModule, Node, map_arg
from torch.utils._pytree import tree_leaves

from devabs.compat.tensors import span, unwrapped
from devabs.ir.program import Origin
from devabs.ir.region import Region
from devabs.ir.trace import Access
from devabs.runtime.declarations import declaration_of, why_not_captured

_BACKWARD = "devabs_backward"
WRITTEN, RESHAPED = "devabs_written", "devabs_reshaped"
CREATES_GRAPH = "devabs_creates_graph"  # The user's own call of autograd.grad has this, as true or false.
WRITTEN_LATER = "devabs_written_later"  # A segment's input has this if the graph around the segment writes it.

# These touch elements that their data chooses, so nothing is provable about where.
_INDEXED = re.compile(r"_?(index|scatter|masked|put|gather|take|embedding|fill_diagonal)")
_METADATA_ONLY = re.compile(r"new_|.*_like$|^(type|view|expand|reshape)_as$|^to$|^getattr$")
_RANDOM = re.compile(
    "rand|dropout|bernoulli|normal|uniform|multinomial|poisson|exponential|geometric|cauchy|rrelu|gumbel"
)
# These have their first parameters as ``torch.nn.functional`` orders them, and as ``torch`` does.
_WITH_STATISTICS = {
    name: (f"input running_mean running_var weight bias {flag}", f"input weight bias running_mean running_var {flag}")
    for name, flag in (("batch_norm", "training"), ("instance_norm", "use_input_stats"))
}
_IN_PLACE = {"iadd", "isub", "imul", "itruediv"}
_REBINDING = {"requires_grad_", "detach_", "set_", "shallow_copy_data_"}
_WAITS_FOR_DEVICE = {"item", "tolist", "nonzero", "masked_select", "unique", "equal", "allclose"}


def value_of(node: Node) -> Any:
    return node.meta.get("example_value", node.meta.get("val"))


def add_call(graph: Graph, function: Any, *args: Any, **kwargs: Any) -> Node:
    node = graph.call_function(function, args, kwargs)
    node.meta["example_value"] = function(*map_arg(args, value_of), **kwargs)
    return node


def tensors_of(node: Node) -> list[torch.Tensor]:
    return [unwrapped(leaf) for leaf in tree_leaves(value_of(node)) if isinstance(leaf, torch.Tensor)]


def watching(node: Node, run: Callable[[], Any]) -> Any:
    """Run a node on fake tensors, and note on it which inputs that changed."""

    def state() -> list[Any]:
        tracked = [[t for t in tensors_of(source) if not t.is_inference()] for source in node.all_input_nodes]
        return [([t._version for t in group], [_layout(t) for t in group]) for group in tracked]

    before = state()
    result = run()
    changes = list(zip(node.all_input_nodes, before, state()))
    # Both are printed only now, since the node may have shown two symbols to be one.
    if any(str(old[1]) != str(new[1]) for _, old, new in changes) or name_of(node) in _REBINDING:
        node.meta[RESHAPED] = True
    targets = _uncounted_writes(node)
    if changed := [source for source, old, new in changes if old[0] != new[0]]:
        # Views share a version, so an argument that is only read can seem written: the target is `out` or the first.
        named = node.kwargs.get("out", node.args[0] if node.args else None)
        targets += [source for source in changed if any(source is leaf for leaf in tree_leaves(named))]
        covered = {buffer_of(t) for source in targets for t in tensors_of(source)}
        targets += [source for source in changed if covered.isdisjoint(map(buffer_of, tensors_of(source)))]
    if targets:
        node.meta[WRITTEN] = tuple(map(node.all_input_nodes.index, dict.fromkeys(targets)))
    return result


def _uncounted_writes(node: Node) -> list[Node]:
    """Return the arguments that a node writes with no change of version: those in lists, and running statistics."""
    name, written = name_of(node), list[Any]()
    if name in _WITH_STATISTICS:
        names = _WITH_STATISTICS[name][not inspect.isfunction(node.target)].split()
        given = {"use_input_stats": True} | dict(zip(names, node.args)) | node.kwargs
        written = [given.get("running_mean"), given.get("running_var")] if given.get(names[5]) else []
    elif name.startswith("_") and name.endswith("_") and name[1] != "_" and hasattr(torch.ops.aten, name):
        packet = getattr(torch.ops.aten, name)
        parameters = getattr(packet, packet.overloads()[0])._schema.arguments
        given = dict(zip((parameter.name for parameter in parameters), node.args)) | node.kwargs
        written = [given.get(each.name) for each in parameters if each.alias_info and each.alias_info.is_write]
    return [leaf for leaf in tree_leaves(written) if isinstance(leaf, Node)]


def targets_of(node: Node) -> list[Any]:
    """Return the inputs that tracing saw a node write."""
    return [node.all_input_nodes[position] for position in node.meta.get(WRITTEN, ())]


def written_buffers(module: torch.fx.GraphModule) -> set[str]:
    """Return the buffers that tracing saw a graph, or any graph inside it, write in place."""
    nodes = list(nodes_of(module))
    targets = [n.all_input_nodes[p] for n in nodes for p in n.meta.get(WRITTEN, ()) if p < len(n.all_input_nodes)]
    return {buffer_of(tensor) for target in targets for tensor in tensors_of(target)}


def returns_a_view(module: torch.fx.GraphModule) -> bool:
    """Say whether a result of a graph lies in one of its inputs."""
    given = {buffer_of(tensor) for node in module.graph.find_nodes(op="placeholder") for tensor in tensors_of(node)}
    return any(buffer_of(t) in given for node in module.graph.output_node().all_input_nodes for t in tensors_of(node))


def _layout(tensor: torch.Tensor) -> object:
    return (tensor.shape, tensor.stride()) if tensor.layout == torch.strided and not tensor.is_nested else None


def name_of(node: Node) -> str:
    return node.target if isinstance(node.target, str) else getattr(node.target, "__name__", "").partition(".")[0]


def mark_backward(node: Node) -> None:
    """Tracing hands this on to each operator that the node becomes."""
    node.meta["custom"] = {**node.meta.get("custom", {}), _BACKWARD: True}


def is_backward(node: Node) -> bool:
    return _BACKWARD in node.meta.get("custom", ()) or bool(node.meta.get("autograd_backward"))


def has_opaque_backward(graph: Graph) -> bool:
    """Say whether an operator's backward was traced apart or is ours, so that its own derivative could be lost."""
    targets = (node.target for node in graph.nodes)
    return any(isinstance(each, HigherOrderOperator) or str(each).startswith("devabs.") for each in targets)


def is_inside_transform(node: Node) -> bool:
    leaves = tree_leaves(value_of(node))
    return any(isinstance(leaf, torch.Tensor) and _functorch.is_functorch_wrapped_tensor(leaf) for leaf in leaves)


def buffer_of(tensor: torch.Tensor) -> str:
    tensor = unwrapped(tensor)
    return str(tensor.untyped_storage()._cdata if torch._C._has_storage(tensor) else id(tensor))


def hint_of(size: Any) -> int | None:
    return size if isinstance(size, int) else size.node.hint


def _region(tensor: torch.Tensor) -> Region | None:
    """Return a tensor's region in bytes, at the sizes of the traced call, or None where that is not known."""
    if tensor.layout != torch.strided or tensor.is_nested or type(tensor).__name__ != "FakeTensor":
        return None
    numbers = [hint_of(n) for n in (tensor.storage_offset(), *tensor.shape, *tensor.stride())]
    if None in numbers:
        return None
    offset, *rest = (n for n in numbers if n is not None)
    unit, rank = tensor.element_size(), tensor.dim()
    dims = tuple((size, stride * unit) for size, stride in zip(rest[:rank], rest[rank:]))
    return Region(buffer_of(tensor), offset * unit, (*dims, (unit, 1)))


@dataclass(frozen=True)
class Facts:
    accesses: tuple[Access, ...]  # Only those that are certain are here.
    written: tuple[Node, ...]
    creates: frozenset[str]
    by_index: bool  # It writes elements that its data chooses.
    by_slice: bool  # It writes a slice of its argument.
    reshapes: bool  # It changes a tensor's metadata in place.
    is_view: bool  # It launches nothing.
    crosses_devices: bool
    waits: bool  # The host waits for its stream.
    hidden_state: bool
    is_plain: bool  # It draws no random numbers and calls no unknown code.
    devices: frozenset[torch.device]


def facts_of(node: Node) -> Facts:
    name, sources = name_of(node), node.all_input_nodes
    written = tuple(sources[position] for position in node.meta.get(WRITTEN, ()))
    inputs, outputs = [t for source in sources for t in tensors_of(source)], tensors_of(node)
    known = set(map(buffer_of, inputs))
    fresh = [tensor for tensor in outputs if buffer_of(tensor) not in known]
    subscript = node.args[1] if node.target in (operator.getitem, operator.setitem) else None
    indices = [leaf for leaf in _index_leaves(subscript) if isinstance(leaf, list) or _is_tensor(leaf)]
    indexed = bool(indices or _INDEXED.match(name))
    waits = name in _WAITS_FOR_DEVICE or bool(node.meta.get("unbacked_bindings"))
    is_opaque = isinstance(node.target, torch._ops.HigherOrderOperator) or node.op == "call_module"
    called = _operator_name(node)
    hidden = called is not None and not declaration_of(called).overlap
    is_view = not (fresh or written or waits or is_opaque or hidden or name.startswith(("_assert", "triton")))

    accesses, where = [], source_line(node)
    for position, source in enumerate(() if is_view or is_opaque else sources):
        only_metadata = _METADATA_ONLY.match(name) and (position > 0 or name.startswith("new_") or "_like" in name)
        for tensor in [] if only_metadata or (indexed and position == 0) else tensors_of(source):
            region = _region(tensor)
            if region and position == 0 and node.target is operator.setitem:
                region = _sliced(region, subscript)
            if region:
                accesses.append(Access(region, "write" if source in written else "read", variable_name(source), where))
    for tensor in [] if "empty" in name else fresh:
        accesses.append(Access(Region(buffer_of(tensor)), "create", variable_name(node), where))

    devices = frozenset(t.device for t in [*(t for t in inputs if t.dim() or t.device.type != "cpu"), *outputs])
    crosses = (
        len(devices) > 1 and not is_opaque and name in ("to", "copy_", "cpu", "type_as", "setitem", *_types(devices))
    )
    blocking = not (node.kwargs.get("non_blocking") or any(argument is True for argument in node.args))
    stays_out = name.startswith("fft_") or (called and any(why_not_captured(called, d.type) for d in devices))
    return Facts(
        accesses=tuple(accesses),
        written=written,
        creates=frozenset(map(buffer_of, fresh)),
        by_index=bool(written) and indexed,
        by_slice=node.target is operator.setitem and not indexed and not _is_everything(subscript),
        reshapes=RESHAPED in node.meta,
        is_view=is_view,
        crosses_devices=crosses,
        waits=waits or (crosses and blocking),
        hidden_state=hidden,
        is_plain=not (hidden or is_opaque or stays_out or _RANDOM.search(name)),
        devices=devices,
    )


def addressed_buffer(node: Node, stays: set[str]) -> str | None:
    """Return the buffer of which a node needs more than a copy of its argument would hold, or needs the argument's
    place in.

    Tensors in the buffers of ``stays`` keep their places from call to call.
    """
    if not name_of(node).startswith("as_strided") or not node.all_input_nodes:
        return None
    source, result = tensors_of(node.all_input_nodes[0])[0], tensors_of(node)[0]
    buffer = buffer_of(source)
    numbers = [n for t in (source, result) for n in (t.storage_offset(), *t.shape, *t.stride())]
    if buffer != buffer_of(result) or not all(isinstance(number, int) for number in numbers):
        return buffer
    is_absolute = names_an_offset(node)
    start = result.storage_offset() - source.storage_offset()
    return buffer if (is_absolute and buffer not in stays) or not 0 <= start <= span(source) - span(result) else None


def names_an_offset(node: Node) -> bool:
    """Answer for an ``as_strided``."""
    position = 4 if name_of(node) == "as_strided_scatter" else 3
    return node.kwargs.get("storage_offset", node.args[position] if len(node.args) > position else None) is not None


def _types(devices: frozenset[torch.device]) -> set[str]:
    return {device.type for device in devices}


def _is_tensor(leaf: object) -> bool:
    return isinstance(leaf, Node) and bool(tensors_of(leaf))


def _index_leaves(subscript: object) -> list[Any]:
    return list(subscript) if isinstance(subscript, tuple) else [subscript]


def _is_everything(subscript: object) -> bool:
    return all(leaf is Ellipsis or leaf == slice(None) for leaf in _index_leaves(subscript))


def _sliced(region: Region, subscript: Any) -> Region | None:
    """Return the part that a subscript of constants and sizes selects.

    It is taken on a stand-in, so as to add no guard.
    """
    sizes: list[Node] = []
    index = torch.fx.node.map_arg(subscript, lambda size: sizes.append(size) or hint_of(value_of(size)))  # type: ignore[func-returns-value]
    if region.offset is None or any(hint_of(value_of(size)) is None for size in sizes):
        return None
    *dims, element = region.dims
    view = torch.empty_strided([size or 0 for size, _ in dims], [stride for _, stride in dims], device="meta")[index]
    return Region(region.buffer, region.offset + int(view.storage_offset()), (*zip(view.shape, view.stride()), element))


def _operator_name(node: Node) -> str | None:
    if isinstance(node.target, torch._ops.OpOverload):
        return node.target._schema.name
    return node.target._qualified_op_name if isinstance(node.target, torch._ops.OpOverloadPacket) else None


def variable_name(node: Node) -> str:
    """Return what the user calls a node's tensor. Dynamo names nodes after variables, and inputs after their paths."""
    while node.op != "placeholder" and (sources := node.all_input_nodes) and node.name.startswith(name_of(node) or "?"):
        if not set(map(buffer_of, tensors_of(node))) & set(map(buffer_of, tensors_of(sources[0]))):
            break
        node = sources[0]  # The view has no name, so its base is named.
    source = getattr(node, "_dynamo_source", None)
    if source is None:
        return node.name
    path = re.sub(r"\._(?:modules|parameters|buffers)\['([^']*)'\]", r".\1", source.name)
    return re.sub(r"^[LG]\['([^']*)'\]", r"\1", path)


def source_line(node: Node) -> str:
    frames = re.findall(r'File "(.*)", line (\d+), in .*\n(?:    (.*))?', node.meta.get("stack_trace") or "")
    if not frames:
        return node.name
    path, number, text = frames[-1]
    return f"{path}:{number}" + (f" (`{text.strip()}`)" if text else "")


def origin_of(node: Node) -> Origin:
    """Dynamo spells a module's path as the code that reaches it, such as ``L['self'].layer1[0].conv2``."""
    stack = [path for path, _ in node.meta.get("nn_module_stack", {}).values()]
    path = re.sub(r"\._modules|^(getattr\()*[LG]\['(self|fn)'\]|[LG](?=\[)|getattr\(", "", stack[-1] if stack else "")
    name = name_of(node).strip("_")
    operation = name[1:] if getattr(operator, name, None) is node.target and name in _IN_PLACE else name
    return Origin(operation, ".".join(re.findall(r"[^][.,'() ]+", path)), source_line(node))


def origins_of(module: torch.fx.GraphModule) -> dict[str, Origin]:
    return {node.name: origin_of(node) for node in module.graph.nodes if node.meta.get("stack_trace")}


def nodes_of(module: GraphModule) -> Iterator[Node]:
    """Yield its nodes, and those of the graphs inside it."""
    return (node for inner in module.modules() if isinstance(inner, GraphModule) for node in inner.graph.nodes)


def functions_of(module: GraphModule) -> list[Any]:
    """Return the functions and the methods of tensors that it calls, each once."""
    called = [node for node in nodes_of(module) if node.op in ("call_function", "call_method")]
    found = [getattr(torch.Tensor, n.target, None) if isinstance(n.target, str) else n.target for n in called]
    return list({id(each): each for each in found}.values())

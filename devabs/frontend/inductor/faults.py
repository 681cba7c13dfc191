"""Keeps Inductor from the fusions, simplifications and patterns that it gets wrong."""

import contextlib
import inspect
from contextvars import ContextVar
from typing import Any

import sympy
import torch
from torch._inductor.pattern_matcher import FailedMatch
from torch._inductor.scheduler import SchedulerNode
from torch._inductor.virtualized import V

from devabs.compat import patches
from devabs.frontend.fx.facts import tensors_of

aten = torch.ops.aten
_is_on = ContextVar("devabs_faults", default=False)
_SHORT = 64  # A block that spans so many elements is cheap, however few of them are used.
_PLACEMENT = {"layout", "device", "pin_memory", "memory_format"}  # These keywords change no value.


def avoided() -> contextlib.AbstractContextManager[None]:
    patches.install(
        fuse_with_store=_fusable_weak_dep,
        modular_indexing=_modular_indexing,
        print_extremes=_print_extremes,
        fuse_foreach=_fuse_foreach,
        reorder_loops=_reorder_loops,
        persistent_reduction=_is_persistent,
        match_call=_match_call,
        apply_patterns=_apply_patterns,
    )
    return patches.holding(_is_on, True)


def _fusable_weak_dep(original: Any, scheduler: Any, dependence: Any, reader: Any, writer: Any) -> bool:
    """A kernel may store into a buffer that it reads only if each element is read where it is stored.

    Inductor renames a buffer at each write, and would compare the store with the reads under the first name alone.
    """
    if not (is_fusable := bool(original(scheduler, dependence, reader, writer))) or not _is_on.get():
        return is_fusable
    (write,) = (each for each in writer.read_writes.writes if each.name == dependence.mutating_buf)
    first_names = scheduler.mutation_real_name
    renamed = (read for read in reader.read_writes.reads if first_names.get(read.name) == first_names[write.name])
    return all(type(read) is type(write) and (read.size, read.index) == (write.size, write.index) for read in renamed)


def _is_persistent(original: Any, kernel: Any) -> bool:
    """A block spans the most that a size can be, and has as many rows as suit the size at hand.

    With a length of 20 that a table bounds by 512, such a kernel is mostly padding, and takes minutes to build.
    """
    if not (is_persistent := bool(original(kernel))) or not _is_on.get() or kernel.features.contains_op("sort"):
        return is_persistent
    size, sizes = kernel.features.reduction_numel, V.graph.sizevars
    return sizes.statically_known_leq(size, max(_SHORT, 4 * sizes.optimization_hint(size)))


def _fuse_foreach(original: Any, producer: Any, consumer: Any) -> bool:
    """The parts of a foreach kernel run side by side, so none may read what another computes.

    Inductor would put a shared operand's producer, such as a clipping factor's, into the first part of its size.
    """
    if not (can_fuse := bool(original(producer, consumer))) or not (_is_on.get() and consumer.is_foreach()):
        return can_fuse
    parts = producer.snodes if producer.is_foreach() else [producer]
    makers = {name: number for number, part in enumerate(parts) for name in part.get_buffer_names()}
    reads = ((number, read.name) for number, part in enumerate(consumer.snodes) for read in part.read_writes.reads)
    links = {(makers[name], number) for number, name in reads if name in makers}
    return all(maker == reader for maker, reader in links) if producer.is_foreach() else len(links) <= 1


def _reorder_loops(original: Any, fused: Any, *dependences: Any) -> bool:
    """Inductor asserts that each member is a single loop nest, though those of a foreach kernel may be fused ones."""
    can_reorder = not _is_on.get() or all(isinstance(member, SchedulerNode) for member in fused.snodes)
    return can_reorder and bool(original(fused, *dependences))


def _modular_indexing(original: Any, base: Any, divisor: Any, modulus: Any) -> Any:
    """torch drops multiples of the modulus from a sum. What is left may then be negative, and so is its remainder in C.

    It sees a minus sign in front of a term, but not one inside, as in the quotient of a flipped index.
    """
    terms = base.args if isinstance(base, sympy.Add) else ()
    may_be_negative = any(not term.is_nonnegative and not term.as_coeff_Mul()[0].is_negative for term in terms)
    return None if may_be_negative else original(base, divisor, modulus)


def _print_extremes(original: Any, printer: Any, extreme: Any) -> str:
    if not _is_on.get() or all(each.is_integer for each in extreme.args):
        return str(original(printer, extreme))
    operands = ", ".join(f"static_cast<double>({printer._print(each)})" for each in extreme.args)
    return f"std::{type(extreme).__name__.lower()}({{{operands}}})"


def _match_call(original: Any, pattern: Any, node: Any, context: Any) -> Any:
    """A pattern would match a call whatever further keywords it has, such as ``dtype`` or ``alpha``, and drop them."""
    if _is_on.get() and _adds_a_host_number_to_a_matmul(node):
        return FailedMatch("addmm takes no bias from the host, as in {}", node)
    if _is_on.get() and _is_for_int8_weights(pattern) and any(each.is_cuda for each in tensors_of(node)):
        return FailedMatch("on CUDA, _weight_int8pack_mm would take a thread for each result of {}", node)
    unnamed = _is_on.get() and getattr(node, "kwargs", {}).keys() - pattern.kwargs.keys() - _PLACEMENT
    if (
        unnamed
        and isinstance(node.target, torch._ops.OpOverload)
        and node.args
        and isinstance(node.args[0], torch.fx.Node)
    ):
        defaults = {parameter.name: parameter.default_value for parameter in node.target._schema.arguments}
        if any(node.kwargs[name] != defaults.get(name) for name in unnamed):
            return FailedMatch("the pattern ignores a keyword of {}", node)
    return original(pattern, node, context)


def _adds_a_host_number_to_a_matmul(node: Any) -> bool:
    if getattr(node, "target", None) is not aten.add.Tensor:
        return False
    devices = {getattr(each.meta.get("val"), "device", None) for each in node.all_input_nodes} - {None}
    return len(devices) > 1 and any(each.target is aten.mm.default for each in node.all_input_nodes)


def _is_for_int8_weights(pattern: Any) -> bool:
    return aten.mul.Tensor in pattern.fns and any(getattr(each, "name", None) == "scales" for each in pattern.args)


def _apply_patterns(original: Any, patterns: Any, *args: Any, **kwargs: Any) -> Any:
    """A stored pattern ignores every integer, such as a softmax's axis or a permute's order.

    Its check traces the pattern again for the operands at hand, but only if it is not given the stored one.
    """
    checks = (entry.extra_check for entries in patterns.patterns.values() for entry in entries if _is_on.get())
    closures = (
        zip(check.__code__.co_freevars, check.__closure__ or ()) for check in checks if inspect.isfunction(check)
    )
    stored = [
        (cell, cell.cell_contents) for closure in closures for name, cell in closure if name == "search_fn_pattern"
    ]
    try:
        for cell, _ in stored:
            cell.cell_contents = None
        return original(patterns, *args, **kwargs)
    finally:
        for cell, pattern in stored:
            cell.cell_contents = pattern

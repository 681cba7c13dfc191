"""What Inductor has made of one graph."""

import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch._inductor import config
from torch._inductor.output_code import CompiledFxGraph

from devabs.frontend.reader.expressions import Unreadable
from devabs.frontend.reader.wrapper import Reading, input_names, read
from devabs.ir.program import Origin
from devabs.runtime import declarations

Boxed = Callable[[list[Any]], Sequence[Any]]
_OWN = {"aten", "prims", "devabs", "inductor"}  # These are namespaces of operators.


@dataclass(frozen=True, eq=False)
class Lowered:
    """One function of a wrapper module that Inductor wrote, with its kernels loaded, or one of the second tier."""

    source: str = field(repr=False)
    namespace: dict[str, Any] | None = field(repr=False)
    stock: Boxed
    device_types: frozenset[str]
    device_indices: frozenset[int]
    arity: int  # This is less than the graph's inputs if AOTAutograd has merged some.
    is_backward: bool = False
    saves: bool = False  # It is a forward, some of whose results go to its backward.
    is_step: bool = False  # It holds a forward and its backward, or an update.
    static: frozenset[int] = frozenset()  # These are parameters and buffers.
    realigned: frozenset[int] = frozenset()
    partly_written: frozenset[int] = frozenset()
    gradients: tuple[int, ...] = ()  # These are what autograd passes to a backward, which no guard has seen.
    checks_indices: bool = True
    fixes_sizes: bool = False  # It is read for the sizes of one call, and serves no others.
    function: str = "call"
    why_eager_kernels: str | None = None  # This is set on the second tier, and is empty if that was asked for.
    origins: Mapping[str, Origin] = field(default_factory=dict, repr=False)  # These go by the names of Dynamo's nodes.

    def device(self, args: Sequence[object]) -> torch.device:
        """Return the device to plan for: the one accelerator in use, else the CPU."""
        found = {a.device for a in args if isinstance(a, torch.Tensor) and a.device.type in self.device_types}
        found |= {torch.device(kind, i) for kind in self.device_types - {"cpu"} for i in self.device_indices}
        accelerators = {device for device in found if device.type not in ("cpu", "meta")}
        if len(accelerators) > 1:
            raise Unreadable(f"it spans the devices {', '.join(sorted(map(str, accelerators)))}")
        return accelerators.pop() if accelerators else torch.device("cpu")

    def body(self, name: str) -> "Lowered":
        """Return a function that this one calls for a branch, a loop or a shared region."""
        assert self.namespace
        none = frozenset[int]()
        return replace(
            self,
            function=name,
            is_step=False,
            stock=self.namespace[name],
            static=none,
            realigned=none,
            partly_written=none,
            gradients=(),
        )

    def key_of_reading(self, args: Sequence[object]) -> object:
        """Return all that a reading depends on, or None if that includes how the program has defined an operator."""
        if self.why_eager_kernels is not None or not _OWN.issuperset(re.findall(r"\btorch\.ops\.(\w+)", self.source)):
            return None

        def seen(value: object) -> object:
            if isinstance(value, torch.Tensor):
                return value.device
            return value if self.fixes_sizes and type(value) is int else type(value)

        given = list(map(seen, args))
        text = re.sub(r"\A# AOT ID.*", "", self.source)  # That line numbers it among the process's compiles.
        return text, self.function, given, self.origins, self.checks_indices, sorted(declarations.current())

    def read(self, args: Sequence[object]) -> Reading:
        if self.namespace is None:
            raise Unreadable("it is not a Python module")
        with config.patch(assert_indirect_indexing=self.checks_indices):
            return read(
                self.source, self.function, self.namespace, args, self.device(args), self.origins, self.fixes_sizes
            )


def lowered(graph: CompiledFxGraph, origins: Mapping[str, Origin]) -> Lowered:
    is_backward = bool(graph.fx_kwargs.get("is_backward"))
    return Lowered(
        source=graph.source_code,
        namespace=_module_of(graph.current_callable),
        stock=graph.current_callable,
        device_types=frozenset(graph.device_types),
        device_indices=frozenset(graph.device_idxs),
        arity=len(input_names(graph.source_code)),
        is_backward=is_backward,
        saves=not is_backward and not graph.fx_kwargs.get("is_inference"),
        # A backward calls the forward's results static too, which only holds for Inductor's own graphs.
        static=frozenset(() if is_backward else graph.fx_kwargs.get("static_input_idxs") or ()),
        realigned=frozenset(graph.inputs_to_check),
        gradients=gradients_among(graph.source_code) if is_backward else (),
        checks_indices=config.assert_indirect_indexing,
        origins=origins,
    )


def gradients_among(source: str) -> tuple[int, ...]:
    return tuple(position for position, name in enumerate(input_names(source)) if name.startswith("tangents_"))


def _module_of(fn: Any) -> dict[str, Any] | None:
    """Return the globals of the generated ``call``, under whatever closures Inductor put around it."""
    if not inspect.isfunction(fn):
        return None
    namespace = fn.__globals__
    if namespace.get("call") is fn:
        return namespace
    inner = (_module_of(cell.cell_contents) for cell in fn.__closure__ or () if cell.cell_contents is not fn)
    return next((found for found in inner if found is not None), None)

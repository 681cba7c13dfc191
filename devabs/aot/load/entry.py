"""One of an exported file's programs, and what its calls must be checked for."""

import dataclasses
import functools
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch

import devabs.runtime.store_part  # noqa: F401  (it registers an operator that files call)
from devabs.aot import structure
from devabs.aot.contents import DEVICE, Contents, Layout
from devabs.aot.load import imports, views
from devabs.compat import settings
from devabs.compat.tensors import (
    ALIGNMENT,
    is_lazy,
    is_plain,
    plain_modes,
)
from devabs.errors import DeviceError, ExportError, UsageError
from devabs.execution.aliasing import Overlap, overlaps_a_mutated
from devabs.execution.binding import bind
from devabs.execution.call import Call, current_call
from devabs.execution.executable import Executable
from devabs.execution.state import FunctionState
from devabs.execution.work import Run
from devabs.ir.program import Program
from devabs.ir.variants import Variant, Variants
from devabs.overrides import DeviceOpOverrides
from devabs.runtime import declarations
from devabs.runtime import device as devices
from devabs.runtime.binaries import LoadedKernel, load_library


def _namespace(contents: Contents, ops: DeviceOpOverrides, index: int) -> dict[str, Any]:
    if missing := [name for name in contents.operators if not imports.is_registered(name)]:
        raise ExportError(f"The function calls {', '.join(missing)}. First import the code that registers that.")
    if contents.binaries and "binary_kernels" not in ops.capabilities:
        raise DeviceError(f"The {ops.name!r} backend has no load_kernel hook. Load the file on {contents.backend}.")
    try:
        kernels = {binary: LoadedKernel(binary, ops, index) for binary in set(contents.binaries.values())}
        return {
            **imports.resolve(contents.imports),
            **{name: load_library(image) for name, image in contents.libraries.items()},
            **{name: kernels[binary] for name, binary in contents.binaries.items()},
        }
    except (OSError, ImportError) as error:
        problem = f"The file's kernels cannot be loaded on {ops.name}:{index}: {error}"
        raise ExportError(f"{problem}. Export it again on this kind of device.") from error


def _as_declared(program: Program, device_type: str) -> Program:
    """What may be captured follows this process's operators and declarations, as well as those of the export."""
    launches = list(program.launches)
    for number, launch in enumerate(launches):
        if "::" in launch.name and (reason := declarations.why_not_captured(launch.name, device_type)):
            launches[number] = dataclasses.replace(launch, uncapturable=launch.uncapturable or reason)
    return dataclasses.replace(program, launches=tuple(launches))


def _variants(contents: Contents, part: Program, whole: Program, *_: object) -> tuple[Variants, Any]:
    if not contents.sizing or part is not whole:
        return Variants.of(part), {}
    row_count, stored = contents.sizing.variants
    programs = [dataclasses.replace(each.program, returns_flag=whole.returns_flag) for each in stored]
    found = [each._replace(program=program) for each, program in zip(stored, programs)]
    return Variants(row_count, (*found, Variant(None, whole))), {}


class Entry:
    def __init__(
        self, contents: Contents, weights: list[torch.Tensor], ops: DeviceOpOverrides, index: int, state: FunctionState
    ) -> None:
        self._contents, self._weights, self._ops, self._state = contents, weights, ops, state
        self._returned = structure.with_classes(contents.returned)
        self._place = place = devices.name_of(ops, index).torch_device
        program, count = _as_declared(contents.program, place.type), len(contents.inputs)
        may_be_misaligned = [not layout.on_host for layout in contents.inputs]
        may_be_misaligned += [not tensor.is_cpu and bool(tensor.data_ptr() % ALIGNMENT) for tensor in weights]
        taken = {position: number for position, number in enumerate(contents.arguments) if number is not None}
        constants = {weight.variable: tensor for weight, tensor in zip(contents.weights, weights) if weight.variable}
        self.executable = Executable(
            program=program,
            namespace={**_namespace(contents, ops, index), **constants, DEVICE: place},
            device=place,
            aligned=frozenset(program.inputs[p] for p, number in taken.items() if may_be_misaligned[number]),
            static=frozenset(program.inputs[position] for position, number in taken.items() if number >= count),
            measurements=contents.measurements,
            vary=functools.partial(_variants, contents),
            partly_mutated=frozenset(program.inputs[p] for p, n in taken.items() if n in contents.partly_written),
        )
        self._arguments = [weights[n - count] if n is not None and n >= count else 0 for n in contents.arguments]
        self._from_inputs = [(position, number) for position, number in taken.items() if number < count]
        self._writes = program.written_inputs()
        self.written = frozenset(taken[position] for position in self._writes)
        varying = {position for position, _ in self._from_inputs if contents.sizing}
        self._overlap = Overlap(frozenset(self._writes), varying)
        self._places = [torch.device("cpu") if layout.on_host else place for layout in contents.inputs]
        self._speculates = state.options.speculate
        self._runs: dict[object, Run] = {settings.current(): bind(self.executable, state, ops, self._speculates)}

    def __call__(self, given: list[tuple[Any, str]], layouts: Sequence[Layout], numbers: Mapping[int, int]) -> Any:
        """``given`` has each tensor with its place among the arguments, and ``numbers`` the sizes by position."""
        contents = self._contents
        inputs = [self._accepted(number, *pair, layouts[number]) for number, pair in enumerate(given)]
        if contents.uses_atomics and torch.are_deterministic_algorithms_enabled():
            _refuse_atomics()
        arguments = self._arguments.copy()
        for position, number in self._from_inputs:
            arguments[position] = inputs[number]
        for position, size in numbers.items():
            arguments[position] = size
        if self.written and self._overlaps(arguments, [tensor for tensor, _ in given], inputs):
            raise UsageError("The function writes a tensor in place that overlaps another. Pass a clone() of one.")
        with plain_modes():
            results = self._run(inputs, arguments)
        for number in self.written:
            if number < len(inputs):
                torch.autograd.graph.increment_version(inputs[number])
        for (tensor, _), taken in zip(given, inputs):
            if taken is not tensor and taken.data_ptr() != tensor.data_ptr():
                results = [views.rebased(result, taken, tensor) for result in results]
        return structure.filled(self._returned, [*(tensor for tensor, _ in given), *self._weights, *results])

    def _overlaps(self, arguments: list[Any], given: list[torch.Tensor], inputs: list[torch.Tensor]) -> bool:
        """An input that was copied into another layout would miss a write to the memory that it came from."""
        copied = [mine for mine, taken in zip(given, inputs) if mine.data_ptr() != taken.data_ptr()]
        return bool(self._overlap(arguments) or (copied and overlaps_a_mutated(arguments + copied, self._writes)))

    def _run(self, inputs: list[torch.Tensor], arguments: list[Any]) -> Sequence[Any]:
        """Launch first, and see where the weights are while the device works."""
        call, speculator = Call(self._state), self._state.speculator
        status, token = self._state.status, current_call.set(call)
        try:
            if self._speculates:
                speculator.begin(call, inputs, {}, devices.chosen_backend.get(), True)
            if (results := speculator.confirm(call, self, arguments)) is not None:
                status.calls += 1
                return results
            runs, replays = status.runs, status.replays
            status.runs += 1
            if (key := settings.current()) not in self._runs:
                self._runs[key] = bind(self.executable, self._state, self._ops, self._speculates)
            results = self._runs[key](arguments)
            speculator.observe(call, self, None)
            status.count_call(runs, replays)
            return results
        finally:
            current_call.reset(token)
            speculator.end(call)

    def _accepted(self, number: int, tensor: Any, where: str, layout: Layout) -> torch.Tensor:
        """Return the input, or a copy in the layout that the kernels read."""
        (dtype, shape, strides, _), place = layout, self._places[number]
        if not is_plain(tensor):
            raise UsageError(f"{where} must be a plain, dense tensor, not a {type(tensor).__name__} of this kind.")
        if tensor.dtype is not dtype or tensor.shape != shape:
            raise UsageError(
                f"{where} was exported with shape {shape} and {dtype}, and has {tuple(tensor.shape)} and "
                f"{tensor.dtype}. Pass such a tensor, or export again for this one."
            )
        if tensor.device != place:
            raise DeviceError(f"{where} is on {tensor.device}, not {place}. Move it with .to({str(place)!r}).")
        if tensor.requires_grad:
            if torch.is_grad_enabled():
                raise UsageError(f"{where} requires grad, and an export has no backward. Call it in torch.no_grad().")
            tensor = tensor.detach()
        if number in self._contents.addressed and tensor.storage_offset():
            raise UsageError(f"{where} must start its storage, since as_strided names an offset in it. Pass a clone().")
        if number in self._contents.partly_written and not tensor.is_cpu and tensor.data_ptr() % ALIGNMENT:
            raise UsageError(f"Part of {where} is written, so it must start at a multiple of {ALIGNMENT} bytes.")
        is_as_stored = not (tensor.is_conj() or is_lazy(tensor))
        if tensor.stride() == strides and is_as_stored:
            return tensor
        if all(size == 1 or ours == theirs for size, ours, theirs in zip(shape, strides, tensor.stride())):
            if is_as_stored:
                return tensor.as_strided(shape, strides)
        if number in self.written or number in self._contents.strided:
            use = "is written in place" if number in self.written else "goes through as_strided or contiguous"
            raise UsageError(f"{where} {use}, so it needs the strides {strides}, not {tensor.stride()}.")
        return torch.empty_strided(shape, strides, dtype=dtype, device=place).copy_(tensor)


def _refuse_atomics() -> None:
    problem = "The file's kernels add up in an order that varies, and torch.use_deterministic_algorithms is on"
    if not torch.is_deterministic_algorithms_warn_only_enabled():
        raise ExportError(f"{problem}. Export the function again in that mode.")
    warnings.warn(f"{problem}.", stacklevel=3)

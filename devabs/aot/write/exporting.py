"""``devabs.export``."""

import contextlib
import inspect
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch

from devabs.aot import file, shared_weights, structure
from devabs.aot.contents import Contents, Layout, Weight
from devabs.aot.load.loaded import Loaded
from devabs.aot.write import dimensions
from devabs.aot.write.cases import Example, traces
from devabs.aot.write.naming import named_tensors
from devabs.aot.write.packing import Packed, pack
from devabs.aot.write.tracing import Seen, refusal, restoring
from devabs.compat.tensors import fork_rng, is_plain
from devabs.errors import DeviceError
from devabs.execution.options import Options
from devabs.jit.function import CompiledFunction
from devabs.overrides import DeviceOpOverrides
from devabs.runtime import device as devices


def export_call(
    compiled: CompiledFunction, args: tuple[Any, ...], kwargs: dict[str, Any], path: object, dynamic_shapes: Any
) -> None:
    file.check_writable(target := file.checked_path(path))
    fn, settings, inputs = compiled._fn, compiled._settings, list[torch.Tensor]()
    examples = list[torch.Tensor]()

    def take(value: Any, where: str) -> int | None:
        if not isinstance(value, torch.Tensor):
            return None
        examples.append(value)
        inputs.append(_plain(value.resolve_conj().resolve_neg(), where).detach().clone())
        return len(inputs) - 1

    with torch.inference_mode(False), torch.no_grad():
        forms = [structure.form_of(args, take, "args"), structure.form_of(kwargs, take, "kwargs")]
        named = named_tensors(fn)
        ops, index = _device(settings.device, [*inputs, *named.values()])
        place = devices.name_of(ops, index).torch_device
        with devices.device_guard(devices.name_of(ops, index)), fork_rng(place):
            varying = dimensions.declared(fn, args, kwargs, dynamic_shapes, examples)
            traced = traces(fn, Example(args, kwargs, inputs, varying), settings)
            for seen in traced:
                _check_addressed(seen, examples)
                if seen.executable.device != place:
                    found = seen.executable.device
                    raise DeviceError(f"The function computes on {found}, not {place}. Move its tensors.")
            given = _given(fn, forms, any(seen.reads_order for seen in traced))
            packs = [pack(seen, varying, ops, index, settings.options.own_kernels) for seen in traced]
            weights, cases = _weights(traced, packs, named), []
            for seen, packed in zip(traced, packs):
                contents = _contents(seen, packed, given, weights, named, ops.name, settings.options)
                cases.append(_with_measurements(contents, weights, list(seen.inputs), ops, index, settings.options))
            file.write(target, replace(cases[0], others=tuple(cases[1:])), place.type, weights)


def _check_addressed(seen: Seen, examples: Sequence[torch.Tensor]) -> None:
    for copy, example in zip(seen.inputs, examples):
        if (has_offset := seen.addressed.get(id(copy))) is not None:
            has_strides = copy.stride() == example.stride() or copy.shape != example.shape
            if not has_strides or (has_offset and example.storage_offset()):
                raise refusal("it takes as_strided of an input that is part of another tensor", "Slice it instead")


def _given(fn: Any, forms: list[structure.Form], reads_order: bool) -> structure.Form:
    """Return the form of the arguments. Keywords may come in any order, unless they end up in a ``**kwargs``."""
    positional, keywords = forms if reads_order else map(structure.in_any_order, forms)
    target = fn.forward if isinstance(fn, torch.nn.Module) else fn
    names = keywords[1] if inspect.isbuiltin(target) or not keywords[1] else inspect.signature(target).parameters
    return ["tuple", [positional, [*keywords[:2], [key for key in keywords[1] if key not in names]]]]


def _plain(tensor: torch.Tensor, what: str) -> torch.Tensor:
    is_lazy = tensor.is_conj() or tensor.is_neg() or tensor.is_meta or tensor.is_quantized
    if not is_plain(tensor) or is_lazy:
        raise refusal(f"{what} is no plain, dense tensor with values", "Convert it to one")
    return tensor


def _device(asked: str | None, tensors: Sequence[Any]) -> tuple[DeviceOpOverrides, int]:
    if asked is not None:
        return devices.resolve(asked)
    places = [tensor.device for tensor in tensors if isinstance(tensor, torch.Tensor) and not tensor.is_meta]
    place = next((place for place in places if place.type != "cpu"), torch.device("cpu"))
    if (ops := devices.backend_running(place.type, devices.chosen_backend.get())) is None:
        raise DeviceError(f"No backend drives {place.type} devices. Install or register one.")
    return ops, ops.current_device() if place.index is None else place.index


def _weights(traced: Sequence[Seen], packs: Sequence[Packed], named: dict[str, Any]) -> list[torch.Tensor]:
    tensors, inputs = dict[int, torch.Tensor](), {id(tensor) for seen in traced for tensor in seen.inputs}
    for seen, packed in zip(traced, packs):
        sizes = dict(seen.assumed.numbers)
        arguments = [value for position, value in enumerate(seen.arguments) if position not in sizes]
        for value in itertools.chain(arguments, packed.constants.values(), _among(seen.returned, named)):
            if not isinstance(value, torch.Tensor) and value != 0:  # A stream that was left out is 0.
                raise refusal(f"its graph takes a {type(value).__name__}", "Pass tensors only")
            if isinstance(value, torch.Tensor) and id(value) not in inputs:
                tensors.setdefault(id(value), _plain(value, "a weight"))
    # A weight that it reads through a view alone is among them, for load_state_dict.
    known = [*tensors.values(), *(t for t in named.values() if isinstance(t, torch.Tensor) and id(t) not in tensors)]
    for group in shared_weights.groups(known):
        if any(id(known[number]) in tensors for number, _ in group):
            tensors |= {id(known[number]): known[number] for number, _ in group}
    return list(tensors.values())


def _contents(
    seen: Seen,
    packed: Packed,
    given: structure.Form,
    weights: list[torch.Tensor],
    named: dict[str, Any],
    backend: str,
    options: Options,
) -> Contents:
    inputs, returned = seen.inputs, _returned(seen, weights)
    if any(_returned(other, weights) != returned for other in seen.elsewhere):
        raise refusal("it returns a size that varies, or results whose nesting does", "Return tensors of that size")
    numbers = {id(tensor): number for number, tensor in enumerate([*inputs, *weights])}
    keys: dict[int, list[str]] = {}
    for name, tensor in named.items():
        keys.setdefault(id(tensor), []).append(name)
    variables = {id(tensor): name for name, tensor in packed.constants.items()}
    taken, strided = zip(seen.executable.program.inputs, seen.arguments), {*seen.addressed, *seen.laid_out}
    return Contents(
        backend=backend,
        streams=options.streams,
        given=given,
        returned=returned,
        inputs=list(map(Layout.of, inputs)),
        weights=[Weight(keys.get(id(tensor), []), Layout.of(tensor), variables.get(id(tensor))) for tensor in weights],
        unused=[name for name, tensor in named.items() if id(tensor) not in numbers],
        arguments=[numbers.get(id(value)) for value in seen.arguments],
        program=packed.program,
        imports=packed.imports,
        operators=sorted(packed.operators),
        libraries=packed.libraries,
        binaries=packed.binaries,
        measurements={},
        shared=shared_weights.groups(weights),
        partly_written=[numbers[id(value)] for name, value in taken if name in seen.executable.partly_mutated],
        strided=[number for number, tensor in enumerate(inputs) if id(tensor) in strided],
        addressed=[number for number, tensor in enumerate(inputs) if seen.addressed.get(id(tensor))],
        uses_atomics=seen.uses_atomics,
        sizing=packed.sizing,
    )


def _among(returned: Any, named: dict[str, Any]) -> Iterator[torch.Tensor]:
    """Yield the weights that are returned as they are, which the graph may never see."""
    found = set[int]()
    structure.form_of(returned, lambda value, _: found.add(id(value)) or 0, "The result", True)  # type: ignore[func-returns-value]
    return (tensor for tensor in named.values() if id(tensor) in found)


def _returned(seen: Seen, weights: list[torch.Tensor]) -> structure.Form:
    values, reached = [*seen.inputs, *weights, *seen.results], [*seen.inputs, *weights]
    program = seen.executable.program
    has_sizes_from_data = any(program.scalars.intersection(launch.defines) for launch in program.launches)

    def number(value: Any, where: str) -> int | None:
        found = [n for n, other in enumerate(values) if other is value and value is not None]
        # AOTAutograd makes views again. Where sizes depend on data, two that are alike now may not be next time.
        if isinstance(value, torch.Tensor) and not found and not has_sizes_from_data:
            found = [n for n, other in enumerate(values) if _identity(other) == _identity(value)]
        if isinstance(value, torch.Tensor) and not found:
            raise refusal(f"{where.lower()} is made outside its graph", "Return a clone() of it")
        reached.extend(values[n] for n in found)
        return found[0] if found else None

    form = structure.form_of(seen.returned, number, "The result", keeps_classes=True)
    if not {_memory(result) for result in seen.results if result is not None} <= set(map(_memory, reached)):
        raise refusal("it keeps a value that it computes in a Python object", "Return it, or write it to a buffer")
    return form


def _identity(value: Any) -> object:
    return isinstance(value, torch.Tensor) and (value.data_ptr(), Layout.of(value), value.is_conj(), value.is_neg())


def _memory(value: Any) -> int:
    return value.untyped_storage().data_ptr() if isinstance(value, torch.Tensor) else id(value)


def _with_measurements(
    contents: Contents,
    weights: list[torch.Tensor],
    inputs: list[torch.Tensor],
    ops: DeviceOpOverrides,
    index: int,
    options: Options,
) -> Contents:
    """Run it as it will be loaded, up to its capture, so that the file holds how many streams its memory allows."""
    loaded = Loaded(contents, [weight.detach() for weight in weights], ops, index, options)
    (entry,) = loaded._entries
    tensors, (args, kwargs) = [*inputs, *weights], structure.filled(contents.given, inputs)
    try:
        for _ in range(2):
            with contextlib.ExitStack() as undo:
                for number in entry.written:
                    undo.enter_context(restoring(tensors[number]))
                loaded(*args, **kwargs)
    finally:
        loaded.release()
    return replace(contents, measurements=entry.executable.all_measurements())

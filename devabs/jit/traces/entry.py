"""One stored frame: what it depends on, its guards, and its code with all that the code calls."""

import dataclasses
import dis
import functools
import uuid
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, cast

import torch
from torch._dynamo import convert_frame, utils
from torch._dynamo.guards import CheckFunctionManager, GuardBuilder
from torch._dynamo.output_graph import OutputGraphCommon, OutputGraphGuardsState
from torch._dynamo.types import GuardedCode
from torch._guards import CompileContext, Guard, GuardsSet, compile_context
from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP
from torch.utils import _device

from devabs.frontend.descriptions import Uncheckable
from devabs.frontend.dynamo import training
from devabs.frontend.guards.conditions import install_condition
from devabs.frontend.guards.reads import Guarded, Reads
from devabs.frontend.inductor.adoption import Kept
from devabs.jit.traces import sizes
from devabs.jit.traces.dependences import Dependences
from devabs.jit.traces.frame import Frame
from devabs.jit.traces.pickling import Pickler, Unpickler
from devabs.jit.traces.steps import Reader, Step


class Header(NamedTuple):
    """This much is read of every entry that might fit. It is plain data."""

    steps: Sequence[Step]
    varied: sizes.Varied
    conditions: Sequence[str]  # These are the guards on symbolic sizes.
    suffix: str  # The names that Dynamo has added to the globals get this at their ends.
    added: Sequence[str]


class _Code(NamedTuple):
    code: Any
    added: dict[str, Any]
    unlisted: dict[str, Any]
    imports: dict[str, str]
    fixed_sizes: Any
    remarks: Any


def pack(frame: Frame, reads: Reads, code: Any, remarks: Any) -> tuple[Header, bytes, list[Kept]]:
    """Call this before the frame runs. Raises ``Uncheckable``."""
    if reads.refusal or not (guarded := reads.guarded):
        raise Uncheckable(reads.refusal or "its guards were not seen")
    dependences, suffix, last = Dependences(frame, reads, guarded), f"_{uuid.uuid4().hex[:16]}", reads.attempts[-1]
    added = sorted(last.added)
    pickler = Pickler(dependences, reads, {name: name + suffix for name in added})
    (on_sizes,) = (guard for guard in guarded.guards if guard.create_fn_name() == "SHAPE_ENV")
    conditions = list(on_sizes.code_list or ())
    guards = [_portable(guard, conditions) for guard in guarded.guards if conditions or guard is not on_sizes]
    layouts = {source: layout for source, layout in guarded.layouts.items() if source in dependences.places}
    pickler.dump(guarded._replace(guards=guards, layouts=layouts))
    values = {name: frame.globals[name] for name in added if name not in (*dependences.reader.bound, guarded.builtins)}
    unlisted = {name: frame.globals[name] for name in _unlisted(frame, reads, code, dependences)}
    pickler.dump(_Code(code, values, unlisted, last.imports, training.fixed_sizes.get(frame.code), remarks))
    varied = sizes.varied(frame, dependences.places, dependences.reader.values)
    return Header(dependences.steps, varied, conditions, suffix, added), pickler.file.getvalue(), pickler.kept


def _portable(guard: Guard, conditions: list[str]) -> tuple[Any, Any, bool]:
    """Return its source, what builds it with no trace at hand, and whether it wants a dict's keys compared."""
    on_sizes = functools.partial(_install_on_sizes, conditions=conditions)
    build = {"TENSOR_MATCH": GuardBuilder.TENSOR_MATCH, "SHAPE_ENV": on_sizes}.get(guard.create_fn_name())
    return guard.originating_source, build or guard.create_fn, getattr(guard, "_force_dict_keys_match", False)


def _install_on_sizes(builder: Any, guard: Guard, conditions: list[str]) -> None:
    install_condition(builder, guard, conditions, SYMPY_INTERP)


def _unlisted(frame: Frame, reads: Reads, code: Any, dependences: Dependences) -> Iterator[str]:
    """Dynamo also leaves objects for its code in the globals without listing them."""
    known = {
        *reads.attempts[-1].imports,
        *reads.attempts[-1].added,
        *(name for each in reads.codes.values() for name in each.co_names),
    }
    known |= {getattr(source, "global_name", "") for source in dependences.places}
    loaded = (each.argval for each in dis.get_instructions(code) if each.opname == "LOAD_GLOBAL")
    return (name for name in loaded if name in frame.globals and name not in known)


def unpack(header: Header, data: bytes, graphs: list[bytes], reader: Reader) -> tuple[GuardedCode, Any] | None:
    """Return the frame's code and the trace's remarks, or None if a guard fails. ``reader`` has taken the steps."""
    frame, unpickler, cleanups = reader.frame, Unpickler(data, reader, graphs), list[Any]()

    def add(values: dict[str, Any]) -> None:
        cleanups.extend(utils.CleanupHook.create(frame.globals, name, value) for name, value in values.items())

    try:
        guards: Guarded = unpickler.load()
        renamed = {name + header.suffix: value for name, value in reader.bound.items() if name in header.added}
        add(renamed | ({guards.builtins: frame.builtins} if guards.builtins else {}))
        frame.globals.update({name: value for name, value in reader.bound.items() if name not in header.added})
        with compile_context(CompileContext(frame.compile_id)):
            manager = _built(frame, guards)
            if not manager.check(frame.locals):
                return None
            stored: _Code = unpickler.load()
        if any(frame.globals.setdefault(name, value) is not value for name, value in stored.unlisted.items()):
            return None
        add(stored.added)
        frame.globals.update({alias: reader.module(name) for alias, name in stored.imports.items()})
        utils.CleanupManager.instance[stored.code], cleanups = cleanups, []
    finally:
        for cleanup in cleanups:
            cleanup()
    utils.orig_code_map[stored.code] = frame.code
    convert_frame.output_codes.add(stored.code)
    sizes.note(frame, header.varied, reader.values)
    if stored.fixed_sizes is not None:
        training.fixed_sizes[frame.code] = stored.fixed_sizes
    annotation = f"Torch-Compiled Region: {frame.compile_id}"
    return GuardedCode(stored.code, manager, frame.compile_id, annotation), stored.remarks


def _built(frame: Frame, guards: Guarded) -> Any:
    """Have Dynamo build the guards on this process's objects, as it would at the end of a trace."""
    found = GuardsSet()
    for source, build, wants_keys in guards.guards:
        found.inner.add(guard := Guard(source, build))
        if wants_keys:
            cast(Any, guard)._force_dict_keys_match = True
    state = OutputGraphGuardsState(
        local_scope=frame.locals,
        global_scope=frame.globals,
        torch_function_mode_stack=utils.get_torch_function_mode_stack(),
        guard_on_key_order=guards.key_order,
        input_source_to_sizes_strides=guards.layouts,
        dual_level=-1,
        functorch_layers=[],
        current_device=_device.CURRENT_DEVICE,
        global_state_guard=torch._C._dynamo.guards.GlobalStateGuard(),
        _guards=found,
        _aotautograd_guards=guards.of_autograd,
        skip_guards_check=True,
        name_of_builtins_dict_key_in_fglobals=guards.builtins,
    )
    if any(field.name == "fx_annotation" for field in dataclasses.fields(state)):
        state.fx_annotation = cast(Any, torch.fx.traceback)._get_current_annotation()
    output = OutputGraphCommon(state)
    output.compiler_fn = frame.compiler_fn
    return CheckFunctionManager(frame.code, output, frame.cache_entries, frame.hooks.guard_fail_fn).guard_manager

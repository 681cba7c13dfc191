"""Hooks our guards into Dynamo."""

import contextlib
from typing import Any

import torch
from torch._dynamo.variables.builder import VariableBuilder

from devabs.compat import patches
from devabs.frontend.guards import float_guards, name_guards, order_guards, reads, remembered, state_guards


def backend_of(output: Any) -> Any:
    backend = getattr(output, "compiler_fn", None)
    while inner := getattr(backend, "_torchdynamo_orig_backend", None) or getattr(backend, "compiler_fn", None):
        backend = inner
    return backend


def is_ours(output: Any) -> bool:
    """Say whether devabs is the backend of a trace."""
    return getattr(backend_of(output), "traces_devabs_streams", False) is True


def _call_module(original: Any, variable: Any, tx: Any, args: Any, kwargs: Any) -> Any:
    if is_ours(tx.output):
        state_guards.guard_global_hooks(tx)
    return original(variable, tx, args, kwargs)


def _load_builtin(original: Any, tx: Any, instruction: Any) -> Any:
    if is_ours(tx.output):
        name_guards.guard_builtin(tx, instruction.argval)
    return original(tx, instruction)


def _wrap_sequence(original: Any, builder: Any, value: Any) -> Any:
    if state_guards.holds_mutables(value) and is_ours(builder.tx.output):
        return state_guards.wrap_by_item(builder, value)
    return original(builder, value)


def _class_attribute(original: Any, variable: Any, tx: Any, name: str) -> Any:
    found = original(variable, tx, name)
    return state_guards.guarded_attribute(tx, variable, name, found) if is_ours(tx.output) else found


def _has_attribute(original: Any, variable: Any, tx: Any, name: str) -> Any:
    if variable.source and is_ours(tx.output):
        state_guards.guard_hasattr(variable.source, name)
    return original(variable, tx, name)


def _instance_has_attribute(original: Any, variable: Any, tx: Any, name: str) -> Any:
    """An object with no source was made by the trace. Its class may gain an attribute that it lacks now."""
    if not variable.source and is_ours(tx.output) and not hasattr(cls := type(variable.value), name):
        if not tx.output.side_effects.has_pending_mutation_of_attr(variable, name):
            state_guards.guard_hasattr(state_guards.source_of(tx, cls), name)
    return original(variable, tx, name)


def _add_guards(original: Any, builder: Any, code_parts: list[str], *args: Any, **kwargs: Any) -> Any:
    if is_ours(builder.check_fn_manager.output_graph):
        code_parts = float_guards.without_tensors(code_parts)
    return original(builder, code_parts, *args, **kwargs)


def _match_tensor(original: Any, builder: Any, made: Any, *args: Any, **kwargs: Any) -> Any:
    """Dynamo's guard asks for the sizes first, and ends the process if a nested tensor then refuses."""
    if is_ours(builder.check_fn_manager.output_graph) and type(builder.get(made)) is torch.Tensor:
        builder.get_guard_manager(made).add_lambda_guard(_is_not_nested, [f"not {made.name}.is_nested"], None)
    return original(builder, made, *args, **kwargs)


def _match_value(original: Any, builder: Any, made: Any, *args: Any, **kwargs: Any) -> Any:
    """0.0 equals -0.0, and gives another quotient."""
    result = original(builder, made, *args, **kwargs)
    if is_ours(builder.check_fn_manager.output_graph) and type(value := builder.get(made)) is float and not value:
        text = value.hex()
        builder.get_guard_manager(made).add_lambda_guard(
            lambda now: now.hex() == text, [f"{made.name}.hex() == {text!r}"], None
        )
    return result


def _is_not_nested(value: Any) -> bool:
    return type(value) is not torch.Tensor or not value.is_nested


def _make_guards(original: Any, manager: Any, f_code: Any, output_graph: Any, *args: Any, **kwargs: Any) -> None:
    with remembered.exact() if is_ours(output_graph) else contextlib.nullcontext():
        original(manager, f_code, output_graph, *args, **kwargs)
    reads.note_guards(output_graph)


def _build_guards(original: Any, manager: Any, *args: Any, **kwargs: Any) -> Any:
    if not is_ours(manager.output_graph):
        return original(manager, *args, **kwargs)
    guards, known, code, output, to_be_saved = args
    orders = [source.make_guard(order_guards.install_order) for source in output.guard_on_key_order]
    guards = [*guards, *state_guards.members_stay_visible(guards, output), *orders]

    def build(some: list[Any]) -> Any:
        return original(manager, some, known, code, output, to_be_saved, **kwargs)

    return build(guards) if to_be_saved else remembered.build(guards, output, build)


def install() -> None:
    patches.install(
        wrap_sequence=_wrap_sequence,
        call_module=_call_module,
        load_builtin=_load_builtin,
        has_attribute=_has_attribute,
        instance_has_attribute=_instance_has_attribute,
        class_attribute=_class_attribute,
        match_tensor=_match_tensor,
        match_value=_match_value,
        add_guards=_add_guards,
        make_guards=_make_guards,
        build_guards=_build_guards,
    )
    VariableBuilder._type_dispatch_impl.cache_clear()  # It holds wrap_listlike.

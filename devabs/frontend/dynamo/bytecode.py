"""Hooks our tracing into Dynamo. Each patch passes straight through unless devabs is the compiling backend."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch._dynamo import config, variables
from torch._dynamo.guards import GuardBuilder
from torch._dynamo.source import AttrSource, LocalSource
from torch._dynamo.variables.builder import VariableBuilder
from torch.nn.parallel import DistributedDataParallel

from devabs.compat import patches
from devabs.frontend.dynamo import (
    as_eager,
    backward,
    bookkeeping,
    consumed_loss,
    data_parallel,
    fast_paths,
    late_text,
    lazy_layers,
    reporters,
    scaler,
    set_up,
    traced_api,
    training,
    weights,
)
from devabs.frontend.dynamo.variables import ContextVariable, ObjectVariable, Tracing, constant, function_of
from devabs.frontend.fx import facts, float_values, positions
from devabs.frontend.guards import hooks, name_guards, reads, state_guards
from devabs.frontend.guards.conditions import guard
from devabs.frontend.guards.hooks import is_ours
from devabs.overrides import registry
from devabs.runtime import device, streams


def _is_traced(value: object) -> bool:
    kind = type(value)  # isinstance would run a lazy object's __class__.
    if issubclass(kind, streams.Stream | streams.Event | torch.Event):
        return True
    return issubclass(kind, torch.Stream) and registry.backend_of(value.device.type) is not None  # type: ignore[attr-defined]


def _wrap(original: Any, builder: Any, value: Any) -> Any:
    reads.note_source(builder.tx.output, builder.source)
    for module in (training, bookkeeping):
        if (found := module.variable_for(builder, value)) is not None:
            return found
    kind = type(value)
    if kind is object and is_ours(builder.tx.output):  # A sentinel has nothing but its identity.
        builder.install_guards(GuardBuilder.ID_MATCH)
    is_context = issubclass(kind, streams.stream | device.device_guard)
    is_native_context = kind.__name__ == "StreamContext" and traced_api.handler_for(kind) is not None
    if not ((is_context or is_native_context or _is_traced(value)) and is_ours(builder.tx.output)):
        return original(builder, value)
    tx, source = builder.tx, builder.source
    if not (is_context or is_native_context):
        return ObjectVariable(tx, value, source)
    guard(f"type({source.name}) is ___devabs_type", ___devabs_type=kind)
    if isinstance(value, device.device_guard):
        guard(f"{source.name}._device == {str(value._device)!r}")
        return ContextVariable(None, value._device)
    field = "_stream" if is_context else "stream"
    inner = VariableBuilder(tx, AttrSource(source, field))(getattr(value, field)).realize()
    return ContextVariable(inner if isinstance(inner, ObjectVariable) else None, None)


def _wrap_float(original: Any, builder: Any, value: float) -> Any:
    """A layer's rate or epsilon that varies would be computed with on the host, which cuts a backward's graph."""
    if not is_ours(builder.tx.output) or isinstance(builder.source, LocalSource):
        return original(builder, value)
    with config.patch(assume_static_by_default=True):
        return original(builder, value)


def _call_function(original: Any, variable: Any, tx: Any, args: Any, kwargs: Any) -> Any:
    is_python = isinstance(variable, variables.UserFunctionVariable | variables.UserMethodVariable)
    if not is_ours(tx.output):
        return original(variable, tx, args, kwargs)
    given = [*(variable.self_args() if is_python else ()), *args]
    called = function_of(variable) if is_python else variable.value
    reads.note_call(variable, called, given, kwargs)
    reporters.break_at_logging(called)
    if handler := traced_api.handler_for(called):
        return handler(tx, *given, **kwargs)
    if (unchanged := as_eager.idle_dropout(called, given, kwargs)) is not None:
        return unchanged
    if any(called is each for each in as_eager.RNNS):
        return as_eager.recurrent(tx, called.__name__, given)
    if is_python and called is DistributedDataParallel.forward and data_parallel.is_traced(tx, given[0].realize()):
        return data_parallel.forward(tx, given[0].realize(), given[1:], kwargs)
    if is_python and (scaled := scaler.trace(tx, called, given, kwargs)) is not None:
        return scaled
    if called is torch.autograd.grad and training.is_on(tx) and not config.trace_autograd_ops:
        return backward.trace_grad(tx, args, kwargs, functools.partial(original, variable))
    if (found := fast_paths.trace(tx, called, given, kwargs, lambda: original(variable, tx, args, kwargs))) is not None:
        return found
    if called is training.take_step:
        return given[0].realize().call_method(tx, "step", given[1:], {})
    state_guards.guard_process_group(called, given)
    if is_python and given:
        state_guards.guard_method(tx, called, given[0])
        state_guards.guard_environment(called, given)
    elif isinstance(variable, variables.UserDefinedClassVariable):
        state_guards.guard_static_methods(tx, variable.value)
    return original(variable, tx, args, kwargs)


def _call_builtin(original: Any, variable: Any, tx: Any, args: Any, kwargs: Any) -> Any:
    tests = {operator.eq: ("==", True), operator.ne: ("==", False), operator.is_: ("is", True)}
    tests[operator.is_not] = ("is", False)
    if variable.fn is round and is_ours(tx.output) and (found := as_eager.rounded_size(tx, args, kwargs)) is not None:
        return found
    if variable.fn in (*tests, operator.not_, bool) and is_ours(tx.output):
        ours = [argument.realize() for argument in args if _holds_object(argument)]
        if ours and len(args) == 1:
            return constant(variable.fn is bool)
        if ours:
            symbol, wanted = tests[variable.fn]
            other = args[1] if args[0].realize() is ours[0] else args[0]
            return constant(ours[0].compare(other.realize(), symbol) == wanted)
    reads.note_builtin(variable.fn, args, result := original(variable, tx, args, kwargs))
    return result


def _holds_object(variable: Any) -> bool:
    """Say so without realising a lazy variable of anything else, which would guard on it."""
    return (
        isinstance(variable.unwrap(), ObjectVariable) if variable.is_realized() else _is_traced(variable.peek_value())
    )


def _call_tensor_method(original: Any, tensor: Any, tx: Any, name: str, args: Any, kwargs: Any) -> Any:
    if name == "record_stream" and is_ours(tx.output):
        return traced_api.record_stream(tx, None, tensor, *args, *kwargs.values())
    if name == "backward" and training.is_on(tx):
        return backward.trace(tx, args, kwargs, lambda: original(tensor, tx, name, args, kwargs))
    return original(tensor, tx, name, args, kwargs)


def _tensor_attribute(original: Any, tensor: Any, tx: Any, name: str) -> Any:
    effects = tx.output.side_effects
    if name == "grad" and is_ours(tx.output):
        if effects.has_pending_mutation_of_attr(tensor, name):
            return effects.load_attr(tensor, name)
        training.note_old_gradient(tensor)
    return original(tensor, tx, name)


def _constant_attribute(original: Any, variable: Any, tx: Any, name: str) -> Any:
    if name == "__class__" and is_ours(tx.output):
        return variables.VariableTracker.build(tx, type(variable.value))
    return original(variable, tx, name)


def _entered(tx: Any) -> Any:
    """Return the context for a ``with`` on what is at the top of the stack. Each has one of its own."""
    subject = tx.stack[-1].realize()
    set_up.check_context(getattr(subject, "value", None))
    if isinstance(subject, ContextVariable):
        return subject.copy()
    if isinstance(subject, ObjectVariable) and subject.device:
        if isinstance(subject.var_getattr(tx, "__enter__"), variables.GetAttrVariable):
            return ContextVariable(subject, None, gives_stream=True)
    return tx.stack[-1]


def _enter_with(original: Any, tx: Any, instruction: Any) -> Any:
    if is_ours(tx.output):
        tx.stack[-1] = _entered(tx)
    return original(tx, instruction)


def _load_special(original: Any, tx: Any, instruction: Any) -> Any:
    """From Python 3.14, ``with`` takes ``__exit__`` from a copy of its subject, then ``__enter__`` from that."""
    if is_ours(tx.output) and tx._load_special_names[instruction.arg] == "__exit__":
        tx.stack[-2] = tx.stack[-1] = _entered(tx)
    return original(tx, instruction)


def _jump_on_truth(original: Any, tx: Any, instruction: Any) -> Any:
    """Trace ``if stream:``. Dynamo knows the truth of its own variables only."""
    if tx.stack and is_ours(tx.output) and _holds_object(tx.stack[-1]):
        if instruction.opname.endswith("OR_POP"):
            return tx.jump(instruction) if "TRUE" in instruction.opname else tx.pop() and None
        tx.stack[-1].realize()
        tx.stack[-1] = constant(True)
    return original(tx, instruction)


def _jump_on_data(original: Any, tx: Any, instruction: Any) -> Any:
    """Trace ``if tensor:``.

    Dynamo leaves every context before it reads the tensor, which it then does on another stream.
    """
    if tx.stack and is_ours(tx.output) and (state := Tracing.of(tx)).contexts and _is_tensor(tx.stack[-1]):
        for stream in filter(None, state.streams.values()):
            state.emit("synchronize_stream", stream)
    return original(tx, instruction)


def _is_tensor(variable: Any) -> bool:
    return isinstance(variable.realize(), variables.TensorVariable)


def _run_node(original: Any, tracer: Any, node: Any, args: Any, kwargs: Any, *rest: Any) -> Any:
    if not is_ours(tracer):
        return original(tracer, node, args, kwargs, *rest)
    name_guards.guard_call(tracer, node)
    if positions.keep_symbolic(node) or float_values.keep_symbolic(node):
        args, kwargs = torch.fx.map_arg((node.args, node.kwargs), facts.value_of)
    result = facts.watching(node, lambda: original(tracer, node, args, kwargs, *rest))
    as_eager.check_checkpoint(tracer.current_tracer, node)
    return result


def _apply_function(original: Any, variable: Any, tx: Any, args: Any, kwargs: Any) -> Any:
    if is_ours(tx.output):
        as_eager.check_custom_function()
    return original(variable, tx, args, kwargs)


def _call_graph(entry: Callable[..., Any], original: Any, codegen: Any, name: str) -> Any:
    output = codegen.tx.output
    if not is_ours(output) or getattr(config, "generate_pycode", False):
        return original(codegen, name)
    paths = weights.Paths(output.graphargs, patches.is_made("graphargs"))
    output.global_scope[name] = entry(output.global_scope[name], paths)
    vars(output)[weights.GIVEN], paths.given = paths.given, []  # They hold the example inputs.
    try:
        return original(codegen, name)
    finally:
        del vars(output)[weights.GIVEN]


def _graphargs(original: Any, output: Any) -> Any:
    return vars(output).get(weights.GIVEN) or original(output)


def install(entry: Callable[..., Any]) -> None:
    """``entry`` wraps each compiled graph."""
    hooks.install()
    lazy_layers.install()
    patches.install(
        wrap=_wrap,
        call_function=_call_function,
        call_method=_call_function,
        call_builtin=_call_builtin,
        call_tensor_method=_call_tensor_method,
        tensor_attribute=_tensor_attribute,
        tensor_getattro=_tensor_attribute,
        constant_attribute=_constant_attribute,
        enter_with=_enter_with,
        load_special=_load_special,
        jump_on_data=_jump_on_data,
        jump_on_truth=_jump_on_truth,
        run_node=_run_node,
        apply_function=_apply_function,
        call_graph=functools.partial(_call_graph, entry),
        check_results=consumed_loss.check_results,
        graphargs=_graphargs,
        format_value=bookkeeping.format_value,
        store_attr=as_eager.store_attr,
        check_new_leaves=backward.check_new_leaves,
        wrap_float=_wrap_float,
        call_logger=bookkeeping.call_logger,
        format_string=late_text.format_string,
        load_attr=bookkeeping.load_attr,
        end_trace=bookkeeping.check,
    )

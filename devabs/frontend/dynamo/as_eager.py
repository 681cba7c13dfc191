"""Traces a few calls differently from Dynamo, whose own tracing of them does not give eager's result."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import torch
from torch._C import _functorch
from torch._dynamo.exc import unimplemented
from torch._dynamo.utils import guard_if_dyn
from torch._dynamo.variables import ConstantVariable, SymNodeVariable, TensorVariable
from torch._dynamo.variables.base import AttributeMutationExisting, VariableTracker, is_side_effect_safe
from torch._functorch.pyfunctorch import retrieve_all_functorch_interpreters
from torch.fx import Node
from torch.nn import functional as F

from devabs.frontend.fx import facts
from devabs.frontend.guards.hooks import is_ours
from devabs.runtime.rnn import dtypes_of, rnn

_DROPOUTS = F.dropout, F.alpha_dropout, F.feature_alpha_dropout, F.dropout1d, F.dropout2d, F.dropout3d
_NATIVE_DROPOUTS = torch.dropout, torch.alpha_dropout, torch.feature_dropout, torch.feature_alpha_dropout
RNNS = torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu
_RANKS = {F.dropout1d: 3, F.dropout2d: 4, F.dropout3d: 5}  # At any other, these reshape or warn.


def break_at(what: str, explanation: str) -> NoReturn:
    unimplemented(gb_type=f"devabs: {what}", context="", explanation=explanation, hints=[])
    raise AssertionError("unreachable")


def idle_dropout(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> VariableTracker | None:
    """Return the input of a dropout that is off. Eager returns that very tensor, and tracing would copy it."""
    if any(function is each for each in _NATIVE_DROPOUTS):
        given = dict(zip(("input", "p", "train"), args)) | dict(kwargs)
        defaults: dict[str, Any] = {}
    elif any(function is each for each in _DROPOUTS):
        parameters = inspect.signature(function).parameters
        given = dict(zip(parameters, args)) | dict(kwargs)
        defaults = {name: parameter.default for name, parameter in parameters.items()}
    else:
        return None
    if "input" not in given or type(tensor := given["input"].realize()) is not TensorVariable:
        return None
    known = {name: each.as_python_constant() if each.is_python_constant() else None for name, each in given.items()}
    rate, training = (defaults | known).get("p"), (defaults | known).get("training", known.get("train"))
    if training is not False and "p" in given and isinstance(varying := given["p"].realize(), SymNodeVariable):
        rate = varying.evaluate_expr()  # The operator would be specialized for it in any case.
    is_valid = rate is None or (isinstance(rate, int | float) and 0 <= rate <= 1)
    return (
        tensor
        if is_valid and (rate == 0 or training is False) and _RANKS.get(function, tensor.ndim) == tensor.ndim
        else None
    )


def rounded_size(tx: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> VariableTracker | None:
    """torch takes any rounding of a symbolic integer to do nothing, also to tens or hundreds."""
    number, digits, *_ = *args, *kwargs.values(), None, None
    if digits is None or not isinstance(number.realize(), SymNodeVariable) or number.python_type() is not int:
        return None
    return tx.inline_user_function_return(VariableTracker.build(tx, _round), [number, digits], {})


def _round(number: int, digits: int | None) -> int:
    """A tie goes to the even multiple."""
    if digits is None or digits >= 0:
        return number
    unit = 10**-digits
    return (number + unit // 2 - 1 + number // unit % 2) // unit * unit


def recurrent(tx: Any, kind: str, args: Sequence[Any]) -> VariableTracker:
    """Trace a call of ``torch.lstm`` or its like as one operator."""
    if len(args) != 9 or not args[3].is_python_constant():
        break_at("packed sequence", "A recurrent network's sizes then depend on data on the host.")
    x, states, weights, *settings = args
    has_biases, layers, dropout, trains, both_ways, batch_first = map(guard_if_dyn, settings)
    given = ([x], states.unpack_var_sequence(tx) if kind == "lstm" else [states], weights.unpack_var_sequence(tx))
    (first,), *lists = ([facts.value_of(each.as_proxy().node) for each in some] for some in given)
    found = dtypes_of(first, lists[0], lists[1], kind, has_biases, layers, both_ways)
    dtypes = " ".join(str(dtype).removeprefix("torch.") for dtype in found)
    settings = [kind, has_biases, layers, both_ways, batch_first, dropout * trains, dtypes]
    constants = [VariableTracker.build(tx, each) for each in settings]
    return tx.inline_user_function_return(VariableTracker.build(tx, _recurrent), [x, states, weights, *constants], {})


def _recurrent(x: Any, states: Any, weights: Any, kind: str, *settings: Any) -> Any:
    """With dropout it goes layer by layer, since the operator's backward could not draw the same numbers again."""
    biases, layers, both, batch_first, rate, dtypes = settings
    states, x = list(states) if kind == "lstm" else [states], x.transpose(0, 1) if batch_first else x
    autocast = torch.get_autocast_dtype(x.device.type) if torch.is_autocast_enabled(x.device.type) else None
    if rate and layers > 1:
        ways, count, ends = 1 + both, len(weights) // layers, []
        for n in range(layers):
            given = [state[n * ways : (n + 1) * ways] for state in states], weights[n * count : (n + 1) * count]
            x, *end = rnn(F.dropout(x, rate) if n else x, *given, kind, biases, 1, both, autocast, dtypes)
            ends.append(end)
        last = [torch.cat(each) for each in zip(*ends)]
    else:
        x, *last = rnn(x, states, weights, kind, biases, layers, both, autocast, dtypes)
    return x.transpose(0, 1) if batch_first else x, *last


def check_custom_function() -> None:
    """Under a transform that differentiates, Dynamo would follow the function's forward, and skip its own rules."""
    kinds = {interpreter.key() for interpreter in retrieve_all_functorch_interpreters()}
    if kinds & {_functorch.TransformType.Grad, _functorch.TransformType.Jvp}:
        break_at("autograd.Function under torch.func", "Its own backward or jvp cannot be traced there.")


def check_checkpoint(tracer: Any, node: Node) -> None:
    """Eager runs a checkpoint's body again in the backward, and so repeats its writes. A compiled one would not."""
    while tracer is not None and "checkpoint" not in str(tracer.source_target):
        tracer = tracer.parent
    if tracer is None or not torch.is_grad_enabled():
        return
    outside = {facts.buffer_of(t) for each in tracer.graph.find_nodes(op="placeholder") for t in facts.tensors_of(each)}
    if any(facts.buffer_of(t) in outside for each in facts.targets_of(node) for t in facts.tensors_of(each)):
        break_at("checkpoint", "Its body updates a tensor, such as a batch norm's statistics, which eager does twice.")


def store_attr(original: Any, effects: Any, holder: Any, name: str, value: Any, *args: Any, **kwargs: Any) -> None:
    """In a checkpoint, torch allows a change to an outer object that is undone, but only a change to a constant."""
    is_outside = isinstance(holder.mutation_type, AttributeMutationExisting) and not is_side_effect_safe(
        holder.mutation_type
    )
    if not (is_outside and is_ours(effects.output_graph_weakref())) or value.is_python_constant():
        return original(effects, holder, name, value, *args, **kwargs)
    original(effects, holder, name, ConstantVariable.create("something else"), *args, **kwargs)
    effects.store_attr_mutations[holder][name] = value
    return None

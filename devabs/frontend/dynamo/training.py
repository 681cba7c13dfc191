"""Traces the steps of optimizers and schedulers, so that a training step is one graph."""

import functools
from collections.abc import Iterable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch._dynamo.exc import TensorifyScalarRestartAnalysis, unimplemented
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import AttrSource, DictGetItemSource, GetItemSource
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.utils import ExactWeakKeyDictionary
from torch._dynamo.variables import GetAttrVariable, TensorVariable, TupleVariable, UserDefinedObjectVariable
from torch._dynamo.variables.base import VariableTracker
from torch._dynamo.variables.builder import GraphArg
from torch.fx import GraphModule
from torch.fx.experimental.symbolic_shapes import free_symbols
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from devabs.frontend.dynamo.variables import constant
from devabs.frontend.fx import facts
from devabs.frontend.guards.conditions import guard
from devabs.frontend.guards.hooks import backend_of
from devabs.frontend.optim import nodes, schedulers
from devabs.frontend.optim.rules import RULES
from devabs.frontend.optim.step import Step, have_counts_apart, is_a_count, is_torchs, rule_of, why_not_traced

# Dynamo's log outlives a restart. Under this name it says why each kind of call runs apart.
_REFUSED = "_devabs_refused"
_TAKEN = "_devabs_stepped"  # Its output has the variables that have stepped under this name, in order.
# For each code object, this has the inputs' sizes in its latest graph of fixed sizes.
fixed_sizes = ExactWeakKeyDictionary()
_GETATTR = "var_getattr" if hasattr(UserDefinedObjectVariable, "var_getattr") else "tp_getattro_impl"


def is_on(tx: Any) -> bool:
    """It is off in torch's own frames, which are traced only when the user compiles ``optimizer.step`` itself."""
    root = tx.output.root_tx
    is_torchs_frame = root.f_globals.get("__name__", "").startswith("torch.optim")
    return getattr(backend_of(tx.output), "traces_training", False) is True and not is_torchs_frame


def restart_without(reason: str, calls: Sequence[str] = ("backward", "grad", "optimizer", "scheduler")) -> NoReturn:
    """Have Dynamo trace the frame again, with a graph break at each call of these kinds."""
    log = InstructionTranslator.current_tx().speculation_log
    vars(log).setdefault(_REFUSED, {}).update(dict.fromkeys(calls, reason))
    log.clear()  # The next trace may take another way. It finds its other breaks again.
    raise TensorifyScalarRestartAnalysis(restart_reason=reason)  # This is the one kind that a backend may raise.


def refuse(call: str, reason: str) -> NoReturn:
    unimplemented(gb_type=f"devabs: {call} runs apart", context="", explanation=f"{reason}.", hints=[])
    raise AssertionError("unreachable")


def why_refused(tx: Any, kind: str) -> str | None:
    return getattr(tx.output.root_tx.speculation_log, _REFUSED, {}).get(kind)


def check_place(tx: Any, call: str, kind: str) -> None:
    if reason := why_refused(tx, kind):
        refuse(call, reason)
    if not tx.output.is_root_tracer():
        refuse(call, "it is inside a branch, a loop or a region")


def check_steps(module: GraphModule) -> None:
    """At the end of a trace, make sure that it has seen nothing of what its steps change on the host.

    The host's part runs beside the graph. A value that the frame has read, before or after, would be out of date.
    """
    output = InstructionTranslator.current_tx().output
    taken = vars(output).get(_TAKEN, [])
    for position, variable in enumerate(taken):
        if reason := variable.why_seen(output.side_effects) or variable.guard_step(taken[position + 1 :]):
            restart_without(reason, [variable.kind])
    _guard_counts([variable for variable in taken if variable.kind == "optimizer"], module)


def _guard_counts(optimizers: list[Any], module: GraphModule) -> None:
    """The host counts steps in tensors of its own. Another optimizer, or the graph, must not have the same ones."""
    arguments = [node.meta["grapharg"] for node in module.graph.find_nodes(op="placeholder")]
    scalars = [each for each in arguments if each.source and not each.pass_arg_as_tensor and is_a_count(each.example)]
    if not optimizers or len(optimizers) + len(scalars) == 1:
        return
    are_apart = functools.partial(have_counts_apart, [variable.traced for variable in optimizers])
    if not are_apart(*(variable.value for variable in optimizers), *(each.example for each in scalars)):
        restart_without("its state is shared with another optimizer, or the function uses its count", ["optimizer"])
    names = ", ".join(each.source.name for each in (*optimizers, *scalars))
    guard(f"___devabs_apart({names})", ___devabs_apart=are_apart)


def spare_fixed_sizes(module: GraphModule, has_settled: bool) -> None:
    """Keep a graph for any sizes from taking the calls that an earlier one was compiled for.

    Dynamo tries its latest first. So after one smaller batch, every step would run slower kernels. If the first size
    was only one of many, its graph would hold a second set of activations for nothing.
    """
    inputs = module.graph.find_nodes(op="placeholder")
    if not all("grapharg" in node.meta for node in inputs):  # It is one of the parts into which DDP splits a graph.
        return
    sizes = {
        node.meta["grapharg"].source.name: value.shape
        for node in inputs
        if isinstance(value := facts.value_of(node), Tensor) and node.meta["grapharg"].source
    }
    code, varying = InstructionTranslator.current_tx().f_code, {n for n in sizes if free_symbols(sizes[n])}
    if not varying:
        fixed_sizes[code] = {name: tuple(map(facts.hint_of, shape)) for name, shape in sizes.items()}
    elif has_settled and varying <= (fixed := fixed_sizes.get(code, {})).keys():
        if any(tuple(map(facts.hint_of, sizes[name])) != fixed[name] for name in varying):
            guard(" or ".join(f"{name}.shape != {fixed[name]}" for name in sorted(varying)))


def note_old_gradient(tensor: Any) -> None:
    """The frame may load it again after its graph."""
    tensor.as_proxy().node.meta[nodes.OLD_GRADIENT_IS_READ] = True


def variable_for(builder: Any, value: Any) -> Any:
    """Return ours for an optimizer, or for a scheduler whose step can join the graph. Otherwise None."""
    is_scheduler = issubclass(type(value), LRScheduler) and rule_of(type(vars(value).get("optimizer")))
    if not ((issubclass(type(value), Optimizer) or is_scheduler) and is_on(builder.tx)):
        return None
    builder.install_guards(GuardBuilder.TYPE_MATCH)
    variable = (_Scheduler if is_scheduler else TracedOptimizer)(value, source=builder.source)
    if not (is_scheduler or rule_of(type(value))) and isinstance(vars(value).get("optimizer"), Optimizer):
        variable.own = ()  # It wraps another, as Accelerate's does, so its methods are traced as any Python is.
    return builder.tx.output.side_effects.track_object_existing(value, variable)


class _Stepped(UserDefinedObjectVariable):
    kind: str
    own: tuple[str, ...] = ("step",)
    asked: frozenset[str] = frozenset()
    given: Any = None  # This is its placeholder.

    def _getattr(self, tx: Any, name: str) -> VariableTracker:
        if name in self.own:
            return GetAttrVariable(self, name)
        self.asked |= {name}
        return getattr(super(), _GETATTR)(tx, name)

    var_getattr = tp_getattro_impl = _getattr

    def call_method(self, tx: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> VariableTracker:
        if name not in self.own:
            return super().call_method(tx, name, args, kwargs)
        check_place(tx, call := f"{type(self.value).__name__}.{name}()", self.kind if name == "step" else "backward")
        if reason := getattr(self, f"_{name}")(tx, *args, **kwargs):
            refuse(call, reason)
        return constant(None)

    def _add_node(self, tx: Any, target: Any, *operands: Any) -> Any:
        if self.given is None:
            self.given = tx.output.root_tracer.create_graph_input("stepped", object, 0, source=self.source)
            self.given.node.meta["grapharg"] = GraphArg(self.source, 0, False, None, False)
        vars(tx.output).setdefault(_TAKEN, []).append(self)
        return tx.output.create_proxy("call_function", target, (self.given, *operands), {}).node


def _is_modified(effects: Any, values: Iterable[Any]) -> bool:
    return any(value in effects and effects.is_modified(effects[value]) for value in values)


class TracedOptimizer(_Stepped):
    kind = "optimizer"
    own: tuple[str, ...] = "step", "zero_grad"
    traced: Any = None  # This is its ``Step``.

    def _with_weights(self, tx: Any, function: Any, *args: VariableTracker) -> Any:
        """Call a function with each group's list of weights. The groups stay unseen, so that ``why_seen`` can tell."""
        groups = AttrSource(self.source, "param_groups")
        install_guard(groups.make_guard(GuardBuilder.SEQUENCE_LENGTH))
        lists = [
            VariableTracker.build(tx, group["params"], DictGetItemSource(GetItemSource(groups, number), "params"))
            for number, group in enumerate(self.value.param_groups)
        ]
        return tx.inline_user_function_return(VariableTracker.build(tx, function), [TupleVariable(lists), *args], {})

    def _why_changed(self, effects: Any) -> str | None:
        groups = self.value.param_groups
        parts = self.value, groups, *groups, *(group["params"] for group in groups)
        return "the function has changed its settings" if _is_modified(effects, parts) else None

    def _zero_grad(self, tx: Any, set_to_none: VariableTracker | None = None) -> str | None:
        if not _has_its_zero_grad(self.value):
            return "it has been replaced"
        guard(f"___devabs_zeroes({self.source.name})", ___devabs_zeroes=_has_its_zero_grad)
        set_to_none = constant(True) if set_to_none is None else set_to_none
        if self._why_changed(tx.output.side_effects):
            groups = getattr(self, _GETATTR)(tx, "param_groups")
            tx.inline_user_function_return(VariableTracker.build(tx, _zero_grad_of_groups), [groups, set_to_none], {})
        else:
            self._with_weights(tx, _zero_grad, set_to_none)
        return None

    def _step(self, tx: Any, closure: VariableTracker | None = None) -> str | None:
        is_none = closure is None or (closure.is_python_constant() and closure.as_python_constant() is None)
        return self.traced_step(tx, None) if is_none else "it is given a closure"

    def pairs(self, tx: Any) -> list[list[list[Any]]]:
        """Return each group's weights with their gradients."""
        groups = [group.items for group in self._with_weights(tx, _gradients).items]
        return [[[item.realize() for item in pair.items] for pair in group] for group in groups]

    def traced_step(self, tx: Any, found_inf: Any) -> str | None:
        """Return why it cannot join the graph, or None once it has. ``found_inf`` is a scaler's."""
        optimizer, effects = self.value, tx.output.side_effects
        if not rule_of(type(optimizer)):
            return f"only the updates of {', '.join(kind.__name__ for kind in RULES)} can join a graph"
        if reason := why_not_traced(optimizer) or self._why_changed(effects) or self.why_seen(effects):
            return reason
        if self.traced:
            return "it has stepped once in this graph already"
        pairs = self.pairs(tx)
        stepped = [[n for n, (_, grad) in enumerate(group) if isinstance(grad, TensorVariable)] for group in pairs]
        step = Step(optimizer, stepped)
        if reason := step.why_unfit(optimizer):
            return reason
        ordered = [pairs[cohort.group][place] for cohort in step.cohorts for place in cohort.members]
        if any(weight.dtype != grad.dtype for weight, grad in ordered):
            return "a gradient's dtype is not its weight's"
        weights, grads = ([pair[side].as_proxy() for pair in ordered] for side in (0, 1))
        self.traced, node = (
            step,
            self._add_node(tx, nodes.optimizer_step, weights, grads, found_inf and found_inf.as_proxy()),
        )
        node.meta[nodes.SKIPS_ON_DEVICE] = getattr(optimizer, "_step_supports_amp_scaling", False)
        node.meta[nodes.STEP] = step, step.examples(optimizer) if ordered else []
        return None

    def why_seen(self, effects: Any) -> str | None:
        """The first step adds to the dicts of the state."""
        is_seen = any(part in effects for part in (self.value.state, *self.value.state.values()))
        is_asked = not self.asked.isdisjoint(("state", "_opt_called", "__dict__"))
        return "the function reads or changes its state" if is_seen or is_asked else None

    def guard_step(self, later: list[Any]) -> None:
        guard(f"not ___devabs_unfit({self.source.name})", ___devabs_unfit=self.traced.why_unfit)


class _Scheduler(_Stepped):
    kind = "scheduler"

    def _step(self, tx: Any, *args: Any, **kwargs: Any) -> str | None:
        effects = tx.output.side_effects
        existing = (each for each in effects.id_to_variable.values() if each.source and not each.is_tensor())
        if args or kwargs:
            return "it takes arguments"
        if any(effects.is_modified(each) for each in existing):
            return "the function has changed Python objects before it, which it may read"
        if reason := schedulers.why_not_joined(self.value, False, is_tracing=True) or self.why_seen(effects):
            return reason
        self._add_node(tx, nodes.scheduler_step)
        return None

    def why_seen(self, effects: Any) -> str | None:
        traced = [effects[each] for each in schedulers.family(self.value) if each in effects]
        is_asked = any(getattr(each, "asked", True) for each in traced)
        is_seen = any(group in effects for group in self.value.optimizer.param_groups)
        return "the function reads or changes what it sets" if is_asked or is_seen else None

    def guard_step(self, later: list[Any]) -> str | None:
        precedes = any(each.kind == "optimizer" for each in later)
        guard(f"not ___devabs_apart({self.source.name}, {precedes})", ___devabs_apart=schedulers.why_not_joined)
        return schedulers.why_not_joined(self.value, precedes)


@torch.compiler.disable
def _in_eager(optimizer: Any, closure: Any) -> Any:
    optimizer._opt_called = True  # A scheduler's wrapper would note this.
    return type(optimizer).step(optimizer, closure)


def take_step(optimizer: Any, closure: Any) -> Any:
    """A trace takes this for ``optimizer.step``, which may be the compiled function that calls it."""
    return _in_eager(optimizer, closure)


def _has_its_zero_grad(optimizer: Any) -> bool:
    method = getattr(type(optimizer).zero_grad, "__wrapped__", None)
    return "zero_grad" not in vars(optimizer) and is_torchs(method, "optimizer")


def _zero_grad(lists: Any, set_to_none: bool) -> None:
    for weights in lists:
        for weight in weights:
            if set_to_none:
                weight.grad = None
            elif weight.grad is not None:
                weight.grad.zero_()


def _zero_grad_of_groups(groups: Any, set_to_none: bool) -> None:
    _zero_grad([group["params"] for group in groups], set_to_none)


def _gradients(lists: Any) -> Any:
    return [[(weight, weight.grad) for weight in weights] for weights in lists]

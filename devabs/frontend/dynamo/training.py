"""Traces the steps of optimizers and schedulers, so that a training step is one graph."""

from collections.abc import Sequence
from typing import Any, NoReturn

from torch import Tensor
from torch._dynamo.exc import TensorifyScalarRestartAnalysis, unimplemented
from torch._dynamo.guards import GuardBuilder
from torch._dynamo.source import AttrSource
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.utils import ExactWeakKeyDictionary
from torch._dynamo.variables import GetAttrVariable, TensorVariable, UserDefinedObjectVariable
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
from devabs.frontend.optim import nodes
from devabs.frontend.optim.rules import RULES
from devabs.frontend.optim.step import Step, is_torchs, why_not_traced

_REFUSED = "_devabs_refused"  # on Dynamo's log, which outlives a restart
_TAKEN = "_devabs_stepped"  # on its output: the ids of the optimizers that have stepped
_fixed = ExactWeakKeyDictionary()  # by code, the inputs' sizes in its latest graph of fixed sizes
_GETATTR = "var_getattr" if hasattr(UserDefinedObjectVariable, "var_getattr") else "tp_getattro_impl"


def is_on(tx: Any) -> bool:
    """Not in torch's own frames, which are traced only when the user compiles ``optimizer.step`` itself."""
    root = tx.output.root_tx
    is_torchs_frame = root.f_globals.get("__name__", "").startswith("torch.optim")
    return getattr(backend_of(tx.output), "traces_training", False) is True and not is_torchs_frame


def restart_without(reason: str) -> NoReturn:
    """From the backend: have Dynamo trace the frame again, with a graph break at each of these calls."""
    setattr(InstructionTranslator.current_tx().speculation_log, _REFUSED, reason)
    raise TensorifyScalarRestartAnalysis(restart_reason=reason)  # the one kind that a backend may raise


def refuse(call: str, reason: str) -> NoReturn:
    unimplemented(gb_type=f"devabs: {call} runs apart", context="", explanation=f"{reason}.", hints=[])
    raise AssertionError("unreachable")


def check_place(tx: Any, call: str) -> None:
    if reason := getattr(tx.output.root_tx.speculation_log, _REFUSED, None):
        refuse(call, reason)
    if not tx.output.is_root_tracer():
        refuse(call, "it is inside a branch, a loop or a region")


def spare_fixed_sizes(module: GraphModule) -> None:
    """Keep a graph for any sizes from taking the calls that an earlier one was compiled for.

    Dynamo tries its latest first. So after one smaller batch, every step would run slower kernels.
    """
    sizes = {
        node.meta["grapharg"].source.name: value.shape
        for node in module.graph.find_nodes(op="placeholder")
        if isinstance(value := facts.value_of(node), Tensor) and node.meta["grapharg"].source
    }
    code, varying = InstructionTranslator.current_tx().f_code, {n for n in sizes if free_symbols(sizes[n])}
    if not varying:
        _fixed[code] = sizes
    elif varying <= (fixed := _fixed.get(code, {})).keys():
        if any(tuple(map(facts.hint_of, sizes[name])) != fixed[name] for name in varying):
            guard(" or ".join(f"{name}.shape != {tuple(fixed[name])}" for name in sorted(varying)))


def note_old_gradient(tensor: Any) -> None:
    """The frame may load it again after its graph."""
    tensor.as_proxy().node.meta[nodes.OLD_GRADIENT_IS_READ] = True


def variable_for(builder: Any, value: Any) -> Any:
    """Ours for an optimizer, or for a scheduler whose step can join the graph. Otherwise None."""
    is_scheduler = issubclass(type(value), LRScheduler) and type(vars(value).get("optimizer")) in RULES
    if not ((issubclass(type(value), Optimizer) or is_scheduler) and is_on(builder.tx)):
        return None
    builder.install_guards(GuardBuilder.TYPE_MATCH)
    variable = (_Scheduler if is_scheduler else _Optimizer)(value, source=builder.source)
    return builder.tx.output.side_effects.track_object_existing(value, variable)


def _stale(tx: Any) -> dict[int, Any]:
    """By id, the objects that a step of this trace will change only later. Each has the attributes, or None for all."""
    return vars(tx.output).setdefault("_devabs_stale", {})


class _Stepped(UserDefinedObjectVariable):
    own: tuple[str, ...] = ("step",)
    asked: frozenset[str] = frozenset()
    given: Any = None  # its placeholder

    def _getattr(self, tx: Any, name: str) -> VariableTracker:
        if name in self.own:
            return GetAttrVariable(self, name)
        stale = _stale(tx).get(id(self.value), ())
        if stale is None or name in stale:
            refuse(f"reading {name}", "a step in this graph changes it")
        self.asked |= {name}
        return getattr(super(), _GETATTR)(tx, name)

    var_getattr = tp_getattro_impl = _getattr

    def call_method(self, tx: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> VariableTracker:
        if name not in self.own:
            return super().call_method(tx, name, args, kwargs)
        check_place(tx, call := f"{type(self.value).__name__}.{name}()")
        if reason := getattr(self, f"_{name}")(tx, *args, **kwargs):
            refuse(call, reason)
        return constant(None)

    def _as_input(self, tx: Any) -> Any:
        if self.given is None:
            self.given = tx.output.root_tracer.create_graph_input("stepped", object, 0, source=self.source)
            self.given.node.meta["grapharg"] = GraphArg(self.source, 0, False, None, False)
        return self.given


class _Optimizer(_Stepped):
    own = ("step", "zero_grad")

    def _inlined(self, tx: Any, function: Any, *args: VariableTracker) -> Any:
        stale = _stale(tx).pop(id(self.value), ())  # no step changes which parameters it has
        try:
            groups = getattr(self, _GETATTR)(tx, "param_groups")
            return tx.inline_user_function_return(VariableTracker.build(tx, function), [groups, *args], {})
        finally:
            _stale(tx)[id(self.value)] = stale

    def _zero_grad(self, tx: Any, set_to_none: VariableTracker | None = None) -> str | None:
        if not _has_its_zero_grad(self.value):
            return "it has been replaced"
        guard(f"___devabs_zeroes({self.source.name})", ___devabs_zeroes=_has_its_zero_grad)
        self._inlined(tx, _zero_grad, constant(True) if set_to_none is None else set_to_none)
        return None

    def _step(self, tx: Any, closure: VariableTracker | None = None) -> str | None:
        optimizer, effects = self.value, tx.output.side_effects
        if type(optimizer) not in RULES:
            return f"only the updates of {', '.join(kind.__name__ for kind in RULES)} can join a graph"
        if closure is not None and not (closure.is_python_constant() and closure.as_python_constant() is None):
            return "it is given a closure"
        if reason := why_not_traced(optimizer):
            return reason
        parts = optimizer, optimizer.param_groups, *optimizer.param_groups, optimizer.state
        if "state" in self.asked or any(part in effects and effects.is_modified(effects[part]) for part in parts):
            return "the function has changed its settings, or read its state"
        if id(optimizer) in vars(tx.output).get(_TAKEN, ()):
            return "it has stepped once in this graph already"
        groups = [group.items for group in self._inlined(tx, _gradients).items]
        pairs = [[[item.realize() for item in pair.items] for pair in group] for group in groups]
        stepped = [[n for n, (_, grad) in enumerate(group) if isinstance(grad, TensorVariable)] for group in pairs]
        step = Step(optimizer, stepped)
        if reason := step.why_unfit(optimizer):
            return reason
        guard(f"not ___devabs_unfit({self.source.name})", ___devabs_unfit=step.why_unfit)
        ordered = [pairs[cohort.group][place] for cohort in step.cohorts for place in cohort.members]
        weights, grads = ([pair[side].as_proxy() for pair in ordered] for side in (0, 1))
        proxy = tx.output.create_proxy("call_function", nodes.optimizer_step, (self._as_input(tx), weights, grads), {})
        proxy.node.meta[nodes.STEP] = step, step.examples(optimizer) if ordered else []
        vars(tx.output).setdefault(_TAKEN, set()).add(id(optimizer))
        if _stale(tx)[id(optimizer)] is not None:
            _stale(tx)[id(optimizer)] = ("state", "_opt_called")
        return None


class _Scheduler(_Stepped):
    def _step(self, tx: Any, *args: Any, **kwargs: Any) -> str | None:
        effects, optimizer = tx.output.side_effects, self.value.optimizer
        existing = (each for each in effects.id_to_variable.values() if each.source and not each.is_tensor())
        if args or kwargs:
            return "it takes arguments"
        if any(effects.is_modified(each) for each in existing):
            return "the function has changed Python objects before it, which it may read"
        if tx.output.side_effects.id_to_variable.get(id(optimizer)) is None:
            VariableTracker.build(tx, optimizer, AttrSource(self.source, "optimizer")).realize()
        tx.output.create_proxy("call_function", nodes.scheduler_step, (self._as_input(tx),), {})
        _stale(tx).update(dict.fromkeys([id(self.value), id(optimizer)]))
        return None


def _has_its_zero_grad(optimizer: Any) -> bool:
    method = getattr(type(optimizer).zero_grad, "__wrapped__", None)
    return "zero_grad" not in vars(optimizer) and is_torchs(method, "optimizer")


def _zero_grad(groups: Any, set_to_none: bool) -> None:
    for group in groups:
        for weight in group["params"]:
            if set_to_none:
                weight.grad = None
            elif weight.grad is not None:
                weight.grad.zero_()


def _gradients(groups: Any) -> Any:
    return [[(weight, weight.grad) for weight in group["params"]] for group in groups]

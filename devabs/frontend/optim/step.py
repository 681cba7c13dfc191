"""One traced call of ``optimizer.step()``: what it assumes, what the host does for it, and what its graph does.

The optimizer's state stays as eager keeps it, with counts of steps on the host unless it is fused or capturable. It is
made on the first call, outside the graph, so that call needs no compile of its own.
"""

import inspect
import numbers
import weakref
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor
from torch.optim import optimizer as base

from devabs.compat.tensors import is_dense, is_plain
from devabs.frontend.optim import fused
from devabs.frontend.optim.memory import Counts, Known, Table
from devabs.frontend.optim.rules import OVERWRITES_GRAD, RULES, Flags, Rule

COMPILED_FOR = "_devabs_optimizer"  # A compiled ``step`` has its optimizer under this name.
# Up to so many tensors are updated by Inductor's kernels, which take in clipping and casts but are slow to compile.
_FEW = 32
_changing: weakref.WeakSet[Any] = weakref.WeakSet()  # These optimizers have changed what a fused kernel builds in.
_PLAIN = {float, int}
_UNEVEN = "its parameters have taken different numbers of steps"


class Cohort(NamedTuple):
    """Parameters of one group that have taken as many steps."""

    group: int
    flags: Flags
    members: tuple[int, ...]  # These are their places in the group.

    @property
    def counts_on_device(self) -> bool:
        return bool(self.flags & {"fused", "capturable"})


def rule_of(cls: type[Any]) -> Rule | None:
    """A subclass has its base's, unless it changes the step."""
    for known in filter(RULES.__contains__, cls.__mro__):
        if cls is known:
            return RULES[known]
        step = inspect.unwrap(cls.step, stop=lambda function: not is_torchs(function, "optimizer"))
        is_alike = step is inspect.unwrap(known.step) and cls._init_group is known._init_group  # type: ignore[attr-defined]
        return RULES[known] if is_alike else None
    return None


def why_not_traced(optimizer: Any) -> str | None:
    """This is asked of every call."""
    own, rule = vars(optimizer).get("step"), rule_of(type(optimizer))
    assert rule
    is_ours = getattr(own, COMPILED_FOR, None) is optimizer
    if not (own is None or is_ours or (is_torchs(own, "lr_scheduler") and own.__wrapped__ is type(optimizer).step)):
        return "its step has been replaced"
    if not is_torchs(type(optimizer).step, "optimizer"):
        return "the step of its class has been replaced"
    hooks = optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks
    if any(hooks) or base._global_optimizer_pre_hooks or base._global_optimizer_post_hooks:
        return "it has hooks"
    if "grad_scale" in vars(optimizer) or "found_inf" in vars(optimizer):
        return "a GradScaler is stepping it"
    for group in optimizer.param_groups:
        values = [*map(group.__getitem__, rule.numbers), *group.get("betas", ())]
        are_numbers = _PLAIN.issuperset(map(type, values)) or all(isinstance(v, numbers.Real) for v in values)
        if group.get("differentiable") or not are_numbers:
            return "it is differentiable, or a hyperparameter is a tensor"
    return None


def is_torchs(function: Any, module: str) -> bool:
    """Tell by its globals, since a wrapper takes the name of what it wraps."""
    return bool(getattr(function, "__globals__", {}).get("__name__") == f"torch.optim.{module}")


def _may_fuse(optimizer: Any, weights: Sequence[Tensor]) -> bool:
    """torch's kernels take the rate in float32. A scheduler that cycles the momentum notes its bounds in each group."""
    cycles = optimizer in _changing or any("max_momentum" in group for group in optimizer.param_groups)
    devices = base._get_fused_kernels_supported_devices()
    is_supported = all(each.dtype != torch.float64 and each.device.type in devices for each in weights)
    return len(weights) > _FEW and is_supported and not cycles


def _flags(rule: Rule, group: Any) -> Flags:
    flags = frozenset(filter(group.get, rule.switches))
    return flags | {OVERWRITES_GRAD} if "nesterov" in flags and _adds_to_the_gradient(flags, group) else flags


def _adds_to_the_gradient(flags: Flags, group: Any) -> bool:
    """torch's foreach SGD adds Nesterov's momentum to ``.grad`` itself, unless it has made a copy to work on."""
    foreach, fused = group["foreach"], group["fused"]
    if foreach is None and fused is None:
        foreach = base._default_to_fused_or_foreach(group["params"][:1], differentiable=False)[1]
    return bool(foreach) and "momentum" in flags and flags.isdisjoint(("weight_decay", "maximize"))


class Step:
    """``stepped`` has, for each group, the places of the parameters with gradients. It holds none of their tensors."""

    def __init__(self, optimizer: Any, stepped: Sequence[Sequence[int]]) -> None:
        self._rule, self.cohorts = cast(Rule, rule_of(type(optimizer))), list[Cohort]()
        self._sizes = [len(group["params"]) for group in optimizer.param_groups]
        for number, (group, places) in enumerate(zip(optimizer.param_groups, stepped)):
            whole, by_count = Cohort(number, _flags(self._rule, group), ()), dict[float, list[int]]()
            for place in places:
                by_count.setdefault(self._count(whole, optimizer.state.get(group["params"][place])), []).append(place)
            self.cohorts += [whole._replace(members=tuple(members)) for members in by_count.values()]
        weights = [weight for cohort in self.cohorts for weight in self._weights(optimizer, cohort)]
        self._device = weights[0].device if weights else None
        self._dtype = torch.float64 if any(weight.dtype == torch.float64 for weight in weights) else torch.float32
        self._fused = self._fused_calls(optimizer) if _may_fuse(optimizer, weights) else None
        self._known: weakref.WeakKeyDictionary[Any, Known] = weakref.WeakKeyDictionary()

    def __getstate__(self) -> dict[str, Any]:
        kind = next(kind for kind, rule in RULES.items() if rule is self._rule)
        return vars(self) | {"_rule": kind, "_known": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _rule=RULES[state["_rule"]], _known=weakref.WeakKeyDictionary())

    def _fused_calls(self, optimizer: Any) -> list[Any] | None:
        calls = [self._rule.fused(cohort.flags, optimizer.param_groups[cohort.group]) for cohort in self.cohorts]
        return calls if all(calls) else None

    def _keys(self, cohort: Cohort) -> list[str]:
        """Return the keys of the state that is among the graph's inputs."""
        return ["step"] * cohort.counts_on_device + self._rule.state(cohort.flags)

    @staticmethod
    def _weights(optimizer: Any, cohort: Cohort) -> Iterator[Tensor]:
        return map(optimizer.param_groups[cohort.group]["params"].__getitem__, cohort.members)

    def _counts_on_host(self, cohort: Cohort) -> bool:
        return self._rule.counts and not cohort.counts_on_device

    def _count(self, cohort: Cohort, state: Any) -> float:
        """Return the steps that a parameter has taken, or 1 for any where the host does not count them."""
        if self._counts_on_host(cohort):
            return state["step"].item() if state else 0
        return bool(state) and all(state.get(key) is not None for key in self._keys(cohort))

    def why_unfit(self, optimizer: Any) -> str | None:
        """This is the guard. Dynamo's own cover the parameters and the gradients."""
        if reason := why_not_traced(optimizer):
            return reason
        groups = optimizer.param_groups
        is_known = (known := self._known.get(optimizer)) is not None and known.is_current(optimizer)
        if known and not is_known:
            known.state = None  # ``inputs`` then learns it again.
        if not is_known and [len(group["params"]) for group in groups] != self._sizes:
            return "its groups have changed"
        for cohort in self.cohorts:
            if _flags(self._rule, groups[cohort.group]) != cohort.flags:
                return "a setting has changed"
        if self._fused and self._fused_calls(optimizer) != self._fused:
            if known is not None:  # Otherwise this step was traced for another optimizer, perhaps in another process.
                _changing.add(optimizer)
            return "a setting has changed"
        if not (known and is_known):
            return self._why_state_unfit(optimizer)
        return _UNEVEN if any(counts and counts.common() is None for counts in known.counts) else None

    def _why_state_unfit(self, optimizer: Any) -> str | None:
        for cohort in self.cohorts:
            if not any(states := list(map(optimizer.state.get, self._weights(optimizer, cohort)))):
                continue
            if not all(states):
                return _UNEVEN
            if self._counts_on_host(cohort):
                steps = [state.get("step") for state in states]
                if not all(is_a_count(step) and step.dtype == steps[0].dtype for step in steps):
                    return "its steps are not counted on the host"
                if len({step.data_ptr() for step in steps}) < len(steps) or Counts(steps).common() is None:
                    return _UNEVEN
            if any(type(state.get(key)) is not Tensor for state in states for key in self._keys(cohort)):
                return "its state is incomplete"
        return self._why_unlike(optimizer)

    def _why_unlike(self, optimizer: Any) -> str | None:
        weights = [id(weight) for cohort in self.cohorts for weight in self._weights(optimizer, cohort)]
        if len(set(weights)) < len(weights):
            return "a parameter is listed twice"
        for cohort in self.cohorts:
            for weight in self._weights(optimizer, cohort):
                if not (is_plain(weight) and weight.is_floating_point() and is_dense(weight)):
                    return "a parameter is not a dense tensor of real numbers"
                if weight.device != self._device:
                    return "its parameters are on several devices"
                state = optimizer.state.get(weight)
                for key in self._keys(cohort) if state else ():
                    if _layout(state[key]) != _layout(self._new(key, cohort, weight, "meta"), weight.device):
                        return f"its {key} is not laid out as its parameter is"
        return None

    def _new(self, key: str, cohort: Cohort, weight: Tensor, device: Any) -> Tensor:
        if key != "step":
            return torch.zeros_like(weight, device=device, requires_grad=False)
        dtype = base._get_scalar_dtype(is_fused="fused" in cohort.flags)
        return torch.zeros((), dtype=dtype, device=device if cohort.counts_on_device else "cpu")

    def examples(self, optimizer: Any) -> list[Tensor]:
        """Return meta tensors like what ``inputs`` gives."""
        rows = [[1.0, *self._rule.row(optimizer.param_groups[cohort.group], 1)] for cohort in self.cohorts]
        pairs = ((cohort, weight) for cohort in self.cohorts for weight in self._weights(optimizer, cohort))
        states = [self._new(key, cohort, weight, "meta") for cohort, weight in pairs for key in self._keys(cohort)]
        return [torch.tensor(rows, dtype=self._dtype, device="meta"), *states]

    def inputs(self, optimizer: Any) -> list[Tensor]:
        """Return a row for each cohort, of 1 and the hyperparameters, then the state, which is made if need be."""
        known, are_new = self._known.get(optimizer), set[Cohort]()
        if not (known and known.state) or (tensors := known.state.tensors(optimizer.state)) is None:
            are_new = {c for c in self.cohorts if not optimizer.state.get(next(self._weights(optimizer, c)))}
            known, tensors = self._learn(optimizer)
        known.new_cohorts = are_new
        if "step" in vars(optimizer):  # A scheduler's wrapper would note this, to warn of the wrong order.
            optimizer._opt_called = True
        rows, groups = [], optimizer.param_groups
        for cohort, counts in zip(self.cohorts, known.counts):
            taken = counts.common() if counts else cohort not in are_new  # This is as ``_count`` has it.
            rows.append([1.0, *self._rule.row(groups[cohort.group], (taken or 0) + 1)])
        return [known.table.holding(rows), *tensors] if self.cohorts else []

    def _learn(self, optimizer: Any) -> tuple[Known, list[Tensor]]:
        states, tensors, steps = [], list[Tensor](), list[list[Tensor]]()
        for cohort in self.cohorts:
            keys, own = self._keys(cohort), []
            for weight in self._weights(optimizer, cohort) if keys else ():
                if not (state := optimizer.state[weight]):
                    for key in ["step"] * self._rule.counts + self._rule.state(cohort.flags):
                        state[key] = self._new(key, cohort, weight, weight.device)
                own.append(state)
                tensors += map(state.__getitem__, keys)
            states += own
            steps.append([state["step"] for state in own if self._counts_on_host(cohort)])
        table = old.table if (old := self._known.get(optimizer)) else Table(self._dtype, self._device)
        known = self._known[optimizer] = Known(optimizer, states, tensors, steps, table)
        return known, tensors

    def taken(self, optimizer: Any) -> None:
        """This is the host's part, once the graph is launched."""
        for counts in filter(None, self._known[optimizer].counts):
            counts.advance()

    def not_taken(self, optimizer: Any) -> None:
        """Drop the state that ``inputs`` has made for a graph that then failed."""
        for cohort in self._known[optimizer].new_cohorts:
            for weight in self._weights(optimizer, cohort):
                optimizer.state.pop(weight, None)

    def addresses_of_counts(self, optimizer: Any) -> set[int]:
        """Return where the host counts, and the id of the dict in which it will make new state."""
        if (known := self._known.get(optimizer)) and known.state:
            found = [address for counts in known.counts if counts for address in counts.addresses()]
        else:
            found = [state["step"].data_ptr() for state in optimizer.state.values() if is_a_count(state.get("step"))]
        return {*found, id(optimizer.state)}

    def update(
        self, weights: Sequence[Tensor], grads: Sequence[Tensor], inputs: Sequence[Tensor], found_inf: Tensor | None
    ) -> None:
        """This is the graph's part, without gradients. The weights are in the order of the cohorts."""
        pairs, given = zip(weights, grads), iter(inputs[1:])
        members = [
            [dict(zip(("weight", "grad", *self._keys(cohort)), chain(next(pairs), given))) for _ in cohort.members]
            for cohort in self.cohorts
        ]
        with torch._C._DisableAutocast():
            if steps := [stored["step"] for each in members for stored in each if "step" in stored]:
                torch._foreach_add_(steps, 1 if found_inf is None else [(~found_inf).to(steps[0].dtype)] * len(steps))
            for number, (cohort, each, (_, *row)) in enumerate(zip(self.cohorts, members, inputs[0])):
                if self._fused and all(_layout(one["weight"])[:3] == _layout(one["grad"])[:3] for one in each):
                    self._update_together(cohort, self._fused[number], each, row, found_inf)
                else:
                    for stored in each:
                        self._update_one(cohort.flags, stored, row, found_inf)

    def _update_one(self, flags: Flags, stored: dict[str, Tensor], row: list[Tensor], found_inf: Tensor | None) -> None:
        """torch's kernels compute in float32 what they store in half precision."""
        dtype = torch.promote_types(stored["weight"].dtype, torch.float32)
        wide = {key: tensor if key == "step" else tensor.to(dtype) for key, tensor in stored.items()}
        for key, value in self._rule.update(flags, wide, *row).items():
            stored[key].copy_(value if found_inf is None else torch.where(found_inf, wide[key], value))

    def _update_together(
        self, cohort: Cohort, call: Any, members: list[dict[str, Tensor]], row: list[Tensor], found_inf: Tensor | None
    ) -> None:
        """A row begins with the rate, and Adam's ends with the host's count."""
        for dtype in dict.fromkeys(stored["weight"].dtype for stored in members):
            of = {key: [each[key] for each in members if each["weight"].dtype == dtype] for key in members[0]}
            written = [of[key] for key in ("weight", *self._rule.state(cohort.flags))]
            steps, skip = of.get("step", row[-1:] * self._rule.counts), None if found_inf is None else found_inf.float()
            fused.update(call[0], call[1], written, of["grad"], steps, row[0], skip)

    @property
    def is_fused(self) -> bool:
        return bool(self._fused)

    @property
    def overwrites_gradients(self) -> bool:
        return any(OVERWRITES_GRAD in cohort.flags for cohort in self.cohorts)


def have_counts_apart(steps: Sequence[Step], *values: Any) -> bool:
    """This is a guard. ``values`` are the optimizers of these steps, and then some tensors."""
    counts = list(map(Step.addresses_of_counts, steps, values))
    counts.append({tensor.data_ptr() for tensor in values[len(steps) :]})
    return len(set().union(*counts)) == sum(map(len, counts))


def is_a_count(step: Any) -> bool:
    is_float = type(step) is Tensor and step.dtype in (torch.float32, torch.float64)
    return is_float and step.is_cpu and step.numel() == 1


def _layout(tensor: Tensor, device: torch.device | None = None) -> tuple[object, ...]:
    strides = [stride for size, stride in zip(tensor.shape, tensor.stride()) if size > 1]
    return tensor.shape, strides, tensor.dtype, device or tensor.device, tensor.requires_grad

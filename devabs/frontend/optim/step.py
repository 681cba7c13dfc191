"""One traced call of ``optimizer.step()``: what it assumes, what the host does for it, and what its graph does.

The optimizer's state stays as eager keeps it, with counts of steps on the host unless it is fused or capturable. It is
made on the first call, outside the graph, so that call needs no compile of its own.
"""

import numbers
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import optimizer as base

from devabs.compat.tensors import is_dense, is_plain, layout_check
from devabs.frontend.optim.rules import RULES, Flags, Rule

_UNEVEN = "its parameters have taken different numbers of steps"


class Cohort(NamedTuple):
    """Parameters of one group that have taken as many steps."""

    group: int
    flags: Flags
    members: tuple[int, ...]  # their places in the group

    @property
    def counts_on_device(self) -> bool:
        return bool(self.flags & {"fused", "capturable"})


def why_not_traced(optimizer: Any) -> str | None:
    """What is asked of every call."""
    own, rule = vars(optimizer).get("step"), RULES[type(optimizer)]
    if own is not None and not (is_torchs(own, "lr_scheduler") and own.__wrapped__ is type(optimizer).step):
        return "its step has been replaced"
    if not is_torchs(type(optimizer).step, "optimizer"):
        return "the step of its class has been replaced"
    hooks = optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks
    if any(hooks) or base._global_optimizer_pre_hooks or base._global_optimizer_post_hooks:
        return "it has hooks"
    if hasattr(optimizer, "grad_scale") or hasattr(optimizer, "found_inf"):
        return "a GradScaler is stepping it"
    for group in optimizer.param_groups:
        values = [*map(group.__getitem__, rule.numbers), *group.get("betas", ())]
        if group.get("differentiable") or not all(type(v) is float or isinstance(v, numbers.Real) for v in values):
            return "it is differentiable, or a hyperparameter is a tensor"
    return None


def is_torchs(function: Any, module: str) -> bool:
    """By its globals, since a wrapper takes the name of what it wraps."""
    return bool(getattr(function, "__globals__", {}).get("__name__") == f"torch.optim.{module}")


def _flags(rule: Rule, group: Any) -> Flags:
    return frozenset(name for name in rule.switches if group.get(name))


class Step:
    """``stepped`` has, for each group, the places of the parameters with gradients. It holds none of their tensors."""

    def __init__(self, optimizer: Any, stepped: Sequence[Sequence[int]]) -> None:
        self._rule, self.cohorts = RULES[type(optimizer)], list[Cohort]()
        self._sizes = [len(group["params"]) for group in optimizer.param_groups]
        for number, (group, places) in enumerate(zip(optimizer.param_groups, stepped)):
            whole, by_count = Cohort(number, _flags(self._rule, group), ()), dict[float, list[int]]()
            for place in places:
                by_count.setdefault(self._count(whole, optimizer.state.get(group["params"][place])), []).append(place)
            self.cohorts += [whole._replace(members=tuple(members)) for members in by_count.values()]
        weights = [weight for cohort in self.cohorts for weight in self._weights(optimizer, cohort)]
        self._device = weights[0].device if weights else None
        self._dtype = torch.float64 if any(weight.dtype == torch.float64 for weight in weights) else torch.float32
        self._has_layouts: Any = None

    def _keys(self, cohort: Cohort) -> list[str]:
        """Of the state that is among the graph's inputs."""
        return ["step"] * cohort.counts_on_device + self._rule.state(cohort.flags)

    @staticmethod
    def _weights(optimizer: Any, cohort: Cohort) -> Iterator[Tensor]:
        return map(optimizer.param_groups[cohort.group]["params"].__getitem__, cohort.members)

    def _counts_on_host(self, cohort: Cohort) -> bool:
        return self._rule.counts and not cohort.counts_on_device

    def _count(self, cohort: Cohort, state: Any) -> float:
        """The steps that a parameter has taken, or 1 for any where the host does not count them."""
        if self._counts_on_host(cohort):
            return state["step"].item() if state else 0
        return bool(state) and all(state.get(key) is not None for key in self._keys(cohort))

    def why_unfit(self, optimizer: Any) -> str | None:
        """The guard. Dynamo's own cover the parameters and the gradients."""
        if reason := why_not_traced(optimizer):
            return reason
        if [len(group["params"]) for group in optimizer.param_groups] != self._sizes:
            return "its groups have changed"
        tensors = []
        for cohort in self.cohorts:
            if _flags(self._rule, optimizer.param_groups[cohort.group]) != cohort.flags:
                return "a setting has changed"
            states, keys = list(map(optimizer.state.get, self._weights(optimizer, cohort))), self._keys(cohort)
            if not any(states):
                continue
            if not all(states):
                return _UNEVEN
            if self._counts_on_host(cohort):
                steps = [state.get("step") for state in states]
                if not all(type(step) is Tensor and step.is_cpu for step in steps):
                    return "its steps are not counted on the host"
                if len(set(map(Tensor.item, steps))) > 1:
                    return _UNEVEN
            tensors += [state.get(key) for state in states for key in keys]
        if set(map(type, tensors)) - {Tensor}:
            return "its state is incomplete"
        if not (self._has_layouts and self._has_layouts[0] == len(tensors) and self._has_layouts[1](*tensors)):
            if reason := self._why_unlike(optimizer):
                return reason
            is_whole = len(tensors) == sum(len(cohort.members) * len(self._keys(cohort)) for cohort in self.cohorts)
            self._has_layouts = (len(tensors), layout_check(tensors)) if is_whole else None
        return None

    def _why_unlike(self, optimizer: Any) -> str | None:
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
        """Meta tensors like what ``inputs`` gives."""
        rows = [self._rule.row(optimizer.param_groups[cohort.group], 1) for cohort in self.cohorts]
        pairs = ((cohort, weight) for cohort in self.cohorts for weight in self._weights(optimizer, cohort))
        states = [self._new(key, cohort, weight, "meta") for cohort, weight in pairs for key in self._keys(cohort)]
        return [torch.tensor(rows, dtype=self._dtype, device="meta"), *states]

    def inputs(self, optimizer: Any) -> list[Tensor]:
        """A row of hyperparameters for each cohort, then the state, which is made if it is not there."""
        rows, found = [], list[Tensor]()
        for cohort in self.cohorts:
            keys, weights = self._keys(cohort), list(self._weights(optimizer, cohort))
            count = self._count(cohort, optimizer.state.get(weights[0]))
            rows.append(self._rule.row(optimizer.param_groups[cohort.group], count + 1))
            for weight in weights if keys else ():
                if not (state := optimizer.state[weight]):
                    for key in ["step"] * self._rule.counts + self._rule.state(cohort.flags):
                        state[key] = self._new(key, cohort, weight, weight.device)
                found += map(state.__getitem__, keys)
        table = torch.tensor(rows, dtype=self._dtype, device="cpu")
        return [table.to(self._device, non_blocking=True), *found]

    def taken(self, optimizer: Any) -> None:
        """The host's part, once the graph is launched."""
        if "step" in vars(optimizer):  # a scheduler's wrapper would note this, to warn of the wrong order
            optimizer._opt_called = True
        counted = [cohort for cohort in self.cohorts if self._counts_on_host(cohort)]
        if steps := [optimizer.state[w]["step"] for cohort in counted for w in self._weights(optimizer, cohort)]:
            torch._foreach_add_(steps, torch.ones((), device="cpu"), alpha=1)

    def update(self, weights: Sequence[Tensor], grads: Sequence[Tensor], inputs: Sequence[Tensor]) -> None:
        """The graph's part. The weights are in the order of the cohorts."""
        pairs, given, work = zip(weights, grads), iter(inputs[1:]), list[tuple[Any, ...]]()
        for cohort, row in zip(self.cohorts, inputs[0]):
            work += [(cohort.flags, *next(pairs), dict(zip(self._keys(cohort), given)), *row) for _ in cohort.members]
        with torch.no_grad(), torch._C._DisableAutocast():
            if steps := [each[3]["step"] for each in work if "step" in each[3]]:
                torch._foreach_add_(steps, 1)
            for each in work:
                self._rule.update(*each)


def _layout(tensor: Tensor, device: torch.device | None = None) -> object:
    strides = [stride for size, stride in zip(tensor.shape, tensor.stride()) if size > 1]
    return tensor.shape, strides, tensor.dtype, device or tensor.device, tensor.requires_grad

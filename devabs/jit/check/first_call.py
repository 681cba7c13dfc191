"""Decides when a graph is tried beside eager, and keeps the verdicts."""

import dataclasses
import functools
import operator
import re
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch.fx import GraphModule

from devabs.compat.tensors import is_plain, span, versions_of
from devabs.execution.call import current_call
from devabs.execution.status import Status
from devabs.frontend.fx import facts
from devabs.frontend.inductor.options import cache_folder
from devabs.jit.autograd.backward import Ends
from devabs.jit.check.reference import HasEffects, copies_of, is_copied
from devabs.jit.check.trial import Trial, autocast_on
from devabs.pipeline import cache
from devabs.report import progress
from devabs.runtime.device import backend_running, chosen_backend

_MOST_BYTES = 4 << 30  # This bounds the copies on a device that does not say what is free.
_COPIES = 4  # So many sets of them can be alive together.
_TRUSTED = "torch", "operator", "_operator", "math", "builtins", "devabs", "einops"  # Their functions have no effects.
_COMMENT = re.compile(r"(?m)^# .*")  # A wrapper's first line numbers it among the process's compiles.

Watch = Callable[[Sequence[Any]], object]


def key_for(module: GraphModule, sources: Sequence[str]) -> str:
    """Return what the verdicts on a graph and its wrappers are stored under."""
    return cache.digest(module.code, [_COMMENT.sub("", each) for each in sources], torch.__version__, _own_code())


class FirstCall:
    """Checks one graph, and tells ``on_fault`` of a fault. It waits for a backward during so many ``forwards``."""

    def __init__(
        self,
        module: GraphModule,
        compiled: Callable[..., Any],
        names: Sequence[str],
        written: frozenset[int],
        key: str | None,  # With none, no verdict is stored.
        forwards: int,
        on_fault: Callable[[str], None],
    ) -> None:
        self._module, self._compiled, self._written, self._on_fault = module, compiled, written, on_fault
        self._names, self.key = names, key
        self._has_tried = self._has_differentiated = False
        self._forwards_left = forwards

    def before(self, args: Sequence[Any], status: Status, differentiates: bool = False) -> Watch | None:
        """Check the results if that is still to do. Return what to give the call's own, if gradients are to follow."""
        forwards, self._forwards_left = self._forwards_left, 0
        if not self._has_tried and (is_right := self._recall("results")) is not None:
            self._has_tried = True
            if not is_right:
                return None
        if self._has_tried and not (differentiates and self._recall("gradients") is None):
            return None
        trial = _why_not_repeated(self._module) or self._trial(args)
        if isinstance(trial, str):
            status.not_checked(trial)
            return None
        if not self._has_tried:
            self._has_tried = True
            if not self._judge("results", trial.forward, status):
                return None
        ends = Ends(args)
        if not (differentiates and ends.edges) or self._recall("gradients") is not None:
            return None
        trial = dataclasses.replace(trial, args=copies_of(args, self._written))
        hook = functools.partial(self._after_backward, [trial], versions_of(trial.args), status)

        def watch(results: Sequence[Any]) -> None:
            if ends.hook(hook, results):
                self._forwards_left = forwards - 1

        return watch

    @property
    def is_pending(self) -> bool:
        return self._forwards_left > 0

    def _after_backward(
        self,
        held: list[Trial],
        versions: list[int],
        status: Status,
        outputs: dict[int, int],
        inputs: list[int | None],
        outgoing: Sequence[Any],
        incoming: Sequence[Any],
    ) -> tuple[Any, ...] | None:
        """Return eager's gradients in place of these, if the compiled backward is wrong."""
        trial = held.pop() if held else None
        given = {number: gradient for number, gradient in enumerate(incoming) if gradient is not None}
        if not trial or self._has_differentiated or not given or not all(map(is_plain, given.values())):
            return None
        self._forwards_left, self._has_differentiated = 0, True
        if torch.is_grad_enabled() or versions_of(trial.args) != versions or not given.keys() <= outputs.keys():
            status.not_checked("its backward does not follow from its inputs and its results' gradients alone")
            return None
        in_eager: dict[int, torch.Tensor] = {}

        def find() -> str | None:
            fault, gradients = trial.backward({outputs[number]: gradient for number, gradient in given.items()})
            in_eager.update(gradients if fault else {})
            return fault

        self._judge("gradients", find, status)
        return tuple(ours if ours is None else in_eager.get(p, ours) for p, ours in zip(inputs, outgoing))  # type: ignore[arg-type]

    def _recall(self, what: str) -> bool | None:
        """Say whether a stored verdict finds the graph right, or return None if there is none."""
        verdict = cache.load(self._path(what))
        return None if verdict is None else self._act_on(verdict["fault"])

    def _judge(self, what: str, find: Callable[[], str | None], status: Status) -> bool:
        """Say whether a trial finds the graph right, and store that."""
        try:
            with progress.stage(f"checking its {what} against eager", status.clock):
                cache.store(self._path(what), {"fault": (fault := find())})
        except HasEffects as why:
            status.not_checked(str(why))
            return False
        except torch.OutOfMemoryError:
            status.not_checked("the device has no room to run it in eager")
            return False
        except Exception as error:  # If the program is at fault, the call itself raises next.
            status.not_checked(f"its trial raised {type(error).__name__}: {error}".partition("\n")[0])
            return False
        return self._act_on(fault)

    def _act_on(self, fault: str | None) -> bool:
        if fault:
            self._on_fault(fault)
        return not fault

    def _path(self, what: str) -> Path | None:
        return cache.path_for(folder, self.key, what) if self.key and (folder := cache_folder()) else None

    def _trial(self, args: Sequence[Any]) -> Trial | str:
        """Return a trial on these arguments, or why there can be none."""
        tensors = {p: value for p, value in enumerate(args) if not isinstance(value, int | float | None)}
        if not all(map(is_plain, tensors.values())) or torch._C._are_functorch_transforms_active():
            return "it takes more than numbers and plain tensors"
        places = {tensor.device for tensor in tensors.values()} - {torch.device("cpu")}
        place = next(iter(places), torch.device("cpu"))
        if len(places) > 1 or place.type == "meta":
            return "its tensors are not on one device that holds values"
        users = Counter(tensor.untyped_storage() for tensor in tensors.values())
        if any(users[tensors[p].untyped_storage()] > 1 for p in self._written & tensors.keys()):
            return "an input that it writes shares its storage with another"
        ops, free = backend_running(place.type, chosen_backend.get()), _MOST_BYTES
        if ops:
            index = ops.current_device() if place.index is None else place.index
            if current_call.get().is_enclosed or ops.is_capturing(ops.current_stream(index)):
                return "its first call is being captured"
            free, _ = ops.memory_info(index) or (free, None)
        if _COPIES * sum(span(x) * x.itemsize for p, x in tensors.items() if is_copied(x, p in self._written)) > free:
            return "the device has no room for copies of its inputs"
        return Trial(self._module, self._compiled, self._names, args, self._written, place, autocast_on([place.type]))


def _why_not_repeated(module: GraphModule) -> str | None:
    """A trial must reach nothing of the user's but the copies that it is given."""
    for inner in (each for each in module.modules() if isinstance(each, GraphModule)):
        for node in inner.graph.nodes:
            is_held = node.op in ("get_attr", "call_module")
            if is_held and not isinstance(operator.attrgetter(str(node.target))(inner), GraphModule):
                return "it holds tensors or objects that are not among its inputs"
            home = getattr(node.target, "__module__", None) or "torch"
            if node.op == "call_function" and home.partition(".")[0] not in _TRUSTED:
                return f"{facts.name_of(node)} may have effects"
    return None


@functools.cache
def _own_code() -> str:
    return cache.digest(*(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py"))))

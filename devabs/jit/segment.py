"""A graph with no stream operations, compiled by Inductor or run on eager's kernels.

The compilers are imported on first use, since a stored trace needs neither.
"""

import functools
import warnings
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from devabs.compat.tensors import INDEX_ERROR, compiled_nodes, is_lazy, is_plain, saved_count, unfilled_like
from devabs.errors import DevabsError, MiscompileWarning
from devabs.execution.aliasing import Overlap
from devabs.execution.replay.buckets import key_of
from devabs.frontend.aten.editing import has_fixed_sizes
from devabs.frontend.descriptions import Uncheckable
from devabs.frontend.dynamo.convert import why_not_compiled
from devabs.frontend.fx import attention_masks, data_writes, facts, grouped_heads, own_attention
from devabs.frontend.fx.copies import copied_bare, copied_whole
from devabs.frontend.inductor.adoption import Adoption, Compiled
from devabs.frontend.inductor.lowered import Lowered
from devabs.frontend.inductor.options import Kind
from devabs.frontend.inductor.prologue import Prologue
from devabs.jit import second_order
from devabs.jit.autograd import inner_results
from devabs.jit.autograd.backward import note_origin, records_grad
from devabs.jit.autograd.sharing import separated
from devabs.jit.check.first_call import FirstCall, Watch, key_for
from devabs.jit.entry import confirming
from devabs.jit.graph import GraphRunner
from devabs.jit.state_lookup import StateLookup
from devabs.passes.checks import fails_cleanly
from devabs.report.fallbacks import NO_ADVICE
from devabs.runtime.device import backend_running, chosen_backend

_MAX_VARIANTS = 8
_MOST_FORWARDS = 3  # After so many without a backward, the gradients go unchecked.
# AOTAutograd keeps no entry of a graph that only makes views, so it is stored to be run as it is.
_NO_KERNELS = dict.fromkeys(("_adoption", "_check"))
_LAZY = "an input is a lazily negated view, or has no plain memory, and Inductor's kernels read memory as it is"
_VIEWED = "it returns a view of an input while a written one overlaps another, which AOTAutograd gets wrong"


class Segment:
    """Compiled code assumes that its written inputs overlap others just as they did when it was traced.

    Dynamo does not guard that, so we check it, and compile again for another overlap. Without ``options`` for
    Inductor, it goes to the second tier.
    """

    def __init__(
        self,
        module: torch.fx.GraphModule,
        inputs: Sequence[Any],
        options: Mapping[str, Any] | None,
        states: StateLookup,
        kind: Kind | None = None,
        new_runner: Callable[[Lowered], GraphRunner] | None = None,
        has_own_attention: bool = False,
    ) -> None:
        self._has_own_attention = has_own_attention
        self._options, self._states, self._is_step = options, states, kind == "step"
        self._new_runner = new_runner or functools.partial(GraphRunner, states=states)
        self._names = list(map(facts.variable_name, module.graph.find_nodes(op="placeholder")))
        self._symbolic = any(isinstance(value, torch.SymInt) for value in inputs)
        self._varying = _varying_among(module) if self._symbolic else frozenset()
        self._inner = inner_results.find(module)
        self.runners: list[GraphRunner] = []
        self._module, self._returns_view = copied_bare(module), facts.returns_a_view(module)
        kinds = {value.device.type for value in inputs if isinstance(value, torch.Tensor)} - {"cpu"}
        self._device_type = min(kinds, default="cpu")
        self._ops = backend_running(self._device_type, chosen_backend.get())
        self.why_eager_kernels = self._why_no_inductor()
        self._adoption: Adoption | None = None
        self.fault: str | None = None  # This says how Inductor's kernels have differed from eager.
        self.compiled: Callable[..., Any] = self._module
        results = (tensor for node in module.graph.output_node().all_input_nodes for tensor in facts.tensors_of(node))
        self.written, records = frozenset[int](), kind != "step" or any(tensor.requires_grad for tensor in results)
        self.why_eager = (
            _LAZY
            if any(isinstance(value, torch.Tensor) and (is_lazy(value) or value.is_mkldnn) for value in inputs)
            else None
        )
        if reason := data_writes.why_not_compiled(module):
            self.why_eager = reason
            data_writes.as_written(self._module)
        try:
            if not self.why_eager:
                self.compiled, self.written, self._adoption = self._first_compiled(module, inputs, kind)
        except Exception as error:
            if not (reason := why_not_compiled(error)):
                raise
            self.why_eager = reason
            warnings.warn(f"devabs runs a graph in eager, because {reason}", RuntimeWarning, stacklevel=1)
        self._records_grad, self._has_run, self._has_variants = records_grad(inputs) and records, False, False
        self._ran_in_eager = False
        self._variants: dict[object, Callable[[list[Any]], Any] | str] = {}
        self._overlap = Overlap(self.written, self._varying)
        self._check: FirstCall | None = None
        if not self.why_eager and options is not None:
            self._check = self._check_of(self.compiled, _MOST_FORWARDS)
        self._second_order = self._new_second_order()

    def __getstate__(self) -> dict[str, Any]:
        """It is stored with its frame, before its first call."""
        if not (self._adoption and self._check) or any(each.lowered.why_eager_kernels for each in self.runners):
            raise Uncheckable("Inductor does not compile its graph")
        rebuilt = dict.fromkeys(("compiled", "_ops", "_overlap", "_second_order"))
        return vars(self) | rebuilt | {"runners": [], "_check": self._check.key} | ({} if self.runners else _NO_KERNELS)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._ops = backend_running(self._device_type, chosen_backend.get())
        self.compiled, self._overlap = self._module, Overlap(self.written, self._varying)
        if self._adoption:
            self.compiled = self._adoption.load(self._runner)
            self._check = self._check_of(self.compiled, _MOST_FORWARDS, state["_check"])
        self._second_order = self._new_second_order()
        if self._inner:
            inner_results.install()

    def _new_second_order(self) -> second_order.SecondOrder:
        return second_order.SecondOrder(self._module, self.written, _weakly(self._leave_to_eager))

    def _leave_to_eager(self, reason: str) -> None:
        self.why_eager, self._check = reason, None

    def _check_of(self, compiled: Callable[..., Any], forwards: int, key: str | None = None) -> FirstCall:
        if not (key or (self._ops and "subgraphs" in self._ops.capabilities)):  # No source shows a vendor's kernels.
            key = key_for(self._module, [runner.lowered.source for runner in self.runners])
        return FirstCall(self._module, compiled, self._names, self.written, key, forwards, _weakly(self._found_fault))

    def _why_no_inductor(self) -> str | None:
        from devabs.frontend.inductor.compile import makes_kernels_for

        if self._options is None or (self._ops and "subgraphs" in self._ops.capabilities):
            return ""
        device_type = self._device_type
        return None if makes_kernels_for(device_type) else f"Inductor makes no kernels for {device_type} devices"

    def _first_compiled(self, module: torch.fx.GraphModule, inputs: Sequence[Any], kind: Kind | None) -> Compiled:
        if self.why_eager_kernels is not None:
            return self._compiled(module, inputs, kind)
        spare = copied_whole(module)
        try:
            attention_masks.simplify(module)
            grouped_heads.read_in_place(module)
            if self._ops and self._has_own_attention:
                own_attention.substitute(module, self._ops)
            return self._compiled(module, inputs, kind, _prologue_for(inputs))
        except Exception as error:
            self.why_eager_kernels, self.runners = _warn_of(error), []
        return self._compiled(spare, inputs, kind)

    def _compiled(
        self, module: torch.fx.GraphModule, inputs: Sequence[Any], kind: Kind | None, prologue: Prologue | None = None
    ) -> Compiled:
        from devabs.frontend.inductor.compile import SecondTier, compile_graph

        if (why := self.why_eager_kernels) is not None:
            return self._eager_kernels(why).compile(module, inputs, kind)
        ops = self._ops if self._ops and "eager_operators" in self._ops.capabilities else None
        second_tier = SecondTier(
            self._take_over, ops.runs_eagerly if ops else lambda name: False, ops.name if ops else ""
        )
        return compile_graph(module, inputs, self._options or {}, self._runner, separated, second_tier, kind, prologue)

    def _take_over(self, module: torch.fx.GraphModule, keywords: Mapping[str, Any], why: str | Exception) -> Any:
        return self._eager_kernels(why if isinstance(why, str) else _warn_of(why)).take_over(module, keywords)

    def _eager_kernels(self, why: str) -> Any:
        from devabs.frontend.eager.compile import EagerKernels

        return EagerKernels(self._runner, self._ops, why)

    def _found_fault(self, fault: str) -> None:
        self._check = None
        self.fault = reason = f"its compiled form is wrong: {fault}"
        if self.why_eager_kernels is None:
            self.why_eager_kernels, self._variants = reason, {}
        else:
            self.why_eager = reason
        where = "in eager" if self.why_eager else "on eager's kernels"
        warnings.warn(f"devabs runs a graph {where}, because {reason}.", MiscompileWarning, stacklevel=1)

    def checked(self, args: Sequence[Any]) -> str | None:
        """Return any fault in its results, for a caller that runs ``compiled`` itself."""
        check, self._check = self._check, None
        if check:
            with warnings.catch_warnings(action="ignore", category=MiscompileWarning):
                check.before(args, self._states.for_forward()[0].status)
        return self.fault

    def _runner(self, lowered: Lowered) -> GraphRunner:
        self.runners.append(self._new_runner(lowered))
        return self.runners[-1]

    @property
    def entry(self) -> Callable[..., Any]:
        """Return what to call: the compiled graph itself where there is nothing to check or note."""
        has_more = self.written or self._records_grad or self._is_step or self.why_eager or self._check
        return self if has_more else self.compiled

    def wrote_nothing(self, error: Exception) -> bool:
        """Say whether a step that has raised did so before its first write, and before any other effect."""
        programs = [runner.program for runner in self.runners]
        if (
            self.why_eager
            or self._ran_in_eager
            or not programs
            or isinstance(error, DevabsError | torch.OutOfMemoryError)
        ):
            return False
        return all(program and fails_cleanly(program, INDEX_ERROR in str(error)) for program in programs)

    def can_be_detached(self, captured: bool) -> bool:
        """Say whether all of it can be queued on a host's stream, or held by one graph. Known once it has run."""
        return not self.why_eager and all(runner.can_be_detached(captured) for runner in self.runners)

    def __call__(self, *args: Any) -> Any:
        if not self._records_grad:
            if self._check:
                self._before(args)
            # Each call must come to the graph through the same frames, since a prediction goes by them.
            return self._dispatch(args) if self.written or self.fault or self.why_eager else self.compiled(*args)
        earlier = None if self._has_run else [node for node, _ in compiled_nodes(args)]
        watch = self._second_order.is_pending and not self.why_eager and self._second_order.before(args)
        results = self._run(args)
        if watch:
            watch(results)
        if earlier is not None:
            self._has_run = True
            own = [node for node, _ in compiled_nodes(results) if node not in earlier]
            forwards = [runner for runner in self.runners if not runner.lowered.is_backward]
            if own and len(forwards) == 1:
                forwards[0].saved.count = saved_count(own[0])
        if self._inner and not self.why_eager:
            inner_results.watch(results, self._inner)
        note_origin(results, *self._states.for_forward())
        return results

    def _before(self, args: Sequence[Any]) -> Watch | None:
        if (check := self._check) and not check.is_pending:
            self._check = None
        elif check and (state := self._states.for_forward()[0]).options.check:
            return check.before(args, state.status, self._records_grad)
        return None

    def _run(self, args: Sequence[Any]) -> Any:
        watch = self._before(args)
        results = self._dispatch(args)
        if watch:
            watch(results)
        return results

    def _dispatch(self, args: Sequence[Any]) -> Any:
        if self.why_eager:
            return self._in_eager(self.why_eager, args)
        if self.fault:
            return self._run_again_compiled(args)
        if not self.written:
            return self.compiled(*args)
        overlap = self._overlap(args)
        if not self._has_variants:
            self._has_variants = True
            # A step was traced with stand-ins for the optimizer's state, which overlap nothing.
            if not self._is_step if overlap else not self._merges_inputs(args):
                # Here, or the entry above would learn to go round the check of overlaps.
                self._variants[overlap] = confirming(self.compiled)
        if overlap and self._returns_view:
            return self._in_eager(_VIEWED, args)
        variant = self._variants.get(overlap) or self._compile(overlap, args)
        return self._in_eager(variant, args) if isinstance(variant, str) else variant(list(args))

    def _run_again_compiled(self, args: Sequence[Any]) -> Any:
        """Dynamo's guards can no longer be added to, so the second tier compiles for each set of sizes that comes."""
        key = self._overlap(args) if self.written else (), tuple(map(key_of, args)) if self._symbolic else ()
        if key[0] or (key not in self._variants and len(self._variants) > _MAX_VARIANTS):
            return self._in_eager(str(self.fault), args)
        if key not in self._variants:
            self.runners, self._has_run = [], False
            try:
                compiled = self._compiled(copied_bare(self._module), args, "step" if self._is_step else None).run
            except (RuntimeError, AssertionError) as error:
                self._variants[key] = f"{self.fault}, and tracing it again raised {error}".partition("\n")[0]
            else:  # The fault may be AOTAutograd's, which both tiers share.
                self._variants[key], self._check = confirming(compiled), self._check_of(compiled, 1)
                return self._run(args)
        variant = self._variants[key]
        return self._in_eager(variant, args) if isinstance(variant, str) else variant(list(args))

    def _merges_inputs(self, args: Sequence[Any]) -> bool:
        """Say whether AOTAutograd took inputs that only share a storage for overlapping, and built their places in."""
        storages = [facts.buffer_of(value) if is_plain(value) else position for position, value in enumerate(args)]
        shares = any(storages.count(storages[position]) > 1 for position in self.written)
        return shares and any(
            runner.lowered.arity < len(args) for runner in self.runners if not runner.lowered.is_backward
        )

    def _in_eager(self, reason: str, args: Sequence[Any]) -> Any:
        status = self._states.for_forward()[0].status
        status.fall_back("eager", reason, second_order.ADVICE if reason == second_order.IN_EAGER else NO_ADVICE)
        status.runs += 1
        self._ran_in_eager = True
        return self._module(*args)

    def _compile(self, overlap: tuple[Any, ...], args: Sequence[Any]) -> Callable[[list[Any]], Any] | str:
        problem = "an input that is written in place overlaps others in a new way"
        if self._states.for_forward()[0].status.frozen or len(self._variants) > _MAX_VARIANTS:
            return f"{problem}, and no more is compiled"
        if not overlap and self._symbolic:  # It would be compiled for these sizes, and used for all.
            return problem
        try:
            self._variants[overlap] = confirming(
                self._compiled(
                    copied_bare(self._module), args if overlap else _apart(args), "step" if self._is_step else None
                ).run
            )
        except (RuntimeError, AssertionError) as error:
            self._variants[overlap] = f"{problem}, which AOTAutograd refused: {str(error).partition(chr(10))[0]}"
        return self._variants[overlap]


def _varying_among(module: torch.fx.GraphModule) -> frozenset[int]:
    """Return the positions of the inputs that are sizes, or whose layouts are not known to be fixed."""
    values = map(facts.value_of, module.graph.find_nodes(op="placeholder"))
    return frozenset(p for p, each in enumerate(values) if not (isinstance(each, torch.Tensor) and _is_fixed(each)))


def _is_fixed(tensor: torch.Tensor) -> bool:
    return tensor.layout is not torch.strided or (not tensor.is_nested and has_fixed_sizes(tensor))


def _warn_of(error: Exception) -> str:
    if not (reason := why_not_compiled(error)):
        raise error
    warnings.warn(f"devabs runs a graph on eager's kernels, because {reason}", RuntimeWarning, stacklevel=1)
    return reason


def _weakly(method: Callable[[str], None]) -> Callable[[str], None]:
    reference = weakref.WeakMethod(method)
    return lambda text: found(text) if (found := reference()) else None


def _apart(args: Sequence[Any]) -> list[Any]:
    """Stand-ins for the tensors that share a storage with an earlier one."""
    first: dict[str, int] = {}
    examples = list(args)
    for position, value in enumerate(args):
        if is_plain(value) and first.setdefault(facts.buffer_of(value), position) != position:
            examples[position] = unfilled_like(value).copy_(value) if value.requires_grad else unfilled_like(value)
    return examples


def _prologue_for(inputs: Sequence[Any]) -> Prologue | None:
    places = {value.device for value in inputs if isinstance(value, torch.Tensor) and value.device.type != "cpu"}
    place = places.pop() if len(places) == 1 else None
    ops = backend_running(place.type, chosen_backend.get()) if place else None
    text = ops.kernel_prologue(place.index or 0) if ops and place else ""
    return Prologue(place.type, text) if text and place else None

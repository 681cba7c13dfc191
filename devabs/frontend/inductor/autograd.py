"""A cheaper subclass of the autograd Function that AOTAutograd makes.

That one goes over every input and every saved tensor in Python, several times. Ours leaves the same state on the node,
so hooks, compiled autograd and any unusual backward are still torch's.
"""

import contextlib
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import torch
from torch._functorch._aot_autograd.runtime_wrappers import AOTDispatchAutograd

from devabs.compat import patches
from devabs.compat.tensors import plain_modes, sharing_versions, unwrapped
from devabs.frontend.inductor import double_backward, unused_outputs

_RARE = (
    "num_mutated_inp_runtime_indices",
    "num_outputs_aliased",
    "num_intermediate_bases",
    "num_graphsafe_rng_states",
    "num_opaque_objects_saved_for_bw",
    "num_tensors_saved_with_no_vc_check",
    "num_backward_tokens",
    "is_rng_op_functionalized",
    "dynamic_saved_tensors_idxs",
)
_compiling: ContextVar[bool] = ContextVar("devabs_lean_functions", default=False)


def lean_functions() -> contextlib.AbstractContextManager[None]:
    """Use the subclass for what AOTAutograd compiles in here, or loads from its cache."""
    patches.install(lean_function=_post_compile)
    return patches.holding(_compiling, True)


def _post_compile(original: Any, wrapper: Any, compiled: Any, *args: Any, **kwargs: Any) -> Any:
    if _compiling.get() and wrapper.trace_joint:
        double_backward.refuse_in(compiled.__self__)
        if compiled.__self__.metadata.unsafe_view_out_indices:
            _keep_versions(compiled.__self__)
        if _is_usual(compiled.__self__):
            compiled = _lean(compiled.__self__, wrapper.disable_amp)
        else:
            unused_outputs.watch(compiled.__self__)
    return original(wrapper, compiled, *args, **kwargs)


def _keep_versions(stock: Any) -> None:
    """It gives an output that is a view a new version counter, which would hide a write from the backward."""
    original = stock.forward

    def forward(ctx: Any, *args: Any) -> Any:
        outputs = original(ctx, *args)
        ctx.save_for_backward(*sharing_versions(ctx.to_save, outputs))
        return outputs

    stock.forward = staticmethod(forward)


def _is_usual(stock: Any) -> bool:
    return stock.maybe_subclass_metadata is None and not any(getattr(stock.metadata, name) for name in _RARE)


def _is_plain(value: object) -> bool:
    if isinstance(value, torch.Tensor):
        return type(value) in (torch.Tensor, torch.nn.Parameter) and unwrapped(value) is value
    return isinstance(value, int | float)


def _lean(stock: Any, disable_amp: bool) -> Callable[..., Any]:
    metadata, is_view = stock.metadata, torch.Tensor._is_view
    count, views = metadata.num_forward_returns, metadata.unsafe_view_out_indices
    tensors, sizes = metadata.tensors_saved_for_backwards_slice, metadata.symints_saved_for_backwards_slice
    constant = [position for position, info in enumerate(metadata.output_info) if not info.requires_grad]
    modes = plain_modes if disable_amp else contextlib.nullcontext

    class CompiledFunction(stock):
        @staticmethod
        def forward(ctx: Any, *args: Any) -> tuple[Any, ...]:
            with modes():
                results = stock.compiled_fw(list(args))
            saved, outputs = results[tensors], list(results[:count])
            if any(map(is_view, saved)):  # A view of an output would hold the node that holds it.
                given = set(map(id, args))
                saved = [each.detach() if is_view(each) and id(each) not in given else each for each in saved]
            ctx.save_for_backward(*saved)
            ctx.symints, ctx._tensors_no_vc_check, ctx.opaque_objects = list(results[sizes]), [], []
            for position in views:  # It is then no view to autograd, so it can be written, and it keeps its version.
                outputs[position] = outputs[position].detach()
            if constant:
                ctx.mark_non_differentiable(*(outputs[p] for p in constant if isinstance(outputs[p], torch.Tensor)))
            ctx._materialize_non_diff_grads = False
            return tuple(outputs)

    def backward(ctx: Any, *gradients: Any) -> tuple[Any, ...]:
        wanted = [gradient for gradient in gradients if gradient is not None]
        is_usual = not (torch.is_grad_enabled() or torch._C._are_functorch_transforms_active())
        is_usual &= metadata.deterministic is not False or not torch.are_deterministic_algorithms_enabled()
        is_usual &= not metadata.bw_donated_idxs and all(gradients[position] is None for position in constant)
        if not is_usual or stock.compiled_bw is None or len(wanted) != len(metadata.subclass_tangent_meta):
            return stock.backward(ctx, *gradients)
        laid_out = map(AOTDispatchAutograd.process_runtime_tangent, wanted, metadata.subclass_tangent_meta)
        args = [*ctx.symints, *ctx.saved_tensors, *(gradient for gradient, _ in laid_out)]
        ctx.maybe_clear_saved_tensors()
        with modes():
            return tuple(stock.compiled_bw(args))

    # From torch 2.13 its own is as cheap.
    if not hasattr(stock, "boxed_grads_call"):
        CompiledFunction.backward = staticmethod(backward)
    unused_outputs.watch(CompiledFunction)
    native = super(torch.autograd.Function, CompiledFunction).apply  # type: ignore[misc]
    watched: Any = type(stock.__name__, (stock,), {})  # It takes the calls that need all of torch's forward.
    unused_outputs.watch(watched)
    is_plain = None

    def apply(*args: Any) -> Any:
        nonlocal is_plain
        if is_plain is None:  # Dynamo guards the types.
            is_plain = all(map(_is_plain, args))
        return native(*args) if is_plain and not torch._C._are_functorch_transforms_active() else watched.apply(*args)

    return apply

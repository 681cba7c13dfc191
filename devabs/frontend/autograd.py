"""A cheaper forward for the autograd Function that AOTAutograd makes.

Its own goes over every input and every saved tensor in Python, several times. Ours leaves the same state on the node,
so the backward, hooks and compiled autograd are torch's.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import torch
from torch._functorch._aot_autograd.runtime_wrappers import RuntimeWrapper

from devabs.frontend.tensors import plain_modes

_KNOWN = "2.11" <= torch.__version__ < "2.15"  # what a forward must leave for the backward is private
_RARE = (
    "num_mutated_inp_runtime_indices",
    "num_outputs_aliased",
    "num_intermediate_bases",
    "num_graphsafe_rng_states",
    "num_opaque_objects_saved_for_bw",
    "num_tensors_saved_with_no_vc_check",
    "dynamic_saved_tensors_idxs",
)
_compiling: ContextVar[bool] = ContextVar("devabs_lean_forwards", default=False)


@contextlib.contextmanager
def lean_forwards() -> Iterator[None]:
    """Give that forward to what AOTAutograd compiles in here, or loads from its cache."""
    _watch()
    token = _compiling.set(_KNOWN)
    try:
        yield
    finally:
        _compiling.reset(token)


@functools.cache
def _watch() -> None:
    original = RuntimeWrapper.post_compile

    @functools.wraps(original)
    def post_compile(self: RuntimeWrapper, compiled: Any, *args: Any, **kwargs: Any) -> Any:
        if _compiling.get() and self.trace_joint and not any(getattr(compiled.__self__.metadata, n) for n in _RARE):
            compiled = _lean(compiled.__self__, self.disable_amp)
        return original(self, compiled, *args, **kwargs)

    RuntimeWrapper.post_compile = post_compile  # type: ignore[assignment, method-assign]


def _lean(stock: Any, disable_amp: bool) -> Callable[..., Any]:
    metadata, is_view = stock.metadata, torch.Tensor._is_view
    count, views = metadata.num_forward_returns, metadata.unsafe_view_out_indices
    tensors, sizes = metadata.tensors_saved_for_backwards_slice, metadata.symints_saved_for_backwards_slice
    constant = [position for position, info in enumerate(metadata.output_info) if not info.requires_grad]

    class CompiledFunction(stock):
        @staticmethod
        def forward(ctx: Any, *args: Any) -> tuple[Any, ...]:
            with plain_modes() if disable_amp else contextlib.nullcontext():
                results = stock.compiled_fw(list(args))
            saved, outputs = results[tensors], list(results[:count])
            if any(map(is_view, saved)):  # a view of an output would hold the node that holds it
                given = set(map(id, args))
                saved = [each.detach() if is_view(each) and id(each) not in given else each for each in saved]
            ctx.save_for_backward(*saved)
            ctx.symints, ctx._tensors_no_vc_check, ctx.opaque_objects = list(results[sizes]), [], []
            for position in views:
                outputs[position] = torch.ops.aten._unsafe_view.default(outputs[position], outputs[position].shape)
            if constant:
                ctx.mark_non_differentiable(*(outputs[p] for p in constant if isinstance(outputs[p], torch.Tensor)))
            ctx._materialize_non_diff_grads = False
            return tuple(outputs)

    native = super(torch.autograd.Function, CompiledFunction).apply  # type: ignore[misc]
    is_plain = None

    def apply(*args: Any) -> Any:
        nonlocal is_plain
        if is_plain is None:  # Dynamo guards the types
            is_plain = all(type(each) in (torch.Tensor, torch.nn.Parameter, int, float) for each in args)
            is_plain = is_plain and not any(
                map(torch._C._functorch.is_functorch_wrapped_tensor, filter(torch.is_tensor, args))
            )
        return native(*args) if is_plain and not torch._C._are_functorch_transforms_active() else stock.apply(*args)

    return apply

"""A recurrent network as one operator, so that it can be captured with the device's own fused kernels.

torch's tracing would unroll it over time, and fix its length. Its backward runs the forward again, since what a
library keeps between the two has no size that tracing could know.
"""

import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch._dispatch.python import no_python_dispatcher
from torch.utils._python_dispatch import _disable_current_modes

from devabs.compat.tensors import with_autograd
from devabs.runtime import declarations

Tensors = Sequence[torch.Tensor]
_ARGUMENTS = "Tensor input, Tensor[] states, Tensor[] weights, str kind, bool has_biases, int layers, bool both_ways"
_ARGUMENTS += ", ScalarType? autocast, str dtypes"  # torch 2.11 would hand over a list of dtypes as numbers.
# One layer's weights, or copies of them, are not the one block that cuDNN likes. The user can do nothing about that.
warnings.filterwarnings("ignore", "RNN module weights are not part of", module=__name__)

_library = torch.library.Library("devabs", "FRAGMENT")
_library.define(f"rnn({_ARGUMENTS}) -> Tensor[]")
_library.define(f"rnn_backward(Tensor[] gradients, {_ARGUMENTS}) -> Tensor[]")
rnn, _rnn_backward = torch.ops.devabs.rnn.default, torch.ops.devabs.rnn_backward.default


def _call(x: torch.Tensor, states: Tensors, weights: Tensors, kind: str, *layout: Any) -> Tensors:
    has_biases, layers, both_ways = layout
    first = states if kind == "lstm" else states[0]
    trains = torch.is_grad_enabled()  # cuDNN has a backward only then. There is no dropout for it to switch on.
    results: Tensors = getattr(torch, kind)(x, first, weights, has_biases, layers, 0.0, trains, both_ways, False)
    return results


def _run(x: torch.Tensor, *rest: Any) -> list[torch.Tensor]:
    *given, autocast, dtypes = rest
    with torch.autocast(x.device.type, autocast, autocast is not None, cache_enabled=False):
        results = _call(x, *given)
    return [result.to(getattr(torch, name)).contiguous() for result, name in zip(results, dtypes.split())]


def _forward(*args: Any) -> list[torch.Tensor]:
    with torch.no_grad():
        return _run(*args)


def _backward(gradients: Tensors, x: torch.Tensor, states: Tensors, weights: Tensors, *rest: Any) -> list[torch.Tensor]:
    """It stays on this thread, to which a capture and its pool belong."""
    with with_autograd(), torch.autograd.set_multithreading_enabled(False):
        leaves = [tensor.detach().requires_grad_() for tensor in (x, *states, *weights)]
        results = _run(leaves[0], leaves[1 : 1 + len(states)], leaves[1 + len(states) :], *rest)
        found = torch.autograd.grad(results, leaves, gradients)
    # cuDNN's are parts of one block, and two biases may share theirs.
    return [gradient.clone(memory_format=torch.contiguous_format) for gradient in found]


def _fake(x: torch.Tensor, states: Tensors, weights: Tensors, *rest: Any) -> list[torch.Tensor]:
    *_, both_ways, _, dtypes = rest
    shapes = [(*x.shape[:2], states[0].shape[2] * (1 + both_ways)), *(state.shape for state in states)]
    return [x.new_empty(shape, dtype=getattr(torch, name)) for shape, name in zip(shapes, dtypes.split())]


def dtypes_of(x: torch.Tensor, states: Tensors, weights: Tensors, kind: str, *layout: Any) -> list[torch.dtype]:
    """Return the dtypes of eager's results. Under autocast the device's library decides, so one real step is run."""
    if not torch.is_autocast_enabled(x.device.type):
        return [x.dtype] * (1 + len(states))

    def zeros(like: torch.Tensor, *shape: int) -> torch.Tensor:
        return torch.zeros(list(map(int, shape)), dtype=like.dtype, device=like.device)

    with _disable_current_modes(), no_python_dispatcher(), torch.no_grad():
        first = [zeros(state, len(state), 1, state.shape[2]) for state in states]
        results = _call(
            zeros(x, 1, 1, x.shape[2]), first, [zeros(each, *each.shape) for each in weights], kind, *layout
        )
    return [result.dtype for result in results]


def _fake_backward(_: Tensors, x: torch.Tensor, states: Tensors, weights: Tensors, *rest: Any) -> list[torch.Tensor]:
    return [tensor.new_empty(tensor.shape) for tensor in (x, *states, *weights)]


def _save(ctx: Any, inputs: Any, output: Any) -> None:
    x, states, weights, *ctx.rest = inputs
    ctx.count = len(states)
    ctx.save_for_backward(x, *states, *weights)


def _differentiate(ctx: Any, gradients: Tensors) -> tuple[Any, ...]:
    (x, *saved), count = ctx.saved_tensors, ctx.count
    of_x, *others = _rnn_backward(gradients, x, saved[:count], saved[count:], *ctx.rest)
    return of_x, others[:count], others[count:], *[None] * len(ctx.rest)


for _op, _real, _like in ((rnn, _forward, _fake), (_rnn_backward, _backward, _fake_backward)):
    _library.impl(_op, _real, "CompositeExplicitAutograd")
    torch.library.register_fake(_op, _like, lib=_library)
    declarations.declare(_op, declarations.Declaration(overlap=True, capture=True))
torch.library.register_autograd(rnn, _differentiate, setup_context=_save, lib=_library)

"""Attention for training, as two operators that run a backend's own kernels.

A library's attention keeps its sizes where no graph can set them, and may plan anew for each length. These run the same
kernels with and without replay, so a backward always drops what its forward dropped.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from devabs.compat.tensors import SCORE_FLOOR
from devabs.errors import DeviceError
from devabs.ir.sizes import Shape
from devabs.overrides import get_backend
from devabs.runtime import declarations

FORWARD, BACKWARD = "attention with statistics", "attention gradients"  # The own_kernel hook calls them so.
Tensors = Sequence[torch.Tensor]
_ARGUMENTS = "Tensor[] given, str backend, float scale, float dropout, bool causal, bool has_floor"
_library = torch.library.Library("devabs", "FRAGMENT")
_library.define(f"attention({_ARGUMENTS}) -> Tensor[]")
_library.define(f"attention_backward({_ARGUMENTS}, bool of_bias) -> Tensor[]")
attention, _attention_backward = torch.ops.devabs.attention.default, torch.ops.devabs.attention_backward.default


def options_of(settings: Sequence[Any]) -> dict[str, Any]:
    options = dict(zip(("backend", "scale", "dropout", "causal", "floor", "of_bias"), settings), chosen=True)
    return options | {"floor": SCORE_FLOOR if options["floor"] else None}


def results_of(operator: str, given: Sequence[Any], options: Mapping[str, Any]) -> list[tuple[Shape, torch.dtype]]:
    """Return their layouts. The heads of one position lie together, as the matmuls around attention want them."""
    query, key, value = given[-3:] if operator == FORWARD else given[-6:-3]
    (batch, heads, m, _), n = query.shape, key.shape[2]

    def by_position(like: Any) -> tuple[Shape, torch.dtype]:
        _, heads, length, width = like.shape
        return Shape(tuple(like.shape), (length * heads * width, width, heads * width, 1)), like.dtype

    if operator == FORWARD:
        return [by_position(query), (Shape((batch, heads, m), (heads * m, m, 1)), torch.float32)]
    of_bias = Shape((batch, heads, m, n), (heads * m * n, m * n, n, 1)), query.dtype
    return [*map(by_position, (query, key, value)), *[of_bias] * options["of_bias"]]


def _define(op: Any, operator: str) -> None:
    def empty(given: Tensors, *settings: Any) -> list[torch.Tensor]:
        layouts: Any = results_of(operator, given, options_of(settings))
        return [given[-1].new_empty_strided(*shape, dtype=dtype) for shape, dtype in layouts]

    def run(given: Tensors, *settings: Any) -> list[torch.Tensor]:
        place, results = given[-1].device, empty(given, *settings)
        ops, call = get_backend(settings[0]), (*given, *results)
        if not (kernel := ops.own_kernel(operator, [call], options_of(settings), place.index or 0)):
            raise DeviceError(
                f"The backend took {operator!r} while the graph was traced, and now has no kernel for it."
            )
        kernel(call)
        return results

    _library.impl(op, run, "CompositeExplicitAutograd")
    torch.library.register_fake(op, empty, lib=_library)
    declarations.declare(op, declarations.Declaration(overlap=True, capture=True))


def _save(ctx: Any, inputs: Any, output: Tensors) -> None:
    given, *ctx.settings = inputs
    ctx.of_bias = len(given) > 3 and given[0].requires_grad
    ctx.save_for_backward(*given, *output)


def _differentiate(ctx: Any, gradients: Tensors) -> tuple[Any, ...]:
    *given, out, statistics = ctx.saved_tensors
    deltas = (gradients[0].float() * out.float()).sum(-1)
    found = _attention_backward([*given, gradients[0], statistics, deltas], *ctx.settings, ctx.of_bias)
    of_bias = [each.sum_to_size(given[0].shape) for each in found[3:]]
    return [*of_bias, *[None] * (len(given) - len(found)), *found[:3]], *[None] * len(ctx.settings)


_define(attention, FORWARD)
_define(_attention_backward, BACKWARD)
torch.library.register_autograd(attention, _differentiate, setup_context=_save, lib=_library)

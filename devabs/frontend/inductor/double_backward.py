"""Refuses to differentiate what a compiled backward has given, whichever inputs are asked about.

torch's own refusal is a node that autograd runs only if it leads to those inputs. Otherwise a term is silently lost.
"""

import weakref
from collections.abc import Sequence
from typing import Any

import torch

from devabs.compat import patches
from devabs.compat.tensors import edge_of, edges_behind

_KEY = "devabs_refusal"
_REMEDY = "Compile the function that calls torch.autograd.grad, or leave this model in eager."


class _Refusal(RuntimeError):
    """It lives as long as its node."""


_alive: weakref.WeakSet[_Refusal] = weakref.WeakSet()


def refusing(gradients: Sequence[Any], reason: str) -> tuple[Any, ...]:
    """Return the gradients, which are right as they are, behind a node that raises."""
    patches.install(refuse_double_backward=_run_backward)
    text = f"This compiled graph has no double backward, because {reason}. {_REMEDY}"
    leaves = {n: each.detach().requires_grad_() for n, each in enumerate(gradients) if each is not None}
    if not leaves:
        return tuple(gradients)
    made: Any = torch._C._functions.DelayedError(text, len(leaves))(*leaves.values())  # type: ignore[attr-defined]
    refused = dict(zip(leaves, made if len(leaves) > 1 else [made]))
    _alive.add(next(iter(refused.values())).grad_fn.metadata.setdefault(_KEY, _Refusal(text)))
    return tuple(map(refused.get, range(len(gradients))))


def refuse_in(function: Any) -> None:
    """Change the backward of one of AOTAutograd's Functions."""
    original = function.backward

    def backward(ctx: Any, *gradients: Any) -> Any:
        results = original(ctx, *gradients)
        is_plain = not torch.is_grad_enabled() or torch._C._are_functorch_transforms_active()
        return results if is_plain else refusing(results, "it has not kept its inputs")

    function.backward = staticmethod(backward)


def _run_backward(original: Any, outputs: Sequence[Any], *args: Any, **kwargs: Any) -> Any:
    for node, _ in edges_behind(map(edge_of, outputs)) if _alive else ():
        if node.name() == "torch::autograd::Error" and _KEY in node.metadata:
            raise RuntimeError(*node.metadata[_KEY].args)
    return original(outputs, *args, **kwargs)

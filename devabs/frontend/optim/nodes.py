"""The nodes that stand for an optimizer's or a scheduler's step in a Dynamo graph, until the backend takes them."""

from typing import Any

import torch

STEP = "devabs_step"  # This is the key of an optimizer's ``Step`` and the traced optimizer, in its node's meta.
SKIPS_ON_DEVICE = "devabs_skips_on_device"  # This says there whether eager would step in spite of an overflow.
OLD_GRADIENT_IS_READ = "devabs_old_gradient_is_read"  # This is a key in a weight's meta.


@torch.fx.node.has_side_effect
def optimizer_step(optimizer: Any, weights: list[torch.Tensor], grads: list[torch.Tensor], found_inf: Any) -> None:
    raise AssertionError("the backend replaces this")


@torch.fx.node.has_side_effect
def scheduler_step(scheduler: Any) -> None:
    raise AssertionError("the backend replaces this")


def is_step(node: torch.fx.Node) -> bool:
    return node.op == "call_function" and (node.target is optimizer_step or node.target is scheduler_step)

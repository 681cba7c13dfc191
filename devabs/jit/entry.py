"""What Dynamo's code for a frame calls, in place of the compiled graph."""

import sys
from collections.abc import Callable
from typing import Any

import torch

from devabs.compat.tensors import count_function_modes, versions_of, without_function_modes
from devabs.execution.call import current_call
from devabs.execution.speculation.speculator import Speculator
from devabs.frontend.dynamo.weights import Paths
from devabs.frontend.recipes import made_by
from devabs.jit.call_stack import direct_call_stack
from devabs.jit.failed_steps import raise_as_in_eager
from devabs.runtime.opaque import never_a_frame


def entry(compiled: Callable[..., Any], paths: Paths) -> Callable[..., Any]:
    run = confirming(compiled)

    @never_a_frame
    def enter(*given: Any) -> Any:
        try:
            if count_function_modes():
                return without_function_modes(run, paths.arguments(given))
            return run(paths.arguments(given))
        except Exception as error:
            raise_as_in_eager(error, sys._getframe(1))
            raise

    return made_by(enter, entry, compiled, paths)


def confirming(compiled: Callable[..., Any]) -> Callable[[list[Any]], Any]:
    """Return what calls a graph, or takes a speculative launch's results without a trip through its wrappers."""

    @never_a_frame
    def run(args: list[Any]) -> Any:
        call = current_call.get()
        if call.confirm and (results := call.confirm(call, compiled, args)) is not None:
            return results
        if not call.launched or call.graphs:
            return compiled(*args)
        if (results := Speculator.confirm_at_entry(call, compiled, args)) is not None:
            return results
        if not call.launched.prediction.entrance.may_shorten:
            return compiled(*args)
        grad, before = torch.is_grad_enabled(), versions_of(args)
        results = compiled(*args)
        if grad == torch.is_grad_enabled():
            Speculator.observe_entry(call, compiled, args, before, results, direct_call_stack)
        return results

    return run


def keeping_versions(compiled: Callable[..., Any], positions: list[int]) -> Callable[..., Any]:
    """Return what calls a graph, and does not count its writes of these inputs, as eager does not through ``.data``."""

    def run(*args: Any) -> Any:
        tensors = tuple(each for each in map(args.__getitem__, positions) if not each.is_inference())
        before = tuple(versions_of(tensors))
        try:
            return compiled(*args)
        finally:
            torch._C._autograd._unsafe_set_version_counter(tensors, before)

    return made_by(run, keeping_versions, compiled, positions)

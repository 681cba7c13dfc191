"""What a function with ``capture_collectives=True`` does before its first trace, and before its group ends."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.nn.parallel import DistributedDataParallel

from devabs.compat import patches
from devabs.errors import UsageError
from devabs.execution.state import FunctionState
from devabs.frontend.dynamo import data_parallel
from devabs.report.fallbacks import EXPECTED

_MOST_IN_EAGER = 64  # This counts calls.
_states: weakref.WeakSet[FunctionState] = weakref.WeakSet()


class Settling:
    """Calls a function in eager until DDP has settled on its buckets, which it does in its second averaged step."""

    def __init__(self, fn: Callable[..., Any], compiled: Callable[..., Any], state: FunctionState) -> None:
        if not torch.distributed.is_available():
            raise UsageError("capture_collectives=True needs torch.distributed, which this build of torch lacks.")
        patches.install(shutdown=_shutdown)
        _states.add(state)
        self._fn, self._compiled, self._status, self._left = fn, compiled, state.status, _MOST_IN_EAGER

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if not self._left:
            return self._compiled(*args, **kwargs)
        self._status.note(
            "eager", "under capture_collectives=True, the first calls let DDP settle on its buckets", EXPECTED
        )
        self._status.runs += 1
        seen: list[Any] = []
        with register_module_forward_pre_hook(lambda module, _: seen.append(module)):
            result = self._fn(*args, **kwargs)
        traced = (
            each for each in seen if type(each) is DistributedDataParallel and not data_parallel.why_not_traced(each)
        )
        self._left = 0 if all(each._has_rebuilt_buckets for each in traced) else self._left - 1
        return result


def _shutdown(original: Any, group: Any) -> None:
    """NCCL waits for as long as any graph that holds one of its collectives is alive."""
    for state in list(_states):
        state.release()
    original(group)

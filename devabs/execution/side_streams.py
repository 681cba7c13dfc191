"""The streams that the compiler adds."""

import threading
from collections import OrderedDict
from typing import Any

from devabs.overrides import DeviceOpOverrides

_MAX_SETS = 16
_lock = threading.Lock()
_sets: OrderedDict[tuple[DeviceOpOverrides, int, object], list[Any]] = OrderedDict()


def side_streams(ops: DeviceOpOverrides, index: int, owner: object, count: int) -> list[Any]:
    """Return ``count`` streams. Each calling stream has its own, so that calls on two streams do not queue up."""
    if not count:
        return []
    with _lock:
        streams = _sets.setdefault((ops, index, owner), [])
        _sets.move_to_end((ops, index, owner))
        if len(_sets) > _MAX_SETS:
            _sets.popitem(last=False)
        streams += [ops.side_stream(index) for _ in range(count - len(streams))]
        return streams[:count]

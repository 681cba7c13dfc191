"""Keeps Dynamo's record of which sizes have varied, so that a stored frame is used where the same would be traced."""

import copy
import inspect
import types
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch._dynamo import config, pgo
from torch._dynamo.variables.builder import record_automatic_dynamic

from devabs.jit.traces.frame import Frame

# Each has a step's number, Dynamo's name for its value, and the dimensions that have varied. A number has the one, 0.
Varied = Sequence[tuple[int, str, Sequence[int]]]


def varied(frame: Frame, places: Mapping[Any, int], values: Sequence[Any]) -> Varied:
    record = _record(frame) if config.automatic_dynamic_shapes else {}
    named = ((step, source.name) for source, step in places.items() if type(values[step]) is not bool)
    found = [(step, name) for step, name in named if name in record and isinstance(values[step], _SIZED)]
    return [(step, name, _dimensions(record[name], values[step])) for step, name in found]


def compare(frame: Frame, stored: Varied, values: Sequence[Any]) -> int:
    """Return 0 if a trace would let the same sizes vary, 1 if the stored frame lets more vary, and else -1."""
    record, verdict = _record(frame), 0
    for step, name, dimensions in stored:
        entry, value = copy.copy(record[name]) if name in record else pgo.FrameStateSizeEntry(), values[step]
        entry |= entry.make_size(value.shape) if isinstance(value, torch.Tensor) else entry.make_scalar(value)
        if not (now := set(_dimensions(entry, value))).issubset(dimensions):
            return -1
        verdict |= len(now) < len(dimensions)
    return verdict


def note(frame: Frame, stored: Varied, values: Sequence[Any]) -> None:
    tx: Any = types.SimpleNamespace(f_code=frame.code, closure=frame.closure, distributed_state=None)
    for step, name, _ in stored:
        if isinstance(value := values[step], torch.Tensor):
            record_automatic_dynamic(tx, name, value)
        else:
            pgo.process_automatic_dynamic(tx, name, pgo.FrameStateSizeEntry.make_scalar(value))


_SIZED = torch.Tensor, int, float


def _record(frame: Frame) -> Any:
    closure = [frame.closure] * ("closure" in inspect.signature(pgo.CodeId.make).parameters)
    return pgo.get_code_state()[pgo.CodeId.make(frame.code, *closure)].automatic_dynamic


def _dimensions(entry: Any, value: Any) -> list[int]:
    if isinstance(value, torch.Tensor):
        return list(filter(entry.is_size_dynamic, range(value.dim())))
    return [0] * (entry.scalar is pgo.auto_dynamic)

"""The MPS backend, over a guard that has what torch's own has."""

import pytest
import torch

import devabs
from devabs.testing import Conformance


class TestRules(Conformance):
    backend = "mps"


def test_more_streams_are_a_fallback(place):
    fast = devabs.compile(lambda x: x @ x + (x + 1) @ x, streams=3)
    assert fast(torch.ones(2, 2).to(place)).cpu().tolist() == [[6, 6], [6, 6]]
    notes = fast.stats().fallbacks
    assert [note.kind for note in notes] == ["one stream", "no replay"] and "mps has one stream" in notes[0]


def test_each_stream_is_the_default_one():
    assert devabs.Stream("mps") == devabs.default_stream("mps")
    with pytest.raises(devabs.DeviceError, match="no handle for a mps stream"):
        devabs.Stream("mps").native_handle  # noqa: B018

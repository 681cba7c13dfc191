"""A vendor's accelerator, for which nobody has written a backend."""

import torch

import devabs
from devabs.overrides import get_backend
from devabs.testing import Conformance
from devabs.testing.loads import load


class TestRules(Conformance):
    backend, must_prove = "npu", True


def test_it_captures_where_torch_has_a_generic_graph():
    assert ("capture" in get_backend("npu").capabilities) == hasattr(torch.accelerator, "Graph")


def test_torchs_streams_wait_for_our_events(place):
    cell, ours, theirs = torch.zeros(1).to(place), devabs.Stream(), torch.Stream(place)
    delay = load(place, 0.05)
    with ours:
        delay()
        cell.fill_(3)
    theirs.wait_event(ours.record_event())
    with theirs:
        assert cell.item() == 3

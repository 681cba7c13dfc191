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


def test_memory_is_safe_without_the_vendors_record_stream(monkeypatch, caplog):
    monkeypatch.setenv("NATIVE_DEVICE_LACKS_RECORD_STREAM", "1")
    rules = TestRules()
    rules.test_recorded_memory_is_not_reused_early()
    rules.test_recorded_memory_is_not_reused_early_by_codegen_record_stream()
    rules.test_compiled_branches_agree_with_eager()
    assert "npu has no record_stream" in caplog.text

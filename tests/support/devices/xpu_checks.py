"""The XPU backend through torch's own Python layer and guard, over SYCL queues."""

import importlib.metadata
import queue
import sys
import threading
import types

import pytest
import torch
from helpers import ints, same

import devabs
from devabs.overrides import get_backend
from devabs.testing import Conformance
from devabs.testing.judge import judge
from devabs.testing.rules import RULES
from devabs.testing.rules.compiled import late_op


class TestRules(Conformance):
    backend, must_prove = "xpu", True


def test_ipex_orders_streams(monkeypatch):
    monkeypatch.setitem(sys.modules, "intel_extension_for_pytorch", types.ModuleType("intel_extension_for_pytorch"))
    monkeypatch.setattr(importlib.metadata, "version", lambda name: "2.8.0")
    rules = [rule for rule in RULES.values() if {"wait_event", "device_guard", "native_handle"} & set(rule.hooks)]
    assert {judge(rule, get_backend("ipex"), 30).status for rule in rules if "compile" not in rule.needs} == {"passed"}


def test_what_xpu_lacks_is_not_claimed():
    assert not {"default_stream", "multi_stream_capture"} & get_backend("xpu").capabilities
    with pytest.raises(devabs.DeviceError, match="no default stream"):
        devabs.default_stream("xpu")


def test_streams_and_events_are_one_world_with_torchs():
    ours, theirs, x = devabs.Stream("xpu:1", priority=-5), torch.xpu.Stream(1), ints(4, device="xpu:1")
    with devabs.stream(ours):
        assert torch.xpu.current_device() == 1 and torch.xpu.current_stream() == ours
        assert ours.native_handle == torch.xpu.current_stream().sycl_queue
    with torch.xpu.stream(theirs):
        assert devabs.current_stream("xpu:1") == theirs
        copy = late_op()(x)
    ours.wait_event(theirs.record_event(devabs.Event()))
    with ours:
        same(copy.cpu(), x.cpu())
    assert torch.xpu.current_device() == 0


def test_a_capture_leaves_the_generator_to_other_threads():
    ops, generator, seen = get_backend("xpu"), torch.xpu.default_generators[0], []
    state = generator.state
    ops.capture(
        lambda: seen.append((generator.state is state, state.is_capturing)), [torch.xpu.Stream()], 0, ops.new_pool(0)
    )
    assert seen == [(True, False)] and generator.state is state


def test_another_threads_work_is_never_captured(place):
    """Its stream is the one of the pool that a capture would use."""
    x, total, (asked, done) = ints(4, 4, device=place), torch.zeros(1, device=place), (queue.Queue(), queue.Queue())

    @torch.library.custom_op("xpu_checks::meet", mutates_args=())
    def meet(x: torch.Tensor) -> torch.Tensor:
        asked.put(torch.xpu.current_stream()), done.get(timeout=10)
        return x.clone()

    def other():
        for stream in iter(asked.get, None):
            with torch.xpu.stream(stream):
                done.put(total.add_(1))

    meet.register_fake(torch.empty_like)
    fast = devabs.compile(lambda x: meet(x) @ x)
    devabs.declare_op(meet, capture=True)
    (thread := threading.Thread(target=other)).start()
    try:
        for _ in range(4):
            same(fast(x).cpu(), x.cpu() @ x.cpu())
    finally:
        asked.put(None), thread.join()
    assert total.item() == 4 and fast.stats().replays == 0 and "Warm up before" in fast.stats().fallbacks[-1]


def test_the_wrappers_are_in_xpus_own_words(place):
    late, x = late_op(), ints(4, 4, device=place)
    sources = [
        devabs.explain(lambda x: (x @ x @ x) @ late(x), x, streams=2, replay=False, wrapper=wrapper).source
        for wrapper in ("python", "cpp")
    ]
    assert "torch.xpu.set_stream(stream1)" in sources[0] and "DeviceType::XPU" in sources[1]

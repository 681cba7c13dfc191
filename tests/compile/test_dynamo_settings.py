"""In torch 2.11, Dynamo's settings belong to the whole process, so threads must not patch them in turns."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import devabs


@pytest.mark.parametrize("dynamic", [False, True])
def test_calls_that_overlap_leave_dynamos_settings_alone(dynamic):
    names = "automatic_dynamic_shapes", "assume_static_by_default"
    before = [getattr(torch._dynamo.config, name) for name in names]
    inside, may_leave = ([threading.Event(), threading.Event()] for _ in range(2))

    @torch.compiler.disable
    def pause(turn):
        inside[turn].set()
        assert may_leave[turn].wait(60)

    fast = devabs.compile(lambda x, turn: (pause(turn), x * 2)[1], dynamic=dynamic, backend="aot_eager")
    # With no GPU, torch 2.11 for CUDA keeps a device guard in the first thread that traces, which must stay alive.
    torch.compile(lambda x: x + 1, backend="eager")(torch.ones(1))
    with ThreadPoolExecutor(2) as pool:
        calls = []
        for turn in range(2):
            calls.append(pool.submit(fast, torch.ones(4), turn))
            assert inside[turn].wait(60)
        for call, event in zip(calls, may_leave):  # The first to enter is the first to leave.
            event.set()
            assert call.result().tolist() == [2] * 4
    assert [getattr(torch._dynamo.config, name) for name in names] == before

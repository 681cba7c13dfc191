"""Functions on a second device, on two at once, and on the CPU beside an accelerator."""

import pytest
from helpers import ints, late, same

import devabs


@pytest.mark.devabs(devices=2)
def test_one_function_runs_on_either_device(devabs_device):
    def fn(x):
        return late(x @ x) - x.T @ x

    fast = devabs.compile(fn, streams=2)
    for index in (0, 1) * 3:
        with devabs.device_guard(f"{devabs_device.type}:{index}"):
            same(fast(x := ints(4, 4, device=devabs.current_device().torch_device)), fn(x))
    assert (fast.stats().captures, fast.stats().replays) == (2, 4)


@pytest.mark.devabs(devices=2)
@pytest.mark.parametrize("replay", ["auto", False])
def test_one_function_spans_two_devices(replay, devabs_device, place):
    other = f"{devabs_device.type}:1"
    with devabs.device_guard(other):
        there = devabs.current_device().torch_device

    def fn(x):
        near, far = devabs.current_stream(), devabs.current_stream(other)
        h = late(x @ x)
        far.wait_stream(near)
        with devabs.device_guard(other):
            h = late(h.to(there) * 2)
        near.wait_stream(far)
        return h.to(place) + x

    fast = devabs.compile(fn, fullgraph=True, replay=replay)
    for _ in range(5):
        same(fast(x := ints(4, 4, device=place)), 2 * x @ x + x)
    assert devabs.current_device() == devabs_device and (fast.stats().replays > 0) == bool(replay)


@pytest.mark.cuda
def test_cpu_work_between_accelerator_work():
    def fn(x, scale):
        h = (late(x @ x) - x.T @ x).cpu().cumsum(0) * scale
        return h.cuda() @ x, h + 1

    fast = devabs.compile(fn, fullgraph=True)
    for _ in range(5):
        inputs = ints(4, 4, device="cuda"), ints(4)
        same(fast(*inputs), fn(*inputs))
    assert fast.stats().replays >= 4

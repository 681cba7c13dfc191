"""What users run, on any torch accelerator."""

import copy
import os

import pytest
import torch
from helpers import can_replay, ints, same

import devabs
from devabs.testing.rules.compiled import late_op

pytestmark = pytest.mark.filterwarnings("error:devabs runs a graph in eager")


def replayed(fast, place):
    stats = devabs.stats(fast)
    if can_replay(place):
        return stats.replays > 0
    return any(note.kind == "no replay" for note in stats.fallbacks)


def test_the_device_is_the_default(place):
    assert devabs.list_backends() and devabs.Stream().device == place == torch.device(place.type, 0)


def test_torchs_generic_streams_and_events_compile(place):
    late, side = late_op(), torch.Stream(place)

    def fn(x):
        done, main = torch.Event(), torch.accelerator.current_stream()
        side.wait_stream(main)
        with torch.accelerator.device_index(0), side:
            y = late(x @ x)
            done.record()
        z = x + 1
        done.wait()
        return y @ z

    fast = devabs.compile(fn, fullgraph=True)
    for _ in range(4):
        x = ints(8, 8)
        same(fast(late(x.to(place))).cpu(), x @ x @ (x + 1))
    assert replayed(fast, place)


def test_events_are_timed(place):
    start, end, again = (devabs.Event(enable_timing=True) for _ in range(3))
    x = ints(2, device=place)
    start.record()
    late_op()(x)
    end.record()
    late_op()(x)
    again.record()
    again.synchronize()
    assert 0.1 < start.elapsed_time(end) < start.elapsed_time(again)


@pytest.mark.parametrize("is_whole", [False, True], ids=["model", "step"])
def test_training_is_eagers(place, is_whole):
    torch.manual_seed(0)
    models = [torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Tanh(), torch.nn.Linear(8, 1))]
    models.append(copy.deepcopy(models[0]).to(place))

    def step_of(model, run):
        optimizer = torch.optim.AdamW(model.parameters(), 0.01, foreach=False)

        def step(x):
            optimizer.zero_grad()
            (loss := run(x).square().mean()).backward()
            optimizer.step()
            return loss.detach()

        return step

    fast = devabs.compile(step_of(models[1], models[1]) if is_whole else models[1], device=place)
    eager, ours = step_of(models[0], models[0]), fast if is_whole else step_of(models[1], fast)
    for x in torch.randn(6, 4, 8):
        torch.testing.assert_close(ours(x.to(place)).cpu(), eager(x))
    assert replayed(fast, place)


def test_an_export_loads(place, tmp_path):
    if os.environ.get("NATIVE_DEVICE_LACKS_INDUCTOR"):
        with pytest.raises(devabs.ExportError, match="Inductor makes no kernels"):
            devabs.export(torch.sin, (ints(4, device=place),), tmp_path / "file")
        return
    devabs.export(lambda x: x @ x @ x, (ints(4, 4, device=place),), tmp_path / "file")
    loaded = devabs.load(tmp_path / "file")
    for x in ints(4, 4, 4):
        same(loaded(x.to(place)).cpu(), x @ x @ x)


def test_eagers_kernels_are_spread_over_streams_and_replayed(place):
    if devabs.overrides.get_backend(place.type).info.one_stream:
        pytest.skip("the device has one stream")

    def fn(x):
        return (x @ x).relu() + (x.T @ x).relu()

    fast = devabs.compile(fn, backend="aot_eager")
    for x in ints(4, 8, 8):
        same(fast(x.to(place)).cpu(), fn(x))
    assert replayed(fast, place)
    assert devabs.explain(fn, x.to(place), backend="aot_eager", streams=2, replay=False).streams == 2

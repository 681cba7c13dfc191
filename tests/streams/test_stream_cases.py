"""Race-free multi-stream programs, in devabs's spelling on every backend and in torch's on CUDA."""

import pytest
import torch
from helpers import can_replay
from stream_cases import CASES

import devabs

# Once a frame has raised while it was traced, Dynamo leaves it to eager.
MAY_NOT_REPLAY = {"exception_restores_the_stream"}

each_case = pytest.mark.parametrize("case", CASES, ids=lambda case: case.__name__)
replay_on_and_off = pytest.mark.parametrize("replay", ["auto", False], ids=["replay", "direct"])


def run(case, api, device, replay):
    made = []

    def compile(fn, **options):
        made.append(devabs.compile(fn, replay=replay, streams="auto" if replay else 3, **options))
        return made[-1]

    case(api, device.torch_device, compile)
    stats = made[0].stats()
    assert stats.graphs > 0
    if case.__name__ not in MAY_NOT_REPLAY:
        assert not [note for note in stats.fallbacks if note.kind in ("eager", "split graph")]
        assert (stats.replays > 0) == (bool(replay) and can_replay(device))


@each_case
@replay_on_and_off
@pytest.mark.long("cpu")
def test_in_devabs_spelling(case, replay, devabs_device):
    run(case, devabs, devabs_device, replay)


@pytest.mark.cuda
@each_case
@replay_on_and_off
def test_in_torch_spelling(case, replay, devabs_device):
    run(case, torch.cuda, devabs_device, replay)

"""Random programs on the user's streams. DEVABS_RANDOM_PROGRAMS sets how many."""

import os
import random

import pytest
import torch
from helpers import ints, late, same
from random_streams import STREAMS, first_race, generate, source

import devabs

COUNT = int(os.environ.get("DEVABS_RANDOM_PROGRAMS", 12))


def built(lines, live, api=devabs):
    scope = {"A": api, "torch": torch, "late": late}
    exec(source(lines, live), scope)
    return scope["fn"]


def check(fast, fn, api, place):
    sides, events = [api.Stream() for _ in range(STREAMS - 1)], [api.Event(), api.Event()]
    for _ in range(4):
        x, y, main = ints(4, 4, device=place), ints(4, 4, device=place), api.current_stream()
        want = fn(x.clone(), y.clone(), [main] * len(sides), [api.Event(), api.Event()])
        got = fast(late(x), y, sides, events)
        for side in sides:
            main.wait_stream(side)
        same(got, want)


@pytest.mark.parametrize("seed", range(COUNT))
@pytest.mark.long("cpu")
def test_race_free_programs_agree_with_eager(seed, place):
    api = torch.cuda if place.type == "cuda" and seed % 2 else devabs
    fn = built(*generate(seed), api)
    for replay in ("auto", False):
        fast = devabs.compile(fn, replay=replay, on_race="raise")
        check(fast, fn, api, place)
        assert not [note for note in fast.stats().fallbacks if note.kind == "eager" or "capture failed" in note]


@pytest.mark.devabs(capability="capture")
@pytest.mark.parametrize("seed", range(max(6, COUNT // 5)))
def test_a_deleted_wait_is_reported_and_repaired(seed, place):
    racy = []
    while not racy:
        lines, live = generate(seed := seed + 10_000, breaks=False)
        shorter = ([other for other in lines if other is not line] for line in lines if line.is_needed_wait)
        racy = [program for program in shorter if first_race(program)]
    fn = built(random.Random(seed).choice(racy), live)
    with pytest.raises(devabs.StreamRaceError):
        check(devabs.compile(fn, fullgraph=True, on_race="raise"), fn, devabs, place)
    with pytest.warns(devabs.StreamRaceWarning):
        check(devabs.compile(fn, fullgraph=True, on_race="repair"), fn, devabs, place)

"""Random programs of views and writes. DEVABS_WRITE_PROGRAMS sets how many, and DEVABS_WRITE_SEED the first seed."""

import os

import pytest
import write_programs
from helpers import can_replay

COUNT, FIRST_SEED = (int(os.environ.get(f"DEVABS_WRITE_{name}", n)) for name, n in (("PROGRAMS", 24), ("SEED", 0)))
BATCH = 8


@pytest.mark.long("cpu")
@pytest.mark.parametrize("first", range(FIRST_SEED, FIRST_SEED + COUNT, BATCH))
@pytest.mark.parametrize("backend", ["inductor", "aot_eager"])
def test_values_aliases_and_gradients_are_eagers(backend, first, devabs_device, place):
    replays = 0
    for seed in range(first, first + BATCH):
        fast = write_programs.check(seed, place, with_gradients=seed % 2 == 1, dynamic=seed % 8 >= 6, backend=backend)
        replays += fast.stats().replays if fast else 0
    assert replays or not can_replay(devabs_device)

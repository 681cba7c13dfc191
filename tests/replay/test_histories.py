"""Random histories of calls and changes. DEVABS_HISTORIES sets how many, and DEVABS_HISTORY_SEED the first seed."""

import os
import sys

import pytest
import torch
from histories import History, Scores
from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis.stateful import run_state_machine_as_test

from devabs.execution.replay import leases

pytestmark = pytest.mark.devabs(capability="capture")

COUNT, FIRST_SEED = (int(os.environ.get(f"DEVABS_{name}", n)) for name, n in (("HISTORIES", 6), ("HISTORY_SEED", 0)))
BATCH = 10  # histories that share their compiled graphs


def run(machine, count, number, steps):
    # No shrinking: a history that is tried again finds other graphs in Dynamo's cache.
    chosen = settings(
        max_examples=count,
        stateful_step_count=steps,
        phases=[Phase.generate],
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )
    History.replays = History.guessed_steps = 0
    with torch._dynamo.config.patch(recompile_limit=1000, accumulated_recompile_limit=1000):
        run_state_machine_as_test(seed(number)(type("Seeded", (machine,), {})), settings=chosen)


@pytest.mark.timeout(3600)
@pytest.mark.parametrize("first", range(0, COUNT, BATCH))
def test_a_compiled_model_follows_its_twin(first, devabs_device, steady_path):
    run(History, min(BATCH, COUNT - first), FIRST_SEED + first, steps=40)
    assert History.replays and History.guessed_steps


@pytest.mark.long
def test_they_find_a_lease_that_hangs_on_one_tensor(devabs_device, monkeypatch):
    class OfScores(History):
        models = (Scores,)

    monkeypatch.setattr(leases, "reference_counter", lambda tensors: lambda: sys.getrefcount(tensors[-1]))
    with pytest.raises((AssertionError, ExceptionGroup)) as failure:
        run(OfScores, 20, 0, steps=20)
    assert "backward_of" in str(failure.getrepr())

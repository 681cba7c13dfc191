"""Each recipe of the manual gives eager's result, and replays."""

import re
import sys
import types
import uuid
from pathlib import Path

import pytest
import torch
from accelerate.state import AcceleratorState

import devabs

PAGE = (Path(__file__).parents[2] / "docs/frameworks.md").read_text("utf-8")
(_, MODELS), *RECIPES = re.findall(r"^#+ ([^\n]*)\n(?:(?!^#).)*?^```python\n(.*?)^```", PAGE, re.M | re.S)
CAPTURES = {"Transformers: `generate`": 3, "Diffusers": 4, "PEFT": 1}  # the others have a forward and a backward
CAPTURES |= {"sentence-transformers": 1, "Reinforcement learning": 1}


def run(code, folder):
    torch.manual_seed(0)
    module = types.ModuleType(f"recipe_{uuid.uuid4().hex}")
    sys.modules[module.__name__] = module  # torch 2.11 imports a function's globals by their name.
    exec(MODELS.replace("tempfile.mkdtemp()", repr(str(folder))) + code, scope := vars(module))
    AcceleratorState._reset_state(reset_partial_state=True)
    return scope


@pytest.mark.devabs(capability="capture")
@pytest.mark.parametrize(("title", "code"), RECIPES, ids=[title for title, _ in RECIPES])
def test_a_recipe(title, code, devabs_device, tmp_path):
    if title in ("Diffusers", "sentence-transformers"):
        pytest.importorskip(title.lower().replace("-", "_"))
    with torch.compiler.set_stance("force_eager"):
        want = run(code, tmp_path / "eager")["result"]
    scope, tolerance = run(code, tmp_path / "compiled"), 2e-2 if "bf16" in code else 1e-3
    torch.testing.assert_close(scope["result"], want, rtol=tolerance, atol=tolerance)
    stats = devabs.stats(scope["model"])
    assert stats.captures == CAPTURES.get(title, 2) and stats.replays > stats.captures and not stats.fallbacks, stats
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == (3 if "generate" in title else 1)

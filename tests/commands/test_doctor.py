"""A part that only gives speed drops out with a fallback, and ``devabs doctor`` reports each part."""

import os
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from helpers import command, run_python
from packaging.requirements import Requirement

from devabs.compat import health, patches, versions

ROOT = Path(__file__).parents[2]
# The programs run in processes of their own, since patches and probes last as long as one.
PROGRAM = """
import torch, devabs
model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Tanh())
fast = devabs.compile(model, device="sim")
for x in torch.randn(4, 2, 8):
    torch.testing.assert_close(*(torch.autograd.grad(run(x).sum(), model[0].weight) for run in (fast, model)))
    with torch.no_grad():
        torch.testing.assert_close(fast(x), model(x))
assert fast.stats().replays
print(*fast.stats().fallbacks, sep="\\n")
"""
MOVE = """
from devabs.compat import patches
for name in {names}:
    patches.PATCHES[name] = patches.PATCHES[name]._replace(targets="torch:no_such_function")
"""
NIGHTLY = "import torch; torch.__version__ = type(torch.__version__)('2.99.0.dev20280101')\n"
FOR_SPEED = [name for name, patch in patches.PATCHES.items() if patch.needed_for == patches.SPEED and patch.is_needed()]


def doctor_after(prelude, **environment):
    line = [sys.executable, "-c", f"{prelude}\nfrom devabs.cli import main\nraise SystemExit(main(['doctor']))"]
    return subprocess.run(line, capture_output=True, text=True, env=os.environ | environment)


def test_the_doctor_names_each_part():
    done = command("doctor")
    assert done.returncode == 0 and "devabs.compile works here" in done.stdout, done.stdout
    for name in [*patches.PATCHES, *health.PROBES, *health.PARSERS]:
        assert re.search(rf"(?m)^  {name} .*(ok|not needed here|not used here)$", done.stdout), name
    assert re.search(r"sim +matches eager; of 6 calls, 5 replayed and [1-9]", done.stdout)


@pytest.mark.parametrize(
    ("prelude", "environment", "cause"),
    [
        (MOVE.format(names=["run_node"]), {}, "the patch run_node"),
        (NIGHTLY, {versions.ALLOW_UNTESTED: "0"}, "See: torch"),
        ("", {"CXX": "/no/such/compiler"}, "C++ compiler"),
    ],
    ids=["a patch has moved", "torch is untested", "there is no compiler"],
)
def test_the_doctor_fails_if_compile_cannot_work(prelude, environment, cause):
    done = doctor_after(prelude, **environment)
    assert done.returncode == 1 and cause in done.stdout.splitlines()[-2], done.stdout + done.stderr


def test_patches_for_speed_drop_out_with_a_fallback(tmp_path):
    names = [name for name in FOR_SPEED if not patches.PATCHES[name].needs_cuda]
    output = run_python(MOVE.format(names=names) + PROGRAM, env=os.environ | {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path)})
    assert {*re.findall(r"(?m)^slow path: the patch (\w+) has dropped out", output)} == {*names}


def test_probes_that_fail_are_fallbacks():
    prelude = "from devabs.compat import native\nnative.place_of = lambda *args: -1\n"
    output = run_python(prelude + PROGRAM)
    assert all(f"slow path: the probe for the tensor {name} has failed" in output for name in ("layouts", "addresses"))
    done = doctor_after(prelude)
    assert done.returncode == 0 and re.search(r"tensor layouts +SLOW", done.stdout), done.stdout


def test_a_nightly_can_be_tried_with_a_warning():
    prelude = """
import warnings, devabs.compat.versions as versions
versions.NEWEST = "2.10"
warnings.showwarning = lambda message, *rest: print(message)
"""
    output = run_python(prelude + PROGRAM, env=os.environ | {versions.ALLOW_UNTESTED: "1"})
    assert "devabs has not been tested with torch" in output


def test_a_plain_install_takes_just_the_releases_that_compile():
    needs = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    by_name = {each.name: each.specifier for each in map(Requirement, needs)}
    taken = [f"2.{minor}" for minor in range(40) if f"2.{minor}.0" in by_name["torch"]]
    assert (taken[0], taken[-1]) == (versions.OLDEST, versions.NEWEST) and "cuda-bindings" not in by_name
    assert f"torch=={versions.NEWEST}." in (ROOT / "requirements-newest.txt").read_text()

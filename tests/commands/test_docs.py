"""The manual's code runs, and its generated page is current."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import can_replay, command, run_python

ROOT = Path(__file__).parents[2]


def code_of(*pages):
    texts = [(ROOT / page).read_text("utf-8") for page in pages]
    return "\n".join(block for text in texts for block in re.findall(r"^```python\n(.*?)^```", text, re.M | re.S))


def test_the_users_pages_run():
    pages = (
        f"docs/{name}.md"
        for name in ("compile", "generate", "reference", "training", "streams", "export", "native", "slow", "start")
    )
    output = run_python(code_of("README.md", *pages))
    assert "3 launches on 2 streams" in output and "with nothing to order them" in output


def test_the_guide_ends_in_a_green_suite(tmp_path):
    (tmp_path / "test_guide.py").write_text(code_of("docs/backends.md"))
    line = [sys.executable, "-m", "pytest", "-o", "devabs=true"]
    done = subprocess.run(line, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
    assert "compile               yes" in done.stdout and "launch                yes" in done.stdout


def test_the_hook_reference_is_current():
    made = subprocess.check_output([sys.executable, ROOT / "scripts/hook_reference.py"], text=True)
    assert made == (ROOT / "docs/hooks.md").read_text("utf-8")


@pytest.mark.sim
def test_the_demo():
    done = command("demo", "--device", "sim")
    assert done.returncode == 0 and "4 of them replayed" in done.stdout and "on 3 streams" in done.stdout, done.stdout


@pytest.mark.long("cpu")
def test_the_digits_example_learns(devabs_device):
    pytest.importorskip("sklearn")
    output = subprocess.check_output([sys.executable, ROOT / "examples/digits.py", devabs_device], text=True)
    assert float(re.findall(r"accuracy (\S+)", output)[-1]) > 0.97, output
    assert "Of 276 calls" in output and (not can_replay(devabs_device) or "99% were replayed" in output), output

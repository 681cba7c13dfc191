"""``devabs bench`` and the suite as commands. Their figures are not tested."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import command


def suite(*arguments):
    line = [sys.executable, Path(__file__).parents[2] / "benchmarks/suite.py", *arguments]
    return subprocess.run(line, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def benched(tmp_path, *arguments):
    """Return what a short run printed, and the figures that it saved for devabs."""
    done = suite(*arguments, "--device", "sim", "--rounds", "2", "--json", tmp_path / "r")
    assert done.returncode == 0, done.stdout
    return done.stdout, json.loads((tmp_path / "r").read_text())["workloads"][0]["contenders"]["devabs"]


@pytest.mark.sim
def test_a_run_checks_times_and_saves(tmp_path):
    path, model = tmp_path / "result.json", tmp_path / "model.py"
    model.write_text("import torch\ndef build(): return torch.nn.Linear(8, 8), (torch.randn(4, 8),)")
    done = command("bench", f"{model}:build", "--device", "sim", "--rounds", "2", "--identical", "3", "--json", path)
    assert done.returncode == 0 and "3 of 3 calls gave the bits of streams=1" in done.stdout, done.stdout
    contenders = json.loads(path.read_text())["workloads"][0]["contenders"]
    assert list(contenders) == ["eager", "torch.compile", "devabs streams=1", "devabs"]
    assert all(figures["error"] < 0.01 for figures in contenders.values()) and contenders["devabs"]["replays"] > 16


@pytest.mark.sim
@pytest.mark.long
def test_requests_of_varying_sizes_are_checked_timed_and_saved(tmp_path):
    pytest.importorskip("transformers")
    printed, ours = benched(tmp_path, "--serve", "minilm")
    assert "devabs over devabs at one size" in printed, printed
    assert ours["error"] < 0.01 and ours["replays"] == ours["calls"] - 1 and ours["new"]["p99_us"] > 0


@pytest.mark.sim
@pytest.mark.long
def test_whole_steps_are_checked_timed_and_saved(tmp_path):
    printed, ours = benched(tmp_path, "--train", "policy")
    assert "devabs over devabs on the model" in printed, printed
    assert ours["error"] < 0.01 and ours["captures"] == 1 and ours["right_guesses"] > 16


@pytest.mark.sim
@pytest.mark.long
def test_a_decoder_is_checked_timed_and_saved(tmp_path):
    pytest.importorskip("transformers")
    printed, ours = benched(tmp_path, "--decode", "gpt2")
    assert "devabs over torch.compile" in printed, printed
    assert ours["error"] < 0.01 and ours["captures"] == 1 and ours["replays"] > 16


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("resnet", "no workload 'resnet'"),
        ("moe --json no/such/folder.json", "Cannot write"),
        ("moe --rounds 1", "at least 2"),
        ("moe --train --export", "not allowed with"),
    ],
)
def test_bad_arguments_are_named_before_any_work(arguments, message):
    done = command("bench", *arguments.split())
    assert done.returncode == 2 and message in done.stdout


def test_the_suite_names_the_workloads_of_a_kind():
    done = suite("--decode", "moe")
    assert done.returncode == 2 and "Choose from llama_1b" in done.stdout, done.stdout


@pytest.mark.sim
@pytest.mark.long
def test_a_users_own_model_in_batches_exported_and_with_each_lever_off(tmp_path):
    (path := tmp_path / "my model.py").write_text(
        "import torch\n"
        "def build(): return torch.nn.Embedding(5, 4), (torch.arange(5),)\n"
        "def wrong(): return torch.nn.ReLU()\n"
    )
    options = "--device", "sim", "--rounds", "2", "--batch", "4", "--levers", "--export", "--json", tmp_path / "r"
    done = suite(f"{path}:build", f"{path}:wrong", *options)
    assert "devabs over no speculation" in done.stdout and "10 of 10 calls gave the bits" in done.stdout, done.stdout
    assert "devabs over AOTInductor" in done.stdout and "gave devabs's bits in 10 of 10 calls" in done.stdout
    assert json.loads((tmp_path / "r").read_text())["workloads"][0]["contenders"]["devabs"]["replays"]
    assert done.returncode == 1 and "must return a module and a tuple" in " ".join(done.stdout.split())


@pytest.mark.sim
@pytest.mark.long
def test_a_users_file_is_found_by_its_path_whatever_its_name(tmp_path):
    """Each file defines names of its own, which another module of the same stem would lack."""
    names = []
    for number, file in enumerate(["a/random.py", "b/random.py", "b/net.v2.PY"]):
        (path := tmp_path / file).parent.mkdir(exist_ok=True)
        (path.parent / "beside.py").write_text(f"{path.parent.name} = 2\n")
        path.write_text(
            f"import torch\nfrom beside import {path.parent.name} as SCALE\n"
            "class Net(torch.nn.Linear):\n    def forward(self, x): return super().forward(x) * SCALE\n"
            f"def build{number}(): return Net(4, 4), (torch.randn(2, 4),)\n"
        )
        names.append(f"{path}:build{number}")
    done = command("bench", *names, f"{path}:absent")
    assert done.returncode == 2 and "has no function 'absent'" in " ".join(done.stdout.split()), done.stdout
    done = command("bench", names[1], "--device", "sim", "--rounds", "2")
    assert done.returncode == 0 and "10 of 10 calls gave the bits" in done.stdout, done.stdout


@pytest.mark.sim
@pytest.mark.long
def test_a_report_holds_the_check_and_the_benchmark_and_overwrites_nothing(tmp_path):
    (model := tmp_path / "model.py").write_text("import torch\ndef build(): return torch.nn.ReLU(), (torch.randn(8),)")
    assert command("report", "sim", f"{model}:build", cwd=tmp_path).returncode == 0
    text = (tmp_path / "devabs-sim-report.txt").read_text("utf-8")
    assert all(part in text for part in ("PyTorch version", "sim conforms.", "devabs over torch.compile")), text
    done = command("report", "sim", cwd=tmp_path)
    assert done.returncode == 2 and (tmp_path / "devabs-sim-report.txt").read_text("utf-8") == text

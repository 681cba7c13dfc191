"""The host's side of the CUDA backend, where torch is built for CUDA and there is no GPU."""

import subprocess
import sys
import textwrap

import null_cuda
import pytest
import torch

pytestmark = pytest.mark.skipif(bool(null_cuda.why_not()), reason=str(null_cuda.why_not()))


@pytest.mark.timeout(1200)
def test_over_null_devices(tmp_path):
    checks = [null_cuda.HERE / "null_cuda_checks.py", null_cuda.HERE.parent / "cpp/test_abi.py"]
    without_values = "null_cuda_checks or (cuda and (current_device or guard or thread or gil) and not example)"
    line = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "--devabs-backend",
        "cuda",
        "-m",
        "cuda",
        "-k",
        without_values,
        *checks,
    ]
    done = subprocess.run(line, env=null_cuda.environment(tmp_path), capture_output=True, text=True)
    assert done.returncode == 0 and " passed" in done.stdout, done.stdout + done.stderr


DEVICES = {
    "Ampere": (80, 163),
    "Ada": (89, 99),
    "Hopper": (90, 227),
    "Blackwell": (100, 227),
    "RTX Blackwell": (120, 99),
}


@pytest.mark.parametrize(  # By default, this is one with the least memory. The other tests build for Hopper.
    "name", [each if each == "Ada" else pytest.param(each, marks=pytest.mark.long) for each in DEVICES]
)
def test_own_kernels_build_and_fit_the_shared_memory_of(name, tmp_path):
    device = dict(zip(("NULL_CUDA_CAPABILITY", "NULL_CUDA_SHARED_KIB"), map(str, DEVICES[name])))
    line = [sys.executable, null_cuda.HERE / "null_cuda_kernels.py"]
    done = subprocess.run(line, env=null_cuda.environment(tmp_path) | device, capture_output=True, text=True)
    assert done.returncode == 0 and "square sums" in done.stdout, done.stdout + done.stderr
    assert not done.stderr


def test_own_kernels_become_binaries_of_another_triton_backend(tmp_path):
    line = [sys.executable, null_cuda.HERE / "null_cuda_kernels.py", "amd"]
    done = subprocess.run(line, env=null_cuda.environment(tmp_path), capture_output=True, text=True)
    assert done.returncode == 0 and "square sums" in done.stdout, done.stdout + done.stderr


SECOND_PROCESS = """
    import null_cuda, sys, torch, devabs
    from torch import nn

    torch.backends.cuda.enable_cudnn_sdp(False)  # The null devices have none.
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(128, 2, 256, 0.0, "gelu", batch_first=True).to("cuda", torch.bfloat16)
    optimizer = torch.optim.SGD(layer.parameters(), 0.1)

    def step(x):
        optimizer.zero_grad()
        layer(x).square().mean().backward()
        optimizer.step()

    for fn, lengths in ((torch.no_grad()(layer), (16, 16, 16, 24, 40, 24)), (step, (16, 16, 16))):
        fast = devabs.compile(fn, check=False)
        for length in lengths:
            x = torch.empty(2, length, 128, device="cuda", dtype=torch.bfloat16)
            launched = null_cuda.launches(lambda: fast(x))
        print(fast.stats().replays, *(line.split()[:3] for line in launched))
        print(fast.stats().traces_loaded, file=sys.stderr)
    devabs.compile(lambda x: x.sin() + 1, check=False)(torch.empty(1 << 19, device="cuda"))
    print(any("benchmarking" in name for name in torch._dynamo.utils.counters["inductor"]), file=sys.stderr)
    remembered = sys.modules["triton.runtime.cache"].triton_key
    assert remembered() == remembered.__wrapped__()
"""


def test_a_second_process_loads_its_traces_and_launches_as_the_first(tmp_path):
    line, environment = [sys.executable, "-c", textwrap.dedent(SECOND_PROCESS)], null_cuda.environment(tmp_path)
    if torch.__version__ >= "2.16":  # The pool of torch 2.11 now and then stalls for five minutes at exit.
        environment["TORCHINDUCTOR_COMPILE_THREADS"] = "2"  # A worker has other settings than the process that asks it.
    first, second = (subprocess.run(line, env=environment, capture_output=True, text=True) for _ in range(2))
    assert first.returncode == second.returncode == 0, first.stderr + second.stderr
    assert first.stdout == second.stdout and "triton_" in first.stdout and "\n0 " not in f"\n{first.stdout}"
    assert second.stderr.split()[-3:] == ["2", "1", "False"], second.stderr
    assert first.stderr.split()[-1] == "True"  # Only the first has timed kernels, to tune them.

"""The host's side of the CUDA backend, where torch is built for CUDA and there is no GPU."""

import subprocess
import sys

import null_cuda
import pytest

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


@pytest.mark.parametrize("name", DEVICES)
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

"""Kinds of device that this machine lacks, each over native queues in a process of its own. None is the hardware."""

import importlib.util
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from helpers import run_python

import devabs

CHECKS = Path(__file__).parents[1] / "support/devices"
needs_sycl = pytest.mark.skipif(not importlib.util.find_spec("devabs_sycl"), reason="devabs-sycl is not installed")


@pytest.fixture(autouse=True)
def no_other_accelerator(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")


@pytest.mark.parametrize(
    "kind",
    [pytest.param("xpu", marks=needs_sycl), pytest.param("npu", marks=pytest.mark.long), "npu without Inductor", "mps"],
)
def test_rules_and_programs_on(kind, monkeypatch):
    kind, _, lacks = kind.partition(" without ")
    monkeypatch.setenv("NATIVE_DEVICE_LACKS_INDUCTOR", lacks)
    if kind != "npu" and torch.version.cuda:
        pytest.skip("a build of torch for CUDA has no room for a second accelerator")
    monkeypatch.setenv("NATIVE_DEVICE", kind)
    line = [sys.executable, "-m", "pytest", "-q", "--confcutdir", CHECKS, "--devabs-backend", kind]
    done = subprocess.run([*line, CHECKS / f"{kind}_checks.py", CHECKS / "programs.py"], capture_output=True, text=True)
    assert done.returncode == 0 and f"capabilities of {kind}" in done.stdout, done.stdout + done.stderr


def test_a_device_without_streams_gives_its_result_and_a_fallback():
    run_python("""
        import native_devices, torch, devabs
        native_devices.install_npu(streams=0)
        for device in (None, "npu", torch.device("npu:0")):
            fast = devabs.compile(lambda x: x @ x + 1, device=device)
            assert fast(torch.ones(2, 2).to("npu")).cpu().tolist() == [[3, 3], [3, 3]]
            assert "no backend drives npu devices" in fast.stats().fallbacks[0]
        assert devabs.current_device() == "cpu:0"
    """)


def test_a_vendors_plugin_takes_the_place_of_the_implied_backend():
    run_python("""
        import pytest, native_devices, torch, devabs
        from devabs.backends.torch_device import TorchDeviceBackend

        class Npu(TorchDeviceBackend):
            name = "npu"

        def origin():
            return next(status.origin for status in devabs.list_backends() if status.name == "npu")

        early = devabs.register(Npu)
        with pytest.raises(devabs.BackendUnavailable, match="import the vendor's package"):
            devabs.Stream("npu")
        devabs.unregister(early)
        native_devices.install_npu(compiles=False)
        assert origin() == "torch.accelerator"
        devabs.register(Npu)
        assert origin() == "devabs.register"
        with devabs.stream(stream := devabs.Stream("npu:1")):
            assert torch.accelerator.current_device_index() == 1 and stream == torch.accelerator.current_stream(1)
    """)


@pytest.mark.parametrize("device", [None, "meta"])
def test_meta_tensors_give_their_result_and_a_fallback(device):
    fast = devabs.compile(lambda x: (x @ x).relu().sum(0), device=device)
    result = fast(torch.empty(3, 3, device="meta"))
    assert (result.shape, result.device.type) == ((3,), "meta") and fast.stats().fallbacks


def test_a_build_for_rocm_gets_replay_and_nothing_of_nvidias():
    run_python("""
        import torch, devabs
        torch.version.hip = "7.0"
        (status,) = (status for status in devabs.list_backends() if status.name == "cuda")
        assert {"capture", "multi_stream_capture", "draws", "timing"} <= status.capabilities
        assert not {"own_kernels", "binary_kernels", "resizing", "relocation", "bound_replay"} & status.capabilities
        assert "finds no cuda device" in status.reason
    """)

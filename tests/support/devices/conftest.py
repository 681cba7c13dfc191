"""Installs the device that tests/backends/test_torch_devices.py names, before devabs looks for backends."""

import os

import native_devices
import pytest
import torch

if os.environ.get("NATIVE_DEVICE_LACKS_INDUCTOR"):
    native_devices.install_npu(compiles=False)
else:
    getattr(native_devices, f"install_{os.environ['NATIVE_DEVICE']}")()


@pytest.fixture
def place(devabs_device):
    torch.compiler.reset()
    return devabs_device.torch_device

"""Programs written for ``torch.compile``, with devabs in its place."""

import framework_cases
import pytest

import devabs


@pytest.mark.parametrize("case", framework_cases.CASES, ids=lambda case: case.__name__)
@pytest.mark.long("cpu")
def test_in_place_of_torch_compile(case, devabs_device):
    if "diffusers" in case.__name__:
        pytest.importorskip("diffusers")
    case(devabs, devabs_device.torch_device, devabs.compile)

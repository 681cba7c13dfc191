"""Programs of kinds that a compiler or a replay is known to break, each held to eager's result."""

import fault_cases
import pytest
import report_cases

import devabs


@pytest.mark.parametrize("case", fault_cases.CASES + report_cases.CASES, ids=lambda case: case.__name__)
@pytest.mark.long("cpu")
def test_as_in_eager(case, devabs_device):
    case(devabs, devabs_device.torch_device, devabs.compile)

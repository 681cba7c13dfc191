"""Programs of kinds that a compiler or a replay is known to break, each held to eager's result."""

import cuda_cases
import fault_cases
import miscompile_cases
import pytest
import report_cases
import step_cases
from cases import cases_of

import devabs

CASES = [*fault_cases.CASES, *report_cases.CASES, *cuda_cases.CASES, *cases_of(step_cases), *cases_of(miscompile_cases)]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.__name__)
@pytest.mark.long("cpu")
def test_as_in_eager(case, devabs_device):
    case(devabs, devabs_device.torch_device, devabs.compile)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.__name__)
@pytest.mark.long("cpu")
def test_as_in_eager_on_eagers_kernels(case, devabs_device):
    def compile(fn, mode=None, options=None, **keywords):
        return devabs.compile(fn, backend="aot_eager", **keywords)

    if case.__name__ == "an_overflow_stays_in_its_group":
        try:
            case(devabs, devabs_device.torch_device, lambda fn: fn)
        except AssertionError:
            pytest.skip("this release of cuDNN spreads an overflow in plain eager too")
    case(devabs, devabs_device.torch_device, compile)

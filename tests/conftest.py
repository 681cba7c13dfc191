import warnings

import pytest
import torch

import devabs

pytest_plugins = ["pytester"]


@pytest.fixture(autouse=True)
def fresh_compiler():
    """Tests share code objects, so each starts with an empty Dynamo cache. No test expects a race by default."""
    torch._dynamo.reset()
    torch.manual_seed(0)
    with warnings.catch_warnings():
        warnings.simplefilter("error", devabs.StreamRaceWarning)
        yield


@pytest.fixture
def inference():
    with torch.no_grad():
        yield


@pytest.fixture
def place(devabs_device):
    """The torch device for the backend under test."""
    return devabs_device.torch_device


@pytest.fixture
def unpadded():
    """Inductor pads a product if it times that as faster, which would change the launches from run to run."""
    with torch._inductor.config.patch(shape_padding=False):
        yield


@pytest.fixture
def hopper():
    if torch.cuda.get_device_capability()[0] != 9:
        pytest.skip("devabs's own kernels are for Hopper GPUs")


@pytest.fixture
def distilgpt2():
    from transformers import AutoModelForCausalLM

    try:
        return AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").eval()
    except OSError as error:
        pytest.skip(f"the model cannot be downloaded: {error}")

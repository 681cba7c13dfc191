import gc
import os
import warnings
import zlib
from pathlib import Path

import pytest
import torch

import devabs

pytest_plugins = ["pytester"]
collect_ignore = ["support"]
ON_SYCL = {"test_conformance.py", "test_eager.py", "test_mutants.py", "test_stream_cases.py", "test_sycl.py"}

# For the processes that tests start, too. Inductor would try out each of the processor's instruction sets in each one.
os.environ["PYTHONPATH"] = os.pathsep.join(
    filter(None, [str(Path(__file__).parent / "support"), os.getenv("PYTHONPATH")])
)
os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "1")


def pytest_addoption(parser):
    parser.addoption("--long", action="store_true", help="Also run the long sweeps.")


def pytest_collection_modifyitems(config, items):
    if "sycl" not in config.getoption("devabs_backend"):  # or every test of devabs_device would run once more
        items[:] = [item for item in items if not item.get_closest_marker("sycl") or item.path.name in ON_SYCL]
    for item in () if config.getoption("long") else items:
        for mark in item.iter_markers("long"):
            if not mark.args or item.get_closest_marker(*mark.args):
                item.add_marker(pytest.mark.skip(reason="a long sweep, which --long runs"))


def pytest_unconfigure():
    gc.unfreeze()  # Triton reports each of its objects that is left at exit as a leak.


@pytest.fixture(autouse=True, scope="module")
def short_collections():
    """Compiling makes many collections. Each would go through all of torch, and what earlier files have cached."""
    torch._dynamo.reset()
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def fresh_compiler():
    """Tests share code objects, so each starts with an empty Dynamo cache. None expects a race or a failed compile."""
    torch._dynamo.reset()
    torch.manual_seed(0)
    with warnings.catch_warnings():
        warnings.simplefilter("error", devabs.StreamRaceWarning)
        warnings.filterwarnings("error", "devabs runs a graph")
        yield


@pytest.fixture(autouse=True)
def untimed_guards(monkeypatch):
    """After each compile, Dynamo would flush the processor's caches to time the guards for its log."""
    monkeypatch.setattr("torch._dynamo.guards.profile_guard_manager", lambda *_: 0.0, raising=False)


@pytest.fixture(autouse=True)
def own_traces(request, monkeypatch):
    """No test loads another's traces. A second run with the same ``TORCHINDUCTOR_CACHE_DIR`` has each load its own."""
    monkeypatch.setattr("devabs.jit.traces.folder._NAME", f"traces-{zlib.crc32(request.node.nodeid.encode())}")


@pytest.fixture
def inference():
    with torch.no_grad():
        yield


@pytest.fixture(params=["native", pytest.param("python", marks=pytest.mark.long)])
def steady_path(request, monkeypatch):
    """Which code takes a steady call. Python's also takes each function's first guesses, and all of an export's."""
    if request.param == "python":
        monkeypatch.setattr("devabs.jit.steady.native_call", lambda: None)
    return request.param


@pytest.fixture
def place(devabs_device):
    """The torch device for the backend under test."""
    return devabs_device.torch_device


@pytest.fixture
def through_a_file(tmp_path):
    def exported(fn, *args, **options):
        devabs.export(fn, args, tmp_path / "function.devabs", **options)
        return devabs.load(tmp_path / "function.devabs")

    return exported


@pytest.fixture
def unpadded():
    """Inductor pads a product if it times that as faster, which would change the launches from run to run."""
    with torch._inductor.config.patch(shape_padding=False):
        yield


@pytest.fixture
def ampere_or_later():
    if torch.cuda.get_device_capability()[0] < 8:
        pytest.skip("devabs's own kernels need an Ampere GPU or a later one")


@pytest.fixture
def distilgpt2():
    from transformers import AutoModelForCausalLM

    try:
        return AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").eval()
    except OSError as error:
        pytest.skip(f"the model cannot be downloaded: {error}")


@pytest.fixture
def no_resizing(devabs_device, monkeypatch):
    """The backend needs a graph for each set of sizes."""
    ops = devabs.overrides.get_backend(devabs_device.type)
    monkeypatch.setattr(ops, "capabilities", ops.capabilities - {"resizing"})

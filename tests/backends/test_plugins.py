"""Finding, rejecting, wrapping and scaffolding plugins."""

import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from helpers import command, install, ints, registered, run_python, same
from plugin_v1 import VersionOne

import devabs
from devabs.testing import Conformance

ROOT = Path(__file__).parents[2]


class TestVersionOne(Conformance):
    backend = "v1"

    @pytest.fixture(autouse=True)
    def plugin(self):
        with registered(VersionOne):
            yield


GOOD = (ROOT / "tests/support/plugin_v1.py").read_text()
FAULTS = {
    "raises": ("import a_driver_that_is_missing", "a_driver_that_is_missing"),
    "exits": ("raise SystemExit(4)", "raised SystemExit(4). Fix or uninstall faulty 1.0"),
    "kills": ("import os; os._exit(127)", "raised SystemExit(127). Fix or uninstall faulty 1.0"),
    "typo": (
        GOOD.replace("def wait_event", "def wait_evnt"),
        "wait_evnt, which is not a hook. Did you mean wait_event?",
    ),
    "bare": (GOOD.replace("@hookimpl\n    def query_event", "def query_event"), "query_event without the decorator"),
    "omits": (GOOD.replace("@hookimpl\n    def wait_event", "def other"), "lacks the required hooks: wait_event"),
    "half": (GOOD.replace("@hookimpl\n    def replay", "def other"), "'capture' capability. Also implement replay"),
    "argument": (GOOD.replace("(self, graph, stream)", "(self, graph, queue)"), "gives replay the argument 'queue'"),
    "taken": (GOOD.replace('"v1"', '"cpu"'), "claims the name 'cpu', which devabs"),
    "newer": (GOOD.replace("contract=1", "contract=2"), "targets contract version 2, and this devabs has version 1"),
}


@pytest.fixture
def faulty(tmp_path):
    for name, (source, _) in FAULTS.items():
        (tmp_path / f"plugin_{name}.py").write_text(source.replace('"v1"', f'"{name}"'))
    (tmp_path / "plugin_good.py").write_text(GOOD)
    entries = {name: f"plugin_{name}:VersionOne" for name in FAULTS}
    return install(tmp_path, "faulty", v1="plugin_good:VersionOne", **entries)


def test_each_faulty_plugin_gets_one_message(faulty):
    done = command("backends", env=faulty)
    assert done.returncode == 0
    for name, (_, message) in FAULTS.items():
        assert done.stdout.count(message) >= 1 and done.stdout.count(f"{name}  (from faulty 1.0)\n    unavailable") == 1
    assert "v1  (from faulty 1.0)\n    devices: 2\n    capabilities: capture, default_stream" in done.stdout


def test_faulty_plugins_harm_no_other_backend(faulty):
    script = """
        import os, sys, pytest, devabs
        real = os._exit
        for device in (None, "cpu", "sim", "v1"):
            with devabs.stream(stream := devabs.Stream(device)):
                assert devabs.current_stream() == stream
        for name, message in zip(sys.argv[1::2], sys.argv[2::2]):
            with pytest.raises(devabs.PluginError) as refusal:
                devabs.Stream(name)
            assert message in str(refusal.value), refusal.value
        assert os._exit is real
    """
    run_python(script, *(text for name, (_, message) in FAULTS.items() for text in (name, message)), env=faulty)


def test_a_rejected_plugin_leaves_nothing_behind():
    with registered(VersionOne) as first:
        with pytest.raises(devabs.PluginError, match="claims the name 'v1'"):
            devabs.register(VersionOne(devices=5))
        assert devabs.device_count("v1") == len(first.defaults)
    with registered(VersionOne(devices=0)), pytest.raises(devabs.BackendUnavailable, match="given no devices"):
        devabs.Stream("v1")
    assert "v1" not in [status.name for status in devabs.list_backends()]


def test_the_example_traces_eager_and_compiled_code(devabs_device, place):
    tracer = runpy.run_path(str(ROOT / "examples/trace_streams.py"))["Tracer"]()

    def fn(x):
        return (x @ x) @ (x.T @ x)

    def operations():
        seen, tracer.lines = tracer.lines, []
        assert all(line.startswith(f"{devabs_device.type}: ") for line in seen)
        return [line.split()[1].partition("(")[0] for line in seen]

    with registered(tracer, wraps="*"):
        devabs.Stream().wait_stream(devabs.current_stream())
        assert operations()[:3] == ["new_stream", "record_event", "wait_event"]
        same(devabs.compile(fn, streams=2, replay=False)(x := ints(4, 4, device=place)), fn(x))
        assert operations().count("wait_event") == 2  # the fork and the join
    devabs.Stream().synchronize()
    assert not tracer.lines


def test_a_new_backend_installs_and_passes_as_written(tmp_path):
    assert command("new-backend", "my_npu", "--directory", tmp_path / "a b").returncode == 0
    folder, site = tmp_path / "a b/devabs-my-npu", tmp_path / "site"
    source = (folder / "devabs_my_npu.py").read_text()
    assert source.count("@hookimpl") == 10 and source.count("\n") <= 60
    pip = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--no-build-isolation", "--no-index"]
    subprocess.run([*pip, "--target", site, folder], check=True)
    environment = {**os.environ, "PYTHONPATH": str(site)}
    done = subprocess.run([sys.executable, "-m", "pytest", "tests"], cwd=folder, env=environment, capture_output=True)
    output = done.stdout.decode()
    assert done.returncode == 0 and "capabilities of my_npu" in output and "unproven" in output, output

    absent = source.replace("        return 1", "        raise devabs.BackendUnavailable('it is unplugged')")
    (folder / "devabs_my_npu.py").write_text(absent.replace("import threading", "import threading, devabs"))
    done = subprocess.run([sys.executable, "-m", "pytest", "tests"], cwd=folder, env=environment, capture_output=True)
    output = done.stdout.decode()
    assert done.returncode == 0 and "it is unplugged" in output and " passed" not in output, output


@pytest.mark.parametrize(
    ("name", "message"),
    [("My NPU", "cannot name"), ("../x", "cannot name"), ("cuda", "taken"), ("skip", "taken"), ("old", "exists")],
)
def test_a_bad_name_writes_nothing(name, message, tmp_path):
    (tmp_path / "devabs-old").mkdir()
    done = command("new-backend", name, cwd=tmp_path)
    assert done.returncode == 2 and message in done.stdout
    assert [path.name for path in tmp_path.rglob("*")] == ["devabs-old"]


@pytest.mark.parametrize("matches", [False, True])
def test_ipex_is_imported_only_beside_its_own_torch(matches, tmp_path):
    version = ".".join(torch.__version__.split(".")[:2]) + ".10" if matches else "2.1.10"
    (tmp_path / "intel_extension_for_pytorch.py").write_text("print('the extension is imported')")
    done = command("backends", env=install(tmp_path, "intel-extension-for-pytorch", version))
    assert "ipex  (from devabs-ipex" in done.stdout
    assert ("the extension is imported" in done.stdout) == matches
    assert ("needs torch 2.1 and this is" in done.stdout) == ("native XPU" in done.stdout) == (not matches)

"""The C ABI and its C++ header, from real native code."""

import os
import shutil
import subprocess
import time
from pathlib import Path

import pytest
import torch
from helpers import can_replay, ints, late, run_python, same
from native_code import SOURCES, Client, Refused, example

import devabs
from devabs.abi import layout
from devabs.abi.root import table_of
from devabs.overrides import get_backend

STRICT = ["-Wall", "-Wextra", "-Werror", "-pedantic"]


@pytest.fixture(scope="session")
def client():
    return Client()


def compiled_with(compiler, *arguments, include=None):
    if not shutil.which(compiler):
        pytest.skip(f"{compiler} is not installed")
    line = [compiler, *STRICT, f"-I{include or devabs.get_include()}", *map(str, arguments)]
    return subprocess.run(line, capture_output=True, text=True)


@pytest.mark.parametrize("compiler", ["gcc", "clang"])
def test_the_released_declarations_hold_in_c99_and_need_no_python(compiler, tmp_path):
    done = compiled_with(compiler, "-std=c99", SOURCES / "released_v1.c", "-ldl", "-o", tmp_path / "program")
    assert done.returncode == 0, done.stderr
    assert subprocess.run([tmp_path / "program"]).returncode == 0


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("int64_t id,", "int32_t id,"),
        ("  int32_t context; ", "  void* context; "),
        ("DEVABS_FAILED 4", "DEVABS_FAILED 5"),
    ],
)
def test_a_changed_declaration_is_noticed(old, new, tmp_path):
    text = Path(devabs.get_include(), "devabs/abi.h").read_text()
    assert old in text
    (tmp_path / "devabs").mkdir()
    (tmp_path / "devabs/abi.h").write_text(text.replace(old, new))
    assert "holds_" in compiled_with("gcc", "-fsyntax-only", SOURCES / "released_v1.c", include=tmp_path).stderr


@pytest.mark.parametrize("compiler", ["g++", "clang++"])
def test_the_header_is_cpp17(compiler):
    done = compiled_with(compiler, "-std=c++17", "-fsyntax-only", SOURCES / "client.cpp")
    assert done.returncode == 0, done.stderr


def test_it_sees_the_current_device_and_stream(client, devabs_device):
    with devabs.stream(stream := devabs.Stream()):
        want = [devabs_device.index, stream.stream_id, stream.native_handle]
        assert client("current", None, results=3) == client("current", devabs_device.type, results=3) == want
    assert client("current", None, results=3)[1] == devabs.current_stream().stream_id != stream.stream_id


@pytest.mark.devabs(devices=2)
def test_a_device_guard_restores_the_device_however_it_ends(client, devabs_device):
    name, seen = devabs_device.type, []
    client("under_device_guard", name, 0, 1, lambda: seen.append(devabs.current_device().index))
    assert seen == [0, 1] and devabs.current_device().index == 0
    with pytest.raises(Refused, match=f"3: There is no {name}:99. Use an index"):
        client("under_device_guard", name, 1, 99, lambda: seen.append(devabs.current_device().index))
    assert seen == [0, 1, 1] and devabs.current_device().index == 0


def test_a_stream_guard_sets_the_stream_and_its_device(client, devabs_device):
    name, last, seen = devabs_device.type, devabs.device_count() - 1, []
    stream, before = devabs.Stream(f"{name}:{last}"), devabs.current_stream(f"{name}:{last}")
    client("under_stream_guard", name, last, stream.stream_id, lambda: seen.append(devabs.current_stream()))
    assert seen == [stream] and devabs.current_stream(f"{name}:{last}") == before
    assert devabs.current_device() == devabs_device


@pytest.mark.devabs(capability="launch")
def test_eager_work_under_a_stream_guard_follows_what_the_stream_holds(client, devabs_device):
    stream, done, seen = devabs.Stream(), [], []
    stream.launch(lambda: (time.sleep(0.05), done.append(1)))
    client("under_stream_guard", None, 0, stream.stream_id, lambda: seen.extend(done))
    assert seen == [1]


@pytest.mark.devabs(capability="launch")
def test_a_stream_guard_that_meets_a_failure_restores_the_stream(client, devabs_device):
    stream, before = devabs.Stream(), devabs.current_stream()
    stream.launch(lambda: 1 / 0)
    with pytest.raises(Refused, match="4: division by zero"):
        client("under_stream_guard", None, 0, stream.stream_id, lambda: None)
    assert devabs.current_stream() == before


def test_an_event_orders_two_streams(client, devabs_device, place):
    producer, consumer, name = devabs.Stream(), devabs.Stream(), devabs_device.type
    x, made, got = ints(8, device=place), torch.zeros(8, device=place), torch.zeros(8, device=place)
    devabs.synchronize()
    producer.launch(lambda: made.copy_(late(late(x))))
    client("order", name, producer.stream_id, name, consumer.stream_id)
    consumer.launch(got.copy_, made)
    consumer.synchronize()
    same(got, x)


def test_a_thread_that_python_did_not_start_keeps_what_it_set(client, devabs_device):
    name, last = devabs_device.type, devabs.device_count() - 1
    stream, first = devabs.Stream(f"{name}:{last}"), devabs.current_stream()
    seen = client("on_a_new_thread", name, last, stream.stream_id, 60, results=7)
    inside, after = [last, stream.stream_id, stream.native_handle], [0, first.stream_id, first.native_handle]
    assert seen == [*inside, stream.stream_id, *after]


@pytest.mark.sim
def test_mistakes_get_a_status_and_a_message(client):
    with pytest.raises(Refused, match="2: Unknown device 'nothing'"):
        client("current", "nothing", results=3)
    with pytest.raises(Refused, match="3: No stream of sim:0 has the id 12"):
        client("under_stream_guard", "sim", 0, 12, lambda: None)
    ours, theirs = devabs.Stream("sim"), devabs.Stream("cpu")
    with pytest.raises(Refused, match="3: This event is of another backend"):
        client("order", "sim", ours.stream_id, "cpu", theirs.stream_id)
    table = table_of(get_backend("sim"))
    layout.call(table, "stream_delete", handle := layout.call(table, "current_stream", 0))
    for stale in (handle, None, layout.call(table, "event_create", 0)):
        with pytest.raises(devabs.DeviceError, match="no live stream"):
            layout.call(table, "set_stream", stale)


def test_it_imports_devabs_and_outlives_python(client):
    script = f"""
        import ctypes, sys
        library = ctypes.CDLL({str(client._library._name)!r})
        assert "devabs" not in sys.modules and not library.keep_until_exit(b"cpu") and "devabs" in sys.modules
    """
    run_python(script)


def test_a_native_table_agrees_with_torch_and_takes_no_gil():
    script = """
        import ctypes, pytest, torch, devabs, native_code, native_devices
        from devabs.overrides import get_backend
        from devabs.testing.judge import judge
        from devabs.testing.rules import RULES

        accelerator, client, holding = native_devices.install_npu(), native_code.Client(), native_code.Client(True)

        def agreed():
            accelerator.as_torch_sees_it(theirs := (ctypes.c_int64 * 2)())
            assert client("current", None, results=3)[:2] == list(theirs)
            return list(theirs)

        stream, seen = devabs.Stream("npu:1"), []
        with stream:
            assert agreed() == [1, stream.stream_id]
        client("under_stream_guard", None, 1, stream.stream_id, lambda: seen.append(agreed()))
        assert seen == [[1, stream.stream_id]] and agreed() == [0, 0]
        assert judge(RULES["the_table_agrees_with_the_hooks"], get_backend("npu"), 30).status == "passed"

        for name in (None, "npu"):
            assert holding("on_a_new_thread", name, 1, stream.stream_id, 20, results=7)[:2] == [1, stream.stream_id]
        assert accelerator.waits().decode() == f"0 waits for {stream.stream_id};" * 2
        with devabs.stream(on_host := devabs.Stream("cpu")):
            assert client("current", None, results=3)[1] == on_host.stream_id

        class Listener:
            @devabs.hookimpl(wrapper=True)
            def set_stream(self, stream):
                seen.append(stream.stream_id)
                return (yield)

        devabs.register(Listener, wraps="npu")
        client("under_stream_guard", "npu", 1, stream.stream_id, seen.clear)
        assert seen == [0]
    """
    run_python(script)


@pytest.mark.cuda
def test_on_cuda_it_takes_no_gil(client):
    stream = devabs.Stream("cuda:0")
    client("current", "cuda", results=3)
    seen = Client(holding_gil=True)("on_a_new_thread", "cuda", 0, stream.stream_id, 20, results=7)
    assert seen[:3] == [0, stream.stream_id, stream.cuda_stream]


@pytest.fixture(scope="session")
def operators(tmp_path_factory):
    """DEVABS_EXAMPLE_LIBRARY names a build to use, or to make, so that several versions of torch can share one."""
    library = Path(os.environ.get("DEVABS_EXAMPLE_LIBRARY") or tmp_path_factory.mktemp("example") / "scale.so")
    if not library.exists():
        example().build(fresh := library.with_suffix(f".{os.getpid()}"))
        fresh.replace(library)
    example().load(library)
    return torch.ops.devabs_example


def test_the_example_runs_on_the_current_stream(operators, place):
    x, stream = ints(300, device=place), devabs.Stream()
    stream.wait_stream(devabs.current_stream())
    with devabs.stream(stream):
        scaled, seen = operators.scale(late(x), 2), operators.stream_id(x)
    stream.synchronize()
    same(scaled, x * 2)
    assert seen == stream.stream_id


def test_the_example_in_a_compiled_function(operators, devabs_device, place):
    def fn(x, side):
        main = devabs.current_stream()
        side.wait_stream(main)
        with side:
            aside = operators.scale(late(x), 2)
        here = operators.scale(late(x + 1), 3)
        main.wait_stream(side)
        return aside + here

    fast, side = devabs.compile(fn, fullgraph=True), devabs.Stream()
    for _ in range(6):
        x = ints(300, device=place)
        same(fast(x, side), x * 5 + 3)
    assert (fast.stats().replays >= 4) == can_replay(devabs_device)


def test_the_examples_stream_in_a_compiled_function_is_pythons(operators, place):
    def fn(x, side):
        with side:
            seen = operators.stream_id(x)
        side.synchronize()
        return seen, operators.stream_id(x)

    fast, x = devabs.compile(fn, fullgraph=True, replay=False), ints(4, device=place)
    for side in (devabs.Stream() for _ in range(3)):
        assert fast(x, side) == (side.stream_id, devabs.current_stream().stream_id)


@pytest.mark.sim
def test_the_examples_guard_restores_the_device_when_it_throws(operators):
    with devabs.device_guard("sim:0"):
        same(operators.scale(x := ints(4), 2, 1), x * 2)
        assert devabs.current_device() == "sim:0"
        with pytest.raises(RuntimeError, match="takes float32, on device 1"):
            operators.scale(x.double(), 2, 1)
        assert devabs.current_device() == "sim:0"

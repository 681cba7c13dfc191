"""The exported file: what a wrong one says, and what a right one may touch."""

import json
import os
import signal
import stat
import subprocess
import sys
import zlib

import pytest
import safetensors
import safetensors.torch
import torch
from helpers import Branches, ints, run_python, same

import devabs

pytestmark = pytest.mark.cpu


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    devabs.export(Branches(), (ints(4, 16),), path := tmp_path_factory.mktemp("export") / "f", device="cpu")
    return path


@pytest.fixture
def edited(original, tmp_path):
    """Writes a copy whose manifest, rows or metadata a function has changed, under a checksum that holds."""

    def edit(change):
        with safetensors.safe_open(original, "pt") as opened:
            metadata, rows = opened.metadata(), safetensors.torch.load(original.read_bytes())
        change(manifest := json.loads(metadata["manifest"]), rows, metadata)
        metadata |= {"manifest": (text := json.dumps(manifest)), "checksum": str(zlib.crc32(text.encode()))}
        safetensors.torch.save_file(rows, tmp_path / "edited", metadata)
        return tmp_path / "edited"

    return edit


def test_a_file_cut_anywhere_is_refused(original, tmp_path):
    data = original.read_bytes()
    for size in (0, 3, 8, 200, *range(1000, len(data), len(data) // 20), len(data) - 1):
        (tmp_path / "f").write_bytes(data[:size])
        with pytest.raises(devabs.ExportError, match="is cut short"):
            devabs.load(tmp_path / "f")


def test_a_changed_bit_anywhere_is_refused(original, tmp_path):
    data = original.read_bytes()
    header = 8 + int.from_bytes(data[:8], "little")
    for position in (*range(0, header - 8, header // 300), *range(header, len(data), 211), len(data) - 1):
        (changed := bytearray(data))[position] ^= 1
        (tmp_path / "f").write_bytes(changed)
        with pytest.raises(devabs.ExportError):
            devabs.load(tmp_path / "f")


def test_foreign_files_are_refused(tmp_path):
    torch.save(ints(4), tmp_path / "pickle")
    safetensors.torch.save_file({"weight": ints(4)}, tmp_path / "weights")
    (tmp_path / "text").write_text("A list of things to do.\n")
    (tmp_path / "huge header").write_bytes((1 << 60).to_bytes(8, "little") + b"{}")
    os.mkfifo(tmp_path / "pipe")
    for name, message in [
        ("pickle", "was not written by devabs.export"),
        ("text", "was not written by devabs.export"),
        ("huge header", "was not written by devabs.export"),
        ("weights", "a safetensors file that devabs.export did not write"),
        ("missing", "There is no file"),
        ("pipe", "There is no file"),
        ("", "There is no file"),
    ]:
        with pytest.raises(devabs.ExportError, match=message):
            devabs.load(tmp_path / name)


def _first_layout(manifest):
    return manifest["contents"]["weights"][0]["layout"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda m, rows, metadata: metadata.update(devabs_format="3"), "has format 3.*Upgrade devabs"),
        (lambda m, *_: m["ties"].update(torch="2.3"), r"exported for torch 2\.3, and this is 2\.1"),
        (lambda m, *_: m["ties"].update(Python="3.2"), r"exported for Python 3\.2"),
        (lambda m, *_: m["ties"].update(platform="linux-riscv64"), "exported for platform linux-riscv64"),
        (lambda m, *_: m["ties"]["instructions"].append("avx4096"), "a processor with avx4096"),
        (lambda m, *_: m["contents"]["operators"].append("absent::op"), "calls absent::op. First import"),
        (lambda m, *_: m["contents"].pop("program"), "description cannot be read"),
        (lambda m, rows, _: rows.pop("weight.0"), "weight.0 does not match"),
        (lambda m, *_: _first_layout(m).update(shape=[1 << 40], strides=[1]), "not of the size that its layout needs"),
        (lambda m, *_: _first_layout(m).update(shape=[1 << 62], strides=[1 << 62]), "is damaged"),
        (lambda m, *_: _first_layout(m).update(shape=[4], strides=[-1]), "description cannot be read"),
    ],
)
def test_a_file_for_something_else_says_what(change, message, edited):
    devabs.load(edited(lambda *parts: None))
    with pytest.raises(devabs.ExportError, match=message):
        devabs.load(edited(change))


def test_a_file_for_another_device_is_refused(edited):
    path = edited(lambda m, *_: (m.update(torch_device="xpu"), m["contents"].update(backend="xpu")))
    with pytest.raises(devabs.DeviceError, match="exported for xpu, and cannot run on cpu"):
        devabs.load(path, "cpu")
    with pytest.raises(devabs.DevabsError, match="xpu"):
        devabs.load(path)


def test_names_in_a_file_never_become_paths(edited, tmp_path):
    def change(manifest, rows, _):
        libraries = manifest["contents"]["libraries"]
        libraries["../../escaped"] = libraries[str(tmp_path / "escaped")] = 0
        rows["../escaped"] = torch.zeros(4, dtype=torch.uint8)

    path, scratch = edited(change), tmp_path / "scratch"
    scratch.mkdir()
    script = """
        import os, sys, torch, devabs, helpers

        def watch(event, arguments):
            if event == "open" and isinstance(arguments[0], (str, os.PathLike)) and arguments[2] & os.O_CREAT:
                print(arguments[0])

        sys.dont_write_bytecode = True
        sys.addaudithook(watch)
        devabs.load(sys.argv[1])(torch.ones(4, 16))
    """
    environment = {**os.environ, "TMPDIR": str(scratch)}
    written = run_python(script, str(path), env=environment).splitlines()
    assert any(name.endswith(".so") for name in written)
    assert all(os.path.abspath(name).startswith(f"{scratch}/") for name in written)
    assert not list(scratch.rglob("*.so")) and not list(tmp_path.rglob("*escaped*"))


def test_a_loaded_function_outlives_its_file(original, tmp_path):
    (path := tmp_path / "f").write_bytes(original.read_bytes())
    want, loaded = devabs.load(original)(x := ints(4, 16)), devabs.load(path)
    path.write_bytes(b"")
    same(loaded(x), want)


@pytest.mark.parametrize("ending", ["killed", "full disk"])
def test_an_interrupted_export_leaves_the_old_file(ending, original, tmp_path):
    """The kernel stops the process, or fails its write, in the middle of the file."""
    (path := tmp_path / "f").write_bytes(old := original.read_bytes())
    script = """if True:
        import resource, signal, sys, torch, devabs

        signal.signal(signal.SIGXFSZ, signal.SIG_DFL if sys.argv[2] == "killed" else signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        model, x = torch.nn.Linear(2048, 2048), torch.ones(2, 2048)
        devabs.export(model, (x,), sys.argv[1] + ".whole", device="cpu")
        resource.setrlimit(resource.RLIMIT_FSIZE, (8 << 20, 8 << 20))
        devabs.export(model, (x,), sys.argv[1], device="cpu")
    """
    done = subprocess.run([sys.executable, "-c", script, path, ending], capture_output=True, text=True)
    if ending == "killed":
        assert done.returncode == -signal.SIGXFSZ, done.stderr
    else:
        assert "Any older file there is unchanged" in done.stderr
        assert sorted(os.listdir(tmp_path)) == ["f", "f.whole"]
    assert (tmp_path / "f.whole").exists() and path.read_bytes() == old


def test_replacing_a_file_keeps_its_mode_and_the_links_to_it(tmp_path):
    (target := tmp_path / "a 'model' $x\n").touch()
    usual = stat.S_IMODE(target.stat().st_mode)
    target.chmod(0o640)
    (tmp_path / "link").symlink_to(target)
    for name in ("link", "new"):
        devabs.export(torch.mm, (x := ints(4, 4), x), str(tmp_path / name))
    same(devabs.load(target)(x, y := ints(4, 4)), x @ y)
    assert [stat.S_IMODE(path.stat().st_mode) for path in (target, tmp_path / "new")] == [0o640, usual]

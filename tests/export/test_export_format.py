"""Files that earlier releases wrote open whole."""

import json

import pytest
import safetensors
import torch
from helpers import same
from samples import make_cuda_export, make_export, make_format_2

import devabs
from devabs.aot import format1, format2


@pytest.mark.parametrize("path", [make_export.PATH, make_cuda_export.PATH], ids=["cpu", "cuda"])
def test_nothing_in_a_description_of_format_1_is_lost_in_format_2(path):
    """Unlike the kernels, it can be read under any torch and without a GPU."""
    with safetensors.safe_open(path, "pt") as opened:
        stored, count = json.loads(opened.metadata()["manifest"])["contents"], str(opened.keys()).count("code.")
        code = [opened.get_tensor(f"code.{number}").numpy().tobytes() for number in range(count)]
    migrated, images = format2.encode(format1.decode(stored, code))
    contents = format2.decode(json.loads(json.dumps(migrated)), images)
    assert code and format1.CONTENTS.write(contents, numbers := {}) == stored and list(numbers) == code


@pytest.mark.cpu
def test_a_file_of_format_1_still_runs():
    with safetensors.safe_open(make_export.PATH, "pt") as opened:
        assert opened.metadata()["devabs_format"] == "1"
    if not make_export.is_tied_to_this_process():
        with pytest.raises(devabs.ExportError, match=r"was exported for (torch|Python|platform)"):
            devabs.load(make_export.PATH)
        pytest.skip("the sample's kernels were built for another torch, Python or platform")
    for device in ("cpu", "sim:1"):
        loaded, model = devabs.load(make_export.PATH, device), make_export.Sample()
        assert loaded.state_dict().keys() == model.state_dict().keys() - {"spare"}
        with torch.no_grad():
            for call in range(5):
                if call == 3:
                    loaded.load_state_dict({"left.weight": model.left.weight.neg_()}, strict=False)
                args, kwargs = make_export.arguments()
                got, want = loaded(*args, **kwargs), model(*args, **kwargs)
                same(got._asdict(), want._asdict())
        assert loaded.stats().replays == (0 if device == "cpu" else 4)


@pytest.mark.cuda
def test_a_cuda_file_of_format_1_still_runs(inference):
    if not make_cuda_export.is_tied_to_this_process():
        pytest.skip("the sample's kernels were built for another torch or GPU")
    loaded, model = devabs.load(make_cuda_export.PATH), make_cuda_export.Sample().cuda()
    same(loaded.state_dict(), {name: model.state_dict()[name] for name in loaded.state_dict()})
    assert loaded.state_dict().keys() == model.state_dict().keys()
    for call in range(6):
        if call == 4:
            loaded.load_state_dict({"left.weight": model.left.weight.neg_()}, strict=False)
        args = make_cuda_export.arguments()
        same(loaded(*args), model(*args))
    assert loaded.stats().replays


@pytest.mark.parametrize("path", make_format_2.PATHS.values(), ids=make_format_2.PATHS)
def test_nothing_in_a_description_of_format_2_is_lost(path):
    with safetensors.safe_open(path, "pt") as opened:
        assert opened.metadata()["devabs_format"] == "2"
        stored, count = json.loads(opened.metadata()["manifest"])["contents"], str(opened.keys()).count("code.")
        code = [opened.get_tensor(f"code.{number}").numpy().tobytes() for number in range(count)]
    written, images = format2.encode(format2.decode(stored, code))
    assert code and json.loads(json.dumps(written)) == stored and list(images) == code


@pytest.mark.parametrize(
    "kind", [pytest.param("cpu", marks=pytest.mark.cpu), pytest.param("cuda", marks=pytest.mark.cuda)]
)
def test_a_file_of_format_2_runs_at_each_size(kind, inference):
    if not (make_export if kind == "cpu" else make_cuda_export).is_tied_to_this_process():
        pytest.skip("the sample's kernels were built for another torch, Python or device")
    loaded = devabs.load(make_format_2.PATHS[kind], "sim" if kind == "cpu" else kind)
    model, sizes = make_format_2.model(kind), (16, make_format_2.MOST_ROWS, 2, 33, 33, 100, 16)
    same(dict(loaded.state_dict()), dict(model.state_dict()))
    for rows in sizes:
        args = make_format_2.arguments(kind, rows)
        same(loaded(*args), model(*args))
    assert loaded.stats().replays == len(sizes) - 1

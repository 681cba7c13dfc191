"""Exports whose sizes vary."""

import warnings

import pytest
import torch
from helpers import Branches, can_replay, ints, run_python, same
from torch.export import Dim

import devabs

pytestmark = pytest.mark.usefixtures("inference", "unpadded")


class Masked(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(ints(16, 16))

    def forward(self, x, mask):
        y = (x * mask[..., None]) @ self.weight
        return {"all": y.squeeze(), "rest": y[:, 1:], "scores": y @ x.mT}


def test_every_size_in_the_ranges_gives_eagers_result_from_one_set_of_weights(through_a_file, devabs_device, place):
    model, batch, length = Masked().to(place), Dim("batch", max=6), Dim("length", min=3, max=40)

    def inputs(*sizes):
        return ints(*sizes, 16, device=place), ints(*sizes, device=place)

    shapes = {"x": {0: batch, 1: length}, "mask": (batch, length)}
    loaded = through_a_file(model, *inputs(4, 9), dynamic_shapes=shapes)
    loaded(*inputs(6, 40)), loaded(*inputs(1, 40)), loaded(*inputs(6, 40))
    loaded.load_state_dict({"weight": model.weight.neg_()})
    before, sizes = loaded.stats(), [(1, 3), (2, 3), (6, 39), (1, 17), (5, 16), (3, 4)]
    for size in sizes * 2:
        same(loaded(*(given := inputs(*size))), model(*given))
    x, mask = inputs(7, 5)
    same(loaded(x.transpose(0, 1), mask.T), model(x.transpose(0, 1), mask.T))
    if can_replay(devabs_device):
        stats = loaded.stats()
        assert (stats.captures, stats.replays - before.replays) == (before.captures, 13)
        assert stats.right_guesses - before.right_guesses >= len(sizes) and not stats.fallbacks
    for given, message in [
        (inputs(7, 9), r"args\[0\].shape\[0\] is 7, and was exported as from 1 to 6"),
        (inputs(0, 9), r"args\[0\].shape\[0\] is 0"),
        (inputs(2, 2), r"args\[0\].shape\[1\] is 2, and was exported as from 3 to 40"),
        ((inputs(2, 9)[0], inputs(2, 8)[1]), r"args\[1\].shape\[1\] is 8, and must be 9, since it shares 'length'"),
        ((ints(2, 9, 8, device=place), inputs(2, 9)[1]), r"exported with shape \(2, 9, 16\)"),
        ((ints(2, device=place), inputs(2, 9)[1]), "of 3 dimensions, and has 1"),
    ]:
        with pytest.raises(devabs.UsageError, match=message):
            loaded(*given)


@pytest.mark.sim
def test_code_that_asks_about_a_size_is_traced_for_each_answer(through_a_file):
    def fn(x):
        return x * 2 if len(x) % 4 else x + len(x) if len(x) < 50 else x - 1

    half = Dim("half", min=2)
    loaded = through_a_file(fn, ints(6), dynamic_shapes=({0: 2 * half},))
    for size in (4, 6, 8, 10, 48, 1002):
        same(loaded(x := ints(size)), fn(x))
    with pytest.raises(devabs.UsageError, match="is 7, and was exported as 4 or more, in steps of 2"):
        loaded(ints(7))
    with pytest.raises(devabs.UsageError, match=r"was traced where .*args\[0\].shape\[0\] is 52. .* min and max"):
        loaded(ints(52))


@pytest.mark.devabs(capability="capture")
def test_hints_keywords_and_written_inputs_in_a_process_with_no_compiler(tmp_path, devabs_device, place):
    def fn(total, **named):
        total += named["x"] @ named["w"]
        return total.sum(0)

    total, x, w = ints(5, 4, device=place), ints(5, 8, device=place), ints(8, 4, device=place)
    shapes = {"total": (Dim.DYNAMIC(min=2), Dim.STATIC), "x": (Dim.AUTO(min=2), None), "w": None}
    devabs.export(fn, (total,), tmp_path / "f", kwargs={"x": x, "w": w}, dynamic_shapes=shapes)
    script = """
        import sys, torch, devabs
        loaded, place = devabs.load(*sys.argv[1:3]), sys.argv[3]
        for rows in (3, 90, 3, 3):
            total, x, w = (torch.ones(*shape, device=place) for shape in ((rows, 4), (rows, 8), (8, 4)))
            assert loaded(total, x=x, w=w).tolist() == [9 * rows] * 4 and total.eq(9).all()
        assert loaded.stats().replays and not {"sympy", "torch._inductor", "torch._dynamo"} & sys.modules.keys()
    """
    run_python(script, tmp_path / "f", devabs_device, str(place))


@pytest.mark.cpu
def test_sizes_among_the_results_are_this_calls(through_a_file):
    def fn(x):
        return x * 2, len(x), x.shape[0] // 2

    shapes = [{0: Dim(name, min=2)} for name in "mn"]
    same(through_a_file(fn, ints(6), dynamic_shapes=shapes[:1])(x := ints(9)), fn(x))
    with pytest.raises(devabs.ExportError, match="returns a size that varies"):  # which its graph never sees
        through_a_file(lambda x, y: (x * 2, y.shape), ints(6), ints(4), dynamic_shapes=shapes)


@pytest.mark.cpu
def test_sizes_at_which_the_function_fails_are_named(through_a_file):
    def fn(x):
        return x.unfold(0, 3, 1) * 2

    with pytest.warns(UserWarning, match=r"will refuse the shapes \[\(2,\)\]"):
        loaded = through_a_file(fn, ints(6), dynamic_shapes=({0: Dim("n", min=2, max=9)},))
    same(loaded(x := ints(9)), fn(x))


@pytest.mark.cpu
@pytest.mark.parametrize(
    ("fn", "shapes", "error", "message"),
    [
        (Branches(), ({1: Dim("width")},), devabs.ExportError, "only where dimension 1 of its tensor 0 is 16"),
        (lambda x: x * 2, ({0: Dim("n", min=5)},), devabs.UsageError, "example does not fit"),
        (lambda x: x * 2, {"y": None}, devabs.UsageError, r"must have the entries \['x'\]"),
        (lambda x: x * 2, ({2: Dim.AUTO},), devabs.UsageError, "of 2 dimensions"),
        (lambda x: x * 2, ({0: "n"},), devabs.UsageError, "must give a torch.export.Dim"),
        (lambda x: x * 2, True, devabs.UsageError, "not a bool"),
    ],
)
def test_what_cannot_vary_is_refused(fn, shapes, error, message, tmp_path):
    with pytest.raises(error, match=message), warnings.catch_warnings(action="ignore"):
        devabs.export(fn, (ints(4, 16),), tmp_path / "f", dynamic_shapes=shapes)
    assert not list(tmp_path.iterdir())

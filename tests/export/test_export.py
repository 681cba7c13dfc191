"""``export`` and ``load``: what runs, and what is refused."""

import collections
import functools
import random

import pytest
import torch
from helpers import Branches, can_replay, ints, late, run_python, same
from torch import nn

import devabs


class Towers(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.conv, self.norm = nn.Embedding(50, 32), nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8)
        self.heads, self.spare = nn.ModuleList(nn.Linear(32, 32) for _ in range(3)), nn.Linear(2, 2)
        self.out = nn.Linear(32, 50, bias=False)
        self.out.weight = self.table.weight
        self.register_buffer("ramp", torch.arange(32.0).expand(4, 32))

    def forward(self, ids, image):
        x = self.table(ids).mean(1) + self.ramp
        text = self.out(torch.stack([head(x).softmax(1) for head in self.heads]).sum(0))
        return text, self.norm(self.conv(image)).relu() * torch.tensor([1.0, 2.0] * 7, device=image.device)


def towers(place):
    return Towers().eval().to(place, memory_format=torch.channels_last)


def towers_inputs(place):
    return torch.randint(0, 50, (4, 6), device=place), torch.randn(4, 3, 16, 16, device=place)


def test_it_gives_the_compiled_functions_bits(through_a_file, devabs_device, place, inference):
    model = towers(place)
    loaded, fast = through_a_file(model, *towers_inputs(place), streams=3), devabs.compile(model, streams=3)
    fast(*towers_inputs(place))  # its first call does without own kernels
    kept = [(loaded(*(inputs := towers_inputs(place))), fast(*inputs)) for _ in range(5)]
    same(*zip(*kept))
    assert (loaded.stats().replays == 4) == can_replay(devabs_device) and loaded.stats().calls == 5


def test_a_fresh_process_needs_no_compiler_and_no_source(tmp_path, devabs_device, place, inference):
    model, inputs = towers(place), towers_inputs(place)
    devabs.export(model, towers_inputs(place), tmp_path / "towers", streams=3)
    torch.save((inputs, devabs.load(tmp_path / "towers")(*inputs)), tmp_path / "case.pt")
    script = """
        import sys, torch, devabs

        def forbid(event, arguments):
            assert event not in ("subprocess.Popen", "os.posix_spawn", "os.system"), arguments

        inputs, want = torch.load("case.pt")
        if sys.argv[1] != "cuda":  # on torch 2.11, a capture builds the helper for cuBLAS's workspaces if it can
            sys.addaudithook(forbid)
        loaded = devabs.load("towers", sys.argv[1])
        for _ in range(3):
            assert all(map(torch.equal, loaded(*inputs), want))
        assert not {"torch._dynamo", "torch._inductor", "triton", "sympy"} & sys.modules.keys()
        print(loaded.stats().replays)
    """
    replays = run_python(script, devabs_device.type, cwd=tmp_path)
    assert int(replays) == (2 if can_replay(devabs_device) else 0)
    assert b"self.table" not in (data := (tmp_path / "towers").read_bytes()) and b"test_export" not in data


@pytest.mark.parametrize("replay", ["auto", False])
def test_its_streams_are_used_and_joined(replay, tmp_path, monkeypatch, devabs_device, place, inference):
    model, ops = Branches().to(place), devabs.overrides.get_backend(devabs_device.type)
    devabs.export(model, (ints(4, 16, device=place),), tmp_path / "f", streams=3)
    loaded, waited, wait = devabs.load(tmp_path / "f", replay=replay), set(), ops.wait_event
    monkeypatch.setattr(ops, "wait_event", lambda stream, event: (waited.add(stream), wait(stream, event))[1])
    kept = [(loaded(x := ints(4, 16, device=place)), model(x)) for _ in range(4)]
    same(*zip(*kept))
    assert len(waited) >= 3 or devabs_device.type == "cuda"  # whose wrapper does not go through ops
    assert bool(loaded.stats().replays) == (bool(replay) and can_replay(devabs_device))


def test_a_number_in_a_host_tensor_may_change(through_a_file, place):
    def fn(x, factor):
        return x @ x * factor

    loaded = through_a_file(fn, ints(4, 4, device=place), torch.tensor(2.0, dtype=torch.float64))
    for factor in torch.tensor([2.0, 0.5, 4.0, 0.5], dtype=torch.float64):
        same(loaded(x := ints(4, 4, device=place), factor), fn(x, factor))


@pytest.mark.devabs(devices=2)
def test_it_runs_on_another_index(tmp_path, devabs_device, inference):
    name, places = devabs_device.type, [devabs.runtime.device.Device(f"{devabs_device.type}:{i}") for i in (0, 1)]
    model = Branches().to(places[0].torch_device)
    devabs.export(model, (ints(4, 16, device=places[0].torch_device),), tmp_path / "f", device=places[0], streams=2)
    loaded, model = devabs.load(tmp_path / "f", f"{name}:1"), model.to(places[1].torch_device)
    for _ in range(3):
        same(loaded(x := ints(4, 16, device=places[1].torch_device)), model(x))
    assert loaded.stats().replays == 2 and devabs.current_device() == places[0]


def test_weights_are_replaced_under_a_captured_graph(through_a_file, place, inference):
    first, second, inputs = towers(place), towers(place), towers_inputs(place)
    loaded = through_a_file(first, *inputs)
    before = [loaded(*inputs) for _ in range(3)][-1]
    captures, state = loaded.stats().captures, second.state_dict()
    assert {"table.weight", "out.weight"} <= loaded.state_dict().keys() and "spare.bias" not in loaded.state_dict()

    for changed, message in [
        ({"tabel.weight": state["table.weight"]}, "no weight 'tabel.weight'"),
        ({"out.weight": torch.zeros(3)}, r"'out.weight' takes a dense tensor of shape \(50, 32\)"),
        ({"ramp": torch.randn(4, 32)}, "exported as a broadcast"),
    ][: 3 if 0 in first.ramp.stride() else 2]:
        with pytest.raises(devabs.UsageError, match=message):
            loaded.load_state_dict(state | changed)
    with pytest.raises(devabs.UsageError, match="is missing"):
        loaded.load_state_dict({"conv.bias": state["conv.bias"]})
    same(loaded(*inputs), before)

    loaded.load_state_dict(state)
    torch.testing.assert_close(loaded(*inputs), second(*inputs), atol=1e-2, rtol=1e-2)
    loaded.load_state_dict({"norm.bias": torch.full((8,), -1e4)}, strict=False)
    assert not loaded(*inputs)[1].any() and loaded.stats().captures == captures


def test_a_live_weight_may_move_but_not_change_its_layout(through_a_file, devabs_device, place, inference):
    layer = torch.nn.Linear(8, 8, bias=False, device=place)
    loaded = through_a_file(layer, ints(4, 8, device=place))
    weight, kept = loaded.state_dict()["weight"], []
    for call in range(12):
        if not call % 6:
            kept.append(weight.data)
            weight.data = ints(8, 8, device=place)
        same(loaded(x := ints(4, 8, device=place)), x @ weight.T)
    if can_replay(devabs_device):
        assert loaded.stats().right_guesses > 3 and loaded.stats().wrong_guesses == 1
    weight.data = weight.data.T
    with pytest.raises(devabs.UsageError, match="'weight' was given another shape, layout"):
        loaded(x)


@pytest.mark.cpu
def test_a_functions_weights_have_the_names_of_what_it_closes_over(through_a_file):
    model, other, scale = nn.Linear(4, 4), nn.Linear(4, 4, bias=False), ints(4)
    for fn, names in [
        (lambda x: model(x) * scale, {"weight", "bias", "scale"}),
        (lambda x: other(model(x)), {"model.weight", "model.bias", "other.weight"}),
        (model.forward, {"weight", "bias"}),
        (functools.partial(lambda layer, x: layer(x), other), {"weight"}),
        (devabs.compile(model), {"weight", "bias"}),
    ]:
        assert through_a_file(fn, ints(2, 4)).state_dict().keys() == names


class Running(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", ints(4, 4))

    def forward(self, x, log):
        self.total.add_(x @ x)
        log[1:].copy_(self.total[1:])
        return self.total, log[0], x


def test_writes_happen_on_each_call_and_not_in_the_export(through_a_file, place, inference):
    model, logs = Running().to(place), [ints(4, 4, device=place)] * 2
    total, logs[1] = model.total.clone(), logs[0].clone()
    loaded = through_a_file(model, ints(4, 4, device=place), logs[0])
    same((model.total, logs[0]), (total, logs[1]))
    for _ in range(4):
        x = ints(4, 4, device=place)
        same((got := loaded(x, logs[0]), logs[0]), (model(x, logs[1]), logs[1]))
        assert got[1].data_ptr() == logs[0].data_ptr() and got[2] is x
    with pytest.raises(devabs.UsageError, match="overlaps another"):
        loaded(x, x)
    with pytest.raises(devabs.UsageError, match=r"args\[1\] is written in place"):
        loaded(x, logs[0].T)


def test_draws_follow_the_seed_and_the_export_takes_none(through_a_file, place):
    def fn(x):
        return torch.dropout(x @ x, 0.5, True) + torch.randn_like(x)

    x, state = ints(8, 8, device=place), torch.get_rng_state()
    loaded, draws = through_a_file(fn, x), []
    same(torch.get_rng_state(), state)
    for run in (loaded, devabs.compile(fn)):
        torch.manual_seed(1)
        draws.append([run(x) for _ in range(4)])
    same(*draws)
    assert not torch.equal(*draws[0][-2:])


Pair = collections.namedtuple("Pair", "left right")


def nested(pair, options, *, scale, extra=None):
    product = pair.left @ pair.right * scale
    kept = product[product > options["floor"]]
    results = {"top": product.max(0), "both": [product, product.T], "name": options["name"], "none": extra}
    return Pair(results, (kept, kept.shape[0], 2.5))


def test_nesting_constants_and_sizes_that_depend_on_data(through_a_file, place):
    def arguments():
        return Pair(ints(4, 4, device=place), ints(4, 4, device=place)), {"floor": 0, "name": "'\"\n"}

    def plain(fn, *args):
        results, rest = fn(*args, scale=0.5)
        return results.pop("name"), results["top"].values, results | {"top": None}, rest

    loaded = through_a_file(nested, *arguments(), kwargs={"scale": 0.5})
    for _ in range(4):
        got, want = plain(loaded, *(given := arguments())), plain(nested, *given)
        same(got[1:], want[1:])
        assert got[0] == want[0]


def test_inputs_in_other_layouts_and_modes(through_a_file, place):
    def fn(x, image):
        return (x + 1) @ x, torch.conv2d(image, image)

    x, image = ints(4, 4, device=place), ints(1, 2, 3, 3, device=place)
    loaded = through_a_file(fn, x, image)
    for other in (x.T, ints(17, device=place)[1:].view(4, 4), x[:1].expand(4, 4), nn.Parameter(x), x):
        with torch.no_grad():
            want = fn(other, image)
        with torch.inference_mode(), torch.autocast(place.type):
            same(loaded(other, image), want)
    same(loaded(x, image), want)


@pytest.mark.cpu
def test_wrong_arguments_are_named(through_a_file):
    loaded, x = through_a_file(lambda x, n, *, y: x * n + y, ints(4), 2, kwargs={"y": ints(4)}), ints(4)
    for args, kwargs, message in [
        ((ints(5), 2), {"y": x}, r"args\[0\] was exported with shape \(4,\) and torch.float32, and has \(5,\)"),
        ((x, 2), {"y": x.double()}, r"kwargs\['y'\] .* has \(4,\) and torch.float64"),
        ((x, 3), {"y": x}, r"args\[1\] was exported as 2, and is 3"),
        ((x, 2.0), {"y": x}, "exported as 2, and is 2.0"),
        ((x,), {"y": x}, "a sequence of 2, not 1"),
        ((x, 2), {}, r"with the keys \['y'\]"),
        (([1.0] * 4, 2), {"y": x}, "must be a plain, dense tensor"),
        ((x.to_sparse(), 2), {"y": x}, "must be a plain, dense tensor"),
        ((x.to("meta"), 2), {"y": x}, "is on meta"),
        ((x.clone().requires_grad_(), 2), {"y": x}, "has no backward"),
    ]:
        with pytest.raises(devabs.DevabsError, match=message):
            loaded(*args, **kwargs)
    same(loaded(x, 2, y=x), x * 3)


def test_an_index_out_of_range_is_still_an_error(through_a_file, place):
    if place.type != "cpu":
        pytest.skip("a device's assert ends the process's use of it")
    table = nn.Embedding(5, 4)
    loaded = through_a_file(table, torch.tensor([1, 2]))
    for _ in range(3):
        loaded(torch.tensor([0, 4]))
    with pytest.raises((RuntimeError, IndexError), match="out of"):
        loaded(torch.tensor([0, 5]))


def test_a_functions_own_streams_give_way_to_a_plan(through_a_file, place):
    side = devabs.Stream()

    def fn(x):
        side.wait_stream(main := devabs.current_stream())
        with side:
            aside = late(x @ x)
        here = x.T @ x
        main.wait_event(side.record_event())
        return aside + here

    with pytest.warns(UserWarning, match="leaves out the function's own streams"):
        loaded = through_a_file(fn, ints(4, 4, device=place), streams=2)
    for _ in range(3):
        same(loaded(x := ints(4, 4, device=place)), x @ x + x.T @ x)


class Counting(nn.Module):
    steps = 0

    def forward(self, x):
        self.steps += 1
        return x * self.steps


class Keeping(nn.Module):
    def __init__(self, returns):
        super().__init__()
        self.last, self.returns = torch.zeros(4), returns

    def forward(self, x):
        self.last = self.last + x if self.returns else x + 1
        return self.last if self.returns else x * 2


def breaking(x):
    torch._dynamo.graph_break()
    return x + 1


def polling(x):
    return x + 1, devabs.current_stream().query()


@pytest.mark.cpu
@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (Counting(), "changes a Python value that the next one reads"),
        (Keeping(True), "makes anew for each call"),
        (Keeping(False), "keeps a value that it computes"),
        (lambda x: x * random.random(), "makes anew for each call|as one graph"),
        (breaking, "as one graph"),
        (polling, "do more than order"),
        (lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)), "torch.cond"),
        (lambda x: (x + 1, {1, 2}), r"The result\[1\] is a set"),
        (lambda x: x.unsqueeze_(0) + 1, "cannot be exported"),
    ],
)
def test_what_a_file_would_get_wrong_is_refused(fn, message, tmp_path):
    with pytest.raises(devabs.ExportError, match=message):
        devabs.export(fn, (x := ints(4),), tmp_path / "f")
    assert not list(tmp_path.iterdir()) and x.shape == (4,)


@pytest.mark.cpu
def test_wrong_uses_of_export(tmp_path):
    x = ints(4)
    for args, path, options, message in [
        (x, tmp_path / "f", {}, "args is a tuple"),
        ((x,), tmp_path / "missing/f", {}, "a folder that exists"),
        ((x,), tmp_path, {}, "Cannot write"),
        ((x,), None, {}, "path names a file"),
        ((object(),), tmp_path / "f", {}, r"args\[0\] is a object"),
        ((x,), tmp_path / "f", {"options": {"freezing": True}}, "freezing would fold"),
        ((x,), tmp_path / "f", {"streams": 0}, "streams=0"),
    ]:
        with pytest.raises(devabs.DevabsError, match=message):
            devabs.export(torch.sin, args, path, **options)

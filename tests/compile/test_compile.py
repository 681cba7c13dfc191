"""``devabs.compile`` and ``devabs.explain`` on functions that use no streams of their own."""

import copy
import os
import pickle
import re
import shutil
import threading

import pytest
import torch
from helpers import Branches, can_replay, ints, late, run_python, same, warm
from torch import nn
from torch._higher_order_ops.scan import scan

import devabs


@pytest.mark.parametrize("replay", ["auto", False])
def test_the_stream_count_changes_no_bit(replay, place):
    model = Branches().to(place).requires_grad_(False)
    for parameter in model.parameters():
        parameter.normal_()
    compiled = [devabs.compile(model, streams=count, replay=replay) for count in (1, 2, 8)]
    for _ in range(4):
        x = torch.randn(4, 16, device=place)
        one, *others = (fast(x) for fast in compiled)
        same(others, [one, one])
        torch.testing.assert_close(one, model(x), rtol=1e-4, atol=1e-4)
    assert [
        devabs.explain(model, x, streams=count, replay=replay, own_kernels=False).streams for count in (1, 2, 8)
    ] == [1, 2, 3]


@torch.library.custom_op("devabs_tests::meet", mutates_args=())
def meet(x: torch.Tensor) -> torch.Tensor:
    meet.barrier.wait()
    return x + 1


meet.register_fake(lambda x: torch.empty_like(x))
devabs.declare_op(meet, overlap=True)


@pytest.mark.cpu
def test_branches_really_run_at_the_same_time(devabs_device):
    meet.barrier = threading.Barrier(2, timeout=60)
    x, y = ints(4), ints(4)
    same(devabs.compile(lambda x, y: meet(x) * meet(y), streams=2)(x, y), (x + 1) * (y + 1))


@torch.library.custom_op("devabs_tests::picky", mutates_args=())
def picky(x: torch.Tensor) -> torch.Tensor:
    if picky.fail:
        raise LookupError("on purpose")
    return x.clone()


picky.register_fake(lambda x: torch.empty_like(x))
devabs.declare_op(picky, overlap=True)


def test_an_exception_on_a_side_stream_reaches_the_caller(place):
    fast, stream = devabs.compile(lambda x, y: late(x) + picky(y), streams=2, replay=False), devabs.current_stream()
    x, y = ints(4, device=place), ints(4, device=place)
    picky.fail = True
    with pytest.raises(LookupError, match="on purpose"):
        fast(x, y)
    assert devabs.current_stream() == stream
    picky.fail = False
    same(fast(x, y), x + y)


def test_custom_ops_stay_in_program_order(place):
    order = []

    @torch.library.custom_op("devabs_tests::logged", mutates_args=())
    def logged(x: torch.Tensor, tag: int) -> torch.Tensor:
        order.append((tag, devabs.current_stream()))
        return x.clone()

    logged.register_fake(lambda x, tag: torch.empty_like(x))
    x = ints(4, device=place)
    devabs.compile(lambda x: logged(late(x), 0) + logged(x, 1) + logged(x * 2, 2), streams=4, replay=False)(x)
    assert [tag for tag, _ in order] == [0, 1, 2] and len({stream for _, stream in order}) == 1


def control_flow(x):
    y = torch.cond(x.sum() > 0, lambda x: x @ x, lambda x: x - 1, (x,))
    count = torch.zeros((), dtype=torch.int64, device=x.device)
    return torch.while_loop(lambda i, y: i < 2, lambda i, y: (i + 1, y @ x), (count, y))[1] + late(x)


def scatter_add(x):
    index = x[:, 0].long().abs() % 4
    return torch.zeros_like(x).index_add_(0, index, late(x)) @ x, torch.zeros_like(x).index_put_((index,), x, True)


def with_autocast(x):
    with torch.autocast(x.device.type, torch.bfloat16):
        return x @ x, late(x)


def with_break(x):
    y = x @ x
    print(end="")
    return y @ x if y.sum() > 0 else y + late(x)


FUNCTIONS = {
    "control flow": control_flow,
    "scatter": scatter_add,
    "scan": lambda x: scan(lambda total, row: (total + row, total * row), x[0] + 1, late(x)),
    "graph breaks": with_break,
    "data-dependent size": lambda x: (x[x > 0] * 2, torch.zeros((x > 0).sum().item(), device=x.device) + x[0, 0]),
    "tuples from operators": lambda x: (x.sort(stable=True), late(x).topk(2).values, x.cummax(0).values @ x),
    "dtype views": lambda x: ((x @ x).view(torch.int32) + 1, late(x).view(torch.float16).view(torch.float32) * 2),
    "a dtype view beside a read": lambda x: (x @ x, x.view(torch.int16)[1:] + 1),
    "complex": lambda x: torch.view_as_real(torch.view_as_complex(late(x).view(4, 2, 2)) * 2) + 1,
    "a lazy conjugate": lambda x: torch.complex(x, late(x)).conj(),
    "no kernels": lambda x: (x.t(), x.shape[0], None),
    "empty": lambda x: (x[:0] @ x, x[:0].sum() + x),
    "constants": lambda x: x @ torch.tensor([[float(i)] * 4 for i in range(4)], device=x.device) + torch.eye(4).to(x),
    "through the host": lambda x: (late(x).cpu() + 1).to(x.device) @ x,
    "slice mutation": lambda x: (x[:2].add_(x[:2].flip(0)), x @ x),
    "metadata mutation": lambda x: x.t_() @ late(x),
    "resize": lambda x: x.clone().resize_(2, 2) + 1,
    "autocast": with_autocast,
    "checks on the host": lambda x: torch.linalg.inv(torch.eye(4, device=x.device) * 2) @ x,
}


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
@pytest.mark.long("cpu")
def test_what_torch_compile_accepts(name, dynamic, place, devabs_device):
    if dynamic and devabs_device.type == "cpu":
        pytest.skip("the simulator runs the same kernels")
    fn, whole = FUNCTIONS[name], name not in ("graph breaks", "resize", "metadata mutation")
    fast = devabs.compile(fn, streams=3, fullgraph=whole, dynamic=dynamic)
    for _ in range(4):
        ours = ints(4, 4, device=place)
        theirs = ours.clone()
        same((fast(ours), ours), (fn(theirs), theirs))
    assert not [note for note in fast.stats().fallbacks if "own wrapper" in note or "capture failed" in note]


def aside(x, fn=lambda x: x * 2):
    main, side = devabs.current_stream(), devabs.Stream()
    side.wait_stream(main)
    with side:
        h = fn(x)
    main.wait_stream(side)
    return h + x.sum()


STRIDED = {
    "past the end": lambda x: x.as_strided((12,), (1,)) * 2,
    "from a place": lambda x: torch.as_strided(x, (4,), (1,), storage_offset=2) * 2,
    "of a slice": lambda x: x[2:4].as_strided((9,), (1,)) * 2,
    "as a copy": lambda x: torch.as_strided_copy(x, (12,), (1,)) * 2,
    "on a stream": lambda x: aside(x, lambda x: x.as_strided((12,), (1,))),
    "after a cut": lambda x: aside((x + 1)[:2], lambda h: h.as_strided((6,), (1,)) * 2),
    "within": lambda x: x.as_strided((3, 3), (2, 1)) * 2 + (x + 1).as_strided((3,), (1,), 4),
}


@pytest.mark.parametrize("name", STRIDED)
def test_as_strided_sees_the_memory_around_an_input(name, place, devabs_device, inference):
    fast = devabs.compile(STRIDED[name], fullgraph=True)
    for start in (1, 1, 1, 4, 0, 1):
        x = ints(20, device=place)[start : start + 8]
        same(fast(x), STRIDED[name](x))
    assert bool(fast.stats().replays) == can_replay(devabs_device)
    assert ("memory around a tensor" in str(fast.stats().fallbacks)) == (name != "within")


@pytest.mark.parametrize(
    ("fn", "view"),
    [
        (lambda z: z.imag + 1, torch.conj),
        (lambda z: z.mul_(1j) + 1, torch.conj),
        (lambda x: x + 1, lambda z: z.conj().imag),
        (lambda x: x.add_(1) * 2, lambda z: z.conj().imag),
        (aside, lambda z: z.conj().imag),
    ],
    ids=["conjugated", "conjugated and written", "negated", "negated and written", "negated, with streams"],
)
def test_a_lazy_view_keeps_its_sign(fn, view, place):
    fast = devabs.compile(fn, fullgraph=True)
    for _ in range(5):
        ours = torch.complex(ints(4, 4, device=place), ints(4, 4, device=place))
        theirs = ours.clone()
        same((fast(view(ours)), ours), (fn(view(theirs)), theirs))
    assert view is torch.conj or "lazily negated" in str(fast.stats().fallbacks)


def test_gradients_and_buffers_match_eager(place):
    model = nn.Sequential(Branches(), nn.BatchNorm1d(48), nn.Linear(48, 4)).to(place)
    reference, fast = copy.deepcopy(model), devabs.compile(model, streams=3)
    for _ in range(4):
        x = ints(4, 16, device=place)
        for module in (fast, reference):
            module(x).square().sum().backward()
    close = {"rtol": 1e-3, "atol": 1e-3}
    torch.testing.assert_close([p.grad for p in fast.parameters()], [p.grad for p in reference.parameters()], **close)
    torch.testing.assert_close(fast.state_dict(), reference.state_dict(), **close)


def test_a_compiled_module_is_the_module():
    model = nn.Sequential(nn.Linear(2, 2), nn.Dropout())
    fast, calls = devabs.compile(model), []
    parent = nn.ModuleDict({"inner": fast})
    assert list(parent.state_dict()) == ["inner.0.weight", "inner.0.bias"] and list(fast.state_dict()) == [
        "0.weight",
        "0.bias",
    ]
    parent.load_state_dict({key: torch.ones_like(value) for key, value in parent.state_dict().items()})
    same(pickle.loads(pickle.dumps(fast)).eval()(torch.ones(2)), torch.full((2,), 3.0))
    assert parent.eval().double() and not model.training and fast[0] is model[0] and len(fast) == 2
    fast.register_forward_hook(lambda *_: calls.append(1))
    same(fast(torch.ones(2).double()), torch.full((2,), 3.0).double())
    assert calls == [1]


@devabs.compile
def decorated(x, *, scale=1):
    """Documented."""
    return x * scale


class Owner:
    offset = 3

    @devabs.compile(streams=2)
    def method(self, x):
        return decorated(x, scale=2) + self.offset


def test_decorators_methods_and_nesting():
    x = ints(4)
    same((decorated(x, scale=3), Owner().method(x)), (x * 3, x * 2 + 3))
    same(torch.compile(Owner().method, fullgraph=True, backend="eager")(x), x * 2 + 3)
    assert decorated.__doc__ == "Documented." and pickle.loads(pickle.dumps(decorated)) is decorated


def test_explain_gives_source_counts_and_fallbacks():
    report = devabs.explain(with_break, ints(4, 4), device="cpu")
    assert report.launches >= 2 and report.streams == 1 and report.races == []
    assert report.source.count("def call(") >= 2 and "ops.device_guard(device_index)" in report.source
    again = devabs.explain(with_break, ints(4, 4), device="cpu")
    for fallbacks in (report.fallbacks, again.fallbacks):
        assert any(note.kind == "graph break" and "print" in note.reason for note in fallbacks)
        assert "no replay: the cpu backend cannot capture graphs" in fallbacks
    assert "one stream" in {note.kind for note in devabs.explain(Branches(), ints(4, 16), device="cpu").fallbacks}


def test_running_out_of_recompiles_is_visible():
    fast = devabs.compile(lambda x, mode: x + len(mode))
    with torch._dynamo.config.patch(recompile_limit=1):
        same([fast(torch.zeros(()), "a" * n) for n in (1, 2)], [torch.tensor(1.0), torch.tensor(2.0)])
    assert any(note.kind == "eager" and "limit" in note.lower() for note in fast.stats().fallbacks)


def test_plain_torch_compile_is_left_alone():
    from torch._inductor import config

    before, model, x = config.get_config_copy(), Branches(), ints(4, 16)
    fast = warm(devabs.compile(model, device="sim"), x)
    calls = fast.stats().calls, fast.stats().replays
    with torch.no_grad():
        _, (source,) = torch._inductor.utils.run_and_get_code(torch.compile(model), x)
    assert "ops.device_guard" not in source and config.get_config_copy() == before
    assert (fast.stats().calls, fast.stats().replays) == calls


@pytest.mark.sim
def test_our_wrapper_runs_on_a_warm_cache_and_through_the_entry_point(tmp_path):
    script = """
        import sys, torch
        from torch._dynamo.utils import counters

        w = torch.ones(4, 4, requires_grad=True)
        fn = lambda x: (x @ w).sin() + (x.t() @ w)
        by_name = torch.compile(lambda x: (x @ x) * (x.t() @ x), backend="devabs", options={"streams": 2})
        assert "devabs" in sys.modules
        import devabs

        class Count:
            launches = 0

            @devabs.hookimpl(wrapper=True)
            def launch(self):
                Count.launches += 1
                return (yield)

        devabs.register(Count, wraps="cpu")
        assert by_name(torch.ones(4, 4)).sum() == 256 and Count.launches >= 3
        fast = devabs.compile(fn, device="sim", replay="require")
        for _ in range(3):
            fast(torch.ones(4, 4)).sum().backward()
        print(fast.stats().replays, counters["aot_autograd"]["autograd_cache_hit"])
    """
    environment = {**os.environ, "TORCHINDUCTOR_CACHE_DIR": str(tmp_path)}
    assert run_python(script, env=environment).split() == ["4", "0"]
    shutil.rmtree(tmp_path / "devabs/traces")  # The next process then goes through AOTAutograd's cache.
    assert run_python(script, env=environment).split() == ["4", "2"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"device": "gpu"}, "Unknown device 'gpu'. Use one of"),
        ({"streams": 0}, "streams=0 .* 'auto' or a whole number"),
        ({"streams": True}, "streams=True"),
        ({"replay": True}, "replay=True .* 'auto', 'require' or False"),
        ({"on_race": "ignore"}, "'repair' or 'raise'"),
        ({"stream": 2}, "no option 'stream'. Use one of device, streams"),
        ({"options": {"max_autotun": True}}, r"max_autotun\. torch\._inductor\.list_options"),
        ({"options": {"max_autotune": "yes"}}, "should be bool"),
        ({"options": 3}, "must be a dict"),
        ({"mode": "fast"}, "fast.*reduce-overhead"),
        ({"fullgraph": "yes"}, "pass True or False"),
    ],
)
def test_a_bad_option_is_named(options, message):
    with pytest.raises(devabs.DevabsError, match=message):
        devabs.compile(torch.sin, **options)


def test_other_bad_input_is_named(monkeypatch):
    with pytest.raises(devabs.UsageError, match="a function or a module"):
        devabs.compile("model")
    with pytest.raises(devabs.UsageError, match="not a registered operator"):
        devabs.declare_op("mylib::missing")
    with pytest.raises(devabs.DeviceError, match=r"inputs are on meta\. Move them with \.to\('cpu'\)"):
        devabs.compile(torch.sin, device="cpu")(torch.ones(2, device="meta"))
    with pytest.raises(devabs.DeviceError, match="weights are on meta"):
        devabs.compile(nn.Linear(2, 2, device="meta"), device="cpu")(torch.ones(2))
    x = torch.zeros(2)
    with pytest.raises(devabs.ReplayError, match=r"cpu backend cannot capture.*replay=\"auto\""):
        devabs.compile(lambda x: x.add_(1), device="cpu", replay="require")(x)
    same(x, torch.zeros(2))
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)("2.10.0"))
    with pytest.raises(devabs.CompileError, match=r"needs torch 2\.11 .* is torch 2\.10\.0\. Upgrade"):
        devabs.compile(torch.sin)


@pytest.mark.cpu
def test_only_releases_of_torch_that_were_tested_compile(monkeypatch):
    monkeypatch.delenv("DEVABS_ALLOW_UNTESTED_TORCH", raising=False)
    for version in ("2.11.0a0+git1234567", "2.16.0a0+50eac811a6.nv26.12"):
        monkeypatch.setattr(torch, "__version__", type(torch.__version__)(version))
        devabs.compile(torch.sin)
    for version in ("2.17.0", "2.17.0.dev20270101+cu132", "3.0.0"):
        monkeypatch.setattr(torch, "__version__", type(torch.__version__)(version))
        with pytest.raises(devabs.CompileError, match=r"install torch 2\.16, or set DEVABS_ALLOW_UNTESTED_TORCH=1"):
            devabs.compile(torch.sin)
        with pytest.raises(Exception, match="Upgrade devabs"):
            torch.compile(lambda x: x + 1, backend="devabs")(torch.ones(2))


def test_a_missing_cpp_compiler_is_named(tmp_path):
    script = """
        import torch, devabs
        try:
            devabs.compile(lambda x: x.sin() + 1, device="cpu")(torch.ones(4))
        except devabs.CompileError as error:
            print(error)
    """
    environment = {**os.environ, "CXX": "/no/such/compiler", "TORCHINDUCTOR_CACHE_DIR": str(tmp_path)}
    assert "Install g++" in run_python(script, env=environment)


@pytest.mark.cpu
@pytest.mark.long
def test_pretrained_distilgpt2_gives_eagers_logits(devabs_device, distilgpt2):
    model = distilgpt2
    with torch.no_grad():
        for options in ({}, {"streams": 4}, {"device": "sim"}):
            fast = devabs.compile(model, **options)
            for _ in range(3):
                ids = torch.randint(0, 50_000, (1, 12))
                got, want = (run(input_ids=ids, use_cache=False).logits for run in (fast, model))
                torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-3)
    assert fast.stats().replays == 2


@pytest.mark.sim
def test_a_setting_prints_the_result_of_each_pass(monkeypatch, capsys):
    def fn(x, side):
        side.wait_stream(devabs.current_stream())
        with side:
            y = late(x) @ x
        devabs.current_stream().wait_stream(side)
        return y

    fast, x = devabs.compile(fn, device="sim"), ints(4, 4)
    monkeypatch.setenv("DEVABS_DUMP", "1")
    with torch.compiler.config.patch(force_disable_caches=True):  # a stored plan needs no passes
        same(fast(x, devabs.Stream("sim")), x @ x)
    printed = dict(re.findall(r"(?ms)^==== (\w+), [\d.]+ ms\n(.*?)(?=^====|\Z)", capsys.readouterr().err))
    order = ["place", "repair_races", "read_wrapper", "drop_guarded_checks", "partition", "schedule", "verify"]
    assert [name for name in printed if name in order] == order
    assert "extern_kernels.mm(" in printed["read_wrapper"] and "Allocate(" in printed["plan_memory"]
    assert "def call(" in printed["emit"] and "stream 1: segment" in printed["place"]

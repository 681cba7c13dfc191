"""Run by test_null_cuda.py, over null devices. Two ways of running a function must ask the same of the driver."""

import ctypes
import functools
import gc
import itertools
import math
import re
import shutil
import types

import int8_cases
import pytest
import torch
from epilogue_cases import CASES as EPILOGUES
from epilogue_cases import epilogues_in, operands
from helpers import run_python, warm
from native_code import example
from null_cuda import launches
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import flex_attention
from triton_kernels_for_tests import scale, scale_tuned

import devabs
from devabs.backends.cuda import driver
from devabs.kernels import matmul, rules
from devabs.selection import own_builds
from devabs.selection.own_kernels import OwnKernel

pytestmark = [pytest.mark.cuda, pytest.mark.usefixtures("inference")]
torch.backends.cudnn.enabled = False  # the null devices have none


@pytest.fixture(autouse=True)
def no_kernels_in_memory():
    """Inductor fails on a kernel that it loaded for the other launcher."""
    torch._inductor.utils.clear_caches()


@pytest.fixture(autouse=True)
def no_values_to_check(monkeypatch, request):
    if "is_checked" not in request.node.name:
        monkeypatch.setattr("devabs.jit.check.first_call.FirstCall._trial", lambda *args: "no kernel runs")


def zeros(*shape, dtype=torch.float32, device="cuda"):
    return torch.zeros(shape, dtype=dtype, device=device)


class Mixed(nn.Module):
    """A lookup, reductions, independent matmuls and a concatenation."""

    def __init__(self):
        super().__init__()
        self.table, self.norm = nn.Embedding(50, 64), nn.LayerNorm(64)
        self.heads, self.out = nn.ModuleList(nn.Linear(64, 64) for _ in range(3)), nn.Linear(192, 2048)

    def forward(self, ids, x):
        h = self.norm(self.table(ids) + x)
        return self.out(torch.cat([head(h).softmax(1) for head in self.heads], 1)), h.sum(0)


def mixed(dtype=torch.float32, device="cuda"):
    return Mixed().eval().to(device, dtype)


def mixed_inputs(rows=16, dtype=torch.float32, device="cuda"):
    return zeros(rows, dtype=torch.int64, device=device), zeros(rows, 64, dtype=dtype, device=device)


def with_users_kernels(x):
    first, second, count = x + 1, torch.zeros_like(x), x.numel() - 3

    def grid(meta):
        return (max(1, (count + meta["BLOCK"] - 1) // meta["BLOCK"]),)

    scale[grid](first[3:], second, count, BLOCK=16)
    scale_tuned[grid](second[3:], first, count)
    return first, second + 1


def with_workspaces(x):
    return x.cumsum(0), (x * 2).sum(), torch.rand_like(x) * x


def with_long_products(x, w):
    return (x @ w).softmax(1), x.relu() @ w


def with_host_numbers(x, factor, count):
    return (x * factor).softmax(0) + count


def flow(fn, inputs, weights=()):
    """What a warm call asks of the driver."""
    warm(fn, *inputs)
    torch.cuda.empty_cache()
    found = launches(lambda: fn(*inputs), [*inputs, *weights])
    assert any("#" in line for line in found)  # a Triton kernel
    assert "failed" not in str(fn.stats().fallbacks)
    return found


TEMPLATES = {"max_autotune": True, "max_autotune_gemm_backends": "TRITON"}
SPLITS = {"max_autotune": True, "test_configs.autotune_choice_name_regex": "decompose_k_mm_4|bmm_dtype"}
CASES = {
    "model": (mixed, mixed_inputs, {}),
    "dynamic launcher": (mixed, mixed_inputs, {"use_static_cuda_launcher": False}),
    "max_autotune": (mixed, mixed_inputs, TEMPLATES),
    "users' kernels": (lambda: with_users_kernels, lambda rows=40: (zeros(rows),), {}),
    "host numbers": (
        lambda: with_host_numbers,
        lambda rows=16: (zeros(rows), torch.tensor(rows / 7, dtype=torch.float64), torch.tensor(rows)),
        {},
    ),
    "workspaces": (lambda: with_workspaces, lambda rows=16: (zeros(rows << 15),), {}),
}


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("case", CASES)
def test_the_cpp_wrapper_launches_what_the_python_one_does(case, dynamic):
    build, inputs, options = CASES[case]
    fn, options = build(), {"replay": False, "streams": 3, "dynamic": dynamic, "options": options, "own_kernels": False}
    python, cpp = devabs.compile(fn, **options), devabs.compile(fn, wrapper="cpp", **options)
    for rows in (16, 37, 5)[: 3 if dynamic else 1]:
        given = inputs(rows)
        assert flow(cpp, given) == flow(python, given)
    assert "python wrapper" not in str(cpp.stats().fallbacks)


def test_templates_that_share_an_input_run_side_by_side_and_ahead_of_the_guards():
    model, inputs = mixed(), mixed_inputs()
    fast = devabs.compile(model, streams=3, options=TEMPLATES)
    templates = [line.split()[0] for line in flow(fast, inputs) if " triton_tem_" in line]
    assert len(templates) == 4 and len(set(templates)) == 3 and fast.stats().right_guesses


@pytest.mark.usefixtures("unpadded")
@pytest.mark.parametrize("case", [case for case in EPILOGUES if case != "a_late_operand"])
def test_epilogues_are_built_where_they_are_safe(case):
    fn, tails = EPILOGUES[case]
    assert epilogues_in(devabs.explain(fn, *operands(37, 80, 128))) == tails


@pytest.mark.usefixtures("unpadded")
@pytest.mark.parametrize("fn", int8_cases.CASES)
def test_a_weight_is_read_as_int8_where_that_is_all_that_is_done_to_it(fn):
    report = devabs.explain(fn, *int8_cases.operands(16, 256, 512, torch.bfloat16, "cuda"))
    assert int8_cases.read_as_int8(report) == int8_cases.CASES[fn] and "_weight_int8pack_mm(" not in report.source


def test_an_export_reads_int8_as_the_compiled_function_does(tmp_path):
    given = int8_cases.operands(1, 576, 1003, torch.bfloat16, "cuda")
    devabs.export(int8_cases.scaled_before, tuple(given), tmp_path / "int8")
    for run in (devabs.compile(int8_cases.scaled_before), devabs.load(tmp_path / "int8")):
        for _ in range(4):
            launched = launches(lambda run=run: run(*given))
        assert re.findall(r"(\w+)#", " ".join(launched)) == ["vectors"]


@pytest.mark.parametrize("view", [torch.conj, lambda z: z.conj().imag], ids=["conjugated", "negated"])
def test_a_lazy_view_is_recorded_on_a_stream_with_no_copy(view):
    x, side = view(zeros(4, dtype=torch.complex64)), devabs.Stream()

    def aside(x):
        side.wait_stream(devabs.current_stream())
        with side:
            return x + 1

    fast = devabs.compile(aside, replay=False)
    warm(fast, x)
    assert not launches(lambda: devabs.record_stream(x, side))
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        fast(x)
    recorded = [event for event in profile.events() if event.name == "aten::record_stream"]
    assert recorded and not any(event.cpu_children for event in recorded)


def test_a_replay_does_not_convert_all_weights_first():
    weights = nn.ParameterList(zeros(2048, 2048) for _ in range(80))

    def layers(x):
        return functools.reduce(lambda h, weight: h @ weight.to(h.dtype), weights, x)

    fast = devabs.compile(layers, dynamic=True, replay="require", own_kernels=False)
    warm(fast, zeros(24, 2048, dtype=torch.bfloat16))
    assert 0 < devabs.stats(fast).bytes_held < sum(weight.nbytes // 2 for weight in weights) * 3 / 4


def test_flex_attention_may_write_all_that_it_is_given():
    def fn(q, bias, skip=False):
        def attend(k):
            return flex_attention(q, k, k, lambda score, b, h, row, column: score + bias[row, column])

        return q + 3 if skip else (attend(q + 1), attend(q * 2))

    fast = devabs.compile(fn, streams=3)
    found = flow(fast, inputs := (zeros(1, 2, 128, 16), zeros(128, 128)))
    first, second = (number for number, line in enumerate(found) if " triton_tem_" in line)
    before, after = found[first].split()[0], found[second].split()[0]
    assert before == after or f"{after} wait {before}" in found[first:second]
    assert " triton_tem_" not in str(launches(lambda: fast(*inputs, skip=True))) and fast.stats().wrong_guesses


def test_split_matmuls_are_planned_with_the_rest(tmp_path):
    inputs, options = (zeros(16, 1024), zeros(1024, 8)), {"streams": 2, "options": SPLITS}
    found = flow(fast := devabs.compile(with_long_products, **options), inputs)
    stats = fast.stats()
    assert len({line.split()[0] for line in found if line.endswith(" gemms")}) == 2
    assert (stats.graphs, stats.captures, stats.fallbacks) == (1, 1, ()) and stats.right_guesses
    devabs.export(with_long_products, inputs, tmp_path / "f", **options)
    assert flow(devabs.load(tmp_path / "f"), inputs) == found
    python, cpp = (devabs.compile(with_long_products, replay=False, wrapper=w, **options) for w in ("python", "cpp"))
    assert flow(cpp, inputs) == flow(python, inputs) and not cpp.stats().fallbacks


def products(found):
    """The grids and arguments of our matmul kernels, but for the buffers that are the plan's own."""
    words = (line.split()[2:] for line in found if " matmuls#" in line)
    return {tuple(word for word in each if not word.startswith("at")) for each in words}


@pytest.mark.parametrize(("dtype", "taken"), [(torch.float32, [1, 1, 1, 1, 0]), (torch.bfloat16, [2, 2, 2, 2, 0])])
def test_the_cpp_wrapper_launches_own_matmuls_for_a_few_rows(dtype, taken):
    model = mixed(dtype)
    cpp, weights = devabs.compile(model, wrapper="cpp", replay=False, dynamic=True), list(model.parameters())
    found = {rows: flow(cpp, mixed_inputs(rows, dtype), weights) for rows in (5, 2, 17, 64, 65)}
    assert [len(products(each)) for each in found.values()] == taken
    assert sum(" gemm " in line for line in found[65]) == 4
    assert cpp.stats().graphs == 1 and "python wrapper" not in str(cpp.stats().fallbacks)
    assert products(found[17]) != products(found[64])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("own_kernels", [False, True])
def test_an_export_replays_what_the_compiled_function_does(own_kernels, dtype, tmp_path):
    model, inputs, options = mixed(dtype), mixed_inputs(dtype=dtype), {"own_kernels": own_kernels, "streams": 3}
    devabs.export(model, inputs, tmp_path / "f", **options)
    loaded, fast = devabs.load(tmp_path / "f", speculate=False), devabs.compile(model, speculate=False, **options)
    got = flow(loaded, inputs, map(loaded.state_dict().get, model.state_dict()))
    assert got == flow(fast, inputs, model.state_dict().values())
    assert any(" matmuls#" in line for line in got) == own_kernels and any(" wait " in line for line in got)
    assert loaded.stats().replays == 3


@pytest.mark.parametrize("case", list(CASES)[1:])
def test_an_export_holds_other_kinds_of_kernel(case, tmp_path):
    build, inputs, options = CASES[case]
    fn, given = build(), inputs()
    devabs.export(fn, given, tmp_path / "f", options=options)
    replay = case != "host numbers" and "auto"  # an export reads those on the host, and so cannot replay
    assert flow(devabs.load(tmp_path / "f"), given) == flow(devabs.compile(fn, options=options, replay=replay), given)


def test_an_export_runs_on_the_other_device_with_no_compiler(tmp_path):
    def fn(ids, x):
        return model(ids, x)[0] + torch.rand(2048, device=x.device)  # which names its device in the wrapper

    model = mixed(torch.bfloat16)
    devabs.export(fn, mixed_inputs(dtype=torch.bfloat16), tmp_path / "f", options={"fallback_random": True})
    script = """
        import sys, torch, devabs
        from null_cuda import launches

        flows = []
        for device in ("cuda:1", "cuda:0"):
            assert not torch.cuda.max_memory_allocated(0)
            loaded = devabs.load(sys.argv[1], device)
            inputs = torch.zeros(16, dtype=torch.int64, device=device), torch.zeros(16, 64, device=device).bfloat16()
            assert all(loaded(*inputs).device == torch.device(device) for _ in range(3))
            flows.append([line.split()[1] for line in launches(lambda: loaded(*inputs))])
        assert flows[0] == flows[1] and "graph" in flows[1] and torch.cuda.current_device() == 0
        assert not {"torch._dynamo", "torch._inductor", "triton", "sympy"} & sys.modules.keys()
    """
    run_python(script, tmp_path / "f")


@pytest.mark.skipif(not shutil.which("nvcc"), reason="it needs nvcc")
def test_the_examples_kernel_goes_to_the_current_stream(tmp_path, monkeypatch):
    def fn(x, side):
        side.wait_stream(main := devabs.current_stream())
        with side:
            aside = torch.ops.devabs_example.scale(x, 2)
        here = torch.ops.devabs_example.scale(x, 3)
        main.wait_stream(side)
        return aside, here

    monkeypatch.setenv("NVCC_APPEND_FLAGS", "-cudart shared")  # a static runtime would go round the null devices
    example().build(tmp_path / "scale.so")
    example().load(tmp_path / "scale.so")
    x, side, fast = zeros(300), devabs.Stream("cuda"), devabs.compile(fn, fullgraph=True)
    warm(fast, x, side)
    for found in (launches(lambda: fn(x, side)), launches(lambda: fast(x, side))):
        first, second = [line.split()[0] for line in found if line.endswith(" torch")][:2]
        assert f"{first} wait {second}" in found and f"{second} wait {first}" in found
    assert fast.stats().replays


def test_a_replay_passes_the_hosts_numbers_of_this_call():
    def fn(x, factor):
        return (x @ x.T * factor).softmax(0) @ x

    def arguments(run, value):
        found = flow(run, (x, torch.tensor(value, dtype=torch.float64)))
        return [[word for word in line.split()[1:] if not word.startswith("at")] for line in found if "#" in line]

    x, seen = zeros(8, 16), []
    replayed, direct = (
        devabs.compile(fn, dynamic=True, replay=replay, own_kernels=False) for replay in ("auto", False)
    )
    for value in [0.0, -0.0, 1.5, 2.0, 2.5, 3.5]:
        found = arguments(replayed, value)
        assert found == arguments(direct, value) and found not in seen
        seen.append(found)
    assert replayed.stats().captures == 1 and not replayed.stats().fallbacks


def test_a_scalar_that_is_copied_from_the_host_is_passed_to_a_kernel():
    fast, x = devabs.compile(lambda x, time: (x @ x) * time[None].to(x.device)), zeros(8, 8)
    found = {tuple(launches(functools.partial(fast, x, time))) for time in torch.arange(5).repeat(4)}
    stats = fast.stats()
    assert len(found) >= 5 and stats.right_guesses >= 10
    assert (stats.captures, stats.fallbacks, stats.wrong_guesses) == (1, (), 0)


@pytest.mark.parametrize("exported", [False, True])
def test_a_graph_at_a_new_size_launches_what_a_call_without_replay_does(exported, tmp_path):
    def numbers(fn, rows):
        found = [line.split()[1:] for line in launches(lambda: fn(*mixed_inputs(rows))) if "triton" in line]
        return sorted([word for word in words if not word.startswith("at")] for words in found)

    model, rows = mixed(), torch.export.Dim("rows", min=2, max=99)
    direct = devabs.compile(model, dynamic=True, replay=False)
    if exported:
        devabs.export(model, mixed_inputs(90), tmp_path / "f", dynamic_shapes=[{0: rows}] * 2)
        direct = devabs.load(tmp_path / "f", replay=False)
    fast = devabs.load(tmp_path / "f") if exported else devabs.compile(model, dynamic=True)
    warm(direct, *mixed_inputs(90)), warm(fast, *mixed_inputs(90))
    captures = fast.stats().captures
    for count in (3, 17, 99, 17):
        assert numbers(fast, count) == numbers(direct, count) != []
    assert (fast.stats().captures, fast.stats().replays, fast.stats().fallbacks) == (captures, 7, ())


def test_a_pool_serves_the_capture_that_follows_its_trials_of_streams():
    fast = warm(devabs.compile(mixed(), replay="require"), *mixed_inputs())
    assert (fast.stats().captures, fast.stats().replays) == (1, 2)


def test_a_speculative_launch_is_one_launch_that_copies_this_calls_inputs():
    fast, calls = devabs.compile(lambda *terms: sum(terms).cos()), [[zeros(4) for _ in range(11)] for _ in range(2)]
    for number, inputs in enumerate(calls * 2):
        found = [line.split()[1:] for line in flow(fast, inputs)]
        assert sorted(line[2:] for line in found[:11]) == sorted([f"given{n}", "16"] for n in range(11))
        assert [line[0] for line in found[:11] + found[12:]] == ["gather"] * 11 + ["graph", "copy", "record"]
        assert fast.stats().right_guesses > number


def test_a_speculative_launch_copies_apart_and_says_so_where_the_driver_refuses_that(monkeypatch, caplog):
    def refuse(*_):
        raise driver.error("cuGraphAddKernelNode_v2", 801)

    monkeypatch.setattr(driver, "put_first", refuse)
    found = flow(fast := devabs.compile(lambda x: x.sin()), [zeros(4)])
    assert found[0].split()[1] == "copy" and "given0" in found[0] and fast.stats().right_guesses
    assert "launches of their own: cuGraphAddKernelNode_v2" in caplog.text


@pytest.mark.parametrize("uses_rng", [False, True])
def test_a_capture_that_fails_gives_its_pool_back(uses_rng):
    ops, before = devabs.overrides.get_backend("cuda"), torch.cuda.memory_reserved()
    stream, pool = ops.side_stream(0), ops.new_pool(0)

    def record():
        torch.empty(64 << 20, device="cuda")
        ctypes.CDLL("libcuda.so.1").null_cuda_fail_capture()

    with pytest.raises(RuntimeError):
        ops.capture(record, [stream], 0, pool, uses_rng)
    assert ops.pool_bytes(pool) >= 256 << 20
    del pool
    gc.collect()
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() <= before


def test_a_fork_join_of_the_users_streams_is_speculated_behind_them():
    def fn(x, side):
        side.wait_stream(main := devabs.current_stream())
        with side:
            aside = x.sin()
        here = x.cos()
        main.wait_stream(side)
        return aside + here

    x, side, fast = zeros(64), devabs.Stream("cuda"), devabs.compile(fn, fullgraph=True)
    warm(fast, x, side, calls=6)
    hits, found = fast.stats().right_guesses, launches(lambda: fast(x, side), [x])
    steps = [line.split()[1] for line in found]
    assert steps[:3] == ["record", "wait", "gather"] and "given0" in found[2]
    assert steps[steps.index("graph") :] == ["graph", "copy", "record", "wait"]
    assert fast.stats().right_guesses == hits + 1


@pytest.mark.parametrize("width", [16, 1 << 16])
def test_a_graph_is_pointed_at_each_new_cache(width):
    def step(cache, length, x):
        cache.index_copy_(0, length, x[None])
        length.add_(1)
        return cache[1:].sum(0)

    fast, x = devabs.compile(step), zeros(width)
    states = [(zeros(8, width), zeros(1, dtype=torch.int64)) for _ in range(3)]
    want = flow(fast, (*states[0], x))
    assert sum("given0" in line for line in want) >= 2 and not any(
        " copy " in line and "given0" in line for line in want
    )
    for state in [*states[1:], states[0]]:
        assert launches(lambda: fast(*state, x), [*state, x]) == want  # noqa: B023
    assert (fast.stats().captures, fast.stats().fallbacks) == (1, ())


def test_an_address_in_an_unknown_form_keeps_a_graph_where_it_is():
    ops = devabs.overrides.get_backend("cuda")
    stream, pool, out, here = ops.side_stream(0), ops.new_pool(0), zeros(16), zeros(16)

    def captured(tensors):
        (tensor,) = tensors
        return ops.capture(lambda: scale[(1,)](tensor, out, tensor.data_ptr() >> 4, BLOCK=16), [stream], 0, pool)

    scale[(1,)](here, out, here.data_ptr() >> 4, BLOCK=16)
    bindings = devabs.overrides.Bindings([], None, pool, captured, moving=[here])
    assert re.match(r"scale.* takes an address in a form", ops.bind_graph(captured([here]), bindings, 0).why_not_moved)


@pytest.mark.parametrize("rows", [4, 1 << 15])
def test_caches_that_lay_side_by_side_move_apart(rows):
    """The second's address is also the end of the first."""

    def step(keys, values, position, x):
        keys.index_copy_(0, position, x), values.index_copy_(0, position, x * 2)
        return keys.sum(0) + values.sum(0)

    torch.cuda.empty_cache()
    fast, rest = devabs.compile(step), (zeros(1, dtype=torch.int64), zeros(1, 32))
    tensors = sorted((zeros(rows, 32) for _ in range(8)), key=torch.Tensor.data_ptr)
    first = next(
        pair for pair in itertools.pairwise(tensors) if pair[0].data_ptr() + pair[0].nbytes == pair[1].data_ptr()
    )
    want = flow(fast, (*first, *rest))
    for moved in ((tensors[5], tensors[2]), (tensors[3], tensors[7])):
        assert launches(lambda: fast(*moved, *rest), [*moved, *rest]) == want  # noqa: B023
    assert fast.stats().captures == 1


def test_a_kernel_that_cannot_be_parsed_is_a_fallback(monkeypatch):
    from devabs.selection.epilogue import functions

    def fallbacks():
        torch._dynamo.reset()
        return str(devabs.explain(EPILOGUES["every_axis"][0], *operands(37, 80, 128)).fallbacks)

    assert "slow path" not in fallbacks()
    monkeypatch.setattr(functions, "_ELEMENTWISE", re.compile(r"tl\.(full|maximum)|triton_helpers\.maximum"))
    assert re.search(r"slow path: devabs cannot parse triton_poi\w+ \(`tl_math\.abs`\)", fallbacks())


def test_ptxas_is_given_no_mask_on_a_half(monkeypatch):
    from devabs.compat import ptxas

    changed = []

    def mended(ptx, mend=ptxas.mended):
        changed.append(mend(ptx) != ptx)
        return mend(ptx)

    monkeypatch.setattr(ptxas, "mended", mended)
    devabs.compile(lambda x, y: (x + y.T).half().view(torch.int16) & 0x7F80)(zeros(64, 96), zeros(96, 64))
    assert any(changed)


@pytest.mark.parametrize("installed", [[], ["12.9.4"]])
def test_bindings_that_do_not_fit_torch_are_named(installed, monkeypatch):
    found = [types.SimpleNamespace(version=version) for version in installed]
    monkeypatch.setattr(driver, "metadata", types.SimpleNamespace(distributions=lambda name: found))
    with pytest.raises(devabs.DeviceError, match=r"pip install 'cuda-bindings==13\.\*'"):
        driver.api.__wrapped__()


def test_the_step_of_a_stock_distilbert_is_compiled():
    """Inductor reorders the loops of the update's kernels, of which some are fused ones."""
    from transformers import DistilBertConfig, DistilBertForSequenceClassification

    model = DistilBertForSequenceClassification(DistilBertConfig(n_layers=1, vocab_size=3000)).cuda().train()
    optimizer = torch.optim.AdamW(model.parameters())

    @devabs.compile
    def step(ids, labels):
        optimizer.zero_grad()
        (loss := model(input_ids=ids, attention_mask=torch.ones_like(ids), labels=labels).loss).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        return loss.detach()

    with torch.enable_grad(), sdpa_kernel([SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
        step(zeros(16, 40, dtype=torch.int64), zeros(16, dtype=torch.int64))
    assert step.stats().graphs == 1 and "eager" not in {note.kind for note in step.stats().fallbacks}


def test_a_workspace_is_zeroed_inside_the_graph():
    flow(fast := devabs.compile(lambda x: x.cumsum(0)), (zeros(1 << 19),))
    assert not fast.stats().fallbacks


def test_a_kernel_with_a_long_name_follows_its_sizes():
    def fn(x):
        x = x.abs().acos().asin().atan().cos().cosh().erf().exp().expm1().floor().log().log1p().neg().relu().round()
        x = x.rsqrt().sigmoid().sign().sin().sinh().sqrt().tan().tanh().trunc().reciprocal()
        return x.asinh().acosh().atanh().erfc()

    fast = devabs.compile(fn, dynamic=True)
    for rows in (40, 30, 31, 32):
        fast(zeros(rows))
    assert (fast.stats().replays, fast.stats().fallbacks) == (4, ())
    assert re.search(r"triton_\w{150}", devabs.explain(fn, zeros(40)).source)


def test_a_split_tile_is_swizzled_by_its_rows():
    """With the split as the second axis of shared memory, each load of a tile would wait for eight bank conflicts."""
    call = tuple(zeros(*shape, dtype=torch.bfloat16) for shape in ((32, 768), (768, 768), (32, 768)))
    (built,) = own_builds.build(OwnKernel(functools.partial(matmul.launch, rules.SPLIT), [call]))
    assert set(re.findall(r"swizzled_shared<.*order = \[\d, \d, (\d)\]", built.compiled.asm["ttgir"])) == {"0"}


def test_an_idle_stream_of_the_cpu_does_not_keep_random_results_out_of_a_graph():
    (stream := devabs.Stream("cpu")).launch(int)
    stream.synchronize()
    fast = warm(devabs.compile(lambda x: nn.functional.dropout(x.sin())), zeros(64))
    assert (fast.stats().replays, fast.stats().fallbacks) == (2, ())


@pytest.mark.filterwarnings("ignore::devabs.MiscompileWarning")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_first_call_is_checked_with_no_error_and_leaves_the_generator_alone(dtype, monkeypatch):
    monkeypatch.setattr("devabs.jit.check.first_call.cache_folder", lambda: None)
    monkeypatch.setattr("devabs.jit.check.comparison.distance", lambda got, want: 1.0)  # So a run with noise follows.
    model, offsets = mixed(dtype), []
    for check in (True, False):
        torch._dynamo.reset()
        torch.manual_seed(0)
        fast = devabs.compile(lambda *args: nn.functional.dropout(model(*args)[0]), check=check)
        with torch.enable_grad():
            fast(*mixed_inputs(dtype=dtype)).sum().backward()
        offsets.append(torch.cuda.default_generators[0].get_offset())
        assert not fast.stats().unchecked
    assert offsets[0] == offsets[1]


def test_eagers_kernels_are_captured_on_several_streams():
    model, (_, x) = mixed(), mixed_inputs()
    fast = devabs.compile(lambda x: torch.cat([head(x).softmax(1) for head in model.heads]), backend="aot_eager")
    warm(fast, x, calls=6)
    assert (fast.stats().replays, fast.stats().right_guesses, fast.stats().fallbacks) == (5, 3, ())
    assert devabs.explain(fast, x, backend="aot_eager").streams == 3


def test_a_short_softmax_is_not_built_for_the_far_bound_of_its_length():
    def fn(x, table):
        return (x + table[: x.shape[1]]).softmax(1)

    torch._dynamo.mark_dynamic(x := zeros(512, 20), 1, min=2, max=512)
    source = devabs.explain(fn, x, zeros(512)).source
    assert "triton_red_" in source and "triton_per_" not in source


def test_a_models_floats_do_not_cut_its_backward_where_all_sizes_vary():
    class Scaled(nn.Linear):
        def forward(self, x):
            return (y := super().forward(x)) * (math.sqrt(2 / self.scale) * (y + y**3)).tanh()

    model = Scaled(8, 8, device="cuda")
    model.scale, fast = 0.3, devabs.compile(model, dynamic=True)
    with torch.enable_grad():
        for rows in (5, 7, 6):
            fast(zeros(rows, 8)).sum().backward()
    assert fast.stats().replays == 4 and "no replay" not in [each.kind for each in fast.stats().fallbacks]

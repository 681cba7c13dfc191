"""What only shows on an NVIDIA GPU: sharing a process with torch's own graphs, streams and allocator."""

import gc
import json
import threading
import weakref

import pytest
import torch
from helpers import Branches, ints, late, run_python, same, warm

import devabs
from devabs.backends.cuda import graphs

pytestmark = [pytest.mark.cuda, pytest.mark.usefixtures("inference")]


class Wide(torch.nn.Module):
    """Products with a long inner dimension, for which cuBLAS uses its workspace."""

    def __init__(self):
        super().__init__()
        self.weights = torch.nn.ParameterList(ints(16384, 16, device="cuda") for _ in range(4))

    def forward(self, x):
        return torch.stack([x @ weight for weight in self.weights])


def agrees(fast, model, shape=(8, 16384)):
    for _ in range(3):
        same(fast(x := ints(*shape, device="cuda")), model(x))


def scribble():
    """Take whatever memory was just freed."""
    gc.collect()
    torch.cuda.empty_cache()
    return [torch.full((8 << 20,), 7.0, device="cuda") for _ in range(12)]


def test_reduce_overhead_and_empty_cache_in_the_same_process():
    model = Wide()
    fast, stock = devabs.compile(model, replay="require"), torch.compile(model, mode="reduce-overhead")
    for _ in range(2):
        agrees(fast, model)
        agrees(stock, model)
        kept = scribble()
        agrees(fast, model)
        assert all(bool((block == 7).all()) for block in kept)
    assert fast.stats().captures == 1


def test_capturing_leaves_the_workspace_of_a_users_graph_alone():
    model, x, stream, graph = Wide(), ints(8, 16384, device="cuda"), torch.cuda.Stream(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        model(x)
    with torch.cuda.graph(graph, stream=stream):
        y = model(x)

    def held():
        return sum(s["allocated_size"] for s in torch.cuda.memory_snapshot() if s["stream"] == stream.cuda_stream)

    before = held()
    agrees(devabs.compile(model, replay="require"), model)
    assert held() == before
    assert before >= 1 << 20 or torch.__version__ >= "2.15"  # From then on, each call takes a workspace of its own.
    graph.replay()
    same(y, model(x))


def test_auto_adds_fewer_streams_where_each_needs_much_memory():
    def fn(*blocks):
        return [block.cummax(1).values[:, -1] + 1 for block in blocks]

    blocks, held = [ints(1 << 14, 1, device="cuda") * ints(768, device="cuda") for _ in range(8)], {}
    for streams in (1, "auto", 8):
        fast = warm(devabs.compile(fn, streams=streams, replay="require"), *blocks)
        held[streams] = fast.stats().bytes_held
        same(fast(*blocks), fn(*blocks))
    assert held[1] < held["auto"] < held[1] + (300 << 20) < held[8]


def test_the_first_capture_frees_a_large_cache_and_later_ones_do_not():
    def leaves_cached(rows):
        torch.empty(300 << 20, dtype=torch.uint8, device="cuda")
        warm(fast, ints(rows, 4, device="cuda"))
        return any(s["total_size"] >= 300 << 20 and not s["allocated_size"] for s in torch.cuda.memory_snapshot())

    scribble()
    fast = devabs.compile(lambda x: x.sin(), replay="require", dynamic=False)
    assert [leaves_cached(2), leaves_cached(3)] == [False, True] and fast.stats().captures == 2


def test_a_call_inside_the_users_own_capture():
    model, x, graph = Branches().cuda(), ints(4, 16, device="cuda"), torch.cuda.CUDAGraph()
    fast = warm(devabs.compile(model), x)
    with torch.cuda.graph(graph):
        y = fast(x)
    for _ in range(3):
        x.copy_(ints(4, 16))
        graph.replay()
        same(y, model(x))
        agrees(fast, model, (4, 16))
    assert any("caller's own graph" in note for note in fast.stats().fallbacks)


@torch.library.custom_op("devabs_tests::reads_on_host", mutates_args=())
def reads_on_host(x: torch.Tensor) -> torch.Tensor:
    return x + x.sum().item()


reads_on_host.register_fake(lambda x: torch.empty_like(x))
devabs.declare_op(reads_on_host, capture=True)  # which is untrue


def test_a_capture_that_the_driver_refuses_leaves_everything_working():
    model, stream = Branches().cuda(), torch.cuda.current_stream()

    def fn(x):
        return model(x), reads_on_host(x @ x.t())

    fast = devabs.compile(fn)
    agrees(fast, fn, (4, 16))
    agrees(fast, fn, (4, 16))
    assert fast.stats().replays == 0 and any("capture failed" in note for note in fast.stats().fallbacks)
    assert torch.cuda.current_stream() == stream and not torch.cuda.is_current_stream_capturing()
    assert not torch.equal(torch.rand(8, device="cuda"), torch.rand(8, device="cuda"))
    scribble()
    agrees(devabs.compile(model, replay="require"), model, (4, 16))


def test_another_thread_draws_random_numbers_during_a_capture():
    drawn = []

    @torch.library.custom_op("devabs_tests::meanwhile", mutates_args=())
    def meanwhile(x: torch.Tensor) -> torch.Tensor:
        thread = threading.Thread(target=lambda: drawn.append(torch.rand(4, device="cuda").tolist()))
        thread.start()
        thread.join()
        return x + 1

    meanwhile.register_fake(lambda x: torch.empty_like(x))
    devabs.declare_op(meanwhile, capture=True)
    warm(devabs.compile(lambda x: meanwhile(x) * 2, replay="require"), ints(4, device="cuda"))
    assert len(drawn) == 2 and drawn[0] != drawn[1]


def test_memory_is_returned_when_the_function_is_dropped():
    def reserved():
        gc.collect()
        torch.cuda.empty_cache()
        return torch.cuda.memory_reserved()

    model = Wide()
    agrees(devabs.compile(model, replay=False), model)
    before = reserved()
    fast = devabs.compile(model, replay="require")
    agrees(fast, model)
    assert reserved() - before >= fast.stats().bytes_held - (2 << 20) > 16 << 20
    del fast
    assert reserved() <= before


def test_capture_through_torchs_own_graph_class(monkeypatch):
    """The route of newer torch releases, and of XPU."""
    monkeypatch.setattr(graphs, "USE_TORCH_GRAPH", True)
    model = Wide()
    fast = devabs.compile(model, replay="require")
    agrees(fast, model)
    scribble()
    agrees(fast, model)
    assert fast.stats().right_guesses == 3


@pytest.mark.parametrize("through_torch", [False, True])
def test_a_speculative_launch_copies_its_inputs_inside_its_graph(through_torch, monkeypatch):
    monkeypatch.setattr(graphs, "USE_TORCH_GRAPH", through_torch)
    fast = warm(devabs.compile(model := Wide()), ints(8, 16384, device="cuda"))
    x = ints(8, 16384, device="cuda")
    with torch.profiler.profile(acc_events=True) as profile:
        got = fast(x)
        torch.cuda.synchronize()
    same(got, model(x))
    names = [event.name for event in profile.events()]
    assert names.count("gather") == 1 and names.count("cudaMemcpyAsync") == 1  # that of the result


def test_the_drivers_allocator_means_no_replay():
    code = """
import os
os.environ["PYTORCH_CUDA_ALLOC_CONF"] = "backend:cudaMallocAsync"
import torch, devabs
weight = torch.ones(8, 8, device="cuda", requires_grad=True)
def fn(x):
    return (x @ weight).relu() + x @ weight.T
fast = devabs.compile(fn)
for call in range(6):
    x = torch.full((4, 8), float(call + 1), device="cuda")
    assert torch.equal(*(torch.autograd.grad(run(x).square().sum(), weight)[0] for run in (fast, fn)))
assert not fast.stats().replays and "chose cudaMallocAsync" in str(fast.stats().fallbacks)
assert "chose cudaMallocAsync" in str(devabs.explain(fn, x).fallbacks)
print("agrees")
"""
    assert "agrees" in run_python(code)


def test_streams_and_events_are_one_world_with_torchs():
    ours, theirs, generic = devabs.Stream(priority=-1), torch.cuda.Stream(), torch.Stream("cuda")
    with torch.cuda.stream(ours):
        assert devabs.current_stream() == ours == torch.cuda.current_stream() and ours.priority == -1
        assert hash(ours) == hash(torch.cuda.current_stream()) and ours.native_handle == ours.cuda_stream
    for stream in (theirs, generic):
        with devabs.stream(stream):
            assert torch.cuda.current_stream().stream_id == stream.stream_id
    for event, waiter in [
        (devabs.Event(), theirs),
        (torch.cuda.Event(), devabs.Stream()),
        (torch.Event(), devabs.Stream()),
    ]:
        x = ints(8, device="cuda")
        ours.wait_stream(torch.cuda.current_stream())
        with ours:
            y = late(x)
        event.record(ours)
        waiter.wait_event(event)
        with torch.cuda.stream(waiter):
            y.record_stream(waiter)
            same(y + 0, x)
    start, end = torch.cuda.Event(enable_timing=True), devabs.Event(enable_timing=True)
    ours.record_event(start), ours.launch(late, x), ours.record_event(end).synchronize()
    assert start.elapsed_time(end) == -end.elapsed_time(start) > 0.5


def test_weak_references_to_streams_and_events_are_cleared():
    cleared = []
    references = [weakref.ref(make(), cleared.append) for make in (devabs.Stream, devabs.Event)]
    gc.collect()
    assert len(cleared) == len(references)


def test_the_compilers_streams_are_not_from_torchs_pool():
    seen = []

    @torch.library.custom_op("devabs_tests::where", mutates_args=())
    def where(x: torch.Tensor) -> torch.Tensor:
        seen.append(torch.cuda.current_stream().cuda_stream)
        return x.clone()

    where.register_fake(lambda x: torch.empty_like(x))
    devabs.declare_op(where, overlap=True)
    devabs.compile(lambda x, y: where(x) + where(y), streams=2, replay=False)(
        ints(4, device="cuda"), ints(4, device="cuda")
    )
    assert len(set(seen)) == 2 and set(seen).isdisjoint(torch.cuda.Stream().cuda_stream for _ in range(40))


def test_importing_devabs_initialises_no_device():
    run_python("import torch, devabs; devabs.Stream, devabs.compile; assert not torch.cuda.is_initialized()")


def test_inputs_on_the_cpu_are_refused():
    with pytest.raises(devabs.DeviceError, match=r"inputs are on cpu.*\.to\('cuda:0'\)"):
        devabs.compile(torch.sin, device="cuda")(torch.ones(3))
    with pytest.raises(devabs.DeviceError, match="inputs are on cuda:0"):
        devabs.compile(torch.sin, device="cpu")(torch.ones(3, device="cuda"))


@pytest.mark.parametrize("api", [devabs, torch.cuda], ids=["devabs", "torch"])
def test_unjoined_work_is_replayed_and_stays_asynchronous(api):
    side = api.Stream()

    def fn(x):
        side.wait_stream(api.current_stream())
        with api.stream(side):
            y = x
            for _ in range(200):
                y = late(y) + 1
        return x * 2, y, side.record_event()

    fast = warm(devabs.compile(fn, fullgraph=True, replay="require"), ints(8, device="cuda"), calls=4)
    torch.cuda.synchronize()
    x, before = ints(8, device="cuda"), fast.stats().replays
    doubled, y, done = fast(x)
    torch.cuda.current_stream().synchronize()
    assert not done.query() and fast.stats().replays == before + 2
    done.wait()
    same((doubled, y), (x * 2, x + 200))


def spans(tmp_path, action):
    """The device's kernels and copies during an action, as (name, start, end)."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        action()
        torch.cuda.synchronize()
    profile.export_chrome_trace(str(tmp_path / "trace.json"))
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    return [(e["name"], e["ts"], e["ts"] + e["dur"]) for e in events if e.get("cat") in ("kernel", "gpu_memcpy")]


@pytest.mark.parametrize("replay", ["require", False])
def test_the_profiler_shows_the_users_streams_overlap(replay, tmp_path):
    side = torch.cuda.Stream()

    def fn(x):
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            y = late(late(x))
        z = late(late(x + 1))
        torch.cuda.current_stream().wait_stream(side)
        return y + z

    fast = warm(devabs.compile(fn, fullgraph=True, replay=replay, streams=1), x := ints(8, device="cuda"), calls=4)
    delays = sorted((start, end) for name, start, end in spans(tmp_path, lambda: fast(x)) if "spin" in name)
    assert len(delays) == 4 and any(later[0] < earlier[1] for earlier, later in zip(delays, delays[1:]))


def test_pinned_copies_overlap_with_compute_and_are_not_read_early(tmp_path):
    copier, up, down = torch.cuda.Stream(), ints(8 << 20).pin_memory(), torch.zeros(8 << 20).pin_memory()

    def fn(x):
        y = late(late(late(x)))
        with torch.cuda.stream(copier):
            down.copy_(up.to("cuda", non_blocking=True) + 1, non_blocking=True)
        copier.synchronize()
        return y, down[-4:] * 2

    fast = devabs.compile(fn, fullgraph=True)
    for _ in range(4):
        up += 1
        same(fast(x := ints(8, device="cuda")), (x, (up[-4:] + 1) * 2))
    seen = spans(tmp_path, lambda: fast(x))
    delays, copies = ([(a, b) for name, a, b in seen if word in name] for word in ("spin", "Pinned"))
    assert len(copies) == 2 and any(a < d and c < b for a, b in copies for c, d in delays)


def test_a_download_that_is_read_without_a_wait_is_repaired():
    def fn(x):
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            host = late(x).to("cpu", non_blocking=True)
        return host + 1

    side, fast = torch.cuda.Stream(), devabs.compile(fn, fullgraph=True)
    with pytest.warns(devabs.StreamRaceWarning, match=r"side\.synchronize\(\)"):
        for _ in range(4):
            same(fast(x := ints(8, device="cuda")), x.cpu() + 1)


def test_torchs_generic_streams_and_device_guard_are_traced():
    side, done = torch.Stream("cuda"), torch.Event()

    def fn(x):
        side.wait_stream(torch.accelerator.current_stream())
        with torch.cuda.device(0), side, torch.cuda.device("cuda:0"):
            y = late(x) + 1
            done.record()
        timer = torch.cuda.Event(enable_timing=True, blocking=True)
        done.wait()
        timer.record(torch.cuda.default_stream())
        return y * 2, timer

    fast = devabs.compile(fn, fullgraph=True)
    for _ in range(4):
        y, timer = fast(x := ints(8, device="cuda"))
        same(y, x * 2 + 2)
        timer.synchronize()
        assert type(timer) is torch.cuda.Event and timer.elapsed_time(timer) == 0
    assert fast.stats().replays > 0


def test_plain_torch_compile_still_traces_streams_its_own_way():
    side, graphs_seen = torch.cuda.Stream(), []

    def fn(x):
        with torch.cuda.stream(side):
            return x + 1

    def backend(module, inputs):
        graphs_seen.append(module.code)
        return module

    devabs.compile(fn)(x := ints(4, device="cuda"))
    torch.compile(fn, backend=backend)(x)
    assert len(graphs_seen) == 1 and "devabs" not in graphs_seen[0]


@pytest.mark.parametrize("dropout", [0.0, 0.5])
def test_attention_trains(dropout):
    def fn(q, k, v):
        return torch.nn.functional.scaled_dot_product_attention(q * 2, k, v, dropout_p=dropout).sum()

    def gradients(function, seed):
        torch.manual_seed(seed)
        tensors = [torch.randn(1, 2, 32, 16, device="cuda", requires_grad=True) for _ in range(3)]
        with torch.enable_grad():
            return torch.autograd.grad(function(*tensors), tensors)

    fast = devabs.compile(fn)
    for seed in range(5):
        torch.testing.assert_close(gradients(fast, seed), gradients(fn, seed), rtol=1e-3, atol=1e-3)
    assert fast.stats().replays >= 6


def test_auto_tries_its_streams_and_leaves_written_inputs_to_the_call():
    def fn(x, total):
        total += late(x) + late(-2 * x)
        return total * 2

    fast, total, want = devabs.compile(fn), torch.zeros(4, device="cuda"), torch.zeros(4, device="cuda")
    for _ in range(4):
        same(fast(x := ints(4, device="cuda"), total), fn(x, want))
    report = devabs.explain(fn, x, total)
    assert report.streams == 2 and not report.fallbacks


def test_a_pinned_scalar_is_read_after_the_copy_that_fills_it():
    fast, x = devabs.compile(lambda x, scalar: x + scalar.to(x.device)), ints(8, device="cuda")
    warm(fast, x, torch.tensor(0.0))
    for value in range(1, 6):
        scalar = late(torch.full((), float(value), device="cuda")).to("cpu", non_blocking=True)
        same(fast(x, scalar), x + value)

"""The user's own streams, events and guards inside compiled code."""

import contextlib
import gc
import itertools
import threading
import warnings
import weakref

import pytest
import torch
import torch.autograd.forward_ad as forward_ad
from helpers import ints, late, same, warm
from torch.nn.attention import SDPBackend, sdpa_kernel

import devabs

SEEN = []


@torch.library.custom_op("devabs_tests::probe", mutates_args=())
def probe(x: torch.Tensor) -> torch.Tensor:
    stream = devabs.current_stream()
    SEEN.append((stream, stream.native_handle, devabs.current_device()))
    return x + 1


probe.register_fake(lambda x: torch.empty_like(x))
devabs.declare_op(probe, capture=False)
gb = torch._dynamo.graph_break


@torch._dynamo.disable
def explode():
    raise LookupError("on purpose")


def nested(x, s, t):
    with s as entered:
        x = probe(x)
        with devabs.stream(t), devabs.stream(None):
            t.wait_stream(entered)
            x = probe(x)
            s.wait_stream(t)
            with s:
                x = probe(x)
        x = probe(x)
    devabs.current_stream().wait_stream(s)
    return probe(x)


def early_return(x, s, t):
    for stream in (s, t):
        with stream:
            return probe(x)


def caught(x, s, t):
    try:
        with s:
            probe(x).add_(0)
            y = probe(x)
            raise ValueError
    except ValueError:
        return probe(x), y


def bare_set_stream(x, s, t):
    y = probe(x)
    devabs.set_stream(s)
    with t:
        devabs.set_stream(s)
        z = probe(x)
    return y, z, probe(x)


def kept_context(x, s, t):
    context = devabs.stream(s)
    with context:
        y = probe(x)
    with contextlib.nullcontext(), context:
        return probe(y)


@contextlib.contextmanager
def forked(stream):
    main = devabs.current_stream()
    stream.wait_stream(main)
    with devabs.stream(stream):
        yield
    main.wait_stream(stream)


class Forked:
    def __init__(self, stream):
        self.stream = stream

    def __enter__(self):
        self.stream.wait_stream(devabs.current_stream())
        self.stream.__enter__()

    def __exit__(self, *exception):
        self.stream.__exit__(*exception)
        devabs.current_stream().wait_stream(self.stream)


def users_own_contexts(x, s, t):
    with forked(s):
        x = probe(x)
    with Forked(t):
        x = probe(x)
    return probe(x)


def truth_and_identity(x, s, t):
    chosen = (s if s else None) or t
    with chosen:
        return probe(x) + (s is t) + 2 * (s is not None) + 4 * (not s) + 8 * (s != t) + 16 * (t in [s, t])


def attributes(x, s, t):
    with devabs.device_guard(s.device), devabs.stream(devabs.default_stream()):
        return probe(x) + isinstance(s, devabs.Stream) + s.priority + hasattr(s, "record") + (s.device == t.device)


def break_in_contexts(x, s, t):
    with s:
        with torch.no_grad(), t:
            y = probe(x)
            gb()
            y = probe(y)
        z = probe(x)
        gb()
        z = probe(z)
    return y, z, probe(x)


def helper(x, t):
    with t:
        y = probe(x)
        gb()
        return probe(y)


def break_in_helper(x, s, t):
    with s:
        return probe(x), helper(x, t), probe(x + 1)


def break_after_set_stream(x, s, t):
    with s:
        devabs.set_stream(t)
        y = probe(x)
        gb()
        y = probe(y)
    return y, probe(x)


def break_with_a_kept_context(x, s, t):
    context = devabs.stream(s)
    y = probe(x)
    gb()
    with context:
        return y, probe(x)


def break_in_a_users_context(x, s, t):
    with forked(s):
        x = probe(x)
        gb()
        x = probe(x)
    with Forked(t):
        x = probe(x)
        gb()
        x = probe(x)
    return probe(x)


def break_after_entering_by_hand(x, s, t):
    s.__enter__()
    y = probe(x)
    gb()
    y = probe(y)
    s.__exit__(None, None, None)
    return y, probe(x)


def break_on_data(x, s, t):
    with s:
        y = probe(x)
        return probe(y) if (late(y) - y).abs().sum() == 0 else y


def break_that_raises(x, s, t):
    with s, t:
        y = probe(x)
        explode()
    return y


PROGRAMS = [
    nested,
    early_return,
    caught,
    bare_set_stream,
    kept_context,
    users_own_contexts,
    truth_and_identity,
    attributes,
]
PROGRAMS += [value for name, value in list(globals().items()) if name.startswith("break_")]


def observed(fn, x, s, t):
    """A call's result or exception, where each probe ran, and the stream that it left current."""
    main = devabs.current_stream()
    devabs.synchronize()
    SEEN.clear()
    try:
        result = fn(x, s, t)
    except LookupError as error:
        result = torch.tensor(len(str(error)))
    left = devabs.current_stream()
    devabs.set_stream(main)
    devabs.synchronize()
    return result, [where for where, _ in itertools.groupby(SEEN)], left


@pytest.mark.parametrize("program", PROGRAMS, ids=lambda program: program.__name__)
@pytest.mark.long("cpu")
def test_work_runs_where_it_does_in_eager(program, place):
    whole = not program.__name__.startswith("break_")
    compiled = [devabs.compile(program, fullgraph=whole, replay=replay) for replay in ("auto", False)]
    for call, fast in enumerate(compiled * 4):
        x, s, t = ints(4, device=place), devabs.Stream(), devabs.Stream()
        got, want = observed(fast, x, s, t), observed(program, x, s, t)
        same(got[0], want[0])
        assert got[1:] == want[1:]
        graphs = fast.stats().graphs if call == 0 else graphs  # noqa: F821
    assert fast.stats().graphs == graphs  # other streams did not recompile
    assert graphs > 0 or program is break_in_a_users_context


@torch.library.custom_op("devabs_tests::fails", mutates_args=())
def fails(x: torch.Tensor) -> torch.Tensor:
    raise LookupError("on purpose")


fails.register_fake(lambda x: torch.empty_like(x))


def test_an_exception_in_a_kernel_leaves_what_eager_would(place):
    def fn(x, s, t):
        devabs.set_stream(s)
        with torch.no_grad(), torch.autocast(x.device.type), t:
            y = fails(x + 1)
        devabs.set_stream(t)
        return y

    s, t = devabs.Stream(), devabs.Stream()
    assert observed(devabs.compile(fn, fullgraph=True), ints(4, device=place), s, t)[2] == s
    assert torch.is_grad_enabled() and not torch.is_autocast_enabled(place.type)


class Tagged(devabs.Stream):
    def __init__(self, tag):
        super().__init__()
        self.tag = tag

    @property
    def twice(self):
        return 2 * self.tag

    def wait_stream(self, stream):
        super().wait_stream(stream)
        return self


class Timer(devabs.Event):
    def __init__(self):
        super().__init__(enable_timing=True)


GLOBALS = {}


def test_streams_and_events_from_anywhere(place):
    class Holder(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.side, self.lanes, self.events = Tagged(3), [devabs.Stream()], {"done": devabs.Event()}
            self.context = devabs.stream(self.lanes[0])

        def forward(self, x):
            local, timer = Tagged(5), Timer()
            with self.side.wait_stream(devabs.current_stream()):
                x = late(x) + self.side.twice
            self.lanes[0].wait_stream(self.side)
            with self.context:
                x = late(x) * 2
                self.events["done"].record()
            GLOBALS["stream"].wait_event(self.events["done"])
            local.wait_stream(GLOBALS["stream"])
            with local:
                x = late(x) + local.tag
            local.record_event(timer).wait()
            return x, local, timer

    GLOBALS["stream"], model = devabs.Stream(), Holder()
    fast = devabs.compile(model, fullgraph=True)
    for tag in (3, 3, 3, 3, 4):
        model.side.tag = tag
        y, local, timer = fast(x := ints(4, device=place))
        same(y, (x + 2 * tag) * 2 + 5)
        assert isinstance(local, Tagged) and local.tag == 5 and isinstance(timer, Timer) and timer.enable_timing


def test_a_compiled_function_keeps_no_stream_or_event_alive(place):
    def fn(x, s, t, event):
        s.wait_stream(devabs.current_stream())
        with s:
            y = x + 1 + (s == t)
            event.record()
        event.wait()
        return y * 2

    fast, objects = devabs.compile(fn, fullgraph=True), [devabs.Stream(), devabs.Stream(), devabs.Event()]
    warm(fast, ints(4, device=place), *objects, calls=4)
    references = list(map(weakref.ref, objects))
    objects.clear()
    gc.collect()
    assert [reference() for reference in references] == [None] * 3


def test_an_event_recorded_twice_or_passed_twice(place):
    a, b = devabs.Stream(), devabs.Stream()

    def fn(x, first, second):
        results = []
        for stream in (a, b):
            stream.wait_stream(devabs.current_stream())
            with stream:
                results.append(late(x) + len(results))
                first.record()
            second.wait()
        return results[0] * results[1]

    fast = devabs.compile(fn, fullgraph=True)
    for _ in range(4):
        same(fast(x := ints(4, device=place), *[devabs.Event()] * 2), x * (x + 1))
    with pytest.warns(devabs.StreamRaceWarning):
        same(fast(x, devabs.Event(), devabs.Event()), x * (x + 1))


@pytest.mark.parametrize("fullgraph", [True, False])
@pytest.mark.long("cpu")
def test_queries_and_timings_keep_their_place(fullgraph, place):
    side = devabs.Stream()

    def fn(x, unused):
        start, end = devabs.Event(enable_timing=True), devabs.Event(enable_timing=True)
        side.wait_stream(devabs.current_stream())
        with side:
            start.record()
            y = late(x)
            end.record()
        end.synchronize()
        unused.synchronize()
        return y + 1, start.elapsed_time(end) * 1000, end.query(), side.query(), unused.query()

    fast = devabs.compile(fn, fullgraph=fullgraph)
    for _ in range(4):
        y, microseconds, *done = fast(x := ints(4, device=place), devabs.Event())
        same(y, x + 1)
        assert type(microseconds) is float and microseconds > 1000 and done == [True] * 3


def test_side_work_that_is_only_ordered_by_its_stream(place):
    """Nothing but the stream orders the function between the caller's earlier work and the caller's later work."""
    side, shared, copy = devabs.Stream(), torch.zeros(4, device=place), torch.zeros(4, device=place)

    def fn(x):
        side.wait_stream(devabs.current_stream())
        with side:
            y = late(shared) + x
        z = x * 2
        devabs.current_stream().wait_stream(side)
        return y + z

    fast = devabs.compile(fn, fullgraph=True)
    for _ in range(5):
        x, value = ints(4, device=place), ints(4, device=place)
        devabs.synchronize()
        side.launch(lambda value=value: shared.copy_(late(value)))
        y = fast(x)
        side.launch(lambda: (copy.copy_(shared), shared.zero_()))
        same(y, value + 3 * x)
    devabs.synchronize()


def test_the_compiler_adds_streams_inside_the_users(place):
    side = devabs.Stream()

    def fn(x, y):
        side.wait_stream(devabs.current_stream())
        with side:
            z = late(x) * late(y)
        devabs.current_stream().wait_stream(side)
        return z + 1

    x, y = ints(4, device=place), ints(4, device=place)
    assert [devabs.explain(fn, x, y, streams=count).streams for count in (1, 4)] == [2, 3]
    same(warm(devabs.compile(fn, streams=4), y, x, calls=4)(x, y), x * y + 1)


@pytest.mark.devabs(capability="multi_stream_capture")
def test_a_closed_fork_and_join_is_one_replay(place):
    lanes = [devabs.Stream() for _ in range(3)]

    def fn(x):
        fork, out = devabs.current_stream().record_event(), torch.zeros(3, 4, device=x.device)
        filled = devabs.current_stream().record_event()
        for row, lane in enumerate(lanes):
            with lane:
                fork.wait(), filled.wait()
                out[row] = late(x) * row
        for lane in lanes:
            devabs.current_stream().wait_stream(lane)
        return out.sum(0)

    fast = warm(devabs.compile(fn, fullgraph=True, replay="require"), ints(4, device=place), calls=4)
    before = fast.stats().replays
    same(fast(x := ints(4, device=place)), 3 * x)
    assert fast.stats().replays == before + 1


@pytest.mark.parametrize(
    "write", ["t[:2] += late(t[:2]).flip(0)", "t.index_add_(0, rows, late(t[:2]))", "t.view(torch.int32)[:2].zero_()"]
)
def test_a_write_touches_only_what_eager_touches(write, place):
    """The caller's other stream fills the other half while the function is still running."""
    scope = {"torch": torch, "late": late, "rows": torch.tensor([0, 1], device=place)}
    exec(f"def fn(t):\n    {write}\n    return late(late(t[:2]))", scope)
    fast, side = devabs.compile(scope["fn"], fullgraph=True), devabs.Stream()
    for _ in range(4):
        t = ints(4, 4, device=place)
        want = t.clone()
        scope["fn"](want), want[2:].fill_(9)
        side.wait_stream(devabs.current_stream())
        side.launch(lambda t=t: t[2:].copy_(late(torch.full_like(t[2:], 9))))
        fast(t)
        devabs.current_stream().wait_stream(side)
        same(t, want)


@contextlib.contextmanager
def deterministic():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


CONTEXTS = {
    "no_grad": "torch.no_grad()",
    "enable_grad": "torch.enable_grad()",
    "inference_mode": "torch.inference_mode()",
    "autocast": "torch.autocast(x.device.type, torch.bfloat16)",
    "sdpa_kernel": "sdpa_kernel(SDPBackend.MATH)",
    "deterministic": "deterministic()",
    "record_function": "torch.profiler.record_function('label')",
    "nullcontext": "contextlib.nullcontext()",
    "catch_warnings": "warnings.catch_warnings()",
    "no torch functions": "torch._C.DisableTorchFunctionSubclass()",
    "saved-tensor hooks": "torch.autograd.graph.disable_saved_tensors_hooks('off')",
    "device guard": "devabs.device_guard(side.device)",
    "dual level": "forward_ad.dual_level()",
}


@pytest.mark.parametrize("name", CONTEXTS)
@pytest.mark.parametrize("order", ["side, {}", "{}, side"], ids=["inside", "outside"])
@pytest.mark.devabs(capability="capture")
def test_stream_contexts_compose(name, order, place):
    scope = {**globals(), "side": devabs.Stream(), "SDPBackend": SDPBackend, "sdpa_kernel": sdpa_kernel}
    scope.update(warnings=warnings, forward_ad=forward_ad)
    source = f"""def fn(x, w):
        side.wait_stream(devabs.current_stream())
        with {order.format(CONTEXTS[name])}:
            y = late(x) @ w
        devabs.current_stream().wait_stream(side)
        return y, x @ w"""
    exec(source, scope)
    fast = devabs.compile(scope["fn"], fullgraph=True)
    for _ in range(3):
        x, w = ints(4, 4, device=place), ints(4, 4, device=place).requires_grad_()
        got, want = fast(x, w), scope["fn"](x, w)
        same(got, want)
        assert [y.requires_grad for y in got] == [y.requires_grad for y in want]
    assert not torch.are_deterministic_algorithms_enabled() and torch.is_grad_enabled()


def test_saved_tensor_hooks_around_the_call(place):
    side, packed = devabs.Stream(), []

    def fn(x):
        with forked(side):
            y = x * x
        return (y * x).sum()

    x = ints(4, device=place).requires_grad_()
    with torch.autograd.graph.saved_tensors_hooks(lambda t: packed.append(t) or len(packed) - 1, lambda i: packed[i]):
        y = devabs.compile(fn, fullgraph=True)(x)
    y.backward()
    same(x.grad, 3 * x.detach() ** 2)
    assert packed


TRANSFORMS = {
    "vmap": lambda f: torch.vmap(f),
    "grad": lambda f: torch.func.grad(lambda x: f(x).sum()),
    "jvp": lambda f: lambda x: torch.func.jvp(f, (x,), (x + 1,))[1],
    "jacrev": lambda f: torch.func.jacrev(f),
}


@pytest.mark.parametrize("name", TRANSFORMS)
@pytest.mark.parametrize("inside", [False, True], ids=["around", "inside"])
@pytest.mark.devabs(capability="capture")
def test_function_transforms_compose(name, inside, place):
    side = devabs.Stream()

    def on_side(f):
        def run(x):
            side.wait_stream(devabs.current_stream())
            with side:
                y = f(x)
            devabs.current_stream().wait_stream(side)
            return y + 1

        return run

    def cube(x):
        return x * x * x

    fn = TRANSFORMS[name](on_side(cube)) if inside else on_side(TRANSFORMS[name](cube))
    fast = devabs.compile(lambda x: fn(x * 2), fullgraph=True)
    for _ in range(4):
        x = ints(3, 2, device=place)
        same(fast(x), TRANSFORMS[name](lambda x: cube(x) + 1)(x * 2) if inside else fn(x * 2))
    assert any(note.kind == "eager op" for note in fast.stats().fallbacks) == inside
    with torch.autograd.graph.save_on_cpu():  # which a transform forbids until it has ended
        assert torch.is_grad_enabled()


def test_an_exception_inside_a_transform_leaves_it(place):
    side = devabs.Stream()

    def row(x):
        with side:
            return x[(x.sum() * 0).long() + 99]

    if place.type != "cpu":
        pytest.skip("an index out of range is fatal on a GPU")
    with pytest.raises(IndexError):
        devabs.compile(torch.vmap(row), fullgraph=True)(ints(3, 2))
    same(torch.vmap(torch.neg)(x := ints(3, 2)), -x)
    assert torch._C._functorch.peek_interpreter_stack() is None


def test_floats_and_sizes_cross_a_cut(place):
    side = devabs.Stream()

    def fn(x, scale):
        doubled = torch.cat([x, x]) * scale
        with forked(side):
            y = doubled[: x.shape[0] + 1] * scale + x.shape[0]
        count = (y > 0).sum().item()
        with forked(side):
            z = torch.ones(count, device=x.device) * scale
        return y.view(-1), z, x.shape[0] * 2

    fast = devabs.compile(fn, fullgraph=True, dynamic=True)
    for rows, scale in [(3, 2.0), (5, 2.0), (5, 3.0), (3, 0.5)] * 2:
        same(fast(x := ints(rows, 2, device=place), scale), fn(x, scale))


@pytest.mark.devabs(devices=2)
@pytest.mark.parametrize("fullgraph", [True, False])
def test_device_guards_nest_and_restore(fullgraph, devabs_device):
    first, second = (f"{devabs_device.type}:{index}" for index in range(2))

    def fn(x, s, t):
        with devabs.device_guard(second):
            y = probe(x.to(devabs.current_device().torch_device))
            if not fullgraph:
                gb()
            with devabs.device_guard(first):
                z = probe(x)
            with t:
                w = probe(x)
            y = probe(y)
        return y, z, w, probe(x)

    fast = devabs.compile(fn, fullgraph=fullgraph)
    for _ in range(3):
        x, s, t = ints(4, device=devabs_device.torch_device), devabs.Stream(), devabs.Stream()
        got, want = observed(fast, x, s, t), observed(fn, x, s, t)
        same(got[0], want[0])
        assert got[1:] == want[1:] and devabs.current_device() == first
    assert "ops.device_guard(1)" in devabs.explain(fn, x, s, t).source or devabs_device.type != "sim"


@pytest.mark.sim
@pytest.mark.parametrize("fullgraph", [True, False])
@pytest.mark.parametrize(
    ("body", "message"),
    [
        (lambda x, cpu, sim, event: devabs.stream(x), "Expected a stream but got Tensor"),
        (lambda x, cpu, sim, event: event.record("cpu"), "Expected a stream but got str"),
        (lambda x, cpu, sim, event: cpu.wait_event(sim), "Expected an event but got Stream"),
        (lambda x, cpu, sim, event: cpu.wait_stream(sim), "cpu stream cannot wait for a sim stream"),
        (lambda x, cpu, sim, event: (event.record(cpu), event.wait(sim)), "one event for each backend"),
        (lambda x, cpu, sim, event: event.elapsed_time(event), r"Event\(enable_timing=True\)"),
        (lambda x, cpu, sim, event: devabs.Stream("sim:7"), "no sim:7"),
        (lambda x, cpu, sim, event: devabs.record_stream(x.to("meta"), cpu), "on meta"),
    ],
)
def test_bad_input_is_named_in_compiled_code(body, message, fullgraph):
    fast = devabs.compile(lambda x, *rest: (body(x, *rest), x + 1)[1], fullgraph=fullgraph)
    with pytest.raises(devabs.DevabsError, match=message):
        fast(ints(2), devabs.Stream("cpu"), devabs.Stream("sim"), devabs.Event())


@pytest.mark.cpu
def test_under_another_compiler_stream_operations_are_graph_breaks(devabs_device):
    x, s, t = ints(4), devabs.Stream(), devabs.Stream()
    got, want = observed(torch.compile(nested, backend="aot_eager"), x, s, t), observed(nested, x, s, t)
    same(got[0], want[0])
    assert got[1:] == want[1:]


@pytest.mark.cpu
def test_user_streamsare_threads_that_overlap(devabs_device):
    meeting, calls, side = threading.Barrier(2, timeout=60), [], devabs.Stream()

    @torch.library.custom_op("devabs_tests::rendezvous", mutates_args=())
    def rendezvous(x: torch.Tensor) -> torch.Tensor:
        calls.append(meeting.wait() if len(calls) >= 2 else None)  # the first call runs in order
        return x + 1

    rendezvous.register_fake(lambda x: torch.empty_like(x))
    devabs.declare_op(rendezvous, overlap=True)

    def fn(x):
        with side:
            y = rendezvous(x)
        z = rendezvous(x * 2)
        devabs.current_stream().wait_stream(side)
        return y + z

    same(warm(devabs.compile(fn, fullgraph=True, streams=1), x := ints(4))(x), 3 * x + 2)


def test_a_replayed_run_of_segments_stores_no_more_than_they_write(place):
    def fn(x, y, first, second):
        first.wait_stream(devabs.current_stream())
        second.wait_stream(devabs.current_stream())
        with first:
            x[2].add_(late(y[0]))
        with second:
            x[0].mul_(-1)
        with second:  # one graph with the line above, which is handed all of x, and ends after the other's write
            return late(late(late(y)))

    fast, main, sides = devabs.compile(fn, fullgraph=True), devabs.current_stream(), (devabs.Stream(), devabs.Stream())
    kept = ints(4, 4, device=place)
    for call in range(10):
        theirs, y = ints(4, 4, device=place), ints(4, 4, device=place)
        ours = theirs.clone() if call < 5 else kept.copy_(theirs)
        got = fast(ours, y, *sides)
        for side in sides:
            main.wait_stream(side)
        same((got, ours), (fn(theirs, y, main, main), theirs))

"""The promises, under replay."""

import copy
import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from helpers import Branches, ints, late, replays_during, same, warm

import devabs

pytestmark = [pytest.mark.devabs(capability="multi_stream_capture"), pytest.mark.usefixtures("inference")]


@pytest.fixture
def model(place):
    return Branches().to(place)


@pytest.fixture
def fast(model, place):
    fast = warm(devabs.compile(model, replay="require"), ints(4, 16, device=place))
    assert fast.stats().replays > 0
    return fast


def agrees(fast, model, place, calls=3):
    def check():
        for _ in range(calls):
            x = ints(4, 16, device=place)
            same(fast(x), model(x))

    assert replays_during(fast, check) == calls


def test_branches_replay_on_several_streams(fast, model, place):
    agrees(fast, model, place)
    report = devabs.explain(model, ints(4, 16, device=place), streams=3, own_kernels=False)
    assert report.streams == 3 and report.fallbacks == []
    assert fast.stats().captures == 1 and fast.stats().bytes_held > 0


def test_auto_keeps_a_librarys_matmuls_to_four_streams(place):
    def fn(x, weights):
        return [x @ weight for weight in weights]

    inputs = ints(8, 16, device=place), [ints(16, 16, device=place) for _ in range(8)]
    auto, chosen = (devabs.explain(fn, *inputs, streams=streams, own_kernels=False) for streams in ("auto", 8))
    assert auto.streams <= 4 and chosen.streams == 8


def test_outputs_are_kept_across_calls(fast, model, place):
    inputs = [ints(4, 16, device=place) for _ in range(5)]
    same([fast(x) for x in inputs], [model(x) for x in inputs])


def test_outputs_that_share_memory_still_do(place):
    def fn(x):
        y = late(x) * 2
        return y, y[1:, ::2], y.view(torch.int32), x[1], x.new_empty(0, 3)

    fast = warm(devabs.compile(fn, replay="require"), ints(4, 6, device=place))
    x = ints(4, 6, device=place)
    got, want = fast(x), fn(x)
    fast(ints(4, 6, device=place))
    got[0].add_(1), want[0].add_(1), x.add_(1)
    same(got, want)


def in_place(model):
    for tensor in model.state_dict().values():
        tensor.add_(1)


def by_data(model):
    for tensor in (*model.parameters(), *model.buffers()):
        tensor.data = tensor.data + 1


def by_assignment(model):
    model.load_state_dict({key: value + 1 for key, value in model.state_dict().items()}, assign=True)


def to_a_misaligned_view(model):
    for tensor in model.parameters():
        tensor.data = torch.cat([tensor.new_zeros(1), tensor.flatten() + 1])[1:].view_as(tensor)


def test_a_weight_that_changes_layout_where_it_is(fast, model, place):
    model.layers[1].weight.data = model.layers[1].weight.data.T
    same(fast(x := ints(4, 16, device=place)), model(x))


@pytest.mark.parametrize("replay", ["auto", False])
@pytest.mark.parametrize("held", ["model.plain", "model.table['key']", "getattr(model, 'a b')", "scope['loose']"])
def test_any_held_tensor_that_changes_layout_where_it_is(held, replay, place):
    model, (plain, keyed, odd, loose) = torch.nn.Module(), (ints(8, 8, device=place) for _ in range(4))
    model.plain, model.table = plain, {"key": torch.nn.Parameter(keyed)}
    model.register_parameter("a b", torch.nn.Parameter(odd))
    scope = {"__name__": __name__, "model": model, "loose": loose}
    fn = eval("lambda x: x @ model.plain + x @ model.table['key'] + x @ getattr(model, 'a b') + x @ loose", scope)
    fast = warm(devabs.compile(fn, replay=replay), ints(4, 8, device=place), calls=6)
    eval(held).data = eval(held).data.T
    same(fast(x := ints(4, 8, device=place)), fn(x))


def test_a_written_tensor_leaves_its_lazy_clone_alone(place):
    state, fast = torch.nn.Parameter(ints(8, device=place)), devabs.compile(lambda state, x: state.add_(x))
    warm(fast, state, x := ints(8, device=place) + 9)
    before, clone = state.clone(), torch._lazy_clone(state)
    fast(state, x)
    same((clone, state.data), (before, before + x))


@pytest.mark.parametrize("change", [in_place, by_data, by_assignment, to_a_misaligned_view])
def test_changed_weights_are_seen(change, fast, model, place):
    for _ in range(7):
        change(model)
        gc.collect()  # a replaced weight that is still alive passes for another layer's
        agrees(fast, model, place, calls=2)
    assert fast.stats().captures <= 5  # weights that keep moving are copied


def test_replaced_weights_are_not_kept_alive(fast, model, place):
    old = weakref.ref(model.layers[0].weight)
    by_assignment(model)
    agrees(fast, model, place)
    gc.collect()
    assert old() is None


def test_freed_weights_are_an_error_and_can_come_back(fast, model, place):
    weight = model.layers[0].weight
    values, size = weight.clone(), weight.untyped_storage().nbytes()
    weight.untyped_storage().resize_(0)
    with pytest.raises(devabs.UsageError, match="resized to 0"):
        fast(ints(4, 16, device=place))
    weight.untyped_storage().resize_(size)
    weight.copy_(values + 1)
    agrees(fast, model, place)


def test_a_changed_attribute_is_seen(fast, model, place):
    model.scale = 5
    x = ints(4, 16, device=place)
    same(fast(x), model(x))
    agrees(warm(fast, x), model, place)


def mutating(a, b):
    a.add_(late(b))
    return a * b


LAYOUTS = {
    "apart": lambda t: (t[:4, :4].clone(), t[4:, :4].clone()),
    "strided": lambda t: (t[:4, ::2], t[4:, :4].t()),
    "offset": lambda t: (t.flatten()[1:17].view(4, 4), t.flatten()[35:51].view(4, 4)),
    "expanded": lambda t: (t[:4, :4], t[7, :4].expand(4, 4)),
    "identical": lambda t: (t[:4],) * 2,
    "overlapping": lambda t: (t[:4], t[2:6]),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_mutated_inputs_in_any_layout(layout, place):
    fast = devabs.compile(mutating, replay="require")
    for _ in range(5):
        ours = ints(8, 8, device=place)
        theirs = ours.clone()
        got, want = LAYOUTS[layout](ours), LAYOUTS[layout](theirs)
        same((fast(*got), got, ours), (mutating(*want), want, theirs))
    assert fast.stats().replays >= 3


@pytest.mark.parametrize(
    "starts", [[(0, 4), (0, 2), (2, 0), (1, 3)], [(0, 2), (0, 4), (1, 3)]], ids=["apart", "shared"]
)
def test_inputs_that_begin_or_cease_to_overlap(starts, place):
    fast = devabs.compile(mutating, replay="require")
    for first, second in starts * 3:
        ours = ints(8, 8, device=place)
        theirs = ours.clone()
        got = fast(ours[first : first + 4], ours[second : second + 4])
        same((got, ours), (mutating(theirs[first : first + 4], theirs[second : second + 4]), theirs))
    assert fast.stats().replays >= len(starts)


def test_an_aligned_call_and_then_misaligned_ones(place):
    fast = devabs.compile(mutating, replay="require")
    for start in (0, 1, 0, 3, 2):
        ours, b = ints(1030, device=place), ints(1030, device=place)[start : start + 1024]
        theirs = ours.clone()
        same((fast(ours[start : start + 1024], b), ours), (mutating(theirs[start : start + 1024], b), theirs))


def test_a_large_input_that_stays_is_not_copied(place):
    cache = torch.zeros(8 << 20, device=place)
    fast = devabs.compile(lambda cache, x: cache[:4] + x, replay="require")
    for step in range(5):
        cache[:4] = step
        same(fast(cache, x := ints(4, device=place)), x + step)
    assert fast.stats().replays == 4 and fast.stats().bytes_held < cache.nbytes / 2


def test_dropout_draws_anew_and_follows_the_seed(place):
    def fn(x):
        return [torch.nn.functional.dropout(late(x) @ x, 0.5), torch.rand_like(x), torch.empty_like(x).exponential_()]

    x = ints(16, 16, device=place)

    def draws(fast):
        torch.manual_seed(7)
        return [fast(x) for _ in range(4)]

    fast = devabs.compile(fn, replay="require")
    first = draws(fast)
    assert fast.stats().replays >= 3
    assert not any(torch.equal(a, b) for one, other in zip(first, first[1:]) for a, b in zip(one, other))
    for other in (fast, devabs.compile(fn, streams=1, replay=False), devabs.compile(fn, streams=3, replay=False)):
        same(draws(other), first)


def test_a_call_from_another_stream(fast, model, place):
    side = devabs.Stream()
    for _ in range(3):
        x = ints(4, 16, device=place)
        side.wait_stream(devabs.current_stream())
        with side:
            y = fast(late(x))
            assert devabs.current_stream() == side
        devabs.current_stream().wait_stream(side)
        same(y, model(x))


@pytest.mark.parametrize("count", [2, 7])
def test_calls_in_flight_on_several_streams(count, fast, model, place):
    main, streams = devabs.current_stream(), [devabs.Stream() for _ in range(count)]
    before = fast.stats().replays
    for _ in range(3):
        inputs, outputs = [ints(4, 16, device=place) for _ in streams], []
        for stream, x in zip(streams, inputs):
            stream.wait_stream(main)
            with stream:
                outputs.append(fast(x))
        for stream in streams:
            main.wait_stream(stream)
        same(outputs, [model(x) for x in inputs])
    assert fast.stats().replays == before + 3 * count


@pytest.mark.parametrize("own_stream", [False, True])
def test_calls_in_flight_from_several_threads(own_stream, model, place, devabs_device):
    fast = devabs.compile(model, device=devabs_device, replay="require")
    fast(ints(4, 16, device=place))
    devabs.synchronize()
    start = threading.Barrier(4)

    def work(_):
        with torch.no_grad(), devabs.stream(devabs.Stream(devabs_device) if own_stream else None):
            start.wait()
            # Drawn on the device, which must work while another thread captures.
            inputs = [torch.randint(-4, 5, (4, 16), device=place).float() for _ in range(4)]
            outputs = [(x, fast(x + 0 * torch.rand_like(x))) for x in inputs * 2]
            for x, y in outputs:
                same(y, model(x))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
    assert fast.stats().replays >= 28


def test_release_drops_the_graphs_and_the_function_still_works(fast, model, place):
    fast.release()
    assert fast.stats().bytes_held == 0
    agrees(fast, model, place)
    assert fast.stats().captures == 2


def test_freeze_stops_compiles_and_captures(model, place):
    fast = warm(devabs.compile(model), ints(4, 16, device=place))
    fast.freeze()
    agrees(fast, model, place)
    x = ints(7, 16, device=place)
    same(fast(x), model(x))
    fast.release()
    same(fast(x[:4]), model(x[:4]))
    stats = fast.stats()
    assert (stats.graphs, stats.captures) == (1, 1)
    assert [note.kind for note in stats.fallbacks if "frozen" in note] == ["eager", "no replay"]


def test_one_compiled_graph_serves_many_modules(place):
    models = [Branches().to(place) for _ in range(12)]
    compiled = [warm(devabs.compile(model, replay="require"), ints(4, 16, device=place)) for model in models]
    for fast, model in zip(compiled, models):
        agrees(fast, model, place, calls=1)


def test_layers_that_share_a_graph_each_get_a_capture(place):
    layers = [Branches().to(place) for _ in range(6)]

    def fn(x):
        total = 0
        for layer in layers:
            total = total + layer(x)
            torch._dynamo.graph_break()
        return total

    fast = warm(devabs.compile(fn), ints(4, 16, device=place))
    captures = fast.stats().captures
    assert replays_during(fast, lambda: same(fast(x := ints(4, 16, device=place)), fn(x))) == 6
    assert fast.stats().captures == captures == 6


def test_sizes_that_no_graph_serves_are_captured_when_they_recur(place, no_resizing):
    fast = devabs.compile(lambda x: x.add_(1) * 2, dynamic=True)
    for rows in (3, 5, 3, 9, 5, 3):
        same(fast(x := ints(rows, 16, device=place)), x * 2)
    stats = fast.stats()
    assert (stats.graphs, stats.captures, stats.replays) == (1, 2, 3)


def test_what_cannot_be_captured_is_cut_out(model, place):
    def fn(x):
        y = model(x)
        return model(x * (y > 0).sum().item() % 3), y[y > 0]

    fast = devabs.compile(fn, fullgraph=True)
    for _ in range(4):
        same(fast(x := ints(4, 16, device=place)), fn(x))
    assert fast.stats().replays >= 3 and any("left out" in note for note in fast.stats().fallbacks)
    with pytest.raises(devabs.ReplayError, match="left out"):
        devabs.compile(fn, fullgraph=True, replay="require")(x)


def test_an_op_can_be_declared_not_to_be_captured(place):
    calls = []

    @torch.library.custom_op("devabs_tests::counted", mutates_args=())
    def counted(x: torch.Tensor) -> torch.Tensor:
        calls.append(None)
        return x + len(calls)

    counted.register_fake(lambda x: torch.empty_like(x))
    devabs.declare_op(counted, capture=False)
    fast = devabs.compile(lambda x: counted(x @ x) @ x)
    for call in range(1, 5):
        same(fast(x := ints(4, 4, device=place)), (x @ x + call) @ x)
    assert fast.stats().replays == 6


class FailingCapture:
    @devabs.hookimpl(wrapper=True)
    def capture(self):
        yield
        raise MemoryError("no room for the graph")


def test_a_failed_capture_falls_back_or_raises(model, place, devabs_device):
    plugin, stream = devabs.register(FailingCapture, wraps=devabs_device.type), devabs.current_stream()
    try:
        fast, strict = devabs.compile(model), devabs.compile(model, replay="require")
        for _ in range(6):
            same(fast(x := ints(4, 16, device=place)), model(x))
        with pytest.raises(devabs.ReplayError, match="no room"):
            warm(strict, x)
    finally:
        devabs.unregister(plugin)
    stats = fast.stats()
    assert (stats.replays, stats.bytes_held) == (0, 0) and any("no room" in note for note in stats.fallbacks)
    assert devabs.current_stream() == stream
    agrees(strict, model, place)


def test_inference_mode_and_no_grad_share_a_function(model, place):
    fast = devabs.compile(model, replay="require")
    for mode in (torch.inference_mode, torch.no_grad) * 2:
        with mode():
            agrees(warm(fast, ints(4, 16, device=place)), model, place)


def test_a_copy_of_a_compiled_module_has_its_own_weights(fast, model, place):
    other = copy.deepcopy(fast)
    x = ints(4, 16, device=place)
    want = model(x)
    in_place(model)
    same(warm(other, x)(x), want)


@pytest.mark.cuda
def test_results_of_dtypes_that_no_foreach_copy_takes(place):
    fast = devabs.compile(lambda x: ((x + 1).view(torch.uint64), (x + 2).view(torch.uint64)))
    for x in torch.randint(9, (3, 4), device=place):
        assert [each.view(torch.int64).tolist() for each in fast(x.clone())] == [(x + 1).tolist(), (x + 2).tolist()]

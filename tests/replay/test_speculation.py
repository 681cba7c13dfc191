"""Launching a graph ahead of the guards. A wrong prediction must leave no trace."""

import contextlib
import gc
import sys
import weakref
from collections import OrderedDict, UserDict
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
from broken_backends import Bound
from helpers import ints, late, registered, run_python, same, warm
from torch import nn
from torch.nn.attention.flex_attention import flex_attention

import devabs

pytestmark = [pytest.mark.devabs(capability="capture"), pytest.mark.usefixtures("inference", "steady_path")]

OFFSET = 1


class Pair(nn.Module):
    def __init__(self):
        super().__init__()
        self.left, self.right = nn.Parameter(ints(8, 8)), nn.Parameter(ints(8, 8))
        self.scale = 2

    def forward(self, x, y):
        return (x @ self.left).relu() * self.scale - y @ self.right + OFFSET


@pytest.fixture
def model(place):
    return Pair().to(place)


def agrees(fast, model, calls=1, rows=4):
    for _ in range(calls):
        x, y = (ints(rows, 8, device=model.left.device) for _ in range(2))
        same(fast(x, y=y), model(x, y=y))


@pytest.fixture
def fast(model):
    agrees(fast := devabs.compile(model), model, 5)
    assert fast.stats().right_guesses == 2
    return fast


def test_it_has_an_off_switch(model):
    agrees(fast := devabs.compile(model, speculate=False), model, 6)
    assert (fast.stats().replays, fast.stats().right_guesses) == (5, 0)


@pytest.mark.parametrize("speculate", [True, False])
def test_a_loaded_export_has_one_too(speculate, model, place, tmp_path):
    devabs.export(model, (ints(4, 8, device=place),), tmp_path / "pair", kwargs={"y": ints(4, 8, device=place)})
    agrees(loaded := devabs.load(tmp_path / "pair", speculate=speculate), model, 6)
    assert loaded.stats().replays == 5 and bool(loaded.stats().right_guesses) == speculate


@pytest.mark.parametrize("speculate", [True, False])
def test_an_export_that_an_operator_calls_is_not_taken_for_the_callers_graph(speculate, place, tmp_path):
    devabs.export(lambda x: x * 2, (ints(8, device=place),), tmp_path / "double")
    loaded = devabs.load(tmp_path / "double", speculate=speculate)

    @torch.library.custom_op("speculation::exported", mutates_args=())
    def exported(x: torch.Tensor) -> torch.Tensor:
        return loaded(x)

    exported.register_fake(torch.empty_like)
    fast = devabs.compile(lambda x: exported(x) + 1, replay=False)
    for _ in range(8):
        same(fast(x := ints(8, device=place)), x * 2 + 1)
    assert loaded.stats().replays == 7 and fast.stats().right_guesses == fast.stats().wrong_guesses == 0


@pytest.mark.parametrize(
    ("change", "wrong"),
    [
        ("model.scale = 3", [1]),
        ("monkeypatch.setitem(globals(), 'OFFSET', 5)", [1]),
        ("model.left, model.right = model.right, model.left", [1]),
        ("model._parameters = dict(left=model.right, right=model.left)", [1]),
        ("model.left.add_(1)", [0]),
        # Nothing is launched on freed memory, but a backend's graph may hold the old weight.
        ("model.left.data = model.left + 1", [0, 1]),
        ("model.left = nn.Parameter(model.left + 1)", [0, 1]),
    ],
)
def test_a_change_is_seen_at_once_and_speculation_resumes(change, wrong, fast, model, monkeypatch):
    exec(change, globals(), locals())
    agrees(fast, model, 8)
    assert fast.stats().wrong_guesses in wrong and fast.stats().right_guesses > 2


@pytest.mark.parametrize(
    "change",
    [
        "models[0][1] = nn.Linear(8, 8, device=place)",
        "models[0][1].bias = nn.Parameter(models[0][1].bias + 1)",
        "models[0][1].bias = None",
        "models[0][1].weight.data = models[0][1].weight.data.T",
        "del models[0][1]",
        "kept = vars(models[0][1]); models[0][1].__dict__ = {**kept, '_parameters': models[1][1]._parameters}",
        "models[0][1]._parameters = dict(models[1][1]._parameters)",
        "models[0] = models[1]",
        "models.reverse()",
    ],
)
def test_a_change_on_the_way_to_a_weight_is_seen(change, place):
    models = [nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)).to(place) for _ in range(2)]
    fast = devabs.compile(lambda model, x: model(x))
    for call in range(14):
        if call == 6:
            assert fast.stats().right_guesses == 3
            exec(change, globals(), {"models": models, "place": place})
        torch.testing.assert_close(fast(models[0], x := ints(4, 8, device=place)), models[0](x))
    gone = [weakref.ref(parameter) for model in models for parameter in model.parameters()]
    models.clear()
    gc.collect()
    assert fast.stats().right_guesses > 3 and not any(reference() is not None for reference in gone)


def test_a_result_that_views_an_input_is_made_anew(place):
    layer = nn.Linear(8, 8, device=place)
    fast = devabs.compile(lambda x: (layer(x), x[1:], x.sum()))
    for _ in range(7):
        assert fast(x := ints(4, 8, device=place))[1].data_ptr() == x[1:].data_ptr()
    assert fast.stats().right_guesses == 4


def test_other_shapes_and_spellings_launch_nothing(fast, model, place):
    agrees(fast, model, rows=5)
    same(fast(x := ints(4, 8, device=place), x), model(x, x))
    assert fast.stats().wrong_guesses == 0


def test_a_hook_that_writes_ahead_of_the_graph_is_seen(fast, model):
    model.register_forward_pre_hook(
        torch._dynamo.disable(lambda module, args: module.left.data.add_(1) is None or None)
    )
    for _ in range(5):
        x, y = (ints(4, 8, device=model.left.device) for _ in range(2))
        same(fast(x, y=y), model.forward(x, y))
    assert fast.stats().right_guesses == 2


@pytest.mark.parametrize("always", [False, True])
def test_eager_code_ahead_of_the_graph_is_seen(always, model, place):
    writes = [always]

    @torch._dynamo.disable
    def prepare(x):
        x.data.add_(writes[0])

    def fn(x, y):
        prepare(x)
        return model(x, y)

    fast = devabs.compile(fn)
    for call in range(8):
        writes[0] = always or call > 5
        x, y = ints(4, 8, device=place), ints(4, 8, device=place)
        same(fast(x, y), model(x, y))
    assert fast.stats().replays > 5 and fast.stats().right_guesses == 0


def test_freed_weights_are_not_read_or_held(fast, model, place):
    new = nn.Parameter(ints(8, 8, device=place))  # made first, so that it is at another address
    model.right.untyped_storage().resize_(0)
    with pytest.raises(devabs.UsageError, match="no memory"):
        fast(x := ints(4, 8, device=place), y=x + 1)
    old = weakref.ref(model.right)
    model.right = new
    gc.collect()
    assert old() is None
    agrees(fast, model)
    assert fast.stats().wrong_guesses == 0


def test_an_index_that_only_the_new_weights_allow(place):
    tables = [nn.Parameter(ints(rows, 8, device=place)) for rows in (4, 400)]
    fast, kept = devabs.compile(lambda ids: nn.functional.embedding(ids, tables[0])), tables[0]
    for _ in range(6):
        same(fast(torch.tensor([3], device=place)), kept[3:])
    tables[0] = tables[1]
    same(fast(torch.tensor([399], device=place)), tables[1][399:])
    assert fast.stats().right_guesses > 0 and fast.stats().wrong_guesses == 1


LOOKUPS = {
    "embedding": lambda table, ids: nn.functional.embedding(ids, table),
    "two indices": lambda table, ids: table[ids, ids - 5] + table[:, ids].sum(0),
    "gather": lambda table, ids: table.gather(1, ids.expand(8, -1)),
    "an index of an index": lambda table, ids: table[table.argmax(1)[ids]],
}


@pytest.mark.parametrize("name", LOOKUPS)
def test_lookups_are_speculated_and_still_checked(name, place):
    fast = devabs.compile(LOOKUPS[name])
    for _ in range(6):
        table, ids = torch.randperm(64, device=place).view(8, 8).float(), torch.randint(8, (3,), device=place)
        same(fast(table, ids), LOOKUPS[name](table, ids))
    assert fast.stats().right_guesses == 3
    if place.type == "cpu":  # a device's assert ends the process's use of it
        for bad in (8, -9):
            with pytest.raises(RuntimeError, match="index out of bounds"):
                fast(table, torch.tensor([0, bad, 1]))
        same(fast(table, ids), LOOKUPS[name](table, ids))


def test_a_lookup_in_a_region_is_checked_before_what_follows_it(place):
    if place.type != "cpu":
        pytest.skip("a device's assert ends the process's use of it")

    @torch.compiler.nested_compile_region
    def lookup(table, ids):
        return table[ids] + 1

    seen = []

    @torch.library.custom_op("devabs_tests::note", mutates_args=())
    def note(x: torch.Tensor) -> torch.Tensor:
        seen.append(x.clone())
        return x.clone()

    note.register_fake(torch.empty_like)
    fast = devabs.compile(lambda table, ids: note(lookup(table, ids)) + lookup(table, ids % 8))
    warm(fast, table := ints(8), torch.tensor([7, 1]))
    seen.clear()
    with pytest.raises(RuntimeError, match="index out of bounds"):
        fast(table, torch.tensor([8, 1]))
    assert not seen


@pytest.mark.skipif(torch.backends.cpu.get_cpu_capability() == "DEFAULT", reason="its kernel takes vector instructions")
def test_a_lookup_in_flex_attention(place):
    def fn(q, bias):
        return flex_attention(q, q + 1, q * 2, lambda score, b, h, row, column: score + bias[row, column])

    fast = devabs.compile(fn, fullgraph=True)
    for _ in range(4):
        q, bias = torch.randn(1, 2, 128, 16, device=place), torch.randn(128, 128, device=place)
        want = nn.functional.scaled_dot_product_attention(q, q + 1, q * 2, bias)
        torch.testing.assert_close(fast(q, bias), want, rtol=1e-3, atol=1e-3)
    assert fast.stats().replays == 3


@pytest.mark.cuda
def test_an_index_out_of_range_trips_the_devices_assert():
    run_python("""
        import pytest, torch, devabs
        fast, table = devabs.compile(lambda table, ids: table[ids]), torch.ones(4, 8, device="cuda")
        for _ in range(5):
            fast(table, torch.tensor([3], device="cuda"))
        assert fast.stats().right_guesses
        with pytest.raises(RuntimeError, match="device-side assert"):
            fast(table, torch.tensor([4], device="cuda")).cpu()
    """)


def test_indices_that_are_computed_through_floats_are_speculated(place):
    def fn(x):
        return nn.functional.embedding(torch.arange(1, 13, device=x.device).log2().long(), x) + 1

    fast = devabs.compile(fn)
    for _ in range(6):
        same(fast(x := ints(4, 8, device=place)), fn(x))
    assert fast.stats().right_guesses == 3


def test_kernels_without_index_checks_are_never_speculated(place):
    fast = devabs.compile(lambda t, ids: t.index_add(0, ids, t), options={"assert_indirect_indexing": False})
    for _ in range(6):
        fast(ints(4, device=place), torch.arange(4, device=place))
    assert fast.stats().replays == 5 and fast.stats().right_guesses == 0


def test_a_graph_that_writes_its_argument_is_never_speculated(place):
    fast = devabs.compile(lambda x: x.add_(1) * 2)
    for _ in range(6):
        fast(ints(4, device=place))
    assert fast.stats().replays == 5 and fast.stats().right_guesses + fast.stats().wrong_guesses == 0


def test_calls_that_keep_changing_are_seldom_speculated(fast, model):
    for call in range(120):
        model.scale = 2 + call // 4 % 2
        agrees(fast, model)
    assert 0 < fast.stats().wrong_guesses <= 4


def test_threads_do_not_take_each_others_results(fast, model, devabs_device):
    def work(_):
        with devabs.device_guard(devabs_device), torch.no_grad():
            agrees(fast, model, 100)

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(work, range(3)))
    assert fast.stats().right_guesses > 2


def test_a_new_thread_can_start_with_a_speculative_launch(fast, model, devabs_device, place):
    def work(x, y):
        with devabs.device_guard(devabs_device), torch.no_grad():
            return fast(x, y=y)

    x, y = (ints(4, 8, device=place) for _ in range(2))
    with ThreadPoolExecutor(1) as pool:
        same(pool.submit(work, x, y).result(), model(x, y))
    assert fast.stats().right_guesses == 3


def test_predictions_in_flight_each_read_their_own_inputs(place):
    def fn(x, strided, mask, *more):
        return (x @ x.T).relu() + strided * mask + sum(more)

    fast, kept = devabs.compile(fn), []
    for call in range(12):
        x = ints(4 * 8 + 3, device=place)[call % 4 :][:32].view(4, 8)  # mostly unaligned
        others = [ints(4, 8, device=place)[:, ::2], ints(4, device=place) > 0]
        others += [ints(4, 4, device=place).to(dtype) for dtype in (torch.int8, torch.float64) * 4]
        wanted, new = fn(x, *others), x.clone()
        x.zero_()
        devabs.current_stream().launch(lambda x=x, new=new: x.copy_(late(new)))
        kept.append((fast(x, *others), wanted))
    same(*zip(*kept))
    assert fast.stats().right_guesses == 9


def test_a_wrapped_replay_hook_sees_each_prediction(fast, model, devabs_device):
    replays = []

    class Counts:
        @devabs.hookimpl(wrapper=True)
        def replay(self):
            replays.append(None)
            return (yield)

    with registered(Counts, wraps=devabs_device.type):
        agrees(fast, model, 3)
    agrees(fast, model)
    assert len(replays) == 3 and fast.stats().right_guesses == 6


@pytest.mark.sim
@pytest.mark.parametrize("device", ["broken", "broken:1"])
def test_predictions_go_through_a_backends_bound_replay(device):
    with registered(Bound) as backend:
        agrees(fast := devabs.compile(model := Pair(), device=device), model, 6)
        assert (backend.launches, fast.stats().right_guesses) == (5, 3)
        model.scale = 5
        agrees(fast, model)
        assert (backend.launches, fast.stats().wrong_guesses) == (6, 1)
        assert backend.current_device() == 0


@pytest.fixture(params=["devabs", "torch"])
def api(request, devabs_device):
    if request.param == "devabs":
        return devabs
    return getattr(torch, devabs_device.type, None) or pytest.skip("torch has no streams for it")


def forked(api, weight):
    def fn(x, side):
        main = api.current_stream()
        h = x * 2
        side.wait_stream(main)
        with api.stream(side):
            y = h @ weight
        z = h @ x.T @ x
        main.wait_stream(side)
        return z - y, y

    return fn


def test_a_speculative_launch_waits_for_the_users_streams_and_they_for_it(api, place):
    weight, side = nn.Parameter(ints(8, 8, device=place)), api.Stream()
    fast, kept = devabs.compile(forked(api, weight), fullgraph=True), []
    for _ in range(8):
        x, new = ints(4, 8, device=place), ints(8, 8, device=place)
        devabs.synchronize()
        with devabs.stream(side):
            devabs.current_stream().launch(lambda new=new: weight.data.copy_(late(new)))
        got = fast(x, side)
        with devabs.stream(side):
            devabs.current_stream().launch(weight.data.zero_)
        kept.append((got, (2 * x @ x.T @ x - 2 * x @ new, 2 * x @ new)))
    same(*zip(*kept))
    assert fast.stats().right_guesses >= 3 and not fast.stats().wrong_guesses


def test_a_speculative_launch_is_not_used_for_another_stream_nor_made_on_one_that_is_gone(api, place):
    weight, sides = nn.Parameter(ints(8, 8, device=place)), [api.Stream(), api.Stream()]
    fast = devabs.compile(fn := forked(api, weight), fullgraph=True)
    for call in range(24):
        if call == 8:
            sides.reverse()
        if call == 16:
            del sides[0]
            gc.collect()
        x, new = ints(4, 8, device=place), ints(8, 8, device=place)
        devabs.synchronize()
        with devabs.stream(sides[0]):
            devabs.current_stream().launch(lambda new=new: weight.data.copy_(late(new)))
        same(fast(x, sides[0]), fn(x, api.current_stream()))
    assert fast.stats().right_guesses > 9 and fast.stats().wrong_guesses == 1


def test_inputs_inside_plain_containers_are_speculated(place, inference):
    def fn(pair, table):
        return pair[0] * pair[1][0] + table["bias"]

    fast = devabs.compile(fn)
    for number in range(14):
        x, y, bias = (ints(4, device=place) for _ in range(3))
        pair = {6: [x, (y,)], 7: (x, y[None]), 8: {0: x, 1: [y]}}.get(number, (x, [y]))
        same(fast(pair, table={"bias": bias}), x * y + bias)
        assert number != 5 or fast.stats().right_guesses == 3


def test_so_are_inputs_inside_objects(place):
    def fn(batch, features):
        return batch.parts["x"] * features["y"]

    fast = devabs.compile(fn)
    for number in range(10):
        x, y = (ints(4, device=place) for _ in range(2))
        features = {"y": y} if number == 6 else UserDict(y=y)
        same(fast(SimpleNamespace(parts=OrderedDict(x=x)), features), x * y)
    assert fast.stats().right_guesses >= 4


@contextlib.contextmanager
def frames():
    entered = []
    sys.setprofile(lambda frame, event, _: entered.append(frame.f_code.co_name))
    try:
        yield entered
    finally:
        sys.setprofile(None)


@contextlib.contextmanager
def round_dynamos_wrapper():
    with frames() as entered:
        yield
    assert "finish" in entered and "compile_wrapper" not in entered


@pytest.mark.parametrize("names_its_device", [False, True])
@pytest.mark.parametrize("sizes", [[4], [3, 5, 9]])
def test_which_code_takes_a_steady_call(sizes, names_its_device, model, devabs_device, steady_path):
    fast = devabs.compile(model, device=devabs_device if names_its_device else None)
    for rows in sizes * 6:
        agrees(fast, model, rows=rows)
    before = fast.stats()
    with frames() as entered:
        for rows in sizes:
            agrees(fast, model, rows=rows)
    assert ("_call" in entered) == (steady_path == "python")
    assert fast.stats().right_guesses - before.right_guesses == fast.stats().calls - before.calls == len(sizes)


def test_a_steady_call_keeps_nothing_alive(model, place):
    model.forward = fast = devabs.compile(model.forward)
    x, y = (ints(4, 8, device=place) for _ in range(2))
    result = warm(fast, x, y, calls=8)(x, y)
    assert fast.stats().right_guesses == 6
    devabs.synchronize()
    counts = list(map(sys.getrefcount, (x, y, fast, model)))
    warm(fast, x, y, calls=20)
    devabs.synchronize()
    assert list(map(sys.getrefcount, (x, y, fast, model))) == counts
    del model.forward
    references = weakref.ref(fast), weakref.ref(result)
    del fast, result
    gc.collect()
    assert [each() for each in references] == [None, None]


def test_a_steady_call_that_is_misspelled_leaves_no_trace(fast, model, place):
    x, device = ints(4, 8, device=place), devabs.current_device()
    with pytest.raises(TypeError, match="unexpected keyword argument 'z'"):
        fast(x, y=x + 1, z=1)
    assert fast.stats().wrong_guesses == 1 and devabs.current_device() == device
    agrees(fast, model, 8)
    assert fast.stats().right_guesses > 2


@pytest.mark.parametrize(
    "change",
    [
        "stack.enter_context(model.register_forward_hook(lambda module, args, result: result + 1))",
        "stack.enter_context(nn.modules.module.register_module_forward_hook(lambda module, args, result: -result))",
        "model.forward = lambda x, y: x - y",
        "model.__class__ = type('Other', (Pair,), {'forward': lambda self, x, y: x - y})",
        "model.__class__ = type('Other', (Pair,), {'_call_impl': lambda self, x, y: x - y})",
        "stack.enter_context(torch.compiler.set_stance('force_eager'))",
        "torch.compiler.reset()",
    ],
)
def test_a_steady_call_goes_round_dynamos_wrapper_until_its_way_changes(change, fast, model):
    with round_dynamos_wrapper():
        agrees(fast, model)
    with contextlib.ExitStack() as stack:
        exec(change, globals(), {"model": model, "stack": stack})
        agrees(fast, model)
        assert fast.stats().right_guesses == 3
        agrees(fast, model, 4)


def test_such_a_call_has_its_arguments_defaults_and_closure(place):
    total = 0

    def fn(x, /, scale=2, *rest, shift=1, **others):
        nonlocal total
        total = x + len(rest)
        return x * scale + shift + len(others)

    fast, x = devabs.compile(fn), ints(4, device=place)
    for args, kwargs in [((), {}), ((3, 4), {}), ((), {"shift": 5, "x": 0})]:
        for _ in range(12):
            fast(x, *args, **kwargs)
        with round_dynamos_wrapper():
            got = fast(y := ints(4, device=place), *args, **kwargs), total
        same(got, (fn(y, *args, **kwargs), total))
    warm(fast, x, calls=20)
    with pytest.raises(TypeError, match=r"fn\(\) got multiple values for argument 'scale'"):
        fast(x, 2, scale=2)
    for change in ("fn.__defaults__ = (7,)", "fn.__kwdefaults__['shift'] = 9"):
        warm(fast, x, calls=20)
        exec(change)
        same(fast(x), fn(x))


def test_what_follows_a_graph_break_is_still_compiled(place):
    def fn(x):
        y = x * 2
        torch._dynamo.graph_break()
        return y + 1

    fast = warm(devabs.compile(fn), x := ints(4, device=place), calls=6)
    before = fast.stats()
    same(fast(x), fn(x))
    assert (fast.stats().right_guesses - before.right_guesses, fast.stats().replays - before.replays) == (1, 2)


def test_a_lookup_of_positions_is_speculated(place, inference):
    def fn(table, x):
        positions = torch.arange(4, device=x.device) + 0
        return x + nn.functional.embedding(positions[None], table) + table.index_select(0, positions)

    fast, table, x = devabs.compile(fn), ints(9, 16, device=place), ints(4, 16, device=place)
    same(warm(fast, table, x, calls=5)(table, x), fn(table, x))
    assert fast.stats().right_guesses == 3

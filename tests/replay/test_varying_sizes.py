"""One graph for many sizes. On the simulator, each test also runs with library calls that are fixed as a GPU's are."""

import dataclasses
import gc
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from helpers import Branches, ints, late, registered, replays_during, same, sparse, warm
from torch import nn
from torch.nn import functional as F

import devabs

pytestmark = [pytest.mark.usefixtures("inference", "unpadded"), pytest.mark.devabs(capability="resizing")]


@pytest.fixture(params=["fixed libraries", "resized libraries"])
def libraries(request, devabs_device):
    """Whether a library's call can take other sizes at a replay."""
    if devabs_device.type != "sim" and request.param == "resized libraries":
        pytest.skip("the backend's libraries choose their kernels by size")
    if request.param == "fixed libraries":
        request.getfixturevalue("fixed_libraries")
    return request.param


@pytest.fixture
def fixed_libraries(devabs_device, monkeypatch):
    ops = devabs.overrides.get_backend(devabs_device.type)
    monkeypatch.setattr(ops, "info", dataclasses.replace(ops.info, resizes_library_calls=False))


class Tokens(nn.Module):
    """A lookup, matmuls side by side into one concatenation, a reduction along each size, and results that overlap."""

    def __init__(self):
        super().__init__()
        self.table, self.heads = nn.Embedding(9, 16), nn.ModuleList(nn.Linear(16, 16) for _ in range(2))
        for parameter in self.parameters():
            parameter.data = ints(*parameter.shape)

    def forward(self, ids, mask):
        h = self.table(ids) * mask[..., None]
        y = torch.cat([head(h).relu() for head in self.heads], -1)
        return y, y[:, 1:], y.sum(1), y.amax(0), ids[:, 1:]


def tokens(batch, length, place):
    return (ints(batch, length, device=place) + 4).long(), ints(batch, length, device=place)


def new_captures(fast):
    return [note for note in fast.stats().fallbacks if note.kind == "new capture"]


def test_each_size_is_replayed_the_first_time_and_speculated_the_second(libraries, place):
    model, draw = Tokens().to(place), random.Random(0).randint
    fast, sizes = devabs.compile(model, dynamic=True), list({(draw(3, 8), draw(9, 70)): 0 for _ in range(40)})
    fast(*tokens(8, 70, place))
    before = fast.stats()
    for batch, length in sizes * 2:
        same(got := fast(*(inputs := tokens(batch, length, place))), model(*inputs))
        assert got[0].untyped_storage().nbytes() == got[0].nbytes  # or it would hold what earlier calls left
        assert got[0].untyped_storage() is got[1].untyped_storage() and got[4].data_ptr() == inputs[0].data_ptr() + 8
    stats = fast.stats()
    assert (stats.captures, stats.replays - before.replays) == (before.captures, 2 * len(sizes))
    assert (stats.right_guesses, stats.wrong_guesses, stats.fallbacks) == (len(sizes), 0, ())


def test_both_sides_of_each_bound_and_sizes_0_and_1(libraries, place):
    weight = ints(16, 24, device=place)

    def fn(x):
        return (x @ weight).relu() @ weight.T + x.sum(0)

    fast = devabs.compile(fn, dynamic=True)
    for rows in [*range(2, 300), 1, 0, 1, 0, 1, 0, *range(300, 0, -7)]:
        same(fast(x := ints(rows, 16, device=place)), fn(x))
    assert fast.stats().replays > 330 and fast.stats().captures < 50 and not fast.stats().fallbacks


def test_what_larger_calls_left_in_the_padding_changes_no_result(libraries, place):
    weight = ints(16, 16, device=place)

    def fn(x, y):
        stacked = torch.cat([x @ weight, y @ weight, x + 1])  # the first product's padding would be the second's rows
        return stacked @ weight, (x @ weight).sum(0)

    fast = devabs.compile(fn, dynamic=True)
    warm(fast, *(torch.full((rows, 16), torch.nan, device=place) for rows in (40, 50)))
    for rows, others in [(3, 7), (39, 2), (17, 50)] * 2:
        same(fast(x := ints(rows, 16, device=place), y := ints(others, 16, device=place)), fn(x, y))
    assert fast.stats().replays >= 5


def test_memory_is_set_by_the_largest_size(libraries, place):
    weight = ints(64, 4096 if place.type == "cuda" else 1024, device=place)

    def fn(x):  # The simulator has no pool, so it counts no scratch memory for a graph of fixed sizes.
        return (x @ weight).relu() if place.type == "cuda" else x @ weight

    def held(sizes):
        torch._dynamo.reset()
        fast = devabs.compile(fn, dynamic=len(set(sizes)) > 1)
        for rows in sizes:
            fast(torch.zeros(rows, 64, device=place))
        return fast.stats().bytes_held

    largest = 4100 if place.type == "cuda" else 1030
    assert 0 < held([*range(2, largest, largest // 200), largest]) <= 1.5 * held([largest] * 3)


def test_ten_thousand_sizes_leave_nothing_behind(place):
    fast, source = devabs.compile(lambda x: x * 2, dynamic=True), ints(10_010, device=place)
    fast(source.clone())
    found = []
    for size in range(2, 10_002):
        got = fast(source[:size].clone())
        if size % 5_000 > 4_000 and not size % 100:  # The count rises and falls about every 900 sizes.
            same(got, source[:size] * 2)
            gc.collect()
            found.append((len(gc.get_objects()), fast.stats()))
    objects, later = (min(count for count, _ in part) for part in (found[:9], found[9:]))
    first, last = found[8][1], found[-1][1]
    assert (last.captures, last.bytes_held, last.replays) == (first.captures, first.bytes_held, last.calls)
    assert later - objects < 500


@pytest.mark.parametrize(
    "values", [range(3, 40), [0.5 * step for step in range(-18, 19)] + [-0.0]], ids=["int", "float"]
)
def test_a_number_that_changes_on_each_call_is_replayed(values, place):
    weight = ints(16, 16, device=place)

    def fn(x, number):
        return ((x @ weight) * number) @ weight + number

    fast = devabs.compile(fn)
    for count, number in enumerate(values):
        if count == 6:
            before = fast.stats()
        same(fast(x := ints(4, 16, device=place), number), fn(x, number))
    stats = fast.stats()
    assert (stats.captures, stats.replays - before.replays) == (before.captures, len(values) - 6)
    assert not stats.fallbacks and not stats.wrong_guesses


@pytest.mark.parametrize("dtype", [torch.int64, torch.float32, torch.float64])
def test_a_scalar_that_is_copied_from_the_host_stays_in_one_graph(dtype, place):
    weight = nn.Parameter(ints(16, 16, device=place))

    def fn(x, time):
        times = time[None].to(x.device).expand(len(x))
        return (x @ weight + times.sign()[:, None].float()) @ weight, times.clone()

    fast, times = devabs.compile(fn), torch.tensor([999, 0, 1, -7, 2**40 + 1, 0.1, 16], dtype=torch.float64).to(dtype)
    for time in times.repeat(4):
        same(fast(x := ints(4, 16, device=place), time), fn(x, time))
    stats = fast.stats()
    assert (stats.captures, stats.fallbacks, stats.wrong_guesses) == (1, (), 0) and stats.right_guesses > len(times)


def test_a_position_that_moves_along_each_new_cache(place):
    def step(x, cache, position):
        cache[position] = x
        return cache[: position + 1].sum(0) * 2

    fast, kept = devabs.compile(step, dynamic=True), []
    for request in range(4):
        kept.append(cache := torch.zeros(32, 16, device=place))
        twin, before = cache.clone(), fast.stats()
        for position in range(2, 30):
            same(fast(x := ints(16, device=place), cache, position), step(x, twin, position))
        same(cache, twin)
        assert not request or (fast.stats().captures, fast.stats().replays) == (before.captures, before.replays + 28)


WRITES = {
    "an integer": "cache[:, at] = x",
    "a negative one": "cache[..., -at, 2] = x[:, 0].double()",
    "a slice": "cache[1, at : at + 2] = x",
    "past the end": "cache[:, at + 6 :: 2, ...] = 7",
    "from itself": "cache[:, at] = cache[:, at - 1] + x[0]",
}


@pytest.mark.parametrize("name", WRITES)
def test_a_write_at_a_position_that_varies(name, place):
    exec(f"def step(cache, x, at):\n    {WRITES[name]}\n    return cache.sum(1)", scope := {})
    step = scope["step"]
    fast, twin = devabs.compile(step), (cache := ints(2, 16, 4, device=place)).clone()
    for at in range(2, 12):
        same((fast(cache, x := ints(2, 4, device=place), at), cache), (step(twin, x, at), twin))
    assert fast.stats().replays >= 4 and fast.stats().graphs <= 5 and not new_captures(fast)


def test_a_call_that_a_library_fixes_leaves_the_other_sizes_free(fixed_libraries, place):
    def fn(x, y):
        return late(x) + y.sum(0)

    fast = devabs.compile(fn, dynamic=True)
    warm(fast, ints(5, 4, device=place), ints(60, 4, device=place))
    for others in range(7, 60):
        same(fast(x := ints(5, 4, device=place), y := ints(others, 4, device=place)), fn(x, y))
    assert fast.stats().captures == 1 and fast.stats().replays == 56 and not fast.stats().fallbacks
    for rows in (6, 6, 6):
        same(fast(x := ints(rows, 4, device=place), y := ints(9, 4, device=place)), fn(x, y))
    assert fast.stats().captures == 2 and "late chooses its kernels by size" in new_captures(fast)[0]


def test_an_input_that_is_written_or_strided(libraries, place):
    def fn(x, y):
        x.add_(1)
        return y[1:] * 2 + x.sum()

    fast = devabs.compile(fn, dynamic=True)
    for rows, columns in [(4, 9), (4, 7), (4, 8), (5, 7), (5, 6), (4, 6)]:
        x, y = ints(rows, device=place), ints(3, 20, device=place)[:, 1:columns]
        twin = x.clone()
        same((fast(x, y), x), (fn(twin, y), twin))
    assert fast.stats().replays == 5 and not new_captures(fast)


def test_a_size_that_the_guards_refuse_is_never_launched(place):
    table = nn.Parameter(ints(20, 4, device=place))

    def fn(x):
        return x + table[: len(x)] if len(x) <= 20 else x * 3

    fast = devabs.compile(fn)
    for rows in [18, 19, 20, 20, 19, 22, 20, 23, 22, 19, 23]:
        same(fast(x := ints(rows, 4, device=place)), fn(x))
    assert fast.stats().right_guesses >= 3 and not fast.stats().wrong_guesses


def test_a_mask_that_is_indexed_is_speculated_and_still_checked(place):
    def fn(mask, rows):
        return mask[rows[:, None], torch.arange(mask.shape[1], device=place)] * 2

    fast = devabs.compile(fn, dynamic=True)
    for count in (5, 7, 5, 7):
        rows = torch.arange(-2, 4, device=place)
        same(fast(mask := ints(count, 9, device=place), rows), fn(mask, rows))
    assert fast.stats().right_guesses
    if place.type == "cpu":
        with pytest.raises(RuntimeError, match="index out of bounds"):
            fast(ints(5, 9), rows + 2)


def test_calls_in_flight_each_get_their_own_sizes(libraries, place):
    weight = ints(16, 16, device=place)
    fast = devabs.compile(lambda x: (x @ weight).relu().sum(0) + x, dynamic=True)
    warm(fast, ints(90, 16, device=place))
    inputs = [ints(rows, 16, device=place) for rows in [*range(2, 90, 3)] * 2]
    late(weight)
    same([fast(x) for x in inputs], [(x @ weight).relu().sum(0) + x for x in inputs])
    assert fast.stats().replays == 3 + len(inputs)


def test_threads_and_streams_with_sizes_of_their_own(devabs_device, place):
    model = Tokens().to(place)
    fast = devabs.compile(model, device=devabs_device)  # under dynamic=True, threads would race on torch's settings
    fast(*tokens(2, 7, place)), fast(*tokens(3, 5, place))

    def serve(seed):
        draw = random.Random(seed).randint
        with torch.no_grad(), devabs.stream(devabs.Stream(devabs_device)):
            for _ in range(25):
                same(fast(*(inputs := tokens(draw(2, 4), draw(5, 60), place))), model(*inputs))

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(serve, range(3)))
    assert fast.stats().replays > 60


def test_a_frozen_function_serves_sizes_within_its_buffers(place):
    fast = warm(devabs.compile(lambda x: x * 2, dynamic=True), ints(1 << 20, device=place))
    fast.freeze()
    captures = fast.stats().captures
    assert replays_during(fast, lambda: same(fast(x := ints(33, device=place)), x * 2)) == 1
    assert replays_during(fast, lambda: same(fast(x := ints(1 << 21, device=place)), x * 2)) == 0
    assert replays_during(fast, lambda: fast(ints(34, device=place))) == 1
    assert fast.stats().captures == captures and "frozen" in str(fast.stats().fallbacks)


def test_a_backend_that_refuses_gets_a_graph_for_each_size(devabs_device, place):
    class Refuses:
        @devabs.hookimpl(wrapper=True)
        def bind_graph(self, bindings):
            if bindings.sizes:
                raise RuntimeError("the driver is too old")
            return (yield)

    with registered(Refuses, wraps=devabs_device.type):
        fast = devabs.compile(lambda x: x * 2, dynamic=True)
        for size in (4, 4, 5, 5, 5):
            same(fast(x := ints(size, device=place)), x * 2)
    assert fast.stats().replays >= 3 and "too old" in new_captures(fast)[0]


@pytest.mark.parametrize("dynamic", [False, True])
def test_calls_under_autocast_are_speculated(dynamic, place):
    model = Branches().to(place)
    fast = devabs.compile(model.layers[0], dynamic=dynamic)
    for casting in (True, False, True):
        hits = fast.stats().right_guesses
        with torch.autocast(place.type, torch.bfloat16, casting):
            for _ in range(6):
                same(fast(x := sparse(4, 16, device=place)), model.layers[0](x))
        assert fast.stats().right_guesses >= hits + 2


def attend(q, k, v, mask):
    return F.scaled_dot_product_attention(q, k, v, mask), F.scaled_dot_product_attention(q, q, q, is_causal=True)


def scores(q, k, v, mask):
    return (q @ k.mT + mask).relu() @ v


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("fn", [attend, scores])
def test_own_attention_and_batched_matmuls_at_any_size(fn, dtype, ampere_or_later, place):
    def inputs(batch, m, n):
        q, k, v = (torch.randn(batch, rows, 4, 32, device=place, dtype=dtype).transpose(1, 2) for rows in (m, n, n))
        found = q, k, v, torch.randn(batch, 1, m, n, device=place, dtype=dtype)
        for tensor in found:
            torch._dynamo.mark_dynamic(tensor, [0, 2])
        torch._dynamo.mark_dynamic(found[3], 3)
        return found

    fast, draw = devabs.compile(fn), random.Random(0).randint
    for sizes in [(6, 201, 203), *((draw(2, 6), draw(2, 200), draw(2, 200)) for _ in range(40))]:
        tolerance = {torch.float32: 1e-4, torch.bfloat16: 0.03}[dtype] * (30 if fn is scores else 1)
        got, want = fast(*(given := inputs(*sizes))), fn(*(tensor.double() for tensor in given))
        torch.testing.assert_close(got, want, check_dtype=False, atol=tolerance, rtol=tolerance / 2)
    assert fast.stats().replays == 41 and not fast.stats().fallbacks


@pytest.mark.cuda
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_own_convolutions_at_any_resolution(layout, ampere_or_later, place):
    model = nn.Sequential(
        nn.Conv2d(3, 24, 3, 2, 1),
        nn.ReLU(),
        nn.Conv2d(24, 24, (3, 5), (1, 2), (1, 2), groups=24),
        nn.Conv2d(24, 130, 1),
    )
    for parameter in model.parameters():
        parameter.data = sparse(*parameter.shape)
    model.to(place, torch.float16, memory_format=layout)
    fast, draw = devabs.compile(model, dynamic=True), random.Random(0).randint
    for batch, height, width in [(4, 99, 101), *((draw(2, 4), draw(9, 99), draw(17, 99)) for _ in range(30))]:
        x = sparse(batch, 3, height, width, device=place, dtype=torch.float16).contiguous(memory_format=layout)
        same(fast(x), model(x))
    assert fast.stats().replays == 31 and not fast.stats().fallbacks


@pytest.mark.parametrize("name", ["Bert", "GPT2", "Llama"])
def test_transformers_with_a_mask(name, place):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 128}
    config = getattr(transformers, f"{name}Config")(**sizes, vocab_size=50, use_cache=False)
    model = getattr(transformers, f"{name}Model")(config).eval().to(place)
    fast, draw = devabs.compile(model), random.Random(0).randint
    requests = [(2, 9), (5, 90), (3, 16), *((draw(2, 5), draw(8, 90)) for _ in range(20))]
    for count, (batch, length) in enumerate(requests * 2):
        if count == len(requests):
            before = fast.stats()
        mask = torch.arange(length, device=place) < torch.randint(4, length + 1, (batch, 1), device=place)
        inputs = {"input_ids": torch.randint(50, (batch, length), device=place), "attention_mask": mask.long()}
        torch.testing.assert_close(fast(**inputs)[0], model(**inputs)[0], atol=1e-4, rtol=1e-4)
    assert before.replays >= len(requests) - 2 and fast.stats().right_guesses >= 10 and not new_captures(fast)


def test_a_cache_whose_batch_varies_is_written_where_it_is(libraries, place):
    weight = ints(16, 16, device=place)

    def step(cache, position, x):
        cache.index_copy_(1, position, (x @ weight)[:, None])
        return cache.sum(1) @ weight

    fast, captures = devabs.compile(step, dynamic=True), []
    for batch in (12, 5, 9, 5, 2, 12):
        twin = (cache := ints(batch, 7, 16, device=place)).clone()
        for at in range(4):
            position, x = torch.tensor([at], device=place), ints(batch, 16, device=place)
            same((fast(cache, position, x), cache), (step(twin, position, x), twin))
        captures.append(fast.stats().captures)
    assert len(set(captures)) == 1 and fast.stats().replays == 23 and not new_captures(fast)


def test_the_users_streams_replay_at_any_size_and_as_one_graph_at_a_frequent_one(place):
    def forked(x, side):
        side.wait_stream(main := devabs.current_stream())
        with side:
            aside = x * 2
        here = x + 1
        main.wait_stream(side)
        return aside + here

    fast, side = devabs.compile(forked, dynamic=True), devabs.Stream()

    def call(size):
        return replays_during(fast, lambda: same(fast(x := ints(size, device=place), side), x * 3 + 1))

    found = [call(size) for size in (60, *range(50, 20, -1), *[4] * 12)]
    assert set(found[3:35]) == {3} and found[-3:] == [1] * 3 and not new_captures(fast)


def test_a_backends_own_setting_takes_graphs_of_its_own(devabs_device, place):
    class Flagged:
        flag = 0

        @devabs.hookimpl(wrapper=True)
        def settings_key(self):
            yield
            return Flagged.flag

    fast, captures = devabs.compile(lambda x: x * 2), []
    with registered(Flagged, wraps=devabs_device.type):
        for Flagged.flag in (0, 1, 0):
            for _ in range(5):
                same(fast(x := ints(4, device=place)), x * 2)
            captures.append(fast.stats().captures)
    assert captures == [1, 2, 2] and fast.stats().wrong_guesses

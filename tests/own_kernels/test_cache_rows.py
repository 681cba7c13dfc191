"""A decoder's step takes its new key and value directly and stores them last, so it is speculated."""

import copy

import pytest
import torch
from helpers import late, registered, same
from torch.nn import functional as F

import devabs

pytestmark = [pytest.mark.devabs(backend=["sim", "cuda"]), pytest.mark.usefixtures("inference", "unpadded")]


@pytest.fixture(autouse=True)
def with_kernels(devabs_device, request):
    if devabs_device.type == "cuda":
        yield request.getfixturevalue("ampere_or_later")
        return
    from devabs_sim.backend import SimBackend

    class Decoding(SimBackend):
        @devabs.hookimpl
        def describe(self):
            return devabs.BackendInfo(
                "decoding", torch_device="cpu", multi_stream_capture=True, binds=super().describe().binds
            )

        @devabs.hookimpl
        def own_kernel(self, operator, options):
            def parts(call):
                bias, query, keys, values, index, key, value, out = call
                pair = (old.index_copy(2, index % old.shape[2], new) for old, new in ((keys, key), (values, value)))
                whole = F.scaled_dot_product_attention(query, *pair, bias, scale=options["scale"], enable_gqa=True)
                out[..., :-16] = whole.float() / out.shape[2]

            def total(call):
                call[1].copy_(call[0][..., :-16].sum(2, keepdim=True))

            def stores(*calls):
                for index, row, cache in calls:
                    cache[:, :, index] = row

            return {"extended attention parts": parts, "attention sum": total, "row stores": stores}.get(operator)

    with registered(Decoding), devabs.device_guard("decoding"):
        yield


class Layer:
    def __init__(self, place, batch=2, shared=2, keys=136, width=32):
        self.keys, self.values = torch.randn(2, batch, shared, keys, width).to(place, torch.float16).unbind()
        self.keys, self.values = self.keys.clone(), self.values.clone()
        self.length = torch.tensor(3, device=place)

    def store(self, key, value):
        index = torch.arange(1, device=key.device) + self.length
        self.length.add_(1)
        self.keys.index_copy_(2, index, key), self.values.index_copy_(2, index, value)
        return index

    def state(self):
        return self.keys, self.values, self.length


class ByAssignment(Layer):
    def store(self, key, value):
        index = self.length[None] - self.keys.shape[2]
        self.keys[:, :, index], self.values[:, :, index] = key, value
        self.length.add_(1)
        return index + self.keys.shape[2]


def rotated(x):
    return x * 0.8 + torch.cat([-x[..., x.shape[-1] // 2 :], x[..., : x.shape[-1] // 2]], -1) * 0.6


def step(x, layers, sign=1):
    for layer in layers:
        shared = layer.keys.shape[1]
        index = layer.store(rotated(x[:, :shared]), x[:, -shared:] * sign)
        mask = torch.arange(layer.keys.shape[2], device=x.device) <= index
        pair = layer.keys, layer.values
        x = (F.scaled_dot_product_attention(rotated(x), *pair, mask.view(1, 1, 1, -1), enable_gqa=True) + x) * 0.5
    return x


def advance(fast, ours, theirs, heads=6, fn=step, **options):
    batch, _, _, width = ours[0].keys.shape
    x = torch.randn(batch, heads, 1, width).to(ours[0].keys)
    got, want = (
        (run(x, layers, **options), [layer.state() for layer in layers]) for run, layers in ((fast, ours), (fn, theirs))
    )
    torch.testing.assert_close(got, want, rtol=2e-2, atol=2e-2)


def request(place, kind=Layer, **sizes):
    layers = [kind(place, **sizes) for _ in range(3)]
    return layers, copy.deepcopy(layers)


@pytest.mark.parametrize("kind", [Layer, ByAssignment])
def test_steps_are_speculated_and_follow_each_requests_cache(kind, place):
    fast, requests = devabs.compile(step, fullgraph=True), [request(place, kind) for _ in range(3)]
    for number in [0] * 6 + [1] * 6 + [2, 0, 2, 1] + [2] * 12:
        advance(fast, *requests[number])
    for ours, theirs in requests:  # a wrong guess has left the others alone
        torch.testing.assert_close(*([each.state() for each in both] for both in (ours, theirs)), rtol=2e-2, atol=2e-2)
    stats = fast.stats()
    assert (stats.captures, stats.fallbacks) == (1, ()) and stats.right_guesses >= 8 and stats.wrong_guesses, stats


def test_a_wrong_guess_writes_nothing(place):
    def fn(x, layers, skip=False):
        return x + 1 if skip else step(x, layers)

    fast, (ours, theirs) = devabs.compile(fn), request(place)
    for _ in range(5):
        advance(fast, ours, theirs, fn=fn)
    before = copy.deepcopy(ours)
    fast(torch.randn(2, 6, 1, 32).to(ours[0].keys), ours, skip=True)
    same(*([layer.state() for layer in layers] for layers in (ours, before)))
    assert fast.stats().wrong_guesses == 1


@pytest.mark.parametrize("sizes", [(1, 3, 3, 40, 64), (3, 16, 1, 1000, 80), (1, 4, 2, 2056, 128)], ids=str)
def test_what_the_new_position_held_plays_no_part(sizes, place):
    batch, heads, shared, keys, width = sizes
    fast, (ours, theirs) = devabs.compile(step), request(place, batch=batch, shared=shared, keys=keys, width=width)
    for position in (0, 1, keys // 2, keys - 1, 17):
        for layer in ours + theirs:
            layer.length.fill_(position)
            layer.keys[:, :, position] = layer.values[:, :, position] = torch.nan
        advance(fast, ours, theirs, heads)
    assert fast.stats().right_guesses


def test_a_cache_that_is_read_otherwise_is_stored_first(place):
    def fn(x, layers):
        return step(late(x), layers) + layers[0].keys.mean(2, keepdim=True)[:, :1]

    fast, requests = devabs.compile(fn), request(place)
    for _ in range(5):
        advance(fast, *requests, fn=fn)
    assert fast.stats().replays == 4


def test_functions_without_own_kernels_keep_their_fused_stores(place):
    for options in ({}, {"own_kernels": False}, {"replay": False}):
        fast, (ours, theirs) = devabs.compile(step, **options), request(place)
        for _ in range(3):
            advance(fast, ours, theirs)
        source = devabs.explain(step, torch.randn(2, 6, 1, 32).to(ours[0].keys), ours, **options).source
        assert "devabs.store_row" not in source and ("own_row_stores" in source) == (not options)


@pytest.mark.parametrize("position", [136, -1])
def test_a_position_out_of_range_raises_and_writes_nothing(position, place):
    if place.type == "cuda":
        pytest.skip("a failed check ends CUDA's context, as in eager")
    fast, (ours, theirs) = devabs.compile(step), request(place)
    for _ in range(5):
        advance(fast, ours, theirs)
    ours[1].length.fill_(position)
    before = copy.deepcopy(ours)
    with pytest.raises((IndexError, RuntimeError), match=r"out of (bounds|range)"):
        fast(torch.randn(2, 6, 1, 32).to(ours[0].keys), ours)
    same(*([layer.state() for layer in layers] for layers in (ours, before)))


def test_a_write_to_part_of_its_own_tensor_leaves_a_graph_pure(place):
    table = torch.nn.Parameter(torch.randn(9, 32, device=place))

    def fn(ids):
        x = F.embedding(ids, table)
        x[..., 0] += 1
        return F.scaled_dot_product_attention(x, x, x)

    fast = devabs.compile(fn)
    for _ in range(5):
        torch.testing.assert_close(fast(ids := torch.randint(9, (1, 2, 5), device=place)), fn(ids))
    assert fast.stats().right_guesses

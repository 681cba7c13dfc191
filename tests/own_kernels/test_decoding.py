"""A decoder's step: grouped keys and values read in place, attention in parts, and long matrix-vector products."""

import pytest
import torch
from helpers import late, registered, run_python, same, sparse
from torch.nn import functional as F

import devabs

pytestmark = pytest.mark.usefixtures("inference", "unpadded")


def repeated(x, times):
    return x[:, :, None].expand(-1, -1, times, -1, -1).reshape(len(x), -1, *x.shape[2:])


def attend(query, key, value, mask):
    times = query.shape[1] // key.shape[1]
    return F.scaled_dot_product_attention(query, repeated(key, times), repeated(value, times), mask)


def inputs(batch, heads, shared, keys, width, **kinds):
    query, key, value = (torch.randn(batch, *shape, width, **kinds) for shape in ((heads, 1), *[(shared, keys)] * 2))
    return query, key, value, torch.rand(batch, 1, 1, keys, device=query.device) < 0.7


@pytest.fixture
def taken():
    """Registers a simulator that takes attention only in parts, and returns how many heads of keys it was given."""
    from devabs_sim.backend import SimBackend

    seen = []

    class Splitting(SimBackend):
        @devabs.hookimpl
        def describe(self):
            return devabs.BackendInfo(
                "splitting", torch_device="cpu", multi_stream_capture=True, binds=super().describe().binds
            )

        @devabs.hookimpl
        def own_kernel(self, operator, calls, options):
            def parts(call):
                bias, query, key, value, out = call
                seen.append(key.shape[1])
                whole = F.scaled_dot_product_attention(query, key, value, bias, scale=options["scale"], enable_gqa=True)
                out[..., :-16] = whole / out.shape[2]

            def total(call):
                call[1].copy_(call[0][..., :-16].sum(2, keepdim=True))

            return {"attention parts": parts, "attention sum": total}.get(operator) if len(calls) == 1 else None

    with registered(Splitting), devabs.device_guard("splitting"):
        yield seen


@pytest.mark.sim
def test_grouped_heads_are_offered_in_parts_and_uncopied(taken):
    def fn(query, key, value, mask):
        return attend(attend(query, late(key), value, mask), value, key, mask), attend(query, key, value, ~mask)

    fast = devabs.compile(fn, streams=3, replay="require")
    for _ in range(3):
        torch.testing.assert_close(fast(*(given := inputs(2, 6, 2, 200, 16))), fn(*given))
    assert taken == [2] * 9


@pytest.mark.sim
def test_copies_that_differ_from_their_source_are_kept():
    def fn(query, key, value, mask):
        keys, values = repeated(key, 3), repeated(value, 3)
        key.neg_()
        tiled = value[:, None].expand(-1, 3, -1, -1, -1).reshape(values.shape)
        pairs = (keys, values), (repeated(key, 3), tiled)
        one_head = F.scaled_dot_product_attention(query[:, :1], repeated(key, 3), repeated(value, 3))
        return [one_head, *(F.scaled_dot_product_attention(query, *pair, mask) for pair in pairs)]

    given = inputs(2, 6, 2, 9, 16)
    torch.testing.assert_close(devabs.compile(fn)(*(each.clone() for each in given)), fn(*given))


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("sizes", [(1, 9, 3, 1024, 64), (3, 32, 2, 1000, 80), (2, 2, 2, 4104, 128)], ids=str)
def test_attention_in_parts_errs_no_more_than_twice_eager(sizes, dtype, ampere_or_later):
    fast = devabs.compile(attend, replay="require")
    for hidden in (0, 130, sizes[3] - 1):
        *tensors, mask = inputs(*sizes, device="cuda", dtype=dtype)
        mask[..., :hidden], mask[..., -1] = False, True
        want = attend(*(tensor.double() for tensor in tensors), mask)
        ours, eagers = ((run(*tensors, mask) - want).norm() for run in (fast, attend))
        assert ours <= 2 * eagers + 2e-7 * want.norm()
    assert "own_attention" + "_parts" * (dtype != torch.float32) in devabs.explain(attend, *tensors, mask).source


@pytest.mark.cuda
@pytest.mark.parametrize("fill", [None, -torch.inf, torch.finfo(torch.bfloat16).min], ids=str)
@pytest.mark.parametrize("sizes", [(16, 16, 4, 1000, 64), (8, 4, 2, 4104, 128)], ids=str)
def test_each_row_of_a_batch_has_its_own_stretch_of_the_cache(sizes, fill, ampere_or_later):
    fast = devabs.compile(attend, replay="require")
    for _ in range(4):
        *tensors, mask = inputs(*sizes, device="cuda", dtype=torch.bfloat16)
        for row, (first, last) in zip(mask, torch.randint(sizes[3], (sizes[0], 2)).sort().values.tolist()):
            row[..., :first], row[..., last:], row[..., last] = False, False, True
        want = attend(*(tensor.double() for tensor in tensors), mask)
        given = mask if fill is None else torch.where(mask, torch.randn_like(want[:, :1, :, :1]), fill).bfloat16()
        ours, eagers = ((run(*tensors, given) - want).norm() for run in (fast, attend))
        assert ours <= 2 * eagers
    assert "own_attention_parts" in devabs.explain(attend, *tensors, given).source


def test_the_parts_in_tritons_interpreter(monkeypatch):
    pytest.importorskip("triton", minversion="3.9")  # That of 3.6 fails beside the newest NumPy.
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    run_python("""
        import itertools, torch
        from devabs.kernels import choice, tiles

        tiles._capability = lambda: 0
        stretches = [(0, 1100), (0, 1), (1099, 1100), (63, 65), (130, 700), (1000, 1030), (0, 0)]
        query, key, value = (torch.randn(len(stretches), *sizes, 16) for sizes in ((2, 1), (1, 1100), (1, 1100)))
        for count, (fill, floor) in itertools.product((1, 3), [(-torch.inf, None), (-3e38, -2e38), (-65504.0, None)]):
            bias = torch.full((len(stretches), 1, 1, 1100), fill)
            for row, (first, last) in zip(bias, stretches):
                row[..., first:last].normal_()
            parts, out = torch.empty(len(stretches), 2, count, 32), torch.empty_like(query)
            for operator, call in {"parts": (bias, query, key, value, parts), "sum": (parts, out)}.items():
                choice.choose(f"attention {operator}", [call], {"scale": 0.25, "floor": floor}, 132)(call)
            bias[bias < -1e38] = -torch.inf
            want = torch.nn.functional.scaled_dot_product_attention(query, key, value, bias)
            torch.testing.assert_close(out[:-1], want[:-1])
            torch.testing.assert_close(out[-1], want[-1], rtol=0, atol=1e-3)  # The scores drown in a finite fill.
    """)


@pytest.mark.cuda
@pytest.mark.parametrize("width", [192, 256])
def test_a_prefill_with_wide_heads_replays_at_any_length(width, ampere_or_later):
    def prefill(heads):
        query, key, value = (part * 1 for part in heads.split([4, 1, 1], 1))
        return F.scaled_dot_product_attention(query, repeated(key, 4), repeated(value, 4), is_causal=True)

    fast = devabs.compile(prefill, replay="require")
    for length in (200, 21, 90, 37, 150):
        heads = torch.randn(1, 6, length, width, device="cuda").bfloat16()
        want = prefill(heads.cpu().double())
        ours, eagers = ((run(heads).cpu() - want).norm() for run in (fast, prefill))
        assert ours <= 2 * eagers
    assert fast.stats().replays >= 4 and not fast.stats().fallbacks, fast.stats()


@pytest.mark.devabs(capability="capture")
def test_repeated_heads_leave_the_sizes_free(place):
    fast = devabs.compile(attend)
    for batch, length in ((2, 40), (3, 48), (5, 64), (4, 56)):
        given = inputs(batch, 6, 2, length, 16, device=place, dtype=torch.float32)
        torch.testing.assert_close(fast(*given), attend(*given), rtol=1e-4, atol=1e-4)
    assert fast.stats().graphs == 2


@pytest.mark.cuda
@pytest.mark.parametrize("rows", [1, 5])
def test_products_with_many_weights(rows, ampere_or_later):
    def fn(*pairs):
        return [F.linear(x, weight) for x, weight in zip(pairs[::2], pairs[1::2])]

    shapes = [(20_001, 2064), (1003, 14336), (30_000, 576)][: 4 - min(rows, 2)]
    given = [sparse(*size, device="cuda", dtype=torch.float16) for n, k in shapes for size in ((rows, k), (n, k))]
    same([each.float() for each in devabs.compile(fn)(*given)], fn(*(each.float() for each in given)))
    assert devabs.explain(fn, *given).source.count(" own_matmul") == len(shapes)


@pytest.mark.cuda
def test_attention_in_parts_is_exported(ampere_or_later, through_a_file):
    given = inputs(1, 8, 2, 1024, 64, device="cuda", dtype=torch.float16)
    loaded = through_a_file(attend, *given)
    for _ in range(3):
        given = inputs(1, 8, 2, 1024, 64, device="cuda", dtype=torch.float16)
        torch.testing.assert_close(loaded(*given), attend(*given), rtol=1e-2, atol=1e-3)

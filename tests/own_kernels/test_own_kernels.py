"""A backend's own kernels in place of small matmuls, convolutions and attention."""

import itertools

import pytest
import torch
from helpers import ints, late, registered, same, sparse, warm
from torch import nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

import devabs

pytestmark = pytest.mark.usefixtures("inference", "unpadded")


class Siblings(nn.Module):
    """Matmuls of one depth, one of them late, and a matmul that needs them all."""

    def __init__(self, width):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(width, out) for out in (32, 16, 16))
        self.last = nn.Linear(64, 16, bias=False)
        for parameter in self.parameters():
            parameter.data = sparse(*parameter.shape)

    def forward(self, x):
        inputs = [late(x), x.abs(), -x]
        return self.last(torch.cat([layer(each) for layer, each in zip(self.layers, inputs)], 1).sign())


def attend(*calls, scale, causal):
    for *bias, query, key, value, out in calls:
        out.copy_(functional.scaled_dot_product_attention(query, key, value, *bias, is_causal=causal, scale=scale))


@pytest.fixture
def groups():
    """Registers a simulator that takes everything, and returns the sizes of the groups that it has run."""
    from devabs_sim.backend import SimBackend

    seen = []

    class Greedy(SimBackend):
        @devabs.hookimpl
        def describe(self):
            return devabs.BackendInfo(
                "greedy", torch_device="cpu", multi_stream_capture=True, binds=super().describe().binds
            )

        @devabs.hookimpl
        def own_kernel(self, operator, options):
            def run(*calls):
                seen.append((operator, len(calls)))
                if operator == "attention":
                    return attend(*calls, **options)
                for *bias, left, right, out in calls:
                    out.copy_(
                        left @ right + sum(bias) if operator == "product" else torch.conv2d(left, right, **options)
                    )

            return run if operator in ("product", "convolution", "attention") else None

    with registered(Greedy), devabs.device_guard("greedy"):
        yield seen


@pytest.mark.sim
@pytest.mark.parametrize("streams", [1, 3])
def test_siblings_become_one_launch_at_any_stream_count(streams, groups):
    fast = devabs.compile(model := Siblings(16), streams=streams, replay="require")
    for _ in range(4):
        same(fast(x := ints(4, 16)), model(x))
    assert groups == [("product", 3), ("product", 1)] * 4


@pytest.mark.sim
def test_what_is_not_offered(groups):
    model, x = Siblings(16), ints(4, 16)
    for options in ({"own_kernels": False}, {"replay": False}, {"dynamic": True}):
        torch._dynamo.reset()
        same(devabs.compile(model, **options)(x), model(x))
    image, weight = ints(1, 4, 8, 8), ints(4, 2, 3, 3)

    def others(x, image, weight):
        scaled = torch.addmm(x[0, :4], x, x.T, alpha=2)
        return scaled, functional.conv2d(image, weight, groups=2), functional.conv2d(image[:, :2], weight, dilation=2)

    same(devabs.compile(others)(x, image, weight), others(x, image, weight))
    assert not groups


@pytest.mark.sim
def test_a_convolutions_result_is_planned_like_any_buffer(groups):
    def fn(image, first, second):
        inner = functional.conv2d(image, first, stride=(2, 1), padding=1)
        return inner, functional.conv2d(inner, second).relu()

    fast, kept = devabs.compile(fn, streams=2, replay="require"), []
    for _ in range(4):
        inputs = ints(2, 4, 8, 8), ints(6, 4, 3, 3), ints(2, 6, 1, 1)
        kept.append((fast(*inputs), fn(*inputs)))
    same(*zip(*kept))
    assert groups == [("convolution", 1)] * 8


@pytest.mark.sim
@pytest.mark.parametrize("streams", [1, 3])
def test_attention_is_offered_unless_more_than_its_output_is_used(streams, groups):
    def fn(query, key, mask):
        first = functional.scaled_dot_product_attention(query, late(key), key, mask, scale=0.3)
        second = functional.scaled_dot_product_attention(first, query, query, is_causal=True)
        uneven = functional.scaled_dot_product_attention(query, key, key, is_causal=True)
        return first, second + uneven, *torch._scaled_dot_product_flash_attention_for_cpu(key, key, key)

    fast, kept = devabs.compile(fn, streams=streams, replay="require"), []
    for _ in range(4):
        inputs = ints(2, 3, 5, 8), ints(2, 3, 7, 8), ints(5, 7)
        kept.append((fast(*inputs), fn(*inputs)))
    torch.testing.assert_close(*zip(*kept))
    assert groups == [("attention", 1)] * 8


def agrees(fn, make, taken):
    """Holds a compiled function against float64 on the CPU, and counts the launches that our kernels took."""
    torch._dynamo.reset()
    fast = devabs.compile(fn, replay="require", dynamic=False)
    for _ in range(3):
        inputs = make()
        same([out.cpu().double() for out in fast(*inputs)], fn(*(tensor.cpu().double() for tensor in inputs)))
    source = devabs.explain(fn, *inputs, dynamic=False).source
    assert source.count(" own_") == taken, source


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_matmuls_on_the_gpu(dtype, ampere_or_later):
    """Each tiling, with ragged edges, a bias or none, either layout of the weights, and a batch."""
    shapes = [(1, 200, 1104), (20, 40, 128), (7, 48, 112), (3, 16, 16)]
    halves = [
        (33, 72, 528),
        (130, 2000, 208),
        (40, 96, 1552),
        (200, 3200, 64),
        (50, 36, 120),
        (49, 30, 49),
        (20, 18, 52),
    ]
    shapes += [] if dtype == torch.float32 else halves

    def make():
        sizes = [size for m, n, k in shapes for size in ((m, k), (n, k), (n,))] + [(3, 20, 32), (3, 32, 48)]
        return [sparse(*size, device="cuda", dtype=dtype) for size in sizes]

    def fn(*inputs):
        triples = [inputs[start : start + 3] for start in range(0, 3 * len(shapes), 3)]
        products = [functional.linear(x, w, b if n % 2 else None) for n, (x, w, b) in enumerate(triples)]
        return [*products, inputs[-2] @ inputs[-1]]

    agrees(fn, make, len(shapes) + 1)


@pytest.mark.cuda
def test_a_mask_that_is_broadcast_along_the_keys_does_not_force_the_math_path(ampere_or_later):
    def fn(x, rows):
        mask = rows[:, None, :, None].expand(-1, 1, -1, x.shape[2])
        first = functional.scaled_dot_product_attention(x, x, x, mask)
        rows.logical_not_()
        second, ramp = (
            functional.scaled_dot_product_attention(first, x, x, attn_mask=mask),
            torch.arange(200, device="cuda"),
        )
        masks = ((ramp[:, None] >= least).expand(-1, 200) for least in (0, 7))
        return first, second, *(functional.scaled_dot_product_attention(x, first, x, each) for each in masks)

    fast = devabs.compile(fn)
    for _ in range(3):
        x, rows = (
            torch.randn(2, 3, 200, 24, device="cuda", dtype=torch.float16),
            torch.rand(2, 200, device="cuda") < 0.7,
        )
        torch.testing.assert_close(fast(x, rows.clone()), fn(x, rows), atol=1e-2, rtol=1e-2)
    assert devabs.explain(fn, x, rows).source.count(" own_attention") == 4


@pytest.mark.cuda
@pytest.mark.parametrize("dynamic", [False, True])
def test_nor_does_it_in_training(dynamic, ampere_or_later):
    def fn(x, rows):
        return functional.scaled_dot_product_attention(x, x, x, rows[:, None, :, None].expand(-1, 1, -1, x.shape[2]))

    fast = devabs.compile(fn, dynamic=dynamic)
    with torch.enable_grad():
        for _ in range(3):
            x, gradient = torch.randn(2, 2, 3, 200, 32, device="cuda", dtype=torch.float16)
            x, rows = x.clone().requires_grad_(), torch.rand(2, 200, device="cuda") < 0.7
            got, want = ((out, *torch.autograd.grad(out, x, gradient)) for out in (fast(x, rows), fn(x, rows)))
            torch.testing.assert_close(got, want, atol=2e-2, rtol=2e-2)
        assert "bmm" not in devabs.explain(fn, x, rows, dynamic=dynamic).source


@pytest.mark.cuda
def test_convolutions_on_the_gpu(ampere_or_later):
    """Each tiling and each width of vector, with uneven filters, strides and paddings."""
    cases = [
        ((1, 64, 7, 7), (40, 64, 3, 3), 1, 1),
        ((2, 18, 15, 13), (18, 18, 1, 7), (2, 1), (0, 3)),
        ((1, 3, 101, 100), (64, 3, 7, 7), 2, 3),
        ((1, 3, 64, 64), (24, 3, 16, 16), 16, 0),
        ((1, 36, 120, 120), (20, 36, 1, 1), 1, 0),
        ((2, 8, 90, 90), (72, 8, 3, 1), 1, (2, 0)),
        ((1, 1100, 1, 1), (46, 1100, 1, 1), 1, 0),
        ((1, 8, 70, 70), (12, 8, 1, 1), 1, 0),
    ]

    def make():
        tensors = (sparse(*size, device="cuda", dtype=torch.bfloat16) for case in cases for size in case[:2])
        return [tensor.contiguous(memory_format=torch.channels_last) for tensor in tensors]

    def fn(*inputs):
        return [functional.conv2d(*inputs[2 * n : 2 * n + 2], None, *case[2:]) for n, case in enumerate(cases)]

    agrees(fn, make, len(cases))


@pytest.mark.cuda
@pytest.mark.parametrize("tail", [False, True])
def test_grouped_and_depthwise_convolutions_on_the_gpu(tail, ampere_or_later):
    """Groups that share a tile, fill one or leave part of one, and channels that take each width of vector."""
    cases = [
        ((1, 128, 14, 14), (128, 4, 3, 3), 1, 1),
        ((2, 18, 15, 13), (30, 3, 1, 5), (2, 1), (0, 2)),
        ((1, 72, 9, 10), (72, 24, 3, 3), 2, 1),
        ((1, 128, 7, 7), (64, 64, 1, 1), 1, 0),
        ((1, 8, 20, 20), (16, 1, 3, 3), 1, 1),
        ((2, 40, 30, 31), (40, 1, 7, 7), 1, 3),
        ((1, 27, 16, 16), (27, 1, 5, 3), (2, 1), (2, 0)),
        ((1, 92, 8, 8), (92, 1, 9, 1), 1, (4, 0)),
    ]

    def make():
        tensors = (sparse(*size, device="cuda", dtype=torch.float16) for case in cases for size in case[:2])
        return [tensor.contiguous(memory_format=torch.channels_last) for tensor in tensors]

    def fn(*inputs):
        pairs = zip(inputs[::2], inputs[1::2], cases)
        outs = [functional.conv2d(x, w, None, *case[2:], groups=x.shape[1] // w.shape[1]) for x, w, case in pairs]
        return [out.relu() + w[None, :, :1, :1, 0] for out, w in zip(outs, inputs[1::2])] if tail else outs

    agrees(fn, make, len(cases))


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("library", "dtype"),
    [
        ("EFFICIENT_ATTENTION", torch.float32),
        ("EFFICIENT_ATTENTION", torch.float16),
        ("FLASH_ATTENTION", torch.bfloat16),
        ("CUDNN_ATTENTION", torch.bfloat16),
    ],
    ids=str,
)
def test_attention_on_the_gpu(library, dtype, ampere_or_later, tmp_path):
    """One query and many, ragged blocks, shared heads, masks with a row that sees nothing, and an export."""
    shared = 2 if library.startswith("EFFICIENT") else 1
    cases = [(1, 300 if dtype == torch.float32 else 200, 64, 2, "mask"), (1, 21, 48, shared, "plain")]
    if dtype != torch.float32:
        cases += [(150, 150, 64, shared, "causal"), (19, 40, 128, 2, "mask"), (33, 140, 32, 2, "plain")]
        cases += [(600, 50, 64, 2, "plain")]
    cases = [case for case in cases if case[-1] != "mask" or not library.startswith("FLASH")]

    def make():
        inputs = []
        for m, n, width, heads, _ in cases:
            sizes = (2, m, 2, width), (2, n, heads, width), (2, n, heads, width)
            mask = torch.randn(2, 1, m, n).masked_fill(torch.rand(n) < 0.3, -torch.inf)
            mask[1, 0, 0] = -torch.inf
            inputs += [*(torch.randn(size).transpose(1, 2) for size in sizes), mask]
        return [tensor.to("cuda", dtype) for tensor in inputs]

    def fn(*inputs):
        return [
            functional.scaled_dot_product_attention(
                *inputs[4 * n : 4 * n + 3 + (kind == "mask")], is_causal=kind == "causal", enable_gqa=heads == 1
            )
            for n, (*_, heads, kind) in enumerate(cases)
        ]

    names = dict.fromkeys([library, "FLASH_ATTENTION", "EFFICIENT_ATTENTION", "CUDNN_ATTENTION", "MATH"])
    functional.scaled_dot_product_attention(*make()[:3])  # torch sets an order of its own on first use
    with sdpa_kernel([getattr(SDPBackend, name) for name in names], set_priority=True):
        fast = warm(devabs.compile(fn, replay="require", dynamic=False), *make())
        devabs.export(fn, tuple(make()), tmp_path / "attention")
        got, source = fast(*(inputs := make())), devabs.explain(fn, *inputs, dynamic=False).source
    want, margin = fn(*(tensor.cpu().double() for tensor in inputs)), 1e-5 if dtype == torch.float32 else 2e-2
    torch.testing.assert_close([out.cpu().double() for out in got], want, atol=margin, rtol=margin)
    same(devabs.load(tmp_path / "attention")(*inputs), got)
    assert source.count(" own_attention") == len(cases), source


@pytest.mark.cuda
def test_batched_siblings_start_early_and_keep_their_bits():
    if torch.cuda.get_device_capability()[0] != 9:
        pytest.skip("devabs uses programmatic dependent launch on Hopper alone")
    model = Siblings(256).to("cuda", torch.bfloat16)
    compiled = [devabs.compile(model, streams=streams, replay="require") for streams in (1, 3, "auto")]
    for fast, _ in itertools.product(compiled, range(4)):
        same(fast(x := sparse(20, 256, device="cuda", dtype=torch.bfloat16)), model(x))
    report = devabs.explain(model, x)
    assert "3 own matmuls" in str(report) and "start_early" in report.source


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("streams", [1, 3])
def test_the_cpp_wrapper_takes_matmuls_whose_rows_vary(streams, dtype, ampere_or_later):
    """Rows on both sides of each limit, and an input that is not aligned at every other call."""
    model, options = Siblings(128).to("cuda", dtype), {"wrapper": "cpp", "replay": False, "dynamic": True}

    def fn(x):
        return model(x), model.layers[0](x), model.layers[1](x.repeat(2, 1))

    fast = devabs.compile(fn, streams=streams, **options)
    for turn, rows in enumerate([5, 2, 3, 8, 9, 15, 16, 17, 31, 32, 33, 48, 63, 64, 65, 300]):
        x = sparse(rows * 128 + 1, device="cuda", dtype=dtype)[turn % 2 :][: rows * 128].view(rows, 128)
        same(fast(x), fn(x))
    assert fast.stats().graphs == 1 and "python wrapper" not in str(fast.stats().fallbacks)
    assert "own matmuls" in str(devabs.explain(fn, x, **options))
    assert "own matmul" not in str(devabs.explain(fn, x, own_kernels=False, **options))


@pytest.mark.cuda
@pytest.mark.parametrize("dynamic", [False, True])
def test_the_cpp_wrapper_trains_with_own_matmuls(dynamic, ampere_or_later):
    first, second = (nn.Parameter(sparse(*shape, device="cuda")) for shape in ((32, 64), (64, 16)))

    def fn(x):
        return (x @ first).relu() @ second

    fast = devabs.compile(fn, **(options := {"wrapper": "cpp", "replay": False, "dynamic": dynamic}))
    for rows in (6, 20, 70) if dynamic else (6, 6):
        x = sparse(rows, 32, device="cuda").requires_grad_()
        with torch.enable_grad():
            same(*([out := run(x), *torch.autograd.grad(out.sum(), (x, first, second))] for run in (fast, fn)))
    assert "python wrapper" not in str(fast.stats().fallbacks)
    assert "own matmul" in str(devabs.explain(fn, x, **options))

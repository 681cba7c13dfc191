"""Programs that meet a rule of torch, cuDNN or the CUDA driver which devabs assumes otherwise."""

import warnings

import torch
import torch.nn.functional as F
from cases import close, eager
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel


@torch.library.custom_op("cuda_cases::noise", mutates_args=())
def noise(x: torch.Tensor) -> torch.Tensor:
    """Stands for a C++ operator that draws, and has neither a dropout_p nor the tag nondeterministic_seeded."""
    return torch.rand_like(x)


@torch.library.custom_op("cuda_cases::checked", mutates_args=())
def checked(x: torch.Tensor) -> torch.Tensor:
    """Stands for a C++ operator that waits for the device, which invalidates a capture."""
    return x + x.sum().item() * 0


for _op in (noise, checked):
    _op.register_fake(lambda x: torch.empty_like(x))


def an_operator_draws_anew_while_sizes_vary(A, device, compile):
    A.declare_op(noise, capture=True)
    fast, like = compile(lambda x, like: x + noise(like)), torch.zeros(64, device=device)
    with torch.no_grad():
        drawn = [fast(torch.zeros(rows, 64, device=device), like)[0].tolist() for rows in (4, 5, 6, 7, 5, 6, 6, 6)]
    assert len(set(map(tuple, drawn))) == len(drawn), "the same random numbers came twice"


def memory_is_freed_after_a_failed_capture_of_draws(A, device, compile):
    if torch.device(device).type != "cuda":
        return
    A.declare_op(checked, capture=True)
    fast, x = compile(lambda x: checked(F.dropout(x.sin(), 0.5)).cos()), torch.ones(64, 64, device=device)
    with torch.no_grad():
        for _ in range(6):
            fast(x)
    side = torch.cuda.Stream()
    torch.cuda.synchronize()
    before = torch.cuda.memory_reserved()
    for _ in range(20):  # as a loader that prefetches on a stream does
        torch.empty(64 << 20, dtype=torch.uint8, device=device).record_stream(side)
        torch.cuda.synchronize()
    assert (grown := torch.cuda.memory_reserved() - before) <= 256 << 20, f"{grown >> 20} MiB were never freed"


def an_lstm_keeps_its_dropout_state_beside_a_graph_that_draws(A, device, compile):
    lstm, x = nn.LSTM(32, 32, 2, dropout=0.5).to(device), torch.ones(8, 4, 32, device=device)
    head = compile(lambda y: F.dropout(y.sin(), 0.5))

    def step(head):
        with torch.no_grad():
            return head(lstm(x)[0])

    for _ in range(6):
        step(head)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        for _ in range(3):
            step(head)
    assert not any("init_dropout_state" in event.name for event in profile.events())


def caches_take_turns_while_sizes_vary_and_the_device_lags(A, device, compile):
    def step(cache, index, x):
        total = (x * cache.sum(0)).tanh()
        cache.index_copy_(0, index, total.mean(0, keepdim=True))
        return total

    def run(compiler):
        torch.manual_seed(0)
        fast, caches = compiler(step), [torch.randn(16, 256).to(device) / 8 for _ in range(3)]
        calls = [(torch.tensor([n % 16]).to(device), torch.randn(3 + n * 7 % 40, 256).to(device)) for n in range(200)]
        results = []
        with torch.no_grad():
            for n, (index, x) in enumerate(calls):
                if n > 60 and n % 20 == 0 and x.is_cuda:
                    torch.cuda._sleep(2_000_000)
                results.append(fast(caches[n // 5 % 3], index, x))
        return results, caches

    close(run(compile), run(eager), 1e-3)


def a_cache_moves_into_an_expandable_segment(A, device, compile):
    if torch.device(device).type != "cuda":
        return

    def step(cache, x):
        ordered = cache.sort(1).values  # which begins with a memcpy of the cache
        cache[0] = x
        return ordered

    fast, x, kept = compile(step), torch.ones(2048, device=device), []
    try:
        for expandable in (False, False, True, True, False):
            torch.cuda.empty_cache()
            torch._C._accelerator_setAllocatorSettings(f"expandable_segments:{expandable}")
            kept.append(cache := torch.randn(4096, 2048, device=device))
            with torch.no_grad():
                for _ in range(4):
                    want = cache.sort(1).values
                    close(fast(cache, x), want)
    finally:
        torch._C._accelerator_setAllocatorSettings("expandable_segments:False")


def a_row_masked_with_the_least_float_is_as_in_eager(A, device, compile):
    for dtype, queries in ((torch.float32, 1), (torch.bfloat16, 16)):
        q, k, v = (torch.randn(2, 4, n, 64).to(device, dtype) for n in (queries, 16, 16))
        mask = torch.zeros(2, 1, queries, 16, device=device, dtype=dtype)
        mask[0, :, 0] = torch.finfo(dtype).min

        def attend(q, k, v, mask):
            return F.scaled_dot_product_attention(q, k, v, mask) + 1

        order = [
            SDPBackend.EFFICIENT_ATTENTION,
            SDPBackend.FLASH_ATTENTION,
            SDPBackend.CUDNN_ATTENTION,
            SDPBackend.MATH,
        ]
        with torch.no_grad(), sdpa_kernel(order, set_priority=True):
            fast = compile(attend)
            for _ in range(5):
                close(fast(q, k, v, mask), attend(q, k, v, mask), 3e-2)


def _grouped(device, channels, groups, *shape):
    layer = nn.Conv2d(channels, channels, 1, groups=groups, bias=False)
    last = {"device": device, "dtype": torch.float16, "memory_format": torch.channels_last}
    return layer.to(**last), torch.randn(shape[0], channels, *shape[1:]).to(**last)


def a_narrow_grouped_convolution_of_many_pixels_is_replayed(A, device, compile):
    if torch.device(device).type != "cuda":
        return
    layer, x = _grouped(device, 8, 2, 64, 256, 256)
    fast = compile(layer)
    with torch.no_grad():
        for _ in range(5):
            close(fast(x), layer(x), 1e-2)
    assert A.stats(fast).replays, A.stats(fast).fallbacks


def an_overflow_stays_in_its_group(A, device, compile):
    layer, x = _grouped(device, 32, 8, 2, 8, 8)
    x[0, 0, 0, 0] = torch.inf
    fast = compile(layer)
    with torch.no_grad():
        for _ in range(5):
            assert fast(x)[:, 4:].isfinite().all()


def _trained(device, compiler, make, dtype=torch.float32, scale=1.0):
    torch.manual_seed(0)
    weight = nn.Parameter((torch.randn(64) * 0.02).to(device, dtype))
    with warnings.catch_warnings(action="ignore"):
        optimizer = make(weight)

    def step(slope):
        optimizer.zero_grad()
        (loss := (weight * slope).sum()).backward()
        optimizer.step()
        return loss.detach()

    fast = compiler(step)
    for _ in range(6):
        fast((torch.randn(64) * scale).to(device, dtype))
    return weight


def a_weight_that_is_listed_twice_is_stepped_as_in_eager(A, device, compile):
    def make(weight):
        return torch.optim.SGD([weight, weight], 0.1, momentum=0.9, foreach=False)

    close(_trained(device, compile, make), _trained(device, eager, make))


def half_precision_adam_when_casts_are_emulated(A, device, compile):
    given = lambda weight: torch.optim.Adam([weight], 1e-3, eps=1e-4), torch.float16, 500.0
    with torch._inductor.config.patch(emulate_precision_casts=True):
        close(_trained(device, compile, *given), _trained(device, eager, *given), 5e-4)


CASES = [
    an_operator_draws_anew_while_sizes_vary,
    an_lstm_keeps_its_dropout_state_beside_a_graph_that_draws,
    caches_take_turns_while_sizes_vary_and_the_device_lags,
    a_cache_moves_into_an_expandable_segment,
    a_row_masked_with_the_least_float_is_as_in_eager,
    a_narrow_grouped_convolution_of_many_pixels_is_replayed,
    an_overflow_stays_in_its_group,
    a_weight_that_is_listed_twice_is_stepped_as_in_eager,
    half_precision_adam_when_casts_are_emulated,
    memory_is_freed_after_a_failed_capture_of_draws,
]

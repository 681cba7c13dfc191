"""What only a GPU shows: its libraries' settings and caches, other threads, and memory that runs out."""

import contextlib
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from helpers import ints, run_python, same, warm
from histories import setting
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import devabs

pytestmark = pytest.mark.cuda
backends = torch.backends


def in_a_process(script, **settings):
    return run_python(
        script,
        env={**os.environ, **settings},
    )


def error_of(got, want):
    return ((got.double() - want).norm() / want.norm()).item()


@pytest.mark.parametrize("door", ["compile", "load"])
def test_precision_follows_the_settings(door, through_a_file, inference):
    def fn(image, weight, a, b):
        return F.conv2d(image, weight, padding=1), a @ b

    given = [
        torch.randn(shape, device="cuda") for shape in ((16, 64, 32, 32), (64, 64, 3, 3), (512, 8192), (8192, 512))
    ]
    given[2:] = (factor.half() for factor in given[2:])
    exact = fn(*(tensor.double() for tensor in given))
    fast, seen = through_a_file(fn, *given) if door == "load" else devabs.compile(fn), []
    for change in (
        contextlib.nullcontext,
        lambda: setting(backends.cudnn.conv, "fp32_precision", "ieee"),
        lambda: setting(backends.cuda.matmul, "allow_fp16_accumulation", True),
        contextlib.nullcontext,
    ):
        with change():
            got, want = ([*map(error_of, run(*given), exact)] for run in (warm(fast, *given, calls=5), fn))
        assert got == pytest.approx(want, rel=0.5, abs=1e-6)  # Below that, it is cuDNN's choice of algorithm.
        seen.append(got)
    assert seen[1][0] < seen[0][0] / 10 and seen[2][1] > 2 * seen[0][1] and fast.stats().captures == 3


def test_own_kernels_leave_a_call_to_the_library_that_was_chosen(ampere_or_later, inference):
    def fn(q, a):
        return F.scaled_dot_product_attention(q, q, q), a @ a

    given = torch.randn(1, 2, 16, 64, device="cuda").half(), torch.randn(64, 64, device="cuda").half()
    source = devabs.explain(fn, *given).source
    assert "own_attention" in source and "own_matmul" in source
    fast = warm(devabs.compile(fn), *given, calls=5)
    with sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION), setting(backends.cuda.matmul, "allow_fp16_accumulation", True):
        assert "own_" not in devabs.explain(fn, *given).source
        same(warm(fast, *given)(*given), fn(*given))


def test_a_host_scalar_in_training():
    w, fast = ints(8, 8, device="cuda").requires_grad_(), devabs.compile(fn := lambda x, w, s: (x * s) @ w + s)
    for step in range(5):
        x, s = ints(4, 8, device="cuda"), torch.tensor(float(step), requires_grad=True)
        same(*(torch.autograd.grad(run(x, w, s).sum(), [w, s]) for run in (fast, fn)))


@pytest.mark.parametrize("synchronize", [torch.cuda.synchronize, torch.accelerator.synchronize, devabs.synchronize])
def test_a_synchronize_in_another_thread_waits_for_a_capture(synchronize, inference):
    @torch.library.custom_op("devabs_tests::starts_one", mutates_args=())
    def starts_one(x: torch.Tensor) -> torch.Tensor:
        waits.append(pool.submit(synchronize))
        threading.Event().wait(0.05)
        return x + 1

    starts_one.register_fake(lambda x: torch.empty_like(x))
    devabs.declare_op(starts_one, capture=True)
    with ThreadPoolExecutor(1) as pool:
        waits, fast = [], devabs.compile(lambda x: starts_one(x) * 2, replay="require")
        same(warm(fast, x := ints(4, device="cuda"))(x), x * 2 + 2)
    assert [wait.result() for wait in waits] == [None, None]


@pytest.mark.parametrize("swap", ["layer.weight = new", "layer.weight.data = new.data"])
def test_another_thread_swaps_weights_and_empties_the_cache(swap):
    script = f"""
        import sys, threading, time, torch, devabs

        torch.set_grad_enabled(False)
        sys.setswitchinterval(1e-5)
        layer = torch.nn.Linear(4096, 4096, bias=False, device="cuda")
        layer.weight.fill_(1)
        fast, x, stop = devabs.compile(layer), torch.ones(1, 4096, device="cuda"), threading.Event()

        def swap():
            while not stop.wait(0.02):
                new = torch.nn.Parameter(torch.ones(4096, 4096, device="cuda"))
                {swap}
                torch.cuda.empty_cache()

        for _ in range(5):
            fast(x)
        (thread := threading.Thread(target=swap)).start()
        try:
            end = time.time() + 8
            while time.time() < end:
                assert bool((torch.stack([fast(x) for _ in range(10)]) == 4096).all())
        finally:
            stop.set()
        print(fast.stats().right_guesses, fast.stats().captures)
    """
    guesses, captures = map(int, in_a_process(script, PYTORCH_CUDA_ALLOC_CONF="expandable_segments:True").split())
    assert guesses > 100 and captures > 1


def test_a_graph_is_released_while_it_runs():
    script = """
        import torch, devabs
        from helpers import late

        fast, x = devabs.compile(lambda x: late(late(late(x) + 1) * 2)), torch.ones(16 << 20, device="cuda")
        for _ in range(6):
            y = fast(x)
        fast.release()
        torch.cuda.empty_cache()
        assert bool((y == 4).all())
    """
    in_a_process(script, PYTORCH_CUDA_ALLOC_CONF="expandable_segments:True")


SHORT_OF_MEMORY = """
    import torch, devabs

    MIB = 1 << 20
    torch.set_grad_enabled(False)
    torch.cuda.set_per_process_memory_fraction({allowed} * MIB / torch.cuda.mem_get_info()[1])
    fast = devabs.compile(lambda a, b: (a @ b).relu(), dynamic=False)  # 256 MiB of scratch, and as much of result
    a, b = torch.ones(8192, 8, device="cuda"), torch.ones(8, 8192, device="cuda")

    def call():
        assert fast(a, b)[::64, ::64].eq(8).all()

    def take(size):
        return torch.empty(size * MIB, dtype=torch.uint8, device="cuda")

    {program}
    assert "no replay" in str(fast.stats().fallbacks) and "memory" in str(fast.stats().fallbacks), fast.stats()
"""


@pytest.mark.parametrize(
    ("allowed", "program"),
    [
        (700, "[(call(), take(512).numel()) for _ in range(6)]"),
        (
            1800,
            "[call() for _ in range(4)]; assert fast.stats().replays; kept = take(1000); [call() for _ in range(4)]",
        ),
        (
            1800,
            "[call() for _ in range(4)]; import pytest; pytest.raises(torch.OutOfMemoryError, take, 1500); "
            "[(call(), take(1500).numel()) for _ in range(4)]",
        ),
    ],
    ids=["from the start", "later", "for the program's own allocation"],
)
def test_graphs_give_way_when_memory_is_short(allowed, program):
    in_a_process(SHORT_OF_MEMORY.format(allowed=allowed, program=program))


def test_without_a_home_folder(tmp_path):
    script = """
        import torch, devabs
        from helpers import ints
        fast = devabs.compile(lambda x: (x @ x).relu(), replay="require")
        for _ in range(4):
            x = ints(16, 16, device="cuda").bfloat16()
            torch.testing.assert_close(fast(x), (x @ x).relu())
        print(fast.stats().replays)
    """
    kept = {name: value for name, value in os.environ.items() if not name.startswith("TRITON_")}
    with mock.patch.dict(os.environ, kept, clear=True):
        assert int(in_a_process(script, HOME=os.devnull, TORCHINDUCTOR_CACHE_DIR=str(tmp_path)))

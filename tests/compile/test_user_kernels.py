"""Users' Triton kernels, custom operators that mutate, and Inductor's own options."""

import pytest
import torch
from helpers import ints, late, same

import devabs

pytestmark = pytest.mark.usefixtures("inference")


@torch.library.custom_op("devabs_tests::add_late_", mutates_args=["target"])
def add_late_(target: torch.Tensor, amount: torch.Tensor) -> None:
    target.add_(late(amount))


devabs.declare_op(add_late_, overlap=True, capture=True)


def test_a_custom_op_that_mutates(place):
    def fn(x, state):
        h, before = x @ x, state @ x
        add_late_(h[1:], x[1:])
        add_late_(state, h)
        return before, h @ x, state @ x

    fast = devabs.compile(fn, fullgraph=True, streams=3)
    for _ in range(5):
        x, theirs = ints(4, 4, device=place), ints(4, 4, device=place)
        same((fast(x, ours := theirs.clone()), ours), (fn(x, theirs), theirs))


@pytest.mark.long("cpu")
def test_folded_constants_follow_the_weights(place):
    model = torch.nn.Sequential(torch.nn.Conv2d(2, 2, 1), torch.nn.BatchNorm2d(2)).eval().to(place)
    conv, norm = model
    changes = [
        lambda: None,
        lambda: conv.weight.mul_(2),
        lambda: norm.running_mean.add_(1),
        lambda: setattr(conv.bias, "data", conv.bias + 1),
        lambda: setattr(norm, "weight", torch.nn.Parameter(norm.weight * 3)),
    ]
    with torch._inductor.config.patch(freezing=True):
        fast = devabs.compile(model, fullgraph=True)
        for change in changes:
            change()
            for _ in range(4):
                torch.testing.assert_close(fast(x := ints(1, 2, 3, 3, device=place)), model(x), rtol=0.01, atol=0.05)
    assert fast.stats().graphs == len(changes)


@pytest.mark.cuda
@pytest.mark.parametrize("tuned", [False, True])
@pytest.mark.parametrize("dynamic", [False, True])
def test_triton_kernels_with_symbolic_grids_views_and_offsets(tuned, dynamic):
    from triton_kernels_for_tests import scale, scale_tuned

    def fn(x):
        first, second, count = late(x), torch.zeros_like(x), x.numel() - 3

        def grid(meta):
            return (max(1, (count + meta["BLOCK"] - 1) // meta["BLOCK"]),)

        # Inductor itself fails on a kernel that writes a view of symbolic size.
        targets = (second, first) if dynamic else (second[1:-2], first[:-3])
        for source, target in zip((first[3:], second[3:]), targets):
            if tuned:
                scale_tuned[grid](source, target, count)
            else:
                scale[grid](source, target, count, BLOCK=16)
        return first, second + 1

    fast = devabs.compile(fn, fullgraph=True, dynamic=dynamic)
    for size in (40, 77, 40, 77, 40, 300):
        same(fast(x := ints(size, device="cuda")), fn(x))
    assert fast.stats().replays == 3 and all("late chooses" in note for note in fast.stats().fallbacks)


@pytest.mark.cuda
@pytest.mark.parametrize(("choice", "depth"), [("triton_mm", 128), ("decompose_k|bmm_dtype", 1024)])
def test_autotuned_matmuls_that_share_their_inputs_side_by_side(choice, depth):
    def fn(x, w):
        h = late(x)
        return (h @ w).relu() + 1, (h + 1) @ w - (x * 2) @ w, h @ (w + 1)

    options = {"max_autotune": True, "test_configs.autotune_choice_name_regex": choice}
    options["prologue_fusion"] = False  # with it, torch 2.11's Inductor raises CantSplit under some timings
    fast = devabs.compile(fn, fullgraph=True, streams=3, options=options)
    for _ in range(10):
        inputs = ints(8, depth, device="cuda"), ints(depth, 8, device="cuda")
        same(fast(*inputs), fn(*inputs))
    assert (fast.stats().captures, fast.stats().replays) == (1, 9)
    assert devabs.explain(fn, *inputs, streams=3, options=options).streams > 1


@pytest.mark.cuda
@pytest.mark.parametrize(
    "options",
    [{}, {"triton.cooperative_reductions": True}, {"triton.multi_kernel": 1}, {"max_autotune": True}],
    ids=lambda options: next(iter(options), "defaults"),
)
def test_kernels_with_workspaces_side_by_side(options):
    def fn(x, y, m):
        scans = () if "triton.cooperative_reductions" in options else (x.cumsum(0), y.cumsum(0))  # or Inductor fails
        return *scans, (x * 2).sum(), (y + 1).sum(), (m @ m).amax(1) + m.sum(1)

    fast = devabs.compile(fn, fullgraph=True, options=options)
    for _ in range(20):
        inputs = ints(1 << 19, device="cuda"), ints(3 << 17, device="cuda"), ints(512, 512, device="cuda")
        same(fast(*inputs), fn(*inputs))
    assert fast.stats().replays == 19 and devabs.explain(fn, *inputs, streams=4, options=options).streams > 1

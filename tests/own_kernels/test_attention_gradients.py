"""Our attention for training, which takes the library's place where lengths vary."""

import pytest
import torch
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import devabs

pytestmark = [pytest.mark.cuda, pytest.mark.usefixtures("ampere_or_later")]


def attend(query, key, value, mask=None, **settings):
    heads = (each.transpose(1, 2) for each in (query, key, value))
    return F.scaled_dot_product_attention(*heads, mask, enable_gqa=key.shape[2] < query.shape[2], **settings) * 2


def with_gradients(run, given, weights):
    leaves = [each.detach().requires_grad_(each.is_floating_point()) for each in given]
    out = run(*leaves)
    return out, *torch.autograd.grad(out, [each for each in leaves if each.requires_grad], weights.to(out))


MASKS = {
    "none": lambda m, n, dtype: [],
    "causal": lambda m, n, dtype: [],
    "padding": lambda m, n, dtype: [(torch.arange(n) < torch.tensor([n, 2, n // 2])[:, None])[:, None, None]],
    "learnt": lambda m, n, dtype: [torch.randn(1, 4, m, n).to(dtype)],
}
CASES = [("none", 4, 64, torch.bfloat16), ("causal", 2, 128, torch.bfloat16), ("padding", 4, 64, torch.float16)]
CASES += [("learnt", 4, 32, torch.bfloat16), ("padding", 4, 40, torch.float32), ("causal", 1, 64, torch.float32)]


@pytest.mark.parametrize(("mask", "shared", "width", "dtype"), CASES, ids=str)
def test_it_replays_at_any_length_and_errs_no_more_than_twice_eager(mask, shared, width, dtype):
    def fn(*given):
        return attend(*given, is_causal=mask == "causal")

    fast = devabs.compile(fn, replay="require")
    for m in (150, 151, 149, 21, 64, 65, 128, 7):
        n = m if mask == "causal" else m + 9
        given = [torch.randn(3, length, heads, width).to(dtype) for length, heads in ((m, 4), (n, shared), (n, shared))]
        given, weights = given + MASKS[mask](m, n, dtype), torch.randn(3, 4, m, width).to(dtype)
        want = with_gradients(fn, [each.double() if each.is_floating_point() else each for each in given], weights)
        ours, eagers = (with_gradients(run, [each.cuda() for each in given], weights) for run in (fast, fn))
        for got, eager, exact in zip(ours, eagers, want, strict=True):
            assert (got.cpu() - exact).norm() <= 2 * (eager.cpu() - exact).norm() + 1e-6 * exact.norm()
    assert fast.stats().replays == 12 and not fast.stats().fallbacks, fast.stats()


@pytest.mark.parametrize("is_checkpointed", [False, True])
def test_a_backward_drops_what_its_forward_dropped(is_checkpointed):
    def fn(*given):
        return (
            checkpoint(attend, *given, dropout_p=0.25, use_reentrant=False)
            if is_checkpointed
            else attend(*given, dropout_p=0.25)
        )

    fast, kept = devabs.compile(fn), []
    for m in (60, 61, 59, 33, 33, 48):
        query, key = torch.randn(2, 5, m, 4, 64, device="cuda")
        value, weights = torch.eye(m, 64, device="cuda")[None, :, None].repeat(5, 1, 4, 1), torch.randn(5, 4, m, 64)
        got = with_gradients(fast, (query, key, value), weights)
        kept.append(is_kept := got[0][..., :m] != 0)  # The values are the identity, so the result shows the shares.

        def by_hand(*given):
            q, k, v = (each.transpose(1, 2) for each in given)
            return ((q @ k.mT / 8).softmax(-1) * is_kept / 0.75) @ v * 2

        torch.testing.assert_close(got, with_gradients(by_hand, (query, key, value), weights), rtol=1e-3, atol=1e-3)
        assert abs(is_kept.float().mean() - 0.75) < 0.02
    assert not kept[3].equal(kept[4]) and fast.stats().replays >= 8

"""Random kernels inside graphs draw just what they would without replay."""

import threading

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

import devabs

pytestmark = pytest.mark.devabs(capability="draws")


def noisy(x, draws=True):
    return F.dropout(x.sin(), 0.5) @ x + torch.randn_like(x) if draws else x.cos()


def history(fast, place, calls):
    """Its results, among draws of the program's own and a new seed."""
    torch.manual_seed(0)
    x, found = torch.randn(8, 8, device=place), []
    for number, arguments in enumerate(calls):
        found += [fast(x, *arguments), torch.rand(3, device=place)]
        if number == 4:
            torch.manual_seed(1)
    return torch.cat([each.flatten() for each in found])


def test_a_seed_gives_the_same_rng_replayed_speculated_or_neither(place):
    calls, fast = [(number != 6,) for number in range(14)], devabs.compile(noisy)
    found = history(fast, place, calls)
    torch.testing.assert_close(found, history(devabs.compile(noisy, replay=False), place, calls))
    stats = fast.stats()
    assert (stats.captures, stats.replays, stats.wrong_guesses) == (1, 12, 1) and stats.right_guesses > 4
    assert not [note for note in stats.fallbacks if note.kind != "one stream"]


def test_a_backend_that_refuses_them_has_them_between_graphs(devabs_device, place):
    class Refusing:
        @devabs.hookimpl(wrapper=True)
        def capture(self, uses_rng):
            if uses_rng:
                raise NotImplementedError("not today")
            return (yield)

    plugin, fast = devabs.register(Refusing, wraps=devabs_device.type), devabs.compile(noisy)
    try:
        found = history(fast, place, [()] * 8)
    finally:
        devabs.unregister(plugin)
    torch.testing.assert_close(found, history(devabs.compile(noisy, replay=False), place, [()] * 8))
    assert fast.stats().replays == 5 and "not today" in str(fast.stats().fallbacks)


@pytest.mark.cuda
def test_another_thread_may_draw_during_the_capture(place):
    fast, x, stop, errors = devabs.compile(noisy), torch.ones(8, 8, device=place), threading.Event(), []
    fast(x)

    def draw():
        try:
            while not stop.is_set():
                torch.rand(3, device=place)
        except RuntimeError as error:
            errors.append(error)

    (thread := threading.Thread(target=draw)).start()
    sums = {fast(x).sum().item() for _ in range(8)}
    stop.set(), thread.join()
    assert not errors and len(sums) == 8 and fast.stats().replays >= 5


class Attends(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(64, 192) for _ in range(2))

    def block(self, layer, x):
        return F.dropout(F.scaled_dot_product_attention(*layer(x).chunk(3, -1), dropout_p=0.25), 0.2)

    def forward(self, x):
        return checkpoint(self.block, self.layers[1], self.block(self.layers[0], x), use_reentrant=False)


@pytest.mark.parametrize("is_whole", [True, False], ids=["step", "model"])
@pytest.mark.parametrize("kernel", ["MATH", "FLASH_ATTENTION", "EFFICIENT_ATTENTION", "CUDNN_ATTENTION"])
def test_a_backward_has_its_forwards_masks(kernel, is_whole, place):
    if place.type == "cpu" and kernel != "MATH":
        pytest.skip("the CPU has no other attention with dropout")

    def gradients(**options):
        torch.manual_seed(0)
        model = Attends().to(place, torch.float32 if kernel == "MATH" else torch.bfloat16)
        forward, optimizer = (
            model if is_whole else devabs.compile(model, **options),
            torch.optim.SGD(model.parameters(), 0),
        )

        def step(x):
            optimizer.zero_grad()
            forward(x).float().square().sum().backward()
            optimizer.step()

        run, found = devabs.compile(step, **options) if is_whole else step, []
        x = torch.randn(2, 2, 64, 64).to(model.layers[0].weight)
        with sdpa_kernel(getattr(SDPBackend, kernel)):
            for _ in range(6):
                run(x)
                found.append(model.layers[0].weight.grad.float())
        return torch.stack(found), devabs.stats(run if is_whole else forward)

    (found, stats), (want, _) = gradients(), gradients(replay=False)
    assert (found - want).flatten(1).norm(dim=1).max() < 0.2 * (want[1:] - want[:-1]).flatten(1).norm(dim=1).min()
    if is_whole or kernel != "EFFICIENT_ATTENTION":
        assert (stats.captures, stats.replays) == ((1, 5) if is_whole else (2, 10)), stats


@pytest.mark.cuda
def test_a_first_replay_has_its_own_offset_though_the_capturing_stream_is_late(place):
    ops, out = devabs.overrides.get_backend("cuda"), torch.zeros(64, device=place)
    side, pool = ops.side_stream(0), ops.new_pool(0)
    torch.manual_seed(0)
    want = [out.uniform_().clone() for _ in range(2)][1]
    torch.manual_seed(0)
    out.uniform_()
    with torch.cuda.stream(side):
        ops.occupy(side, 0.3)
    graph = ops.capture(lambda: (ops.occupy(side, 0.6), out.uniform_()), [side], 0, pool, True)
    ops.replay(graph, ops.current_stream(0))
    assert torch.equal(out, want)

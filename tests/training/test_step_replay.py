"""A step's forward and backward are launched ahead of its guards, and its gradients are the caller's."""

import copy
import functools

import pytest
import torch
from torch import nn, optim
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import devabs

pytestmark = pytest.mark.devabs(capability="capture")


class Words(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.norm, self.last = nn.Embedding(10, 8), nn.BatchNorm1d(8), nn.Linear(8, 4)

    def forward(self, ids):
        return self.last(self.norm(self.table(ids)))


def deep():
    """It has weights enough for torch's fused update."""
    return nn.Sequential(nn.Embedding(10, 64), *(nn.Linear(64, 64) for _ in range(16)), nn.Linear(64, 4))


def images():
    pooled = nn.Conv2d(3, 64, 3, bias=False), nn.BatchNorm2d(64), nn.ReLU(), nn.MaxPool2d((3, 2), 2, 1, dilation=(2, 1))
    return nn.Sequential(
        *pooled,
        nn.Conv2d(64, 128, 2),
        nn.AdaptiveAvgPool2d(2),
        nn.Conv2d(128, 128, 1, 2),
        nn.Conv2d(128, 128, 3, padding=1),
        nn.Flatten(),
        nn.Linear(128, 4),
    )


class Run:
    def __init__(self, model):
        self.model, self.trains = model, True
        self.optimizer = optim.SGD(model.parameters(), 0.05, momentum=0.9)

    def step(self, x, y):
        if not self.trains:
            return x.sum()
        self.optimizer.zero_grad()
        (loss := F.cross_entropy(self.model(x), y)).backward()
        norm = nn.utils.clip_grad_norm_(self.model.parameters(), 0.5)
        self.optimizer.step()
        return loss.detach(), norm

    def seen(self):
        gradients = [weight.grad for weight in self.model.parameters()]
        return self.model.state_dict(), gradients, self.optimizer.state_dict()["state"]


class Pair:
    def __init__(self, place, model=Words, like=None, **options):
        torch.manual_seed(0)
        self.ours = Run(model().to(place))
        self.twin, self.fast = Run(copy.deepcopy(self.ours.model)), devabs.compile(self.ours.step, **options)
        self.place, self.like = place, like

    def batch(self, rows=16):
        x = torch.randn(rows, *self.like) if self.like else torch.randint(10, (rows,))
        return x.to(self.place), torch.randint(4, (rows,), device=self.place)

    def train(self, count, rows=16, limit=1e-4):
        for _ in range(count):
            batch = self.batch(rows)
            torch.testing.assert_close(self.fast(*batch), self.twin.step(*batch), rtol=limit, atol=limit)
        torch.testing.assert_close(self.ours.seen(), self.twin.seen(), rtol=limit, atol=limit, check_stride=True)


def test_a_step_with_lookups_and_statistics_is_speculated(place):
    (pair := Pair(place)).train(12)
    stats = pair.fast.stats()
    assert (stats.graphs, stats.captures, stats.replays, stats.right_guesses) == (1, 1, 11, 9)
    assert not [note for note in stats.fallbacks if note.kind != "one stream"]


def test_so_is_one_with_convolutions_and_pooling(place):
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        (pair := Pair(place, images, (3, 12, 12))).train(8, limit=2e-3)
    assert pair.fast.stats().right_guesses == 5 and "copy" not in str(pair.fast.stats().fallbacks)


@pytest.mark.cuda
@pytest.mark.parametrize("own_kernels", [True, False])
def test_a_clipped_step_of_many_weights_writes_its_gradients_in_place(own_kernels, place):
    """Without our kernel, the norm is torch's, which from 2.16 copies a table from the host."""
    (pair := Pair(place, deep, own_kernels=own_kernels)).train(8)
    assert pair.fast.stats().right_guesses == 5 and "copy" not in str(pair.fast.stats().fallbacks)


def test_a_wrong_guess_changes_nothing(place):
    (pair := Pair(place)).train(5)
    before, pair.ours.trains = copy.deepcopy(pair.ours.seen()), False
    x, y = pair.batch()
    pair.fast(x + 1_000_000_000, y - 7)  # which would be out of range in the step
    assert pair.fast.stats().wrong_guesses == 1
    torch.testing.assert_close(pair.ours.seen(), before, rtol=0, atol=0)
    pair.ours.trains = True
    pair.train(4)


def test_a_speculated_step_takes_the_rate_of_its_own_call(place):
    pair = Pair(place)
    for rate in (0.1, 0.1, 0.1, 0.1, 0.0, 0.3, 0.01):
        pair.ours.optimizer.param_groups[0]["lr"] = pair.twin.optimizer.param_groups[0]["lr"] = rate
        pair.train(1)
    assert pair.fast.stats().right_guesses == 4


def test_gradients_that_are_kept_stay_as_they_were(place):
    pair, kept = Pair(place), []
    for number in range(10):
        pair.train(1)
        kept += [(pair.ours.seen()[1][number % 3 :], pair.twin.seen()[1][number % 3 :])]
    torch.testing.assert_close(*zip(*kept), rtol=1e-4, atol=1e-4)
    assert pair.fast.stats().captures == 1


def test_autograd_sees_that_a_speculated_step_wrote_the_weights(place):
    (pair := Pair(place)).train(6)
    waiting = pair.ours.model.last(torch.ones(8, device=place, requires_grad=True)).sum()
    pair.train(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        waiting.backward()
    assert pair.fast.stats().right_guesses == 4


@pytest.mark.sim
@pytest.mark.parametrize(("model", "before"), [(Words, 0), (Words, 5), (deep, 5)])
def test_an_index_out_of_range_raises_before_any_write(model, before, place):
    """The check is made apart from the kernels, or nothing after the first lookup could be speculated."""
    (pair := Pair(place, model)).train(before)
    state, (x, y) = copy.deepcopy(pair.ours.model.state_dict()), pair.batch()
    assert "check_indices" in devabs.explain(Run(model().to(place)).step, x, y).source
    with pytest.raises(IndexError, match="out of range"):
        pair.fast(x + 10, y)
    torch.testing.assert_close(pair.ours.model.state_dict(), state, rtol=0, atol=0)
    pair.train(3)


def test_a_smaller_batch_leaves_the_others_their_graph(place):
    pair = Pair(place)
    for _ in range(3):
        pair.train(4), pair.train(1, rows=5)
    assert (pair.fast.stats().graphs, pair.fast.stats().captures) == (2, 2)
    pair.train(6, rows=7)
    assert pair.fast.stats().graphs == 2 and pair.fast.stats().replays == pair.fast.stats().calls - 2


def test_state_that_changes_its_layout_or_its_count_is_seen(place):
    pair = Pair(place)
    for run in (pair.ours, pair.twin):
        run.optimizer = optim.Adam(run.model.parameters(), eps=1e-2)
    pair.train(5)
    for run in (pair.ours, pair.twin):
        for state in run.optimizer.state.values():
            state["step"].fill_(100)
    pair.train(2)
    for run in (pair.ours, pair.twin):
        mean = run.optimizer.state[run.model.last.weight]["exp_avg"]
        mean.data = mean.t().contiguous().t()
    pair.train(2)


def test_a_checkpoint_is_computed_again_in_each_backward(place):
    first, second = (nn.Linear(8, 8, bias=False, device=place) for _ in range(2))
    x = torch.randn(8, 8, device=place)

    def launches(run):
        def step(x):
            for half in x.chunk(2):
                (loss := run(lambda x: second(first(x).sin()), half).square().sum()).backward()
                yield loss.detach()

        return devabs.explain(lambda x: list(step(x)), x, own_kernels=False).source.count("extern_kernels.")

    plain = launches(lambda fn, x: fn(x))
    first.zero_grad(), second.zero_grad()
    assert launches(functools.partial(checkpoint, use_reentrant=False)) == plain + 4


def test_gathers_and_indexing_with_their_backwards(place):
    class Picks(nn.Linear):
        def forward(self, ids):
            rows = self.weight[ids - 10]
            return rows.gather(1, ids[:, None].expand(-1, 4) % 8) + self.bias.index_select(0, ids)[:, None]

    (pair := Pair(place, lambda: Picks(8, 10))).train(6)
    assert pair.fast.stats().replays == 5


def test_a_gradient_from_before_the_step_is_still_there_to_return(place):
    def step(run, x, y):
        old = run.model.last.bias.grad
        run.step(x, y)
        return old

    (pair := Pair(place)).train(1)
    fast = devabs.compile(step)
    for batch in [pair.batch() for _ in range(4)]:
        torch.testing.assert_close(fast(pair.ours, *batch), step(pair.twin, *batch))


@pytest.mark.cuda
def test_the_norm_of_many_gradients_of_awkward_sizes(place):
    sizes = [1, 15, 4095, 4096, 4097, 8192, 5_000_001, *range(2, 31)]
    weights = [torch.randn(size, device=place, requires_grad=True) for size in sizes]

    def step(scale):
        for weight in weights:
            weight.grad = None
        (sum(weight.square().sum() for weight in weights) * scale).backward()
        return nn.utils.get_total_norm([weight.grad for weight in weights])

    fast = devabs.compile(step)
    for scale in torch.rand(4, device=place).unbind():
        torch.testing.assert_close(fast(scale.clone()), step(scale), rtol=1e-5, atol=0)
    assert fast.stats().replays == 3


@pytest.mark.cuda
def test_a_gradient_that_another_stream_reads_is_not_overwritten(place):
    (pair := Pair(place)).train(5)
    want, side = pair.ours.model.last.weight.grad.clone(), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        torch.cuda._sleep(400_000_000)
        late = pair.ours.model.last.weight.grad.clone()
    pair.ours.model.last.weight.grad.record_stream(side)
    for batch in [pair.batch() for _ in range(3)]:
        pair.fast(*batch)
    assert not side.query()
    side.synchronize()
    assert late.equal(want)


def test_a_step_with_a_float_that_changes_is_one_graph(place):
    def stepping(model):
        optimizer = optim.SGD(model.parameters(), 0.05, momentum=0.9)

        def step(x, y, share):
            optimizer.zero_grad()
            scores = model(share * x + x.flip(0))
            (loss := F.cross_entropy(scores, y) + share * scores.square().mean()).backward()
            optimizer.step()
            return loss.detach()

        return step

    model = nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 4)).to(place)
    fast, step = devabs.compile(stepping(model)), stepping(twin := copy.deepcopy(model))
    for share in [0.1 * count for count in range(8)] * 3:
        batch = torch.randn(16, 8, device=place), torch.randint(4, (16,), device=place), share
        torch.testing.assert_close(fast(*batch), step(*batch), rtol=1e-4, atol=1e-4)
    for ours, theirs in zip(model.parameters(), twin.parameters()):
        torch.testing.assert_close((ours, ours.grad), (theirs, theirs.grad), rtol=1e-4, atol=1e-4)
    stats = fast.stats()
    assert (stats.captures, stats.wrong_guesses) == (1, 0) and stats.replays >= 20
    assert "no replay" not in str(stats.fallbacks)

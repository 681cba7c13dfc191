"""Where torch's compiler parts from eager: bad indices, shared memory, ``.data``, odd tensors and recomputation."""

import copy

import pytest
import torch
from helpers import ints, same, warm
from torch import nn
from torch.nn import functional as F

import devabs

pytestmark = pytest.mark.devabs(capability="capture")

LOOKUPS = {
    "embedding": lambda t, i: F.embedding(i, t),
    "index_select": lambda t, i: t.index_select(0, i),
    "index_add": lambda t, i: t.index_add(0, i, t[:3]),
    "index_copy": lambda t, i: t.index_copy(0, i, t[:3]),
    "index_fill": lambda t, i: t.index_fill(0, i, 1.0),
    "indexing": lambda t, i: t[i],
    "one_hot": lambda t, i: F.one_hot(i, 10),
    "max_unpool": lambda t, i: F.max_unpool1d(t.T[None, :2, :3], i.expand(1, 2, 3), 2, output_size=[7]),
}


def outcome(fn, *args):
    try:
        return fn(*args).tolist()
    except (IndexError, RuntimeError):
        return "an error"


@pytest.mark.sim  # on a GPU, a failed check ends the process's use of it
@pytest.mark.parametrize(("name", "trains"), [*((name, False) for name in LOOKUPS), ("embedding", True)])
def test_an_index_is_refused_where_eager_refuses_it(name, trains, devabs_device):
    fn, table = LOOKUPS[name], ints(10, 4).requires_grad_(trains)
    fast = devabs.compile(fn)
    for index in (2, 3, 4, -1, 5, -11, 10, 2):
        assert outcome(fast, table, ids := torch.tensor([1, index, 0])) == outcome(fn, table, ids), index


@pytest.mark.sim
@pytest.mark.parametrize("trains", [False, True])
def test_a_bad_index_in_a_kernel_of_several_threads(trains):
    table, ids = ints(100, 512).requires_grad_(trains), torch.randint(100, (4096,))
    fast = devabs.compile(lambda ids: F.embedding(ids, table) * 2, device="cpu")
    same(fast(ids), table[ids] * 2)
    ids[4000] = -1
    with pytest.raises(RuntimeError, match="out of bounds"):
        fast(ids)


PAIRS = {
    "apart": lambda u, v: (u[:2], v[:2]),
    "neighbours": lambda u, v: (u[:2], u[2:4]),
    "further": lambda u, v: (u[5:7], u[1:3]),
    "overlapping": lambda u, v: (u[:2], u[1:3]),
    "equal": lambda u, v: (u[1:3], u[1:3]),
}


@pytest.mark.parametrize("first", ["apart", "neighbours", "equal"])
@pytest.mark.parametrize(
    "fn",
    [lambda a, b: (a.add_(1)[1], b[0]), lambda a, b: (a[1], b.mT, a + b), lambda a, b: (a.add_(1) * b,)],
    ids=["written and viewed", "viewed", "written"],
)
def test_inputs_that_share_memory(fn, first, place):
    fast = devabs.compile(fn)
    for pair in (first, *PAIRS, *PAIRS):
        start, results = ints(8, 3, 4, device=place), []
        for run in (fast, fn):
            u, v = start.clone(), start * 2
            results.append((run(*(part.mT for part in PAIRS[pair](u, v))), u.mul_(3), v.add_(1)))
        same(*results)
    assert fast.stats().replays


IN_PLACE = [
    "layer.weight.data *= mask",
    "layer.weight.data.copy_(layer.weight.data * mask)",
    "layer.weight.data[0] += 1",
    "x = x + layer(x); layer.bias.data += 1",
    "x = layer(x); layer.weight.data.neg_()",
]
ASSIGNED = [
    "layer.weight.data = layer.weight.data.sign()",
    "layer.weight.data *= mask; layer.weight.data = layer.weight.data + 1",
    "old = layer.bias.data; layer.bias.data = old * 2; x = layer(x); layer.bias.data = old",
]


@pytest.mark.parametrize("statement", IN_PLACE + ASSIGNED)
def test_a_weight_that_is_changed_through_data(statement, place):
    scope = {"mask": (torch.arange(16, device=place).view(4, 4) % 2).float()}
    exec(f"def fn(layer, x):\n    {statement}\n    return layer(x).square()", scope)
    ours, fast = nn.Linear(4, 4, device=place), devabs.compile(fn := scope["fn"])
    ours.weight.data, ours.bias.data = ints(4, 4, device=place).sign(), ints(4, device=place)
    theirs = copy.deepcopy(ours)
    for forwards in (1, 1, 1, 2, 2):
        batches, results = [ints(2, 4, device=place).requires_grad_() for _ in range(forwards)], []
        for run, layer in ((fast, ours), (fn, theirs)):
            total = sum(run(layer, x) for x in batches)
            results.append((total, torch.autograd.grad(total.sum(), [*layer.parameters(), *batches]), layer.weight))
        same(*results)
    assert fast.stats().replays if statement in IN_PLACE else "new .data" in str(fast.stats().fallbacks)


ODD_TENSORS = {
    "zeros without memory": lambda x: torch._efficientzerotensor(x.shape, device=x.device),
    "compressed sparse": torch.Tensor.to_sparse_csr,
    "nested": lambda x: torch.nested.nested_tensor(list(x)),
}


@pytest.mark.parametrize("kind", ODD_TENSORS)
def test_an_odd_tensor_after_dense_ones(kind, place, inference):
    fast = warm(devabs.compile(lambda x: (x * 2).relu()), x := ints(4, 8, device=place), calls=5)
    for _ in range(3):
        got = fast(odd := ODD_TENSORS[kind](x))
        same(*(torch.stack(y.unbind()) if y.is_nested else y.to_dense() for y in (got, (odd * 2).relu())))
    assert fast.stats().right_guesses and fast.stats().fallbacks


def test_a_graph_that_aotautograd_fails_on_runs_in_eager(place, monkeypatch):
    def refuse(*args, **kwargs):
        raise NotImplementedError("no such rule")

    monkeypatch.setattr("torch._functorch.aot_autograd.create_aot_state", refuse)

    fast = devabs.compile(lambda x: x.add_(1) * 2, backend="aot_eager")
    with pytest.warns(RuntimeWarning, match="runs a graph (in eager|on eager's kernels).*no such rule"):
        same((fast(x := torch.zeros(3, device=place)), x), (torch.full_like(x, 2), torch.ones_like(x)))
    assert [note.kind for note in fast.stats().fallbacks] == ["eager"]


@pytest.mark.parametrize("budget", [0.0, 0.1])
@pytest.mark.parametrize(
    "draw", [torch.rand_like, lambda x: torch.empty_like(x).exponential_()], ids=["generated", "library"]
)
def test_a_backward_never_draws_again(draw, budget, place):
    with torch._functorch.config.patch(activation_memory_budget=budget):
        fast = devabs.compile(lambda x: (x.exp() * draw(x)) * draw(x))
        for _ in range(3):
            y = fast(x := torch.randn(8, 32, device=place, requires_grad=True))
            torch.testing.assert_close(torch.autograd.grad(y.sum(), x)[0], y)


def test_a_change_inside_a_checkpoint_that_stays_is_made_twice(place):
    def fn(notes, x):
        def body(x):
            notes.last = [*notes.last, 1]
            return x.sin().cos()

        return torch.utils.checkpoint.checkpoint(body, x, use_reentrant=False).sum()

    ours, theirs = (type("Notes", (), {})() for _ in range(2))
    ours.last = theirs.last = ()
    for run, notes in ((devabs.compile(fn), ours), (fn, theirs)):
        run(notes, torch.ones(3, device=place, requires_grad=True)).backward()
    assert ours.last == theirs.last == [1, 1]

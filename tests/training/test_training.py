"""Forward and backward, in the ways that training scripts use them."""

import copy

import pytest
import torch
from helpers import Branches, can_replay, ints, late, same
from torch.utils.checkpoint import checkpoint

import devabs


def gradients(model):
    return [parameter.grad for parameter in model.parameters()]


def plain(run, x, y):
    run(x).sum().backward()


def accumulation(run, x, y):
    run(x).sum().backward()
    (2 * run(y)).sum().backward()


def two_forwards(run, x, y):
    (run(x) * run(y)).sum().backward()


def interleaved(run, x, y):
    first, second = run(x), run(y)
    first.sum().backward()
    (3 * second).sum().backward()


def many_in_flight(run, x, y):
    """More forwards than graphs can lend to, whose backwards come in the same order."""
    outs = [run(x + number * y) for number in range(7)]
    for number, out in enumerate(outs):
        (number * out).sum().backward()


def staggered(run, x, y):
    waiting = run(x)
    for number in range(6):
        done, waiting = waiting, run(y + number)
        done.sum().backward()


def abandoned(run, x, y):
    kept = run(x)
    run(y)
    with torch.no_grad():
        run(y), run(y)
    kept.sum().backward()


def evaluated_in_between(run, x, y):
    """The evaluation's graph is captured first, so the forward's results come to lie in its scratch."""
    with torch.no_grad():
        run(y), run(y)
    kept = run(x)
    with torch.no_grad():
        run(y)
    kept.sum().backward()


def saved_by_a_hook(run, x, y):
    """The hook keeps the memory, but not the tensor that it was given."""
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda kept: kept):
        first, second = run(x), run(y)
    (first * second).sum().backward()


def retained(run, x, y):
    out = run(x)
    out.sum().backward(retain_graph=True)
    run(y)
    (2 * out).sum().backward()


def checkpointed_outside(run, x, y):
    checkpoint(run, x, use_reentrant=False).sum().backward()


def under_autocast(run, x, y):
    with torch.autocast(x.device.type, torch.bfloat16):
        out = run(x.sign())
    out.sum().backward()


def on_a_side_stream(run, x, y):
    side, main = devabs.Stream(), devabs.current_stream()
    side.wait_stream(main)
    with side:
        run(x).sum().backward()
    main.wait_stream(side)


STEPS = [
    plain,
    accumulation,
    two_forwards,
    interleaved,
    many_in_flight,
    staggered,
    abandoned,
    evaluated_in_between,
    saved_by_a_hook,
    retained,
    checkpointed_outside,
    under_autocast,
    on_a_side_stream,
]


@pytest.mark.parametrize("step", STEPS, ids=lambda step: step.__name__)
@pytest.mark.long("cpu")
def test_gradients_equal_eagers(step, devabs_device, place):
    theirs = Branches().to(place)
    fast = devabs.compile(ours := copy.deepcopy(theirs), streams=3, fullgraph=True)
    for _ in range(4):
        x, y, before = ints(4, 16, device=place), ints(4, 16, device=place), fast.stats().replays
        for run, model in ((fast, ours), (theirs, theirs)):
            model.zero_grad()
            step(run, x, y)
        same(gradients(ours), gradients(theirs))
    if can_replay(devabs_device):
        assert fast.stats().replays - before >= 2 and not fast.stats().fallbacks


class Deep(torch.nn.Module):
    """Its backward reads products that only the forward's graph holds, and its output."""

    def __init__(self, dropout):
        super().__init__()
        self.weights, self.dropout = torch.nn.ParameterList(ints(16, 16).sign() for _ in range(3)), dropout

    def forward(self, x):
        h = torch.nn.functional.dropout(x @ self.weights[0], self.dropout)
        return (late(h @ self.weights[1]).clamp(-3, 3) @ self.weights[2]).relu().clamp(max=4) * h.sign()


@pytest.mark.devabs(capability="capture")
@pytest.mark.parametrize("dropout", [0, 0.5])
@pytest.mark.parametrize("step", STEPS[:-2], ids=lambda step: step.__name__)
def test_saved_tensors_outlast_later_calls(step, dropout, place):
    theirs = Deep(dropout).to(place)
    fast, plain = devabs.compile(ours := copy.deepcopy(theirs)), devabs.compile(theirs, replay=False)
    for call in range(8):
        x, y, captures = ints(4, 16, device=place), ints(4, 16, device=place), fast.stats().captures
        for run in (fast, plain):
            torch.manual_seed(call)
            run.zero_grad()
            step(run, x, y)
        same(gradients(ours), gradients(theirs))
    assert fast.stats().captures == captures and fast.stats().replays >= 14


@pytest.mark.devabs(capability="capture")
def test_saved_tensors_are_not_copied_and_outputs_are(place):
    fast, places, outputs = devabs.compile(Deep(0).to(place)), [], []
    for _ in range(5):
        outputs.append(fast(ints(4, 16, device=place)))
        saved = outputs[-1].grad_fn.saved_tensors
        places.append({(t.data_ptr(), t.untyped_storage()) for t in saved if t.shape == (4, 16)})
        del saved
        outputs[-1].sum().backward()
    assert places[2] & places[3] & places[4] and len({out.data_ptr() for out in outputs}) == 5
    assert fast.stats().captures == 2


@pytest.mark.devabs(capability="capture")
def test_saved_views_of_an_input_are_not_copied_again(place):
    def fn(tables, ids):
        return sum(torch.nn.functional.embedding(ids[:, n], table) * (n + 1) for n, table in enumerate(tables))

    tables, fast, places = [ints(9, 8, device=place).requires_grad_() for _ in range(3)], devabs.compile(fn), []
    for _ in range(5):
        batches = [(ints(6, 3, device=place) + 4).long() for _ in range(2)]
        outs = [fast(tables, ids) for ids in batches]
        places.append({saved.data_ptr() for saved in outs[0].grad_fn.saved_tensors})
        for out, ids in zip(outs, batches):
            same(torch.autograd.grad(out.sum(), tables), torch.autograd.grad(fn(tables, ids).sum(), tables))
    assert places[-1] == places[-2] and batches[0].data_ptr() not in places[-1]


def test_gradients_in_any_layout_for_some_outputs(place):
    def fn(w, x):
        return (h := x @ w).view(2, 2, 16), h.argmax(), (h * x).relu(), x + 1

    w, fast = ints(16, 16, device=place).requires_grad_(), devabs.compile(fn)
    for call in range(6):
        x, gradient = ints(4, 16, device=place), ints(16, 4, device=place).T
        got, want = fast(w, x), fn(w, x)
        assert [out.requires_grad for out in got] == [True, False, True, False]
        same(
            *(
                torch.autograd.grad([out[2], out[0].sum()][: 1 + call % 2], w, [gradient, None][: 1 + call % 2])
                for out in (got, want)
            )
        )


def test_a_backward_that_would_be_wrong_is_refused(place):
    w, fast = ints(16, 16, device=place).requires_grad_(), devabs.compile(lambda w, x: (x @ w @ w).relu())
    for _ in range(4):
        fast(w, x := ints(4, 16, device=place)).sum().backward()
    (gradient,) = torch.autograd.grad(fast(w, x).sum(), w, create_graph=True)
    with pytest.raises(RuntimeError, match="double backward"):
        (gradient.sum() + w.sum()).backward()
    out = fast(w, x).sum()
    out.backward()
    with pytest.raises(RuntimeError, match="a second time"):
        out.backward()
    squared = devabs.compile(lambda w: (w * w).sum())
    for _ in range(4):
        squared(w).backward()
    out = squared(w)
    with torch.no_grad():
        w += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.backward()


@pytest.mark.cpu
def test_compiled_autograd():
    def fn(w, x):
        return ((x @ w).relu() @ w).sum()

    w, fast = ints(16, 16).requires_grad_(), devabs.compile(fn)
    for _ in range(3):
        w.grad, loss = None, fast(w, x := ints(4, 16))
        with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
            loss.backward()
        same(w.grad, torch.autograd.grad(fn(w, x), w)[0])


class Tripled(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(x)
        return x * 2

    @staticmethod
    def backward(context, gradient):
        return 3 * gradient * context.saved_tensors[0]


def with_a_function(w, x, factor):
    return Tripled.apply(x @ w) @ w


def with_a_checkpoint(w, x, factor):
    return checkpoint(lambda h: (h @ w).relu() @ w, x @ w, use_reentrant=False)


def with_a_hook(w, x, factor):
    inner = x @ w
    inner.register_hook(lambda gradient: gradient * factor)
    return inner @ w


def with_a_side_stream(w, x, factor):
    main, side = devabs.current_stream(), devabs.Stream()
    first = late(x @ w)
    side.wait_stream(main)
    with side:
        shared = late(first @ w)
    routed = first.relu()
    main.wait_stream(side)
    return shared + routed


@pytest.mark.parametrize("fn", [with_a_function, with_a_checkpoint, with_a_hook, with_a_side_stream])
@pytest.mark.long("cpu")
def test_what_a_forward_may_hold(fn, devabs_device, place):
    fast, w = devabs.compile(fn, streams=3), torch.nn.Parameter(ints(4, 4, device=place))
    for call in range(6):
        x, factor = ints(4, 4, device=place), torch.full((), call + 2.0, device=place) if call < 4 else call
        got, want = (torch.autograd.grad(run(w, x, factor).sum(), w) for run in (fast, fn))
        same(got, want)
    assert not can_replay(devabs_device) or fast.stats().replays >= 4


SEEN = []


@torch.library.custom_op("devabs_tests::note_stream", mutates_args=())
def note_stream(x: torch.Tensor, label: str) -> torch.Tensor:
    SEEN.append((label, devabs.current_stream()))
    return x.clone()


note_stream.register_fake(lambda x, label: torch.empty_like(x))
note_stream.register_autograd(
    lambda context, gradient: (note_stream(gradient, f"{context.label} backward"), None),
    setup_context=lambda ctx, inputs, output: setattr(ctx, "label", inputs[1]),
)
devabs.declare_op(note_stream, capture=False)


def test_a_backward_runs_on_its_forwards_stream(place):
    def fn(w, side):
        main = devabs.current_stream()
        h = late(note_stream(w * 2, "main"))
        side.wait_stream(main)
        with side:
            h = late(note_stream(h @ h, "side"))
        main.wait_stream(side)
        return late(h * 3)

    fast, main = devabs.compile(fn, fullgraph=True), devabs.current_stream()
    for _ in range(4):
        side, w = devabs.Stream(), ints(4, 4, device=place).requires_grad_()
        want = torch.autograd.grad(fn(w, main).sum(), w)
        SEEN.clear()
        same(torch.autograd.grad(fast(w, side).sum(), w), want)
        assert dict(SEEN) == {"main": main, "side": side, "side backward": side, "main backward": main}


@pytest.mark.devabs(capability="capture")
def test_layers_that_share_a_graph_each_own_their_backward(place):
    layers = [devabs.compile(torch.nn.Linear(4, 4).to(place)) for _ in range(2)]
    for _ in range(4):
        layers[1](layers[0](ints(4, 4, device=place).requires_grad_())).sum().backward()
    assert [layer.stats().replays for layer in layers] == [6, 6]


@pytest.mark.long("cpu")
def test_a_compiled_optimizer_follows_eagers_losses(devabs_device, place):
    theirs = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.Tanh(), torch.nn.Linear(16, 1)).to(place)
    ours, curves = copy.deepcopy(theirs), []
    batches = torch.randn(200, 16, 8, device=place)
    for model, compile in ((theirs, lambda fn: fn), (ours, devabs.compile)):
        optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
        run, step, losses = compile(model), compile(optimizer.step), []
        for x in batches:
            optimizer.zero_grad()
            losses.append(((run(x) - x.sum(1, keepdim=True)) ** 2).mean())
            losses[-1].backward()
            step()
        curves.append(torch.stack(losses).detach())
    torch.testing.assert_close(curves[1], curves[0], rtol=1e-2, atol=1e-3)
    assert curves[1][-10:].mean() < curves[1][0] / 10
    if can_replay(devabs_device):
        assert step.stats().replays > 190 and run.stats().replays > 390
        assert step.stats().captures + run.stats().captures < 10


@pytest.mark.parametrize("kind", ["zeros with no memory", "a negated view"])
def test_a_gradient_that_autograd_holds_lazily(kind, place):
    def fn(x):
        return (x @ x).relu() * x

    def gradient(run):
        if kind == "a negated view":
            return torch.autograd.grad(run(x), x, torch._neg_view(x.detach() + 1))
        return torch.autograd.grad(run(x).sgn().sum(), x)

    fast = devabs.compile(fn)
    for _ in range(4):
        x = ints(4, 4, device=place).requires_grad_()
        same(gradient(fast), gradient(fn))


KEEPERS = {
    "the tensors": lambda saved: saved,
    "aliases": lambda saved: saved.detach(),
    "views of new tensors": lambda saved: saved.new_empty(0).set_(saved)[:],
}


@pytest.mark.devabs(capability="capture")
@pytest.mark.parametrize("keeper", KEEPERS)
def test_whatever_refers_to_saved_memory_keeps_it(keeper, place):
    fast = devabs.compile(Deep(0).to(place))
    for call in range(8):
        out = fast(ints(4, 16, device=place))
        saved = [t for t in out.grad_fn.saved_tensors if t.shape == (4, 16)]
        kept = KEEPERS[keeper](saved[call % len(saved)])
        want = kept.clone()
        del saved
        out.sum().backward()
        fast(ints(4, 16, device=place)).sum().backward()
        same(kept, want)
    assert fast.stats().replays >= 28


@pytest.mark.cuda
def test_a_large_layer_norm_s_backward_is_one_graph():
    """Inductor adds up both of its gradients in one kernel, and finishes the weight's with a chain of methods."""
    norm = torch.nn.LayerNorm(768, device="cuda")
    fast = devabs.compile(norm, replay="require")
    for x, weights in torch.randn(4, 2, 8192, 768, device="cuda"):
        x.requires_grad_()
        found = (torch.autograd.grad(run(x), [x, *norm.parameters()], weights) for run in (fast, norm))
        torch.testing.assert_close(*found, rtol=1e-3, atol=1e-3)
    assert (fast.stats().captures, fast.stats().replays) == (2, 6)

"""The second tier: eager's own kernels, scheduled on streams and replayed."""

import copy
import dataclasses

import pytest
import torch
from helpers import Branches, can_replay, ints, registered, same
from torch import nn

import devabs
from devabs.testing.judge import judge
from devabs.testing.rules import RULES

sim = pytest.importorskip("devabs_sim.backend")


def kinds(fast):
    return {note.kind for note in fast.stats().fallbacks} - {"one stream", "no replay"}


def convolutional():
    layers = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(72, 4)
    return nn.Sequential(*layers), (2, 3, 8, 8)


MODELS = {
    "gated": lambda: (nn.Sequential(nn.Linear(16, 32), nn.GLU(), nn.LayerNorm(16)), (4, 16)),
    "convolutions": convolutional,
    "attention": lambda: (nn.TransformerEncoderLayer(16, 2, 32, dropout=0.25), (5, 2, 16)),
}


@pytest.mark.parametrize("name", MODELS)
def test_it_gives_eagers_bits_and_is_speculated(name, devabs_device, place, inference):
    model, shape = MODELS[name]()
    fast = devabs.compile(model.eval().to(place), backend="aot_eager", fullgraph=True)
    for _ in range(6):
        assert torch.equal(fast(x := torch.randn(shape, device=place)), model(x))
    stats = fast.stats()
    assert not kinds(fast) and (not can_replay(devabs_device) or (stats.replays, stats.right_guesses) == (5, 3)), stats


@pytest.mark.parametrize("name", MODELS)
def test_training_has_eagers_gradients_statistics_and_random_numbers(name, devabs_device, place):
    model, shape = MODELS[name]()
    twin, found = copy.deepcopy(model.to(place)), []
    for run in (fast := devabs.compile(model, backend="aot_eager", fullgraph=True), twin):
        torch.manual_seed(1)
        for _ in range(4):
            run(torch.randn(shape, device=place)).square().sum().backward()
        found.append(([weight.grad for weight in run.parameters()], run.state_dict()))
    torch.testing.assert_close(*found)
    assert not can_replay(devabs_device) or fast.stats().replays >= 6


@pytest.mark.sim
def test_branches_go_on_streams_and_views_launch_nothing(inference):
    report = devabs.explain(
        lambda x, w: (x @ w.T).relu() + (x.T @ w).relu(), ints(8, 8), ints(8, 8), backend="aot_eager"
    )
    assert (report.streams, report.launches) == (2, 5)


@pytest.mark.devabs(capability="capture")
def test_a_row_of_a_cache_is_stored_where_it_is(place, inference):
    def step(cache, position, x):
        cache.index_copy_(0, position, x)
        return cache.sum(0)

    fast = devabs.compile(step, backend="aot_eager")
    for _ in range(2):
        twin = (cache := ints(8, 4, device=place)).clone()
        for at in range(4):
            given = torch.tensor([at], device=place), ints(1, 4, device=place)
            same((fast(cache, *given), cache), (step(twin, *given), twin))
    assert (fast.stats().captures, fast.stats().replays) == (1, 7)
    assert "index_put_" in devabs.explain(step, cache, *given, backend="aot_eager").source


@pytest.mark.devabs(capability="capture")
@pytest.mark.parametrize("part", ["forward", "backward"])
def test_a_graph_that_inductor_fails_on_is_replayed(part, place):
    def fail(graph):
        if any(node.name.startswith("tangents") for node in graph.nodes) == (part == "backward"):
            raise NotImplementedError("no kernel for this")

    model = Branches().to(place)
    twin, fast = copy.deepcopy(model), devabs.compile(model, options={"post_grad_custom_pre_pass": fail})
    with pytest.warns(RuntimeWarning, match="on eager's kernels, because .* no kernel for this"):
        for x in ints(4, 4, 16, device=place):
            for run in (fast, twin):
                run(x).sum().backward()
    torch.testing.assert_close([each.grad for each in model.parameters()], [each.grad for each in twin.parameters()])
    assert kinds(fast) == {"eager kernels"} and fast.stats().replays == 6


def test_inductors_options_are_refused():
    with pytest.raises(devabs.UsageError, match="does not use"):
        devabs.compile(torch.sin, backend="aot_eager", mode="max-autotune")


RNNS = {
    "lstm": lambda: nn.LSTM(8, 16, 2, batch_first=True),
    "projected": lambda: nn.LSTM(8, 16, bidirectional=True, proj_size=4),
    "gru": lambda: nn.GRU(8, 16, 2, bias=False),
    "rnn": lambda: nn.RNN(8, 16, nonlinearity="relu", bidirectional=True),
}


@pytest.mark.devabs(capability="capture")
@pytest.mark.parametrize("backend", ["inductor", "aot_eager"])
@pytest.mark.parametrize("name", RNNS)
def test_a_recurrent_network_replays_forward_and_backward(name, backend, place):
    model = RNNS[name]().to(place)
    twin, fast = copy.deepcopy(model), devabs.compile(model, backend=backend, fullgraph=True)
    for length in (5, 5, 5, 5, 9, 3, 9, 9):
        x, found = torch.randn(length, length, 8, device=place, requires_grad=True), []
        for run in (fast, twin):
            results = torch.utils._pytree.tree_leaves(run(x))
            loss = sum(each.square().sum() for each in results)
            found.append((results, torch.autograd.grad(loss, [x, *run.parameters()])))
        torch.testing.assert_close(*found, rtol=1e-3, atol=1e-3)
    stats = fast.stats()
    assert stats.graphs == 4 and stats.replays >= 10 and kinds(fast) <= {"new capture"}, stats


@pytest.mark.devabs(capability="capture")
@pytest.mark.parametrize("backend", ["inductor", "aot_eager"])
@pytest.mark.parametrize("name", ["lstm", "gru", "rnn"])
def test_a_recurrent_network_replays_under_autocast(name, backend, place, monkeypatch):
    # On some processors oneDNN has no LSTM in bfloat16, and eager raises.
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", torch.ops.mkldnn._is_mkldnn_bf16_supported())
    model = RNNS[name]().to(place)
    fast = devabs.compile(model, backend=backend, fullgraph=True)
    for _ in range(4):
        x, found = torch.randn(5, 3, 8, device=place), []
        for run in (fast, model):
            with torch.autocast(place.type, torch.bfloat16):
                results = torch.utils._pytree.tree_leaves(run(x))
            found.append((results, torch.autograd.grad(results[0].float().square().sum(), [*model.parameters()])))
        torch.testing.assert_close(*found, rtol=0.03, atol=0.03)
    assert fast.stats().replays == 6 and not kinds(fast), fast.stats()


@pytest.mark.devabs(capability="capture")
@pytest.mark.parametrize("rate", [1e-9, 0.5, 1.0])
def test_a_recurrent_network_replays_with_dropout_between_its_layers(rate, place):
    model, x = nn.LSTM(8, 8, 3, dropout=rate, bidirectional=True).to(place), torch.randn(5, 3, 8, device=place)
    fast, want = devabs.compile(model, fullgraph=True), model(x)
    with torch.no_grad():
        got = [fast(x) for _ in range(4)]
    assert fast.stats().replays == 3 and not kinds(fast), fast.stats()
    if rate == 0.5:  # Only the first layer's states come before any dropout.
        torch.testing.assert_close(got[3][1][0][:2], want[1][0][:2], rtol=1e-3, atol=1e-3)
        assert not torch.equal(got[2][0], got[3][0])
    else:
        torch.testing.assert_close(got[3], want, rtol=1e-3, atol=1e-3)
        gradients = (torch.autograd.grad(run(x)[0].sum(), [*model.parameters()]) for run in (fast, model))
        torch.testing.assert_close(*gradients, rtol=3e-3, atol=3e-3)


@pytest.mark.devabs(capability="capture")
def test_lookups_are_speculated_and_still_checked(place, inference):
    table = nn.Parameter(torch.randn(10, 4, device=place))

    def fn(words):
        rows = nn.functional.embedding(words, table)
        return rows + table[-words, torch.arange(3, device=place)][..., None], table.gather(0, words)

    fast = devabs.compile(fn, backend="aot_eager", fullgraph=True)
    for _ in range(6):
        torch.testing.assert_close(fast(words := torch.randint(10, (2, 3), device=place)), fn(words), rtol=0, atol=0)
    assert fast.stats().right_guesses == 3, fast.stats()
    if place.type == "cpu":  # A GPU would lose its context, as in eager.
        with pytest.raises((IndexError, RuntimeError), match="index"):
            fast(words + 10)


def test_a_packed_sequence_runs_in_eager_and_says_why(place):
    model, x = nn.LSTM(8, 8, 2).to(place), torch.randn(5, 3, 8, device=place)

    def fn(x):
        return model(nn.utils.rnn.pack_padded_sequence(x, [5, 3, 2]))[1][0] * 2

    fast = devabs.compile(fn)
    torch.testing.assert_close(fast(x), fn(x))
    assert "graph break" in kinds(fast)


class Vendor(sim.SimBackend):
    max_graphs = None

    @devabs.hookimpl
    def describe(self):
        return dataclasses.replace(super().describe(), name="acme", max_graphs=self.max_graphs)


class NamesAnOperator(Vendor):
    @devabs.hookimpl
    def runs_eagerly(self, operator):
        return operator in ("aten::cumsum", "aten::silu")


class HasACompiler(NamesAnOperator):
    def __init__(self):
        super().__init__()
        self.given, self.runs = [], 0

    @devabs.hookimpl
    def compile_subgraph(self, module):
        self.given.append([str(node.target) for node in module.graph.nodes if node.op == "call_function"])

        def run(*args):
            self.runs += 1
            return module(*args)

        return run


def around_a_scan(x):
    return ((x @ x).relu().cumsum(0) * 2).T + x


@pytest.mark.parametrize("fn", [around_a_scan, lambda x: nn.functional.silu(x @ x) + 1], ids=["lowered", "decomposed"])
def test_an_operator_that_a_backend_names_runs_between_graphs(fn, inference):
    with registered(NamesAnOperator):
        fast = devabs.compile(fn, device="acme")
        for x in ints(4, 8, 8):
            assert torch.equal(fast(x), fn(x))
        assert (fast.stats().captures, fast.stats().replays) == (2, 6) and "acme runs aten::" in str(
            fast.stats().fallbacks
        )
        assert "cpp_fused" in devabs.explain(lambda x: x.sin() + 1, x, device="acme").source


def test_a_backends_compiler_gets_the_runs_between_such_operators(inference):
    with registered(HasACompiler) as backend:
        fast = devabs.compile(around_a_scan, device="acme")
        for x in ints(4, 8, 8):
            same(fast(x), around_a_scan(x))
        assert fast.stats().replays == 6
    assert [len(each) for each in backend.given] == [2, 3] and "cumsum" not in str(backend.given) and backend.runs >= 8


def test_a_backend_bounds_the_count_of_graphs(inference):
    with registered(type("Bounded", (Vendor,), {"max_graphs": 2})):
        functions = [devabs.compile(lambda x, n=n: x + n, device="acme", dynamic=False) for n in range(3)]
        for n, fast in [*enumerate(functions)] * 3:
            same(fast(x := ints(4)), x + n)
        assert [fast.stats().captures for fast in functions] == [1, 1, 0]
        assert "as many captured graphs as its backend allows" in str(functions[2].stats().fallbacks)
        functions[0].release()
        functions[2](x)
        assert functions[2].stats().replays == 1


class Miscompiles(Vendor):
    @devabs.hookimpl
    def compile_subgraph(self, module):
        return lambda *args: [each.mul_(1.5) for each in module(*args)]


class ClaimsEverything(Vendor):
    @devabs.hookimpl
    def runs_eagerly(self):
        return True


@pytest.mark.parametrize(
    ("plugin", "rule", "status"),
    [
        (Miscompiles, "subgraphs_agree_with_eager", "failed"),  # Its verdict must not count for the next.
        (HasACompiler, "subgraphs_agree_with_eager", "passed"),
        (HasACompiler, "the_operators_that_run_eagerly_are_settled", "passed"),
        (ClaimsEverything, "the_operators_that_run_eagerly_are_settled", "failed"),
    ],
)
def test_the_suite_holds_a_vendor_to_its_hooks(plugin, rule, status):
    with registered(plugin):
        outcome = judge(RULES[rule], devabs.overrides.get_backend("acme"), 10)
    assert outcome.status == status, outcome


def test_a_check_of_a_number_from_data_still_raises(place):
    def fn(x):
        torch._check((count := x.sum().item()) < 10)
        return x + count

    with torch._dynamo.config.patch(capture_scalar_outputs=True):
        fast, x = devabs.compile(fn, backend="aot_eager", fullgraph=True), torch.ones(4, dtype=torch.long, device=place)
        same(fast(x), fn(x))
        with pytest.raises(RuntimeError, match="assertion"):
            fast(x * 5)

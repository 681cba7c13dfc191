"""Each compiled graph is held to eager on its first call, and at its first backward."""

import contextlib
import copy
import functools
import os
import warnings

import miscompile_cases
import pytest
import torch
from helpers import can_replay, ints, same
from torch import nn
from torch.nn import functional as F
from torch.utils._pytree import tree_leaves

import devabs
from devabs.frontend.inductor import faults, passes

PLANTED = {"cpp.inject_relu_bug_TESTING_ONLY": "accuracy", "triton.inject_relu_bug_TESTING_ONLY": "accuracy"}


@pytest.fixture(autouse=True)
def no_verdicts(monkeypatch, tmp_path):
    monkeypatch.setattr("devabs.jit.check.first_call.cache_folder", lambda: tmp_path)


def rectified(x, state):
    state.add_(1)
    return (x @ x).relu() * 2


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("dynamic", [False, True])
def test_a_planted_fault_is_caught_and_never_seen(dtype, dynamic, devabs_device, place):
    fast, state = devabs.compile(rectified, options=PLANTED, dynamic=dynamic), torch.zeros(3, device=place)
    with pytest.warns(devabs.MiscompileWarning, match=r"result 0, at .*relu\(\) \* 2.* is off by up to \d") as warned:
        for size in (8, 8, 8, 6 if dynamic else 8, 8):
            same(fast(x := ints(size, size, device=place).to(dtype), state), (x @ x).relu() * 2)
    assert [each.category for each in warned].count(devabs.MiscompileWarning) == 1 and state.tolist() == [5] * 3
    assert "eager kernels: its compiled" in str(fast.stats().fallbacks)
    assert fast.stats().replays >= 3 or not can_replay(devabs_device)


def test_the_option_turns_it_off(place):
    x = ints(8, 8, device=place)
    assert not torch.equal(devabs.compile(rectified, options=PLANTED, check=False)(x, x[0].clone()), (x @ x).relu() * 2)


def test_a_graph_with_dropout_is_checked_and_the_generator_left_alone(place):
    def fn(x):
        return F.dropout((x * 0.01).relu(), 0.1)

    x = torch.randn(64, 64, device=place)
    with pytest.warns(devabs.MiscompileWarning):
        assert devabs.compile(fn, options=PLANTED)(x).min() == 0
    found = []
    for check in (True, False):
        torch._dynamo.reset()
        torch.manual_seed(1)
        found.append((devabs.compile(fn, check=check)(x), torch.rand(3, device=place)))
    same(*found)


def test_a_wrong_backward_gives_way_to_eagers_at_once(devabs_device, place):
    def swap(graph):
        if any(node.name.startswith("tangents") for node in graph.nodes):
            for node in graph.find_nodes(op="call_function", target=torch.ops.aten.cos.default):
                node.target = torch.ops.aten.sin.default

    fast = devabs.compile(lambda x, w: (x @ w).sin(), options={"post_grad_custom_pre_pass": swap})
    weight = torch.randn(8, 8, device=place, requires_grad=True)
    with pytest.warns(devabs.MiscompileWarning, match="the gradient of w is off"):
        for x in torch.randn(5, 4, 8, device=place):
            got, want = (torch.autograd.grad(y.sum(), weight) for y in (fast(x, weight), (x @ weight).sin()))
            torch.testing.assert_close(got, want)
    assert fast.stats().replays >= 6 or not can_replay(devabs_device)


def test_a_wrong_step_changes_no_weight(place):
    def train(compile):
        torch.manual_seed(1)
        model = nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 1)).to(place)
        optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)

        def step(x):
            optimizer.zero_grad()
            (loss := model(x).square().mean()).backward()
            optimizer.step()
            return loss.detach()

        return list(map(compile(step), torch.randn(4, 4, 8, device=place))), model.state_dict()

    with pytest.warns(devabs.MiscompileWarning):
        got = train(lambda step: devabs.compile(step, options=PLANTED))
    torch.testing.assert_close(got, train(lambda step: step))


def test_an_export_is_refused(place, tmp_path):
    args = ints(8, 8, device=place), torch.zeros(3, device=place)
    with pytest.raises(devabs.ExportError, match="its compiled form is wrong"):
        devabs.export(rectified, args, tmp_path / "wrong.devabs", options=PLANTED)
    assert not args[1].any() and not (tmp_path / "wrong.devabs").exists()


def test_a_verdict_is_kept_with_the_compile(place, monkeypatch):
    args = ints(8, 8, device=place), torch.zeros(3, device=place)
    for _ in range(2):
        torch._dynamo.reset()
        with pytest.warns(devabs.MiscompileWarning):
            got = (fast := devabs.compile(rectified, options=PLANTED))(*args)
            assert not fast.stats().unchecked
        same(got, (args[0] @ args[0]).relu() * 2)
        monkeypatch.setattr("devabs.jit.check.trial.run_in_eager", None)


def test_hooks_and_statistics_see_each_call_once(place):
    model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8)).to(place)
    twin, fast, seen = copy.deepcopy(model), devabs.compile(model), []
    model[0].weight.register_hook(lambda gradient: seen.append("weight"))
    counts = []
    for x in torch.randn(3, 4, 8, device=place):
        with torch.autograd.graph.saved_tensors_hooks(lambda t: seen.append("saved") or t.detach(), lambda t: t):
            loss = fast(x).square().sum()
        loss.backward()
        twin(x)
        counts.append((seen.count("weight"), seen.count("saved")))
    torch.testing.assert_close(model.state_dict(), twin.state_dict())
    assert counts == [(n, n * counts[0][1]) for n in (1, 2, 3)] and not fast.stats().unchecked


def test_an_operator_with_effects_runs_once_and_the_statistics_say_so(place):
    calls = []

    @torch.library.custom_op("first_call::counted", mutates_args=())
    def counted(x: torch.Tensor) -> torch.Tensor:
        calls.append(1)
        return x.clone()

    counted.register_fake(lambda x: torch.empty_like(x))

    def fn(x):
        with torch.autocast(place.type, torch.bfloat16):
            return counted(x) + 1

    (fast := devabs.compile(fn))(ints(4, device=place))
    assert len(calls) == 1 and fast.stats().unchecked == ("first_call::counted may have effects",)
    assert not torch.is_autocast_enabled(place.type)


@pytest.mark.sim
def test_without_room_it_says_so():
    with pytest.importorskip("devabs_sim").free_memory(1 << 10):
        (fast := devabs.compile(lambda x: x.add_(1)))(x := torch.zeros(1024))
    assert x.tolist() == [1] * 1024 and "no room" in fast.stats().unchecked[0]


class Routed(nn.Module):
    def __init__(self):
        super().__init__()
        self.before, self.gate, self.experts = (
            nn.Linear(32, 32),
            nn.Linear(32, 16),
            nn.Parameter(torch.randn(16, 32, 32)),
        )

    def forward(self, x):
        hidden = F.layer_norm(F.gelu(self.before(x)) * 1.1 + x, [32])
        shares, chosen = self.gate(hidden).softmax(-1).topk(2)
        mixed = (torch.einsum("td,tkde->tke", hidden, self.experts[chosen]) * shares[..., None]).sum(1)
        return mixed, chosen, mixed.argmax(-1), (mixed - mixed.mean()).sum()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.long("cpu")
def test_ties_routing_and_cancellation_are_no_alarm(dtype, place):
    fast = devabs.compile(Routed().to(place, dtype))
    mixed, *_ = fast(torch.randn(2048, 32, device=place, dtype=dtype))
    mixed.float().square().mean().backward()
    assert not fast.stats().unchecked and "eager" not in str(fast.stats().fallbacks)


@pytest.mark.parametrize(
    "case",
    [
        "beams_are_reordered_after_a_cache_write",
        "snapshot_of_a_written_buffer_stays_apart",
        "attention_works_along_other_axes",
        "running_centre_is_updated_after_its_use",
        "target_network_lags_by_one_step",
    ],
)
def test_a_known_fault_is_caught_with_its_fix_taken_out(case, place, monkeypatch):
    monkeypatch.setattr(passes, "_FOR_ANY_GRAPH", [])
    monkeypatch.setitem(passes._BY_SETTING, "joint_custom_pre_pass", [])
    monkeypatch.setattr(faults, "avoided", lambda: torch.compiler.config.patch(force_disable_caches=True))
    run = functools.partial(getattr(miscompile_cases, case), devabs, place)
    with contextlib.suppress(AssertionError):
        run(functools.partial(devabs.compile, check=False))
        pytest.skip("this torch does not have the fault")
    torch._dynamo.reset()
    with pytest.warns(devabs.MiscompileWarning):
        run(devabs.compile)


def modules():
    try:
        from torch.testing._internal.common_modules import module_db
    except ImportError as error:
        return [pytest.param(None, marks=pytest.mark.skip(reason=f"torch's module_db needs {error.name}"))]
    return [pytest.param(info, id=info.name) for info in module_db]


@pytest.mark.long
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("info", modules() if os.environ.get("DEVABS_MODULE_DB") else [])
def test_no_false_alarm_on_torchs_own_modules(info, dtype, place):
    """DEVABS_MODULE_DB=1 turns this on, since importing that list changes torch's settings for the whole process."""
    *_, sample = info.module_inputs_func(info, str(place), dtype, requires_grad=True, training=True)
    made, given = sample.constructor_input, sample.forward_input
    try:
        module = info.module_cls(*made.args, **made.kwargs).to(place, dtype)
        module(*given.args, **given.kwargs)
    except (RuntimeError, NotImplementedError) as error:
        pytest.skip(f"eager refuses it: {error}")
    fast = devabs.compile(module)
    with warnings.catch_warnings(record=True, action="always", category=devabs.MiscompileWarning) as warned:
        results = tree_leaves(fast(*given.args, **given.kwargs))
        if recorded := [each for each in results if getattr(each, "requires_grad", False)]:
            torch.autograd.backward(recorded, [torch.randn_like(each) for each in recorded])
    assert all("may have effects" in reason for reason in fast.stats().unchecked)
    if any(each.category is devabs.MiscompileWarning for each in warned):  # Inductor does get one of them wrong.
        theirs = tree_leaves(torch.compile(module)(*given.args, **given.kwargs))[0]
        assert (theirs - results[0]).norm() > results[0].norm() / 10


def test_a_function_of_the_users_that_is_allowed_in_the_graph_is_not_run_again(place):
    given = []

    @torch.compiler.allow_in_graph
    def noting(x):
        given.append(type(x))
        return x + 1

    (fast := devabs.compile(lambda x: noting(x) * 2))(ints(4, device=place))
    assert torch.Tensor not in given and fast.stats().unchecked == ("noting may have effects",)


@pytest.mark.long("cpu")
def test_checkpoints_and_custom_functions_are_checked(place):
    class Twice(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.relu() * 2)
        backward = staticmethod(lambda ctx, gradient: gradient * 2)

    def fn(x):
        return torch.utils.checkpoint.checkpoint(torch.sin, Twice.apply(x), use_reentrant=False)

    with pytest.warns(devabs.MiscompileWarning):
        fast = devabs.compile(fn, options=PLANTED, fullgraph=True)
        torch.testing.assert_close(fast(x := torch.randn(8, device=place, requires_grad=True)), fn(x))


def test_a_verdict_is_found_though_the_graph_is_compiled_again(place, monkeypatch):
    args = ints(8, 8, device=place), torch.zeros(3, device=place)
    for _ in range(2):
        torch._dynamo.reset()
        fast = devabs.compile(rectified, options={"fx_graph_cache": False})
        fast(*args)
        monkeypatch.setattr("devabs.jit.check.trial.run_in_eager", None)
    assert not fast.stats().unchecked

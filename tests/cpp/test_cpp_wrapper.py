"""``wrapper="cpp"``."""

import contextlib
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from broken_backends import Threads
from helpers import Branches, ints, late, registered, run_python, same

import devabs
from devabs.overrides import get_backend
from devabs.testing.judge import judge
from devabs.testing.rules import RULES

CPP = {"wrapper": "cpp", "replay": False}
each_cpp_backend = pytest.mark.devabs(capability="cpp")


def reasons(fast):
    return [note.reason for note in fast.stats().fallbacks if note.kind == "python wrapper"]


@each_cpp_backend
def test_branches_at_changing_sizes_have_the_python_wrappers_bits(place, inference):
    model = Branches().to(place)
    fast = devabs.compile(model, streams=3, dynamic=True, own_kernels=False, **CPP)
    python = devabs.compile(model, streams=1, dynamic=True, replay=False)
    kept = [(fast(x := torch.randn(rows, 16, device=place)), python(x)) for rows in (3, 7, 2, 12, 7)]
    same(*zip(*kept))
    assert fast.stats().graphs == 1 and not reasons(fast)


@each_cpp_backend
def test_the_report_shows_the_cpp_of_the_same_plan(place, inference):
    model, x = Branches().to(place), ints(4, 16, device=place)
    options = {"streams": 3, "replay": False, "own_kernels": False}
    cpp, python = (devabs.explain(model, x, wrapper=kind, **options) for kind in ("cpp", "python"))
    assert cpp.source.startswith("// ") and "void call(" in cpp.source and "def call" in python.source
    assert (cpp.streams, cpp.launches) == (python.streams, python.launches) and cpp.streams == 3


def arithmetic(x, y):
    rows = x.shape[0]
    return x[: rows // 2 + rows % 3].sum(0) * (rows / 4), y.new_ones(max(rows - 5, 1)), rows * 2


def data_dependent(x, y):
    return x[x > 0].sum() + y.nonzero().sum(), x.new_ones(int(y.abs().max().long().item() + 1))


def writing(x, y):
    x.add_(y @ y[:4, :4])
    return x.view(torch.int32) + 1, x.t()


def several_results(x, y):
    values, order = torch.sort(x, dim=0, stable=True)
    return torch.cat([values, y]).cumsum(0), order, torch.topk(y, 2).values, None


def dividing(x, y):
    return x.long() // (y.abs().long() + 1), x @ y.T


@each_cpp_backend
@pytest.mark.parametrize("fn", [arithmetic, data_dependent, writing, several_results, dividing])
def test_what_a_wrapper_can_hold(fn, place):
    fast = devabs.compile(fn, streams=2, dynamic=True, fullgraph=True, **CPP)
    for rows in (6, 9, 5):
        inputs = ints(rows, 4, device=place), ints(rows, 4, device=place)
        copies = [tensor.clone() for tensor in inputs]
        same((fast(*inputs), inputs), (fn(*copies), copies))
    assert not reasons(fast)


@each_cpp_backend
def test_gradients(place):
    model = Branches().to(place)
    fast = devabs.compile(model, streams=3, **CPP)
    for _ in range(3):
        x = ints(4, 16, device=place)
        same(*(torch.autograd.grad(run(x).square().sum(), list(model.parameters())) for run in (fast, model)))
    assert fast.stats().graphs == 2 and not reasons(fast)


@each_cpp_backend
def test_calls_from_several_threads(devabs_device, place, inference):
    model = Branches().to(place)
    fast = devabs.compile(model, device=devabs_device, streams=3, **CPP)
    inputs = [ints(4, 16, device=place) for _ in range(24)]
    with ThreadPoolExecutor(4, initializer=torch.set_grad_enabled, initargs=(False,)) as pool:
        same([fast(inputs[0]), *pool.map(fast, inputs[1:])], list(map(model, inputs)))


@torch.library.custom_op("devabs_tests::picky_with_text", mutates_args=())
def picky(x: torch.Tensor, text: str) -> torch.Tensor:
    if x.sum() < 0:
        raise KeyError(text)
    return x.clone()


picky.register_fake(lambda x, text: torch.empty_like(x))


@each_cpp_backend
def test_an_operators_exception_and_its_text_arrive_whole(place):
    text = '*/ "); exit(3); // \\\n ñ'
    fast = devabs.compile(lambda x: late(x @ x) + picky(x @ x.T * x[0, 0], text), streams=2, **CPP)
    with devabs.stream(stream := devabs.Stream()):
        good = torch.ones(4, 4, device=place)
        for _ in range(2):
            same(fast(good), good * 8)
        with pytest.raises(KeyError) as raised:
            fast(-good)
        assert raised.value.args == (text,) and devabs.current_stream() == stream
        same(fast(good), good * 8)
    assert not reasons(fast)


@pytest.mark.cpu
@pytest.mark.parametrize("streams", [1, 2])
def test_a_kernels_error_is_raised(streams):
    fast = devabs.compile(lambda x, index: (late(x @ x), (x @ x.T)[index] + 1), streams=streams, **CPP)
    x = ints(4, 4)
    with pytest.raises((RuntimeError, IndexError), match="out of bounds"):
        fast(x, torch.tensor([1, 9]))
    same(fast(x, torch.tensor([1, 3]))[1], (x @ x.T)[[1, 3]] + 1)


@pytest.mark.cpu
@pytest.mark.parametrize("wrapper", ["cpp", "python"])
def test_other_threads_run_during_a_kernel(wrapper):
    """Only a thread that holds the GIL in the middle of the kernel can see its first store without its last."""
    fast = devabs.compile(lambda x, y: x.copy_(y.expand_as(x)), wrapper=wrapper, replay=False)
    x, done, seen = torch.zeros(1 << 25), threading.Event(), []
    cells = memoryview(x.numpy())

    def watch():
        while not done.is_set():
            if cells[0] > cells[-1]:
                seen.append(True)

    fast(x, torch.zeros(1))
    (watcher := threading.Thread(target=watch)).start()
    for value in range(1, 40):
        fast(x, torch.tensor([float(value)]))
    done.set()
    watcher.join()
    assert bool(seen) == (wrapper == "cpp")


@pytest.mark.cpu
def test_a_child_of_fork_gets_threads_of_its_own():
    script = """
        import os, torch, devabs
        torch.set_num_threads(1)
        fn = lambda x: (x @ x) @ (x.T @ x)
        fast, x = devabs.compile(fn, streams=2, wrapper="cpp", replay=False), torch.ones(4, 4)
        fast(x)
        if not os.fork():
            os._exit(int(not torch.equal(fast(x), fn(x))))
        assert os.wait()[1] == 0
    """
    run_python(script, timeout=500)


class Logging:
    """A device that does its work at once, and has no C++ of its own, so the C ABI's is written."""

    def __init__(self):
        self.log, self.made, self.current = [], 0, "default"

    @devabs.hookimpl
    def describe(self):
        return devabs.BackendInfo("logging", torch_device="cpu")

    @devabs.hookimpl
    def device_count(self):
        return 1

    @devabs.hookimpl
    def new_stream(self):
        self.made += 1
        return f"side {self.made}"

    @devabs.hookimpl
    def current_stream(self):
        return self.current

    @devabs.hookimpl
    def set_stream(self, stream):
        self.current = stream
        self.log.append(("set", stream))

    @devabs.hookimpl
    def new_event(self):
        return []

    @devabs.hookimpl
    def record_event(self, event, stream):
        self.log.append(("record", stream))
        event[:] = [len(self.log)]

    @devabs.hookimpl
    def wait_event(self, stream, event):
        self.log.append(("wait", stream, *event))

    @devabs.hookimpl
    def query_event(self):
        return True

    @devabs.hookimpl
    def synchronize_event(self):
        pass

    @devabs.hookimpl
    def synchronize_device(self):
        pass

    @devabs.hookimpl
    def cpp_preamble(self):
        return ""


def test_the_default_text_calls_the_same_hooks_as_python(inference):
    model, logs = Branches(), {}
    with registered(Logging()) as backend:
        for wrapper in ("python", "cpp"):
            fast = devabs.compile(model, device="logging", streams=3, replay=False, wrapper=wrapper)
            fast(ints(4, 16))
            backend.log.clear()
            same(fast(x := ints(4, 16)), model(x))
            logs[wrapper] = list(backend.log)
            assert not reasons(fast)
    assert logs["cpp"] == logs["python"] and {entry[0] for entry in logs["cpp"]} == {"set", "record", "wait"}


def test_the_suite_catches_text_that_does_not_wait():
    class Hasty(Threads):
        @devabs.hookimpl
        def cpp_wait_event(self):
            return ""

    with registered(Hasty):
        outcome = judge(RULES["branches_in_cpp_agree_with_eager"], get_backend("broken"), 30)
    assert outcome.status == "failed" and "cpp_wait_event" in outcome.message


@pytest.mark.sim
def test_a_backend_without_the_capability_says_so():
    with pytest.raises(devabs.DeviceError, match="'sim' backend writes no C"):
        devabs.compile(torch.sin, device="sim", wrapper="cpp")
    with devabs.device_guard("sim"), pytest.raises(devabs.DeviceError, match="'sim' backend writes no C"):
        devabs.compile(lambda x: x.sin(), wrapper="cpp")(torch.ones(2))
    with pytest.raises(devabs.UsageError, match="'python' or 'cpp'"):
        devabs.compile(torch.sin, wrapper="c++")


class Listener:
    @devabs.hookimpl(wrapper=True)
    def launch(self):
        return (yield)


def branching(x):
    return torch.cond(x.sum() > 0, lambda x: x @ x, lambda x: x + 1, (x,))


@pytest.mark.cpu
@pytest.mark.parametrize(
    ("fn", "cause", "why"),
    [
        (branching, contextlib.nullcontext, "has no form in C++"),
        (lambda x: x @ x, lambda: registered(Listener, wraps="cpu"), "a plugin wraps hooks"),
    ],
)
def test_python_takes_over_visibly(fn, cause, why):
    with cause():
        fast = devabs.compile(fn, **CPP)
        same(fast(x := ints(4, 4).abs()), x @ x)
    assert why in reasons(fast)[0]


@pytest.mark.cpu
def test_a_failing_compiler_is_reported(monkeypatch):
    devabs.compile(fn := lambda x: x @ x @ x.T, replay=False)(x := ints(5, 5))
    monkeypatch.setitem(os.environ, "CXX", "false")
    same((fast := devabs.compile(fn, **CPP))(x), fn(x))
    assert "does not compile" in reasons(fast)[0]

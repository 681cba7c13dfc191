"""What a user is told: the verdict of ``stats``, the warnings about speed, and the line of progress."""

import inspect
import io
import logging
import pickle
import statistics
import threading
import time
import warnings

import pytest
import torch
from helpers import ints, late, same

import devabs

pytestmark = pytest.mark.devabs(capability="capture")


@pytest.fixture
def told():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield lambda: [str(each.message) for each in caught if each.category is devabs.PerformanceWarning]


def called(fn, place, times, **options):
    fast = devabs.compile(fn, **options)
    for _ in range(times):
        same(fast(x := ints(4, 8, device=place)), fn(x))
    return fast


def printed(fast):
    return " ".join(str(devabs.stats(fast)).split())


def line_with(text, fn):
    lines, first = inspect.getsourcelines(fn)
    return f"{__file__}:{first + next(number for number, line in enumerate(lines) if text in line)}"


def healthy(x):
    return (x * 2).relu()


def branches(x):
    y = x.abs() + 1
    if y.sum() > 0:
        y = y * 2
    return y + 1


def reads(x):
    y = x.abs() + 1
    return y * len(y.tolist())


def selects(x):
    y = x.abs() + 1
    return y[y > 0] * 2


def prints(x):
    y = x.abs() + 1
    print(end="")
    return y * 2


def reads_in_a_loop(x):
    for _ in range(2):
        x = x + x.sum().item()
    return x


def test_a_healthy_function_has_a_verdict_and_nothing_else(place, told):
    assert str(devabs.compile(healthy).stats()) == "It has not been called."
    start, stats = time.monotonic(), called(healthy, place, 100).stats()
    assert 0 < stats.compile_seconds < time.monotonic() - start
    assert str(stats).startswith(f"Of 100 calls, 99% were replayed and {stats.right_guesses}% speculated. Compiling")
    assert "\n" not in str(stats) and stats.right_guesses > 90 and not told()


def test_steady_calls_add_nothing_to_the_time_of_compiling(place):
    before = (fast := called(healthy, place, 5)).stats().compile_seconds
    fast(ints(4, 8, device=place))
    assert fast.stats().compile_seconds == before


@pytest.mark.parametrize(
    ("fn", "text", "what", "remedy"),
    [
        (branches, "if y", "Python branches on a tensor's value", "torch.where"),
        (reads, "tolist", "Python reads a tensor's value", "read it after the call"),
        (selects, "y > 0", "the size of a result depends", "mask with"),
        (prints, "print(end", "it prints", "after the call"),
    ],
)
def test_a_graph_break_has_its_line_and_its_remedy(fn, text, what, remedy, place, told):
    for fast in (called(fn, place, 40), called(fn, place, 3)):  # The second finds its code in Dynamo's cache.
        assert all(part in printed(fast) for part in (f"graph break {what}", line_with(text, fn), remedy)), fast.stats()
    assert not told() and "Dynamo" not in printed(fast)
    assert pickle.loads(pickle.dumps(found := fast.stats().fallbacks[0])).advice == found.advice


def test_a_frame_that_was_given_up_on_for_another_function_is_named_too(place):
    for outer in (lambda x: reads_in_a_loop(x + 1) * 2, lambda x: reads_in_a_loop(x - 1) * 3):
        assert "reads_in_a_loop runs in eager" in printed(called(outer, place, 3))


def test_a_function_that_runs_in_eager_warns_once_with_the_cause(place, told):
    fast = called(reads_in_a_loop, place, 20)
    assert not told()
    for _ in range(100):
        fast(ints(4, 8, device=place))
    (message,) = told()
    assert all(part in message for part in ("'reads_in_a_loop'", "reads a tensor's value", __file__, "after the call"))
    assert "0% were replayed" in printed(fast) and printed(fast).count("remedy") == 1


def test_a_function_that_stops_replaying_warns_and_a_few_misses_do_not(place, told):
    (fast := called(healthy, place, 5, dynamic=False)).freeze()
    for number in range(300):
        fast(ints(4 + (number % 3 == 0), 8, device=place))
    assert not told()
    for _ in range(40):
        fast(ints(5, 8, device=place))
    assert ["before freeze()" in message for message in told()] == [True]


@pytest.mark.parametrize("how", ["no replay", "no graphs", "switched off"])
def test_nobody_is_warned_of_what_they_asked_for(how, place, told):
    if how == "switched off":
        with torch.compiler.set_stance("force_eager"):
            fast = called(branches, place, 80)
    elif how == "no graphs":
        with devabs.device_guard("cpu"):
            fast = called(branches, "cpu", 80, wrapper="python")
    else:
        fast = called(branches, place, 80, replay=False)
    assert not told() and (how == "no graphs" or fast.stats().replayed_calls == 0)


class Tagged(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = torch.nn.Identity()
        self.inner.tag = ""

    def forward(self, x):
        return x * len(self.inner.tag)


def test_a_function_that_keeps_compiling_names_the_variable(place, told):
    fast = devabs.compile(model := Tagged(), backend="aot_eager")
    for number in range(6):
        model.inner.tag += "a"
        same(fast(x := ints(4, device=place)), model(x))
        assert len(told()) == (number >= 3)
    assert "'Tagged': self.inner.tag keeps changing" in told()[0] and "recompile self.inner.tag" in printed(fast)


@pytest.mark.parametrize("dynamic", [None, False])
def test_sizes_are_named_only_where_they_may_not_vary(dynamic, place, told):
    fast = devabs.compile(healthy, backend="aot_eager", dynamic=dynamic)
    for sizes in [(2, 9), (3, 9), (4, 9), (5, 9), (5, 7), (1, 7), (1, 1)]:
        fast(ints(*sizes, device=place))
    assert ["x.size(0) keeps changing" in each and "dynamic=False" in each for each in told()] == [True] * (
        dynamic is False
    )


def test_a_loop_over_a_data_loader_is_told_to_stay_outside(place):
    def epoch(loader):
        return [x.to(place) * 2 for x in loader]

    (fast := devabs.compile(epoch))(torch.utils.data.DataLoader(ints(4, 8), 2))
    assert "Compile the step, and keep the loop outside" in printed(fast) and "dynamo_resume" not in printed(fast)


def test_a_break_in_a_library_is_shown_at_the_user_s_line(place):
    def counts(x):
        return x * statistics.median(x[0])

    text = printed(called(counts, place, 1))
    assert line_with("median", counts) in text and "a library's code" in text


def test_it_says_why_calls_are_not_speculated(place):
    weight, holder = ints(8, 8, device=place).requires_grad_(), {}

    def after_python(x):
        print(end="")
        return x * 2

    def from_elsewhere(x):
        return holder["x"] * 2

    cases = {"saves tensors": lambda x: (x @ weight).relu(), "in Python before": after_python}
    for why, fn in (cases | {"not among the call's arguments": from_elsewhere}).items():
        fast = devabs.compile(fn)
        for _ in range(8):
            holder["x"] = ints(4, 8, device=place)
            fast(holder["x"] + 1)
        assert why in printed(fast).partition("not speculated")[2], fast.stats()
    assert called(healthy, place, 8, speculate=False).stats().unspeculated == ("speculate=False",)


def test_many_causes_make_a_short_table(place):
    source = "def fn(x):\n" + "    x = x + 1\n    print(end='')\n" * 7 + "    return x + 1"
    exec(compile(source, "many.py", "exec"), scope := {})
    lines = str(called(scope["fn"], place, 3, backend="aot_eager").stats()).splitlines()
    assert len(lines) < 18 and "3 more are in .fallbacks" in "".join(lines) and "many.py:3" in lines[2]


def test_explain_opens_with_the_verdict(place, tmp_path):
    report = devabs.explain(branches, ints(4, 8, device=place))
    report.save(page := tmp_path / "plan.html")
    assert "Compiling took" in str(report).splitlines()[0] and "Python branches" in str(report).splitlines()[1]
    assert "Python branches" in page.read_text("utf-8")


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.mark.parametrize("where", ["terminal", "log", "silenced", "quick"])
def test_a_long_compile_shows_its_stage(where, place, monkeypatch, caplog):
    @torch.compiler.assume_constant_result
    def slowly():
        time.sleep(0.6)
        return 2

    monkeypatch.setattr("devabs.report.progress._QUIET", 1e4 if where == "quick" else 0.1)
    monkeypatch.setattr("sys.stderr", screen := io.StringIO() if where == "log" else Terminal())
    monkeypatch.setenv("DEVABS_PROGRESS", "0" if where == "silenced" else "1")
    with caplog.at_level(logging.INFO, "devabs"):
        devabs.compile(lambda x: x * slowly(), name="two\nlines")(ints(4, device=place))
    text, shown = "devabs is compiling 'two\\nlines': tracing", screen.getvalue()
    assert (f"\r{text}" in shown, text in caplog.messages) == (where == "terminal", where == "log")
    if where == "terminal":
        assert "\n" not in shown and shown.endswith(" \r") and not shown.split("\r")[-2].strip()
    assert not any(each.name == "devabs progress" for each in threading.enumerate())


def test_explain_divides_a_steady_call_between_host_and_device(devabs_device, tmp_path):
    def steady(fn):
        report = devabs.explain(fn, torch.ones(4, device=devabs_device.torch_device), calls=12)
        report.save(tmp_path / "page.html")
        assert str(report).startswith("Of 12 calls") and "A steady call takes" in (tmp_path / "page.html").read_text()
        return report.steady

    pause = torch.compiler.disable(lambda: time.sleep(0.01))
    assert steady(lambda x: (pause(), x + 1)).host >= 10_000
    assert sum(steady(lambda x: late(x) + 1)) >= 1_000
    assert devabs.explain(lambda x: x + 1, torch.ones(4, device=devabs_device.torch_device)).steady is None

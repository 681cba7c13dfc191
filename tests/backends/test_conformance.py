"""The conformance suite: our backends keep its rules, and it catches backends that do not."""

import pytest
from broken_backends import BROKEN, Bound, TakesTurns, Threads, WaitDoesNothing
from helpers import command, registered

from devabs.backends import accelerator
from devabs.backends.cuda import driver
from devabs.backends.cuda.rocm import Rocm
from devabs.backends.generic import GenericModule
from devabs.backends.torch_device import TorchDeviceBackend
from devabs.overrides.validate import SPECS
from devabs.testing import Conformance
from devabs.testing.rules import RULES


class Proven(Conformance):
    must_prove = True


@pytest.mark.cpu
class TestCpu(Proven):
    backend = "cpu"


@pytest.mark.sim
class TestSim(Proven):
    backend = "sim"


@pytest.mark.sycl
class TestSycl(Proven):
    backend = "sycl"


@pytest.mark.cuda
class TestCuda(Proven):
    backend = "cuda"


@pytest.mark.xpu
class TestXpu(Proven):
    backend = "xpu"


@pytest.mark.mps
class TestMps(Conformance):
    backend = "mps"


@pytest.mark.cuda
class CudaStandingIn(Proven):
    backend = "vendor"

    @pytest.fixture(autouse=True)
    def vendor(self):
        with registered(type("Vendor", (self.base,), {"name": "vendor", "device_type": "cuda", **self.members})):
            yield


class TestAVendorsModule(CudaStandingIn):
    base, members = TorchDeviceBackend, {}


class TestTheGenericApiAlone(CudaStandingIn):
    base = property(lambda self: accelerator.base_for("cuda"))
    members = {"module": GenericModule("cuda")}  # noqa: RUF012


class TestRocmsCode(CudaStandingIn):
    """All but its one call of HIP."""

    base, members = Rocm, {"new_raw_stream": staticmethod(driver.new_stream)}


def test_every_hook_has_a_rule():
    assert {hook for rule in RULES.values() for hook in rule.hooks} == SPECS.keys()


def failures(hook=None, **settings):
    suite = type("Suite", (Conformance,), {"backend": "broken", "timeout": 3, **settings})()
    for name in [name for name, rule in RULES.items() if "compile" not in rule.needs and hook in (None, *rule.hooks)]:
        try:
            getattr(suite, f"test_{name}")()
        except (pytest.skip.Exception, pytest.xfail.Exception):
            continue
        except pytest.fail.Exception as failure:
            yield str(failure)


@pytest.mark.parametrize("plugin", BROKEN, ids=lambda plugin: plugin.__name__)
def test_a_broken_backend_is_caught_and_its_hook_named(plugin):
    with registered(plugin):
        message = next(m for m in failures(plugin.blamed) if plugin.blamed in m.partition(":")[0].split(" or "))
    assert ". Rule: " in message


def test_a_sound_bound_replay_passes():
    with registered(Bound) as backend:
        suite = type("Suite", (Conformance,), {"backend": "broken"})()
        suite.test_a_launch_copies_and_then_runs()
        suite.test_a_launch_refuses_another_stream_and_a_capture()
    assert backend.launches == 3


def test_empty_waits_on_queues_that_take_turns_are_unproven():
    with registered(TakesTurns):
        suite = type("Suite", (Conformance,), {"backend": "broken"})()
        with pytest.raises(pytest.skip.Exception, match="unproven"):
            suite.test_a_wait_orders_two_streams()
        suite.must_prove = True
        with pytest.raises(pytest.fail.Exception, match="unproven"):
            suite.test_a_wait_orders_two_streams()


def test_known_failures_are_strict():
    known = {"a_wait_orders_two_streams": "not written yet"}
    with registered(Threads):
        assert list(failures("wait_event", known_failures=known)) == [
            "It is listed as a known failure, and passes. Unlist it."
        ]
    with registered(WaitDoesNothing), pytest.raises(pytest.xfail.Exception, match="not written yet"):
        type("Suite", (Conformance,), {"backend": "broken", "known_failures": known})().test_a_wait_orders_two_streams()


@pytest.mark.parametrize(
    ("arguments", "status", "expected"),
    [
        ("sim --only replay_runs", 0, "capture               yes       1 passed"),
        ("broken_backends:WaitDoesNothing --only a_wait_orders_two_streams", 1, "wait_event: the consumer ran before"),
        (
            "broken_backends:TimeInSeconds --only by_codegen_elapsed_time "
            "--known-failure time_is_in_milliseconds_by_codegen_elapsed_time",
            0,
            "timing                partly    1 known failure",
        ),
        ("broken_backends:Hangs --only by_codegen_synchronize_stream --timeout 2", 1, "it hangs"),
        ("broken_backends:Crashes --only by_codegen_native_handle", 1, "native_handle: it ended the process"),
        ("broken_backends:TakesTurns --only a_wait_orders_two_streams", 0, "breaks no rule, and 2 are unproven"),
        ("broken_backends:TakesTurns --only a_wait_orders_two_streams --must-prove", 1, "breaks 2 of 2 rules"),
        ("cpu --no-compile --only agree_with_eager", 1, "No rule ran"),
        ("cpu --only capture", 1, "No rule ran"),
        ("cpu --known-failure a_wait", 2, "no rule 'a_wait'"),
        ("nothing", 2, "Unknown device 'nothing'"),
    ],
    ids=[
        "passes",
        "fails",
        "known",
        "hangs",
        "crashes",
        "unproven",
        "must prove",
        "no compile",
        "all skipped",
        "unknown rule",
        "unknown backend",
    ],
)
def test_the_check_command(arguments, status, expected):
    done = command("check", *arguments.split())
    assert done.returncode == status and expected in done.stdout, done.stdout

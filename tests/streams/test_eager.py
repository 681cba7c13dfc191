"""Streams, events and guards outside compiled code. The conformance suite covers each backend's hooks."""

import gc
import multiprocessing
import threading
import time
import weakref

import pytest
import torch
from helpers import ints, late, run_python, same

import devabs


def test_the_default_is_never_a_simulator():
    assert devabs.current_device() == ("cuda:0" if torch.cuda.is_available() else "cpu")


def test_contexts_nest_re_enter_and_restore_after_an_exception(devabs_device):
    main, a, b = devabs.current_stream(), devabs.Stream(), devabs.Stream()
    context = devabs.stream(a)
    with pytest.raises(KeyError), context:
        with b, devabs.stream(None):
            assert devabs.current_stream() == b != a
            with context:
                assert devabs.current_stream() == a
            assert devabs.current_stream() == b
        raise KeyError
    assert devabs.current_stream() == main and len({main, devabs.current_stream(), a}) == 2


def test_an_eager_operator_runs_after_the_streams_queued_work(place):
    side, x, y = devabs.Stream(), ints(8, device=place), torch.zeros(8, device=place)
    side.wait_stream(devabs.current_stream())
    side.launch(lambda: y.copy_(late(x)))
    with side:
        same(y + 1, x + 1)


def test_waiting_orders_the_current_stream(place):
    side, x, y = devabs.Stream(), ints(8, device=place), torch.zeros(8, device=place)
    side.wait_stream(devabs.current_stream())
    side.launch(lambda: y.copy_(late(x)))
    side.record_event().wait()
    same(y, x)


@pytest.mark.sim
def test_a_stream_makes_its_device_current():
    outside, stream = devabs.current_device(), devabs.Stream("sim:1")
    with devabs.device_guard("sim:0"):
        with stream:
            assert devabs.current_device() == "sim:1" == stream.device == devabs.Stream().device
            assert devabs.current_stream("sim:0") == devabs.default_stream("sim:0")
        assert devabs.current_device() == "sim:0"
    assert devabs.current_device() == outside


@pytest.mark.sim
def test_guards_and_streams_belong_to_their_thread():
    seen = []
    with devabs.Stream("sim:1"):
        thread = threading.Thread(target=lambda: seen.extend([devabs.current_device(), devabs.current_stream("sim:1")]))
        thread.start()
        thread.join()
    assert seen[0].type != "sim" and seen[1] == devabs.default_stream("sim:1")


@pytest.mark.cpu
class TestCpuStreams:
    def test_they_are_threads_that_run_side_by_side(self):
        meeting, threads = threading.Barrier(2, timeout=30), []
        for stream in (devabs.Stream("cpu"), devabs.Stream("cpu")):
            stream.launch(lambda: (meeting.wait(), threads.append(threading.get_ident())))
        devabs.synchronize("cpu")
        assert len({*threads, threading.get_ident()}) == 3

    @pytest.mark.parametrize(
        "wait",
        [
            lambda s: s.synchronize(),
            lambda s: s.record_event().synchronize(),
            lambda s: devabs.synchronize("cpu"),
            lambda s: devabs.current_stream("cpu").wait_stream(s),
            lambda s: s.__enter__(),
        ],
    )
    def test_an_exception_reaches_the_caller_once(self, wait):
        stream, main, done = devabs.Stream("cpu"), devabs.current_stream("cpu"), []
        stream.launch(lambda: time.sleep(0.02) or 1 / 0)
        with pytest.raises(ZeroDivisionError):
            wait(stream)
        stream.launch(done.append, 1)
        devabs.synchronize("cpu")
        assert done == [1] and devabs.current_stream("cpu") == main

    def test_a_dropped_stream_still_reports_its_exception(self):
        devabs.Stream("cpu").launch(lambda: 1 / 0)
        time.sleep(0.05)
        gc.collect()
        with pytest.raises(ZeroDivisionError):
            devabs.synchronize("cpu")

    def test_a_launch_has_the_callers_modes(self):
        stream, seen = devabs.Stream("cpu"), []
        with torch.inference_mode(), torch.autocast("cpu"):
            stream.launch(lambda: seen.append((torch.is_inference_mode_enabled(), (ints(2, 2) @ ints(2, 2)).dtype)))
        stream.launch(lambda: seen.append((torch.is_grad_enabled(), devabs.current_stream() == stream)))
        stream.synchronize()
        assert seen == [(True, torch.bfloat16), (True, True)]

    def test_the_thread_ends_with_the_stream(self):
        stream, threads = devabs.Stream("cpu"), []
        stream.launch(lambda: threads.append(threading.current_thread()))
        stream.synchronize()
        reference = weakref.ref(stream)
        del stream
        gc.collect()
        threads[0].join(30)
        assert reference() is None and not threads[0].is_alive()

    @pytest.mark.filterwarnings("ignore:.*fork")
    def test_they_work_in_a_forked_child(self):
        stream = devabs.Stream("cpu")
        stream.launch(int)
        stream.synchronize()
        child = multiprocessing.get_context("fork").Process(target=lambda: (stream.launch(int), stream.synchronize()))
        child.start()
        child.join(30)
        child.kill()
        assert child.exitcode == 0


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda: devabs.Stream("tpu"), r"Unknown device 'tpu'\. Use one of .*cpu"),
        (lambda: devabs.Stream("cpu:3"), "no cpu:3. Use an index from 0 to 0"),
        (lambda: devabs.device_guard("cpu:-1"), "Write 'name' or 'name:index'"),
        (lambda: devabs.set_device(1.5), "not float"),
        (lambda: devabs.Stream("cpu", priority="high"), "is an integer"),
        (lambda: devabs.stream("cpu"), r"Expected a stream but got str.*devabs\.Stream\(\)"),
        (lambda: devabs.Stream().wait_event(devabs.Stream()), "Expected an event but got Stream"),
        (lambda: devabs.Event().elapsed_time(devabs.Event()), r"Event\(enable_timing=True\)"),
        (lambda: devabs.Event(True).elapsed_time(devabs.Event(True)), r"record\(\) on both"),
        (lambda: devabs.Stream("cpu").wait_stream(devabs.Stream("sim")), "cpu stream cannot wait for a sim stream"),
        (lambda: devabs.Stream("cpu").record_event().wait(devabs.Stream("sim")), "one event for each backend"),
        (lambda: devabs.record_stream(torch.ones(1, device="meta"), devabs.Stream()), "on meta"),
    ],
)
def test_bad_input_is_named_and_changes_nothing(action, message):
    before = devabs.current_device(), devabs.current_stream()
    with pytest.raises(devabs.DevabsError, match=message):
        action()
    assert (devabs.current_device(), devabs.current_stream()) == before


@pytest.mark.skipif(torch.xpu.is_available(), reason="needs a machine without an XPU")
def test_an_unavailable_backend_says_why():
    assert devabs.device_count("xpu") == 0
    with pytest.raises(devabs.BackendUnavailable, match=r"finds no xpu device.*choose another device"):
        devabs.Stream("xpu")


def test_the_eager_api_does_not_load_the_compiler():
    run_python(
        """
        import sys, devabs
        assert "torch" not in sys.modules
        devabs.Stream("cpu").record_event().synchronize()
        assert "torch._dynamo" not in sys.modules
        """
    )

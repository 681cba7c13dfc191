"""What is particular to the SYCL plugin. Its rules and stream cases are with the other backends'."""

import ctypes
import os

import pytest
import torch
from helpers import Branches, command, ints, run_python, same

import devabs

pytestmark = pytest.mark.sycl
BARE = {name: value for name, value in os.environ.items() if not name.startswith(("OCL_", "SYCL_"))}


def test_with_one_thread_for_host_tasks_the_order_is_unproven():
    done = command("check", "sycl", "--only", "two_streams", env=BARE | {"SYCL_QUEUE_THREAD_POOL_SIZE": "1"})
    assert "UNPROVEN a_wait_orders_two_streams" in done.stdout and "conforms" not in done.stdout, done.stdout


def test_it_needs_no_setting_and_finishes_its_work_at_exit():
    script = """
        import time, devabs
        devabs.Stream("sycl").launch(lambda: (time.sleep(0.3), print("finished")))
    """
    assert run_python(script, env=BARE) == "finished\n"


def test_a_compiled_function_runs_inside_launches():
    model, x, results = Branches(), ints(4, 16), []
    fast = devabs.compile(model, device="sycl", streams=3)
    with torch.no_grad():
        fast(x)
        for stream in [devabs.Stream() for _ in range(4)]:
            stream.launch(lambda: results.append(fast(x)))
        devabs.synchronize()
        same(results, [model(x)] * 4)


def test_a_wait_that_no_thread_is_left_for_raises():
    script = """
        import pytest, devabs
        outer, inner = devabs.Stream("sycl"), devabs.Stream("sycl")
        outer.launch(inner.synchronize)
        with pytest.raises(devabs.DeviceError, match="Raise SYCL_QUEUE_THREAD_POOL_SIZE"):
            outer.synchronize()
    """
    run_python(script, env=BARE | {"SYCL_QUEUE_THREAD_POOL_SIZE": "1"}, timeout=120)


def test_a_handle_is_a_sycl_queue():
    import dpctl

    stream, api = devabs.Stream(), ctypes.CDLL(os.path.join(dpctl.__path__[0], "libDPCTLSyclInterface.so"))
    api.DPCTLQueue_IsInOrder.restype = ctypes.c_bool
    assert api.DPCTLQueue_IsInOrder(ctypes.c_void_p(stream.native_handle))

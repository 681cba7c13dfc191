"""What a second process takes from disk."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest
from helpers import run_python

pytestmark = pytest.mark.devabs(capability="capture")

SCRIPT = """
    import logging, sys, torch, devabs
    from helpers import Branches, ints, same
    from torch._dynamo.utils import counters

    logging.getLogger("devabs").addHandler(logging.StreamHandler(sys.stdout))
    logging.getLogger("devabs").setLevel("INFO")
    devabs.set_device(sys.argv[1])
    torch.set_grad_enabled(False)
    model = Branches(int(sys.argv[2])).to(place := devabs.current_device().torch_device)
    fast = devabs.compile(model, replay="require")
    for _ in range(4):
        same(fast(x := ints(4, int(sys.argv[2]), device=place)), model(x))
    print("compiled", counters["inductor"]["fxgraph_cache_miss"])
"""


def test_kernels_and_plans_are_reused_and_damage_is_repaired(devabs_device, tmp_path, pytestconfig):
    is_long = pytestconfig.getoption("long")  # then two processes fill the cache at once, and another size follows

    def start(width=16):
        environment = {**os.environ, "TORCHINDUCTOR_CACHE_DIR": str(tmp_path)}
        return run_python(SCRIPT, devabs_device, str(width), env=environment)

    def entries():
        paths = sorted(path for path in (tmp_path / "devabs").rglob("*") if path.is_file())
        return {path: (path.stat().st_mtime_ns, path.read_bytes()) for path in paths}

    with ThreadPoolExecutor(2) as pool:
        assert any("compiled 1" in output for output in pool.map(start, [16] * (1 + is_long)))
    first = entries()
    assert len(first) >= 2 and "compiled 0" in start() and entries() == first

    paths = list(first)
    for number, path in enumerate(paths):
        whole = first[path][1]
        damage = [whole[:-9], first[paths[number - 1]][1], whole.replace(b"0", b"1"), b"\xff"]
        path.write_bytes(damage[number % 4])
    reported, now = start(), entries()
    read = [path for path in paths if f"{path} is damaged" in reported]  # not one that only the other process chose
    assert len(read) >= 2 and all(now[path][1] == first[path][1] for path in read if path.parent.name == "devabs")
    assert "damaged" not in start()
    if is_long:
        assert "compiled 1" in start(width=32) and len(entries()) > len(first)


TRAINING = """
    import sys, torch, devabs
    from helpers import ints, same

    devabs.set_device(sys.argv[1])
    place = devabs.current_device().torch_device
    table, aside = (ints(*shape, device=place).requires_grad_() for shape in ((4, 4), (4,)))

    def fn(x):
        return (x @ table)[:, 0].square().sum(), x * aside

    fast = devabs.compile(fn, dynamic=True)
    for length in (5, 9, 7):
        x = ints(3, length, 4, device=place)
        same(*(torch.autograd.grad(run(x)[0], [table, aside], allow_unused=True) for run in (fast, fn)))
"""


def test_a_cached_backward_at_varying_sizes_leaves_out_an_unused_result(devabs_device, tmp_path):
    for _ in range(2):
        run_python(TRAINING, devabs_device, env={**os.environ, "TORCHINDUCTOR_CACHE_DIR": str(tmp_path)})

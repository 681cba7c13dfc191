"""A product reads a weight in int8 itself."""

import pytest
import torch
from helpers import run_python
from int8_cases import CASES, operands, read_as_int8, scaled_before

import devabs

pytestmark = pytest.mark.usefixtures("inference", "unpadded")


def errs_no_more_than_twice_eager(run, fn, given):
    ours, eagers = (each(*map(torch.clone, given)) for each in (run, fn))
    want = fn(*(each.double() if each.is_floating_point() else each for each in given))
    assert (ours - want).norm() <= 2 * (eagers - want).norm() + torch.finfo(ours.dtype).eps * want.norm()


@pytest.mark.cuda
@pytest.mark.parametrize("fn", CASES)
@pytest.mark.parametrize(("m", "dtype"), [(1, torch.bfloat16), (16, torch.bfloat16), (40, torch.float16)], ids=str)
def test_it_errs_no_more_than_twice_eager(fn, m, dtype, ampere_or_later):
    fast = devabs.compile(fn, replay="require", dynamic=False)
    for _ in range(4):
        errs_no_more_than_twice_eager(fast, fn, given := operands(m, 1024, 3072, dtype, "cuda"))
    assert read_as_int8(devabs.explain(fn, *given, dynamic=False)) == CASES[fn]


@pytest.mark.cuda
def test_so_does_an_export(through_a_file, ampere_or_later):
    loaded = through_a_file(scaled_before, *operands(1, 576, 1003, torch.bfloat16, "cuda"))
    for _ in range(4):
        errs_no_more_than_twice_eager(loaded, scaled_before, operands(1, 576, 1003, torch.bfloat16, "cuda"))


def test_the_kernels_in_tritons_interpreter(monkeypatch):
    pytest.importorskip("triton", minversion="3.9")  # That of 3.6 fails beside the newest NumPy.
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    run_python("""
        import itertools, torch
        from devabs.kernels import choice, tiles
        from int8_cases import operands

        tiles._capability = lambda: 0
        shapes = [(1, 200, 37), (1, 8320, 9), (1, 4000, 25), (1, 16400, 9)]
        shapes += [(5, 256, 48), (16, 1040, 48), (40, 96, 80)]
        for (m, k, n), scaled, biased, count in itertools.product(shapes, (False, True), (False, True), (1, 2)):
            calls, wanted = [], []
            for _ in range(count):
                x, weight, scale, bias = operands(m, k, n, torch.float16, "cpu")
                calls.append((*[scale] * scaled, *[bias] * biased, x / 8, weight.T, torch.empty(m, n, dtype=x.dtype)))
                wanted.append((x / 8).double() @ weight.T.double() * (scale if scaled else 1) + bias * biased)
            choice.choose("int8 product", calls, {"constant": True, "scaled": scaled}, 1)(*calls)
            torch.testing.assert_close([call[-1].double() for call in calls], wanted, rtol=2e-3, atol=1e-2)
    """)

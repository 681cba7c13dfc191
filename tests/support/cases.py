"""What the regression cases share.

Each case is ``case(A, device, compile)``, where ``A`` is devabs. Most are generators under ``like_eager``: the whole
program runs twice from one seed, compiled and in eager, and all that it yields must agree. Results are compared at the
end, so one that a later call overwrites shows too.
"""

import functools
import tempfile

import torch

import devabs

CALLS = 6  # This goes past the warm-up and the capture, and into repeated replays.
ROWS, WIDTH = 4, 8


def close(got, want, tolerance=1e-4):
    torch.testing.assert_close(got, want, rtol=tolerance, atol=tolerance)


def eager(fn, **options):
    return fn


def like_eager(program):
    """Make a case of a generator. The compiled run is first, so recycled memory cannot hold the right answer."""

    @functools.wraps(program)
    def case(A, device, compile):
        def run(compiler):
            torch.manual_seed(0)
            return list(program(A, device, compiler))

        close(run(compile), run(eager))

    case.is_a_case = True
    return case


def cases_of(module):
    """Return a module's functions that are under ``like_eager``."""
    return [value for value in vars(module).values() if getattr(value, "__dict__", {}).get("is_a_case")]


def noise(device, *shape):
    return torch.randn(shape or (ROWS, WIDTH)).to(device)


def batches(device, count=CALLS):
    return (noise(device) for _ in range(count))


def copies(tensors):
    return [tensor.detach().clone() for tensor in tensors]


def raises(fn, *args):
    try:
        fn(*args)
    except (IndexError, RuntimeError, ValueError):
        return True
    return False


def exported(compile, fn, *args, **options):
    """Send a function through a file, except in the eager run."""
    if compile is eager:
        return fn
    with tempfile.TemporaryDirectory() as folder:
        devabs.export(fn, args, f"{folder}/model.devabs", **options)
        return devabs.load(f"{folder}/model.devabs")

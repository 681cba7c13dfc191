"""Runs the test suite's stream cases, in the torch.cuda spelling, under each compiler. Each run has its own process."""

import functools
import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
import torch._inductor.compile_fx  # imported once, ahead of the forks

import devabs

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from stream_cases import CASES

COMPILERS = {
    "eager": lambda fn, **options: fn,
    "torch.compile": torch.compile,
    "reduce-overhead": functools.partial(torch.compile, mode="reduce-overhead"),
    "devabs": devabs.compile,
}


def outcome(number: int, compiler: str) -> str:
    try:
        CASES[number](torch.cuda, torch.device("cuda", 0), COMPILERS[compiler])
        torch.cuda.synchronize()
    except Exception as error:
        if "Tensor-likes are not" in str(error):
            return "wrong values"
        return "check fails" if type(error) is AssertionError else "raises"
    return "passes"


def main() -> None:
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch._inductor.compile_fx", "__main__"])
    with ProcessPoolExecutor(min(os.cpu_count() or 1, 14), context, max_tasks_per_child=1) as pool:
        rows = [[pool.submit(outcome, number, name) for name in COMPILERS] for number in range(len(CASES))]
        print(f"| torch {torch.__version__} | {' | '.join(COMPILERS)} |\n|{'---|' * (1 + len(COMPILERS))}")
        for case, row in zip(CASES, rows):
            print(f"| {case.__name__} | {' | '.join(run.result() for run in row)} |", flush=True)
    passed = [str(sum(run.result() == "passes" for run in column)) for column in zip(*rows)]
    print(f"| **passed, of {len(CASES)}** | {' | '.join(passed)} |")


if __name__ == "__main__":
    main()

"""The options and the course of a run, which ``devabs bench`` shares with the suite in the repository."""

import argparse
import json
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

import devabs


def at_least(least: int) -> Callable[[str], int]:
    def number(text: str) -> int:
        if int(text) < least:
            raise argparse.ArgumentTypeError(f"must be at least {least}")
        return int(text)

    return number


def add_options(parser: argparse.ArgumentParser) -> Any:
    """Return the group of the options that exclude each other."""
    add, dtypes = parser.add_argument, ["bfloat16", "float16", "float32"]
    add("--batch", type=at_least(1), default=1, help="take each input this many times over")
    add("--max-autotune", action="store_true", help="pass max_autotune to every compiler")
    add("--device", help="default: the first accelerator, else the CPU")
    add("--dtype", choices=dtypes, help="default: float32 on the CPU, else bfloat16")
    add("--rounds", type=at_least(2), help="turns of 8 timed calls per contender (default: 25, or 4 on the CPU)")
    add("--identical", type=at_least(0), help="calls to compare with streams=1 (default: 1000, or 10 on the CPU)")
    add("--jobs", type=at_least(1), help="workloads to compile at once (default: half the cores)")
    add("--json", type=Path, metavar="PATH", help="also write every figure to this file")
    use = parser.add_mutually_exclusive_group()
    use.add_argument("--train", action="store_true", help="time whole training steps")
    use.add_argument("--export", action="store_true", help="also time a loaded export, and AOTInductor")
    return use


def bench(kind: Any, names: Sequence[str], options: argparse.Namespace, table: Any, rounds: int = 25) -> int:
    """Measure workloads with a class like ``Measurement``, print them with ``table``, and return the exit status."""
    from devabs.bench import contenders, run, workloads

    known = {**kind.seen, **kind.unseen}
    for name in names:
        if not (name in known or kind.takes_paths):
            raise devabs.UsageError(f"There is no workload {name!r} of that kind. Choose from {', '.join(known)}.")
        workloads.check(name, known)
    if options.json and (options.json.is_dir() or not os.access(options.json.parent, os.W_OK)):
        raise devabs.UsageError(f"Cannot write {options.json}. Give --json a file in a folder that exists.")
    with devabs.device_guard(options.device):
        device = devabs.current_device()
    on_host = device.torch_device.type == "cpu"
    config = contenders.Config(
        device=device,
        dtype=getattr(torch, options.dtype or ("float32" if on_host else "bfloat16")),
        rounds=options.rounds or (4 if on_host else rounds),
        identical=(10 if on_host else 1000) if options.identical is None else options.identical,
        batch=options.batch,
        autotune=options.max_autotune,
        export=options.export,
    )
    result = run.run(kind, list(dict.fromkeys(names)), config, options.jobs or max(1, (os.cpu_count() or 2) // 2))
    result |= table.summary(result)
    if options.json:
        options.json.write_text(json.dumps(result, indent=1) + "\n")
    table.show(result)
    return 1 if table.problems(result) else 0

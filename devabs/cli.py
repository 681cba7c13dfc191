"""The ``devabs`` command."""

import argparse
import json
import os
import shlex
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import devabs


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    try:
        return arguments.run(arguments)
    except devabs.DevabsError as error:
        print(f"devabs: {error}", file=sys.stderr)
        return 2


def _at_least(least: int) -> Callable[[str], int]:
    def number(text: str) -> int:
        if int(text) < least:
            raise argparse.ArgumentTypeError(f"must be at least {least}")
        return int(text)

    return number


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="devabs", description=devabs.__doc__)
    parser.add_argument("--version", action="version", version=devabs.__version__)
    commands = parser.add_subparsers(required=True, metavar="command")

    def command(name: str, run: Callable[[argparse.Namespace], int], summary: str) -> argparse.ArgumentParser:
        added = commands.add_parser(name, help=summary, description=summary)
        added.set_defaults(run=run)
        return added

    demo = command("demo", _demo, "Compile a branching model, check it and show its schedule.")
    demo.add_argument("--device", help="default: the first accelerator, else the CPU")
    demo.add_argument("--source", action="store_true", help="show the generated wrapper instead of the schedule")

    bench = command("bench", _bench, "Compare devabs with eager and torch.compile.")
    bench.add_argument(
        "workloads",
        nargs="*",
        help="ours, or your own as file.py:function, which returns a module and a tuple of inputs (default: the nine)",
    )
    bench.add_argument("--unseen", action="store_true", help="add models that devabs was not fitted to")
    bench.add_argument("--batch", type=_at_least(1), default=1, help="take each input this many times over")
    bench.add_argument("--max-autotune", action="store_true", help="pass max_autotune to every compiler")
    bench.add_argument("--levers", action="store_true", help="also time devabs with each optimisation off")
    bench.add_argument("--device", help="default: the first accelerator, else the CPU")
    bench.add_argument(
        "--dtype", choices=["bfloat16", "float16", "float32"], help="default: float32 on the CPU, else bfloat16"
    )
    use = bench.add_mutually_exclusive_group()
    use.add_argument("--train", action="store_true", help="time whole training steps, by default on models of its own")
    use.add_argument("--decode", action="store_true", help="time a decoder's step, on models of its own")
    use.add_argument("--export", action="store_true", help="also time a loaded export, and AOTInductor")
    use.add_argument("--serve", action="store_true", help="time requests whose sizes vary, on models of its own")
    bench.add_argument(
        "--rounds",
        type=_at_least(2),
        help="turns of 8 timed calls per contender (default: 25, or 36 with --serve, or 4 on the CPU)",
    )
    bench.add_argument(
        "--identical",
        type=_at_least(0),
        metavar="N",
        help="calls to compare with streams=1 (default: 1000, or 10 on the CPU)",
    )
    bench.add_argument("--jobs", type=_at_least(1), help="workloads to compile at once (default: half the cores)")
    bench.add_argument("--json", type=Path, metavar="PATH", help="also write every figure to this file")

    command(
        "backends", _backends, "List the backends, with their devices and capabilities or why they are unavailable."
    )

    command("doctor", _doctor, "Check that compile works here, and print a report to paste into an issue.")

    check = command("check", _check, "Run the conformance suite against a backend.")
    check.add_argument("backend", help="an installed backend's name, or module:Class")
    check.add_argument("--only", default="", metavar="TEXT", help="run the rules whose names hold this text")
    check.add_argument("--known-failure", action="append", default=[], metavar="RULE", help="a rule that must fail")
    check.add_argument("--must-prove", action="store_true", help="fail a rule that is unproven")
    check.add_argument("--no-compile", action="store_true", help="leave out the rules that compile, which take longest")
    check.add_argument(
        "--timeout",
        type=_at_least(1),
        default=30,
        metavar="SECONDS",
        help="when a rule counts as hanging (default: 30, and 20 times that for one that compiles)",
    )

    report = command("report", _report, "Check and benchmark a device, and write a report to attach to an issue.")
    report.add_argument("backend", help="an installed backend's name, such as xpu")
    report.add_argument("workloads", nargs="*", default=["moe", "ranker", "bert", "resnet50"], help="as for bench")
    report.add_argument("--output", type=Path, metavar="PATH", help="default: devabs-BACKEND-report.txt")

    new = command("new-backend", _new_backend, "Write an installable plugin, with tests, that passes the suite.")
    new.add_argument("name", help="what users will pass as device")
    new.add_argument("--directory", type=Path, default=Path(), help="where to put its folder (default: here)")
    return parser


def _backends(arguments: argparse.Namespace) -> int:
    for status in devabs.list_backends():
        print(f"{status.name}  (from {status.origin})")
        if status.available:
            print(f"    devices: {status.devices}")
            print(f"    capabilities: {', '.join(sorted(status.capabilities)) or 'the required ones'}")
        else:
            print(f"    unavailable: {status.reason}")
    return 0


def _doctor(arguments: argparse.Namespace) -> int:
    from devabs.doctor import doctor

    return 0 if doctor() else 1


def _check(arguments: argparse.Namespace) -> int:
    from devabs.testing.check import check
    from devabs.testing.rules import RULES

    rules = [rule for rule in RULES.values() if not (arguments.no_compile and "compile" in rule.needs)]
    names = [rule.name for rule in rules if arguments.only in rule.name]
    return 0 if check(arguments.backend, names, arguments.known_failure, arguments.timeout, arguments.must_prove) else 1


def _report(arguments: argparse.Namespace) -> int:
    from devabs.bench.device_report import write_report

    return 0 if write_report(arguments.backend, arguments.workloads, arguments.output) else 1


def _new_backend(arguments: argparse.Namespace) -> int:
    from devabs.scaffold import write_plugin

    folder = write_plugin(arguments.name, arguments.directory)
    print(f"Wrote {folder}. Next:\n    pip install -e {shlex.quote(str(folder.resolve()))}")
    print(f"    devabs check {arguments.name}")
    return 0


def _demo(arguments: argparse.Namespace) -> int:
    from devabs.demo import demo

    demo(arguments.device, arguments.source)
    return 0


def _bench(arguments: argparse.Namespace) -> int:
    import torch

    from devabs.bench import contenders, decoders, requests, run, serving_table, table, trainees, workloads

    seen: dict[str, Any]
    unseen: dict[str, Any]
    seen, unseen = (requests.SERVICES, requests.UNSEEN) if arguments.serve else (workloads.WORKLOADS, workloads.UNSEEN)
    seen, unseen = (trainees.TRAINEES, trainees.UNSEEN) if arguments.train else (seen, unseen)
    seen, unseen = (decoders.DECODERS, decoders.UNSEEN) if arguments.decode else (seen, unseen)
    names = list(dict.fromkeys([*(arguments.workloads or seen), *(unseen if arguments.unseen else ())]))
    if arguments.serve and (arguments.levers or arguments.max_autotune or arguments.batch > 1):
        raise devabs.UsageError("--serve takes none of --levers, --max-autotune and --batch. Leave them out.")
    if (arguments.train or arguments.decode) and arguments.levers:
        raise devabs.UsageError("Neither --train nor --decode takes --levers. Leave it out.")
    for name in (name for name in names if name not in seen | unseen):
        if flag := "--serve" * arguments.serve + "--decode" * arguments.decode:
            raise devabs.UsageError(f"{flag} has no workload {name!r}. Choose from {', '.join(seen | unseen)}.")
        workloads.check(name)
    if arguments.json and (arguments.json.is_dir() or not os.access(arguments.json.parent, os.W_OK)):
        raise devabs.UsageError(f"Cannot write {arguments.json}. Give --json a file in a folder that exists.")
    with devabs.device_guard(arguments.device):
        device = devabs.current_device()
    on_host = device.torch_device.type == "cpu"
    config = contenders.Config(
        device=device,
        dtype=getattr(torch, arguments.dtype or ("float32" if on_host else "bfloat16")),
        rounds=arguments.rounds or (4 if on_host else 36 if arguments.serve else 25),
        identical=(10 if on_host else 1000) if arguments.identical is None else arguments.identical,
        train=arguments.train,
        batch=arguments.batch,
        autotune=arguments.max_autotune,
        levers=arguments.levers,
        export=arguments.export,
        serve=arguments.serve,
        decode=arguments.decode,
    )
    result = run.run(names, config, arguments.jobs or max(1, (os.cpu_count() or 2) // 2))
    shown = serving_table if arguments.serve else table
    result["speedups"] = shown.speedups(result)
    if not arguments.serve:
        result["cold_speedups"] = table.speedups(result, "cold_us")
    if arguments.json:
        arguments.json.write_text(json.dumps(result, indent=1) + "\n")
    shown.show(result)
    return 1 if shown.problems(result) else 0

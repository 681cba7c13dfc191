"""The ``devabs`` command."""

import argparse
import shlex
import shutil
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

import devabs
from devabs.bench.command import add_options, at_least, bench


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    try:
        return arguments.run(arguments)
    except devabs.DevabsError as error:
        print(f"devabs: {error}", file=sys.stderr)
        return 2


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

    timed = command("bench", _bench, "Compare devabs with eager and torch.compile on your own model.")
    timed.add_argument(
        "workloads",
        nargs="+",
        help="file.py:function, which returns a module and a tuple of inputs, or one of the samples moe and ranker",
    )
    add_options(timed)

    command(
        "backends", _backends, "List the backends, with their devices and capabilities or why they are unavailable."
    )

    command("doctor", _doctor, "Check that compile works here, and print a report to paste into an issue.")

    cache = command("cache", _cache, "Show the cache of traces and plans.")
    cache.add_argument("--clear", action="store_true", help="delete it, and leave Inductor's kernels")

    check = command("check", _check, "Run the conformance suite against a backend.")
    check.add_argument("backend", help="an installed backend's name, or module:Class")
    check.add_argument("--only", default="", metavar="TEXT", help="run the rules whose names hold this text")
    check.add_argument("--known-failure", action="append", default=[], metavar="RULE", help="a rule that must fail")
    check.add_argument("--must-prove", action="store_true", help="fail a rule that is unproven")
    check.add_argument("--no-compile", action="store_true", help="leave out the rules that compile, which take longest")
    check.add_argument(
        "--timeout",
        type=at_least(1),
        default=30,
        metavar="SECONDS",
        help="when a rule counts as hanging (default: 30, and 20 times that for one that compiles)",
    )

    report = command("report", _report, "Check and benchmark a device, and write a report to attach to an issue.")
    report.add_argument("backend", help="an installed backend's name, such as xpu")
    report.add_argument("workloads", nargs="*", default=["moe", "ranker"], help="as for bench")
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


def _cache(arguments: argparse.Namespace) -> int:
    from devabs.frontend.inductor.options import cache_folder
    from devabs.pipeline import cache

    if not (folder := cache_folder()):
        print("torch's caches are switched off, and so is this one.")
        return 0
    sizes = [size for _, size in cache.by_last_use(folder)]
    print(f"{folder}: {len(sizes):,} entries, {sum(sizes) / 2**20:,.1f} of at most {cache.LIMIT >> 20} MiB")
    if arguments.clear and folder.exists():
        try:
            shutil.rmtree(folder)
        except OSError as error:
            raise devabs.UsageError(
                f"Cannot clear it: {error}. Try again as its owner, while nothing compiles."
            ) from error
        print("It is cleared.")
    return 0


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
    from devabs.bench import measure, table, training

    return bench(training.Training if arguments.train else measure.Measurement, arguments.workloads, arguments, table)

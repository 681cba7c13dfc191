"""Runs the workloads, each in a process of its own: compiled side by side, then timed one at a time."""

import contextlib
import multiprocessing
import multiprocessing.connection
import platform
import tempfile
import traceback
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn
from torch._inductor.async_compile import shutdown_compile_workers

import devabs
from devabs.bench.contenders import Config


class Job(NamedTuple):
    kind: Any  # This is a class like ``Measurement``.
    workload: str
    config: Config


def _worker(kind: Any, name: str, config: Config, scratch: Path, pipe: multiprocessing.connection.Connection) -> None:
    try:
        measurement = kind(name, config, scratch)
        measurement.prepare(lambda stage: pipe.send(("stage", stage)))
        shutdown_compile_workers()
        pipe.send(("ready", None))
        pipe.recv()
        measurement.time()
        pipe.send(("done", measurement.result))
    except ModuleNotFoundError as error:
        reason = f"it needs {error.name}, which is not installed"
        pipe.send(("done", {"workload": name, "skipped": reason}))
    except devabs.UsageError as error:
        pipe.send(("done", {"workload": name, "failed": str(error)}))
    except Exception:
        pipe.send(("done", {"workload": name, "failed": traceback.format_exc()}))


def run(kind: Any, names: Sequence[str], config: Config, width: int) -> dict[str, Any]:
    """Measure the workloads with a class like ``Measurement``. After an interrupt, the finished ones are returned."""
    results = run_jobs({name: Job(kind, name, config) for name in names}, width)
    return described(config) | {"measurement": kind.__name__, "jobs": width, "workloads": list(results.values())}


def run_jobs(jobs: Mapping[str, Job], width: int) -> dict[str, Any]:
    """Return each job's result by its label. ``width`` of them compile at once."""
    names = list(jobs)
    results = {name: {"workload": job.workload, "failed": "the run was interrupted"} for name, job in jobs.items()}
    columns = TextColumn("{task.description:14}"), BarColumn(), TimeElapsedColumn(), TextColumn("{task.fields[stage]}")
    with Progress(*columns, console=Console(stderr=True, log_path=False), refresh_per_second=1) as progress:
        tasks = {name: progress.add_task(name, total=9, stage="waiting", start=False) for name in names}
        with contextlib.suppress(KeyboardInterrupt):
            for start in range(0, len(names), width):
                _wave({name: jobs[name] for name in names[start : start + width]}, progress, tasks, results)
    return results


def described(config: Config) -> dict[str, Any]:
    place = config.device.torch_device
    return {
        "devabs": devabs.__version__,
        "torch": str(torch.__version__),
        "device": str(config.device),
        "hardware": getattr(torch.get_device_module(place), "get_device_name", lambda _: platform.machine())(place),
        "dtype": str(config.dtype),
        "batch": config.batch,
        "max_autotune": config.autotune,
        "rounds": config.rounds,
    }


def _wave(jobs: Mapping[str, Job], progress: Progress, tasks: dict[str, Any], results: dict[str, Any]) -> None:
    names = list(jobs)
    context, done = multiprocessing.get_context("spawn"), set()
    pipes, processes, scratch = {}, [], tempfile.TemporaryDirectory(prefix="devabs-bench-")
    for name in names:
        pipes[name], theirs = context.Pipe()
        folder = Path(tempfile.mkdtemp(dir=scratch.name))
        processes.append(process := context.Process(target=_worker, args=(*jobs[name], folder, theirs)))
        process.start()
        theirs.close()
        progress.start_task(tasks[name])

    def follow(waiting: dict[Any, str]) -> None:
        """Take messages until each of these workers is ready or done."""
        while waiting:
            for pipe in multiprocessing.connection.wait(list(waiting)):
                name = waiting[pipe]
                try:
                    kind, value = pipes[name].recv()
                except EOFError:
                    kind, value = "done", {"workload": name, "failed": "its process died"}
                progress.update(tasks[name], advance=1, stage=value if kind == "stage" else kind)
                if not progress.console.is_terminal:
                    progress.console.log(name, value if kind == "stage" else kind)
                if kind == "done":
                    done.add(name)
                    results[name] = value
                    progress.update(tasks[name], completed=9)
                if kind != "stage":
                    del waiting[pipe]

    try:
        follow({pipe: name for name, pipe in pipes.items()})
        for name in [name for name in names if name not in done]:
            progress.update(tasks[name], stage="timing")
            pipes[name].send(None)
            follow({pipes[name]: name})
            processes[names.index(name)].kill()  # Its shutdown would otherwise run beside the next one's timing.
            processes[names.index(name)].join()
    finally:
        for process in processes:
            process.kill()
            process.join()
        scratch.cleanup()

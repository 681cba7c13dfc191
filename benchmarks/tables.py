"""Measures what docs/benchmarks.md shows, in one run on one NVIDIA GPU, and writes that page's tables."""

import argparse
import json
import os
import re
import statistics
import subprocess
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import architectures
import decoders
import loops
import models
import services
import torch
import trainees
from decoding import NO_PRODUCERS, TUNED, Decoding, Reading
from generate import REQUESTS, Generation
from host_time import CASES, IN_PYTHON, Host
from loops import Looping
from serving import BUCKETS, FIXED, Serving
from suite import EAGER_BY_HAND, SECOND_TIER, Inference, Levers, SecondTier, Steps

import devabs
from devabs.bench import run
from devabs.bench.contenders import BY_HAND, DEVABS, EAGER, NO_REPLAY, ONE_STREAM, REDUCE_OVERHEAD, Config
from devabs.bench.training import ON_THE_MODEL, WHOLE_STEP
from devabs.bench.workloads import Workload

PAGE = Path(__file__).parents[1] / "docs/benchmarks.md"
Cell = Callable[[dict[str, Any]], float | str]  # It takes one workload's contenders, by name.


class AsFirstWritten(Inference):
    """Images and weights stay in NCHW."""

    def _workload(self, name: str, config: Config) -> Workload:
        model, inputs = super()._workload(name, config)
        return model.to(memory_format=torch.contiguous_format), tuple(x.contiguous() for x in inputs)


def jobs() -> Iterator[tuple[str, run.Job]]:
    def config(rounds: int = 12, dtype: torch.dtype = torch.bfloat16, batch: int = 1) -> Config:
        return Config(devabs.current_device(), dtype, rounds, 20, batch, False)

    for table, kind, names, settings in (
        ("generation", Generation, REQUESTS, config(9)),
        ("loops", Looping, loops.JOBS, config()),
        ("second_tier", SecondTier, models.WORKLOADS, config()),
        ("training", Steps, trainees.TRAINEES, config(8)),
        ("decoding", Decoding, decoders.DECODERS, config()),
        ("reading", Reading, ["llama_1b", "llama_8b", "llama_8b_int8"], config(4)),
        ("reading_4", Reading, ["llama_1b"], config(4, batch=4)),
        ("reading_16", Reading, ["llama_1b"], config(4, batch=16)),
        ("host", Host, CASES, config()),
        ("serving", Serving, services.SERVICES, config(36)),
        ("fitted", Levers, models.WORKLOADS, config()),
        ("judged", Inference, [f"{architectures.__file__}:{name}" for name in architectures.JUDGED], config()),
        ("float32", AsFirstWritten, ["resnet50", "bert"], config(dtype=torch.float32)),
        ("batch", Inference, ["resnet50", "bert"], config(batch=32)),
    ):
        for name in names:
            yield f"{table} {name.rpartition('.py:')[2]}", run.Job(kind, name, settings)


class Ratio(float):
    """A table gives the geomean of a column of these."""


def median(figures: dict[str, Any]) -> float:
    return figures.get("steady", figures)["median_us"]


def time(name: str) -> Cell:
    def cell(row: dict[str, Any]) -> str:
        low, high = row.get(name, {}).get("quartiles_us", (0, 0))
        return (f"{median(row[name]):.0f}" + f" ± {(high - low) / 2:.0f}" * bool(high)) if name in row else ""

    return cell


def over(name: str, figure: Callable[[dict[str, Any]], float] = median, ours: str = DEVABS) -> Cell:
    return lambda row: Ratio(figure(row[name]) / figure(row[ours])) if name in row else ""


def memory(*names: str) -> Cell:
    return lambda row: " / ".join(f"{row[name]['peak_reserved_mib']:.0f}" for name in names)


def at_new_sizes(name: str) -> Cell:
    return lambda row: f"{row[name]['new']['mean_us']:.0f}"


def median_and_mean(name: str) -> Cell:
    return lambda row: " / ".join(f"{row[name][key] / 1e3:.2f}" for key in ("median_us", "mean_us"))


def on_the_host(name: str) -> Cell:
    return lambda row: f"{row[name]['host_us']:.0f}"


def to_the_first_token(row: dict[str, Any]) -> str:
    return " / ".join(f"{row[name]['first_us'] / 1e3:.0f}" for name in ("torch", DEVABS))


def table(rows: Mapping[str, dict[str, Any]], columns: Mapping[str, Cell], has_geomean: bool = True) -> str:
    def line(cells: Iterable[float | str]) -> str:
        return f"| {' | '.join(f'{cell:.2f}' if isinstance(cell, Ratio) else str(cell) for cell in cells)} |"

    def geomean(column: Iterable[float | str]) -> str:
        ratios = [cell for cell in column if isinstance(cell, Ratio)]
        return f"**{statistics.geometric_mean(ratios):.2f}**" if ratios else ""

    if not rows:
        return ""
    cells = {name: [cell(row) for cell in columns.values()] for name, row in rows.items()}
    lines = [line(["model", *columns]), "|---" * (len(columns) + 1) + "|"]
    lines += [line([name, *row]) for name, row in cells.items()]
    return "\n".join(lines + [line(["geomean", *map(geomean, zip(*cells.values()))])] * has_geomean)


def tables(result: dict[str, Any]) -> dict[str, str]:
    def rows(group: str, title: str = "{}") -> dict[str, dict[str, Any]]:
        found = ((label.split(), job) for label, job in result["jobs"].items())
        return {title.format(name): job["contenders"] for (of, name), job in found if of == group}

    def of_the_memorys_speed(row: dict[str, Any]) -> str:
        job = next(job for job in result["jobs"].values() if job["contenders"] is row)
        return f"{job['reading_us'] / median(row[DEVABS]):.0%}"

    inference = {name: time(name) for name in (REDUCE_OVERHEAD, BY_HAND, DEVABS)} | {
        "over reduce-overhead": over(REDUCE_OVERHEAD),
        "the same, back to back": over(REDUCE_OVERHEAD, lambda figures: figures["back_to_back_us"]),
        "over by hand": over(BY_HAND),
        "MiB": memory(REDUCE_OVERHEAD, DEVABS),
    }
    levers = {"replay": NO_REPLAY, "speculation": "no speculation", "own kernels": "no own kernels"}
    levers |= {"streams": ONE_STREAM, "programmatic launch": "no PDL", "epilogues": "no epilogues"}
    serving = {name: time(name) for name in (EAGER, REDUCE_OVERHEAD, BUCKETS, DEVABS, FIXED)} | {
        "over reduce-overhead": over(REDUCE_OVERHEAD),
        "new sizes: reduce-overhead": at_new_sizes(REDUCE_OVERHEAD),
        "new sizes: devabs": at_new_sizes(DEVABS),
    }
    training = {
        "reduce-overhead, model": time(REDUCE_OVERHEAD),
        "reduce-overhead, step": time(WHOLE_STEP),
        BY_HAND: time(BY_HAND),
        "devabs, model": time(ON_THE_MODEL),
        "devabs, step": time(DEVABS),
        "model over model": over(REDUCE_OVERHEAD, ours=ON_THE_MODEL),
        "step over step": over(WHOLE_STEP),
        "step over by hand": over(BY_HAND),
        "MiB: reduce-overhead, model / devabs, step": memory(REDUCE_OVERHEAD, DEVABS),
    }
    decoding = {name: time(name) for name in (REDUCE_OVERHEAD, TUNED, DEVABS)}
    decoding |= {"over tuned": over(TUNED), "producers give": over(NO_PRODUCERS)}
    second_tier = {name: time(name) for name in (EAGER, EAGER_BY_HAND, SECOND_TIER)}
    second_tier["over by hand"] = over(EAGER_BY_HAND, ours=SECOND_TIER)
    requests = {
        name: {DEVABS: row[DEVABS], "torch": row.get(REDUCE_OVERHEAD) or row[EAGER]}
        for name, row in rows("generation").items()
    }
    generation = {"torch": time("torch"), DEVABS: time(DEVABS), "speed-up": over("torch")}
    generation |= {"ms to the first token: torch / devabs": to_the_first_token}
    programs = defaultdict[str, dict[str, Any]](dict)
    for name, row in rows("loops").items():
        programs[name.partition(":")[0]] |= row
    for row in programs.values():
        row["torch"] = min((figures for name, figures in row.items() if name != DEVABS), key=median)
    looping = {f"{name}: median / mean": median_and_mean(name) for name in ("torch", DEVABS)}
    looping |= {"by the median": over("torch"), "by the mean": over("torch", lambda figures: figures["mean_us"])}
    looping["MiB: torch / devabs"] = memory("torch", DEVABS)
    reading = rows("reading") | rows("reading_4", "{}, batch 4") | rows("reading_16", "{}, batch 16")
    host = {name: on_the_host(name) for name in (REDUCE_OVERHEAD, IN_PYTHON, DEVABS)}
    host |= {f"whole call: {name}": time(name) for name in (REDUCE_OVERHEAD, DEVABS)}
    made = {
        "reading": table(reading, {DEVABS: time(DEVABS), "of the memory's speed": of_the_memorys_speed}, False),
        "host": table(rows("host"), host, has_geomean=False),
        "loops": table(programs, looping, has_geomean=False),
        "generation": table(requests, generation, has_geomean=False),
        "second_tier": table(rows("second_tier"), second_tier),
        "fitted": table(rows("fitted"), inference),
        "judged": table(rows("judged"), inference),
        "filled": table(rows("float32", "{}, float32") | rows("batch", "{}, batch 32"), inference, has_geomean=False),
        "levers": table(rows("fitted"), {title: over(name) for title, name in levers.items()}),
        "serving": table(rows("serving"), serving),
        "training": table(rows("training"), training),
        "decoding": table(rows("decoding"), decoding),
    }
    caption = "One {hardware}, torch {torch}, commit {commit}:".format_map(result)
    return {name: f"{caption}\n\n{text}" for name, text in made.items() if text}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "result", type=Path, help="a JSON file for all figures. Workloads that it has are not run again."
    )
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="workloads to compile at once")
    parser.add_argument("--only", nargs="+", help="groups, such as generation. The other tables stay as they are.")
    parser.add_argument("--commit", help="default: git's HEAD")
    options = parser.parse_args()
    result = json.loads(options.result.read_text()) if options.result.exists() else {"jobs": {}}
    wanted = ((label, job) for label, job in jobs() if not options.only or label.split()[0] in options.only)
    if left := {label: job for label, job in wanted if "contenders" not in result["jobs"].get(label, {})}:
        commit = options.commit or subprocess.check_output(["git", "rev-parse", "--short", "HEAD"], text=True).strip()
        machine = run.described(next(iter(left.values())).config)
        this = {"commit": commit, "hardware": machine["hardware"], "torch": machine["torch"]}
        if any(result.setdefault(key, value) != value for key, value in this.items()):
            parser.error(f"{options.result} is from another commit, GPU or torch. Name a new file.")
        result["jobs"] |= run.run_jobs(left, options.jobs)
        options.result.write_text(json.dumps(result, indent=1) + "\n")
    for label, job in result["jobs"].items():
        if "contenders" not in job or any(each["correct"] is False for each in job["contenders"].values()):
            raise SystemExit(
                f"{label}: {job.get('failed') or job.get('skipped') or 'a contender disagrees with eager'}"
            )
        if job.get("identical", {}).get("different"):
            raise SystemExit(f"{label}: a call differs from one with streams=1")
    made, blocks = tables(result), re.compile(r"(<!-- (\w+) -->\n).*?(<!-- end -->)", re.S)

    def written(block: re.Match[str]) -> str:
        return f"{block[1]}{made[block[2]]}\n{block[3]}" if block[2] in made else block[0]

    PAGE.write_text(blocks.sub(written, PAGE.read_text("utf-8")), "utf-8")


if __name__ == "__main__":
    main()

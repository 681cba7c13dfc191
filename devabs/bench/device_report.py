"""``devabs report``: one file with what maintainers need to know of a device that they do not have."""

import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

import devabs
from devabs.overrides import get_backend


def write_report(backend: str, workloads: Sequence[str], path: Path | None) -> bool:
    """Say whether all steps passed. Each has a process of its own, and what a crash leaves is in the file."""
    get_backend(backend)
    path = path or Path(f"devabs-{backend}-report.txt")
    steps = {
        "machine": ["torch.utils.collect_env"],
        "doctor": ["devabs", "doctor"],
        "check": ["devabs", "check", backend],
        "bench": ["devabs", "bench", "--device", backend, "--identical", "20", "--", *workloads],
    }
    try:
        report = path.open("x", encoding="utf-8", buffering=1)
    except OSError as error:
        raise devabs.UsageError(f"Cannot make {path}: {error.strerror}. Give --output a new file.") from error
    failed = []
    with report:
        print(f"devabs {devabs.__version__} on {backend}", file=report)
        for title, arguments in steps.items():
            print(f"{title} ...", flush=True)
            print(f"\n== {title} ==", file=report)
            line = [sys.executable, "-X", "utf8", "-X", "faulthandler", "-u", "-m", *arguments]
            with subprocess.Popen(line, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as step:
                for text in step.stdout or ():
                    report.write(text.decode(errors="replace").replace(f"{Path.home()}/", "~/"))
            print(f"== {title} ended with status {step.returncode} ==", file=report)
            failed += [title] * bool(step.returncode)
    print(f"{'Failed: ' + ', '.join(failed) if failed else 'All passed'}. Read {path}, and attach it to an issue.")
    return not failed

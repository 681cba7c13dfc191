"""``devabs doctor``: says whether ``compile`` works here, and which of its fast paths do."""

import os
import platform
import shutil
import subprocess
import traceback
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path
from typing import Any

import torch
from torch import nn

import devabs
from devabs.building import cpp_compiler
from devabs.compat import addresses, health, native, patches, settings, snapshots, versions

_PACKAGES = "triton", "cuda-bindings", "pluggy", "numpy", "transformers"


def doctor() -> bool:
    """Print the report as Markdown, and return whether ``compile`` works."""
    failures = list[str]()
    sections = {
        "Versions": _versions(failures),
        "Backends": _backends(),
        "C++ compiler": _compiler(failures),
        "Trial compiles": _trials(failures),
        "Patches": _patches(failures),
        "Probes": _probes(),
        "Parsers": _states(health.PARSERS),
    }
    print("```text")
    for title, rows in sections.items():
        print(title, flush=True)
        for name, state in rows:
            print(_for_pasting(f"  {name:<24}{state}"), flush=True)
    print(f"devabs.compile cannot work here. See: {', '.join(failures)}." if failures else "devabs.compile works here.")
    print("```")
    return not failures


def _for_pasting(text: str) -> str:
    """Keep the user's name out of the report, and its text inside the code block."""
    return text.replace(os.path.expanduser("~/"), "~/").replace("\n", "\n" + " " * 26)


def _versions(failures: list[str]) -> Iterator[tuple[str, str]]:
    yield "devabs", devabs.__version__
    yield "Python", f"{platform.python_version()} on {platform.platform()}"
    refusal = versions.why_untested()
    failures += ["torch"] * bool(refusal)
    state = "untested, and on trial" if versions.is_on_trial() else "supported"
    yield "torch", f"{torch.__version__}: {f'FAILED. {refusal}' if refusal else state}"
    for name in ("cuda", "hip", "xpu"):
        if toolkit := getattr(torch.version, name, None):
            yield "torch is built for", f"{name} {toolkit}"
    for name in _PACKAGES:
        yield name, next((each.version for each in metadata.distributions(name=name)), "not installed")


def _backends() -> Iterator[tuple[str, str]]:
    for status in devabs.list_backends():
        able = f"{status.devices} device(s); {', '.join(sorted(status.capabilities)) or 'the required hooks'}"
        yield status.name, able if status.available else f"unavailable: {status.reason}"


def _compiler(failures: list[str]) -> Iterator[tuple[str, str]]:
    if path := shutil.which(name := cpp_compiler()):
        said = subprocess.run([path, "--version"], capture_output=True, text=True, errors="replace").stdout
        yield Path(name).name, f"{path}: {said.partition(os.linesep)[0]}"
    else:
        failures.append("C++ compiler")
        yield Path(name).name, "FAILED. It was not found. Install g++ or clang++, or set CXX to one."


def _trials(failures: list[str]) -> Iterator[tuple[str, str]]:
    """Compile on the default device, and on any other that replays."""
    usable = (status for status in devabs.list_backends() if status.available and "capture" in status.capabilities)
    for name in dict.fromkeys([devabs.current_device().type, *(status.name for status in usable)]):
        try:
            yield name, _trial(name)
        except Exception as error:  # Whatever has gone wrong is what the report is for.
            failures.append(f"the trial on {name}")
            yield name, "FAILED\n" + "".join(traceback.format_exception(error, limit=-4)).strip()


def _trial(name: str) -> str:
    """Run a model whose matmuls have an epilogue with many rows, and a producer with one."""
    with devabs.device_guard(name), torch.no_grad():
        place = devabs.current_device().torch_device
        where: dict[str, Any] = {"device": place, "dtype": torch.float32 if place.type == "cpu" else torch.float16}
        model = nn.Sequential(nn.LayerNorm(256), nn.Linear(256, 256, bias=False), nn.ReLU()).to(**where)
        fast = devabs.compile(lambda x, row: (model(x), model[:2](row)), device=name, dynamic=False)
        for _ in range(6):
            x, row = torch.randn(16, 256, **where), torch.randn(1, 256, **where)
            torch.testing.assert_close(fast(x, row), (model(x), model[:2](row)), rtol=1e-2, atol=1e-2)
    stats = devabs.stats(fast)
    if eager := [fallback.reason for fallback in stats.fallbacks if fallback.kind == "eager"]:
        raise devabs.CompileError(f"Nothing was compiled: {eager[0]}")
    summary = f"matches eager; of {stats.calls} calls, {stats.replays} replayed and {stats.right_guesses} speculated"
    return "\n".join([summary, *stats.fallbacks])


def _patches(failures: list[str]) -> Iterator[tuple[str, str]]:
    for name, patch in patches.PATCHES.items():
        state = "ok"
        if not patch.is_needed():
            state = "not needed here"
        else:
            try:
                patches.seams(name)
            except devabs.CompileError as error:
                state = f"{'FAILED' if patch.needed_for == patches.RESULTS else 'DROPPED'}. {error}"
                failures += [f"the patch {name}"] * (patch.needed_for == patches.RESULTS)
        yield name, f"for {patch.needed_for}: {state}"


def _probes() -> Iterator[tuple[str, str]]:
    from devabs.jit import steady

    native.native()
    settings.load_helper()
    snapshots.available()
    steady.native_call()
    addresses.can_read_addresses()
    addresses.can_read_counts()
    yield from _states(health.PROBES)


def _states(parts: dict[str, str]) -> Iterator[tuple[str, str]]:
    for name, cost in parts.items():
        problem = health.states.get(name)
        yield name, f"SLOW. {problem}, so {cost}" if problem else "ok" if name in health.states else "not used here"

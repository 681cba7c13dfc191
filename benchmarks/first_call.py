"""What the check against eager costs on a cold compile, and whether it raises an alarm: ``first_call.py bert t5``."""

import sys
import time
import warnings
from unittest import mock

import architectures
import models
import torch

import devabs
from devabs.bench import workloads
from devabs.jit.check.first_call import FirstCall


def measure(name: str, dtype: torch.dtype) -> str:
    known = models.WORKLOADS | models.UNSEEN | {each: getattr(architectures, each) for each in architectures.POOL}
    place, spent, before = devabs.current_device().torch_device, list[float](), FirstCall.before
    model, inputs = workloads.for_inference(workloads.made(name, known), place, dtype)

    def timed(*args: object) -> object:
        start = time.perf_counter()
        found = before(*args)
        spent.append(time.perf_counter() - start)
        return found

    torch.compiler.reset()
    with mock.patch.object(FirstCall, "before", timed), warnings.catch_warnings(record=True, action="always") as warned:
        start, fast = time.perf_counter(), devabs.compile(model)
        fast(*inputs)
        rest = time.perf_counter() - start - sum(spent)
    alarms = [str(each.message) for each in warned if each.category is devabs.MiscompileWarning]
    return f"{name} {dtype}: {sum(spent) / rest:.1%} on top of {rest:.0f} s {[*alarms, *fast.stats().unchecked] or ''}"


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    torch.compiler.config.force_disable_caches = True
    for name in sys.argv[1:] or [*models.WORKLOADS, *architectures.POOL]:
        for dtype in (torch.float32, torch.float16, torch.bfloat16):
            print(measure(name, dtype), flush=True)

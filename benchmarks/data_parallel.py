"""Times a training step under DistributedDataParallel, with one rank over NCCL: ``data_parallel.py gpt2``."""

import copy
import statistics
import sys
import time

import torch
import torch.distributed as dist
import trainees

import devabs
from devabs.bench import workloads


def step_of(model):
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)

    def step(*inputs):
        optimizer.zero_grad()
        with torch.autocast("cuda", torch.bfloat16):
            loss = (model(*inputs).float() - 1).square().mean()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        return loss.detach()

    return step


def contenders(name):
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    model, inputs = workloads.for_training(
        workloads.made(name, trainees.TRAINEES | trainees.UNSEEN), torch.device("cuda")
    )

    def spread():
        return torch.nn.parallel.DistributedDataParallel(copy.deepcopy(model).cuda())

    steps = {
        "torch.compile on the model": step_of(torch.compile(spread())),
        "devabs": devabs.compile(step_of(spread())),
        "capture_collectives=True": devabs.compile(step_of(spread()), capture_collectives=True),
    }
    for step in steps.values():
        for _ in range(8):
            step(*inputs)
    return steps, inputs


def report(steps, inputs):
    for title, step in steps.items():
        times = []
        for _ in range(60):
            torch.cuda.synchronize()
            start = time.perf_counter()
            loss = step(*inputs)
            torch.cuda.synchronize()
            times.append(time.perf_counter() - start)
        print(f"{title}: {statistics.median(times) * 1e6:.0f} µs, loss {loss.item():.4f}", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    report(*contenders(sys.argv[1]))

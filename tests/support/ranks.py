"""One rank of test_distributed.py, started by torchrun: ``ranks.py DEVICE CHECK...``."""

import contextlib
import copy
import os
import sys

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as collectives
from helpers import Branches, ints, late, same
from torch.distributed.checkpoint import state_dict as checkpoints
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import devabs


def batches(place, width=16, rows=(4, 4)):
    """Every rank's batch, of which each takes its own."""
    return [ints(count, width, device=place) for count in rows[: dist.get_world_size()]]


def trains_like_eager(run, model, reference, place, width=16):
    for rows in [
        *[(4, 4)] * 5,
        (4, 7),
        (9, 3),
        (6, 6),
        (2, 12),
        (5, 4),
    ]:  # The ranks compile and capture at other steps.
        model.zero_grad(), reference.zero_grad()
        xs = batches(place, width, rows)
        run(xs[dist.get_rank()]).sum().backward()
        (sum(reference(x).sum() for x in xs) / len(xs)).backward()
        whole = [getattr(p.grad, "full_tensor", p.grad.clone)() for p in model.parameters()]
        same(whole, [p.grad for p in reference.parameters()])


def ddp(place):
    for outside in (True, False):
        torch._dynamo.reset()
        reference = Branches(384).to(place)  # more than one bucket, so that Dynamo splits the graph
        model, options = copy.deepcopy(reference), {"bucket_cap_mb": 1}
        if outside:
            run = fast = devabs.compile(torch.nn.parallel.DistributedDataParallel(model, **options))
        else:
            run = torch.nn.parallel.DistributedDataParallel(fast := devabs.compile(model), **options)
        fast._orig_mod = model  # as Accelerate unwraps it
        trains_like_eager(run, model, reference, place, 384)
        assert fast.stats().replays >= 6, fast.stats()


def fsdp(place):
    reference = torch.nn.Sequential(Branches(), torch.nn.Linear(48, 2, bias=False)).to(place)
    reference[1].weight.data = ints(2, 48, device=place)
    model, mesh = copy.deepcopy(reference), init_device_mesh(place.type, (dist.get_world_size(),))
    model[0] = fast = devabs.compile(model[0])
    fully_shard(fast, mesh=mesh), fully_shard(model, mesh=mesh)
    trains_like_eager(model, model, reference, place)
    whole = checkpoints.StateDictOptions(full_state_dict=True)
    same(checkpoints.get_model_state_dict(model, options=whole), dict(reference.state_dict()))
    assert fast.stats().replays >= 6, fast.stats()


def fsdp_inside(place):
    """The model is found by its class and sharded, under a wrapper that was made first."""
    reference = Branches().to(place)
    fast, mesh = devabs.compile(copy.deepcopy(reference)), init_device_mesh(place.type, (dist.get_world_size(),))
    for module in fast.modules():
        if isinstance(module, Branches):
            fully_shard(module, mesh=mesh)
    trains_like_eager(fast, fast, reference, place)
    assert fast.stats().replays >= 6, fast.stats()


def whole_steps(place):
    def step(model, optimizer, *xs):
        optimizer.zero_grad()
        (sum(model(x).square().mean() for x in xs) / len(xs)).backward()
        optimizer.step()

    mesh = init_device_mesh(place.type, (dist.get_world_size(),))
    for spread in (torch.nn.parallel.DistributedDataParallel, lambda model: fully_shard(model, mesh=mesh)):
        torch._dynamo.reset(), torch.manual_seed(0)
        reference = torch.nn.Linear(16, 4, bias=False, device=place, dtype=torch.float64)
        model, fast = spread(copy.deepcopy(reference)), devabs.compile(step)
        ours, theirs = (torch.optim.SGD(each.parameters(), 0.01, momentum=0.9) for each in (model, reference))
        for _ in range(4):
            xs = [x.double() for x in batches(place)]
            fast(model, ours, xs[dist.get_rank()]), step(reference, theirs, *xs)
        whole = [getattr(p, "full_tensor", p.clone)() for p in model.parameters()]
        torch.testing.assert_close(whole, list(reference.parameters()))


def captured(place):
    """DDP's step is one graph, and matches DDP in eager, also where one rank is left to the reducer."""

    def step(model, optimizer, x, syncs, breaks):
        if every == 1:
            optimizer.zero_grad()
        with contextlib.nullcontext() if syncs else model.no_sync():
            loss = model(x).square().mean()
            if breaks:
                torch._dynamo.graph_break()
            loss.backward()
        if syncs:
            optimizer.step()
        if syncs and every > 1:
            optimizer.zero_grad(set_to_none=False)
        return loss.detach()

    nn = torch.nn
    for every, breaks in ((1, False), (2, False), (1, dist.get_rank() == 0)):
        torch._dynamo.reset(), torch.manual_seed(0)
        layers = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.Flatten(), nn.Linear(32, 600), nn.Tanh(), nn.Linear(600, 500)
        model = nn.Sequential(*layers).to(place, torch.float64, memory_format=torch.channels_last)
        ids = {"device_ids": [place]} if place.type == "cuda" else {}
        both = [nn.parallel.DistributedDataParallel(copy.deepcopy(model), bucket_cap_mb=1, **ids) for _ in range(2)]
        optimizers = [torch.optim.SGD(each.parameters(), 0.1, momentum=0.9) for each in both]
        fast = devabs.compile(step, capture_collectives=True)
        torch.manual_seed(1 + dist.get_rank())
        for call in range(1, 1 + 8 * every):
            given = torch.randn(4, 3, 4, 4, dtype=torch.float64, device=place), not call % every, breaks
            got, want = (
                (run(each, optimizer, *given), dict(each.state_dict()), [p.grad for p in each.parameters()])
                for run, each, optimizer in zip((fast, step), both, optimizers)
            )
            torch.testing.assert_close(got, want)
        stats = fast.stats()
        if not breaks:
            assert stats.replays >= 4 and {each.kind for each in stats.fallbacks} == {"eager"}, stats
            assert stats.graphs == 1 or every > 1, stats
        if not breaks and every == 1:  # the first bucket is on its way before the convolution's backward
            (source,) = (shown().source for shown in fast._state.shown.values())
            calls = [source.index(f"{name}.default(") for name in ("all_reduce_", "convolution_backward")]
            assert calls[0] < calls[1] < source.rindex("wait_tensor.default(")
    return fast  # whose graphs must not keep the group from ending


def overlap(place):
    group = dist.group.WORLD

    def fn(x, y):
        first = collectives.all_reduce(late(x) if dist.get_rank() else x * 1, "sum", group)
        second = collectives.all_reduce(y * 2, "max", group)
        return first - second, late(y @ y.T) @ x

    fast = devabs.compile(fn, fullgraph=True, streams=3)
    for _ in range(5):
        xs, ys, rank = batches(place), batches(place), dist.get_rank()
        want = sum(xs) - 2 * torch.stack(ys).amax(0), ys[rank] @ ys[rank].T @ xs[rank]
        same(fast(xs[rank], ys[rank]), want)
    assert fast.stats().replays >= 4, fast.stats()
    # Independent work is issued while a collective is in flight.
    for replay in ("auto", False):
        source = devabs.explain(fn, xs[rank], ys[rank], streams=3, replay=replay, own_kernels=False).source
        assert source.index("all_reduce") < source.index("extern_kernels.mm") < source.rindex("wait_tensor"), source


def main(device, *checks):
    os.environ["NCCL_HOSTID"] = f"rank {os.environ['RANK']}"  # or NCCL refuses two ranks on one GPU
    os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    with devabs.device_guard(device):
        place = devabs.current_device().torch_device
        dist.init_process_group("gloo" if place.type == "cpu" else "nccl")
        kept = []
        for check in checks:
            kept.append(globals()[check](place))
            print(f"{check} passed on rank {dist.get_rank()}\n", end="", flush=True)
        dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])

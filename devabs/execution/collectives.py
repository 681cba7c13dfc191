"""Lets a graph hold a program's collectives, under ``capture_collectives=True``."""

from dataclasses import replace

import torch

from devabs.execution.status import Status
from devabs.ir.operands import Constant
from devabs.ir.program import Program
from devabs.ir.statements import walk
from devabs.overrides import DeviceOpOverrides
from devabs.passes.collectives import start_collectives_early, why_not_paired


def captured(program: Program, ops: DeviceOpOverrides, status: Status) -> Program | None:
    """None if it has none, or they must stay outside."""
    if not any(launch.collective for launch in program.launches):
        return None
    if reason := why_not_paired(program) or (None if ops.queues_on_host else _why_not_recorded(program, ops)):
        status.note("split graph", f"collectives stay outside the graph, because {reason}")
        return None
    launches = tuple(replace(each, uncapturable=None) if each.collective else each for each in program.launches)
    return start_collectives_early(replace(program, launches=launches))


def _why_not_recorded(program: Program, ops: DeviceOpOverrides) -> str | None:
    """Other libraries work on the host, which a replay would skip."""
    groups = {str(name): group for group, name in torch.distributed.distributed_c10d._world.pg_names.items()}
    for launch in (each for each in program.launches if each.collective == "start"):
        texts = [part.value for part in walk(launch.code) if isinstance(part, Constant) and isinstance(part.value, str)]
        group = next((groups[text] for text in texts if text in groups), None)
        if not (group and group._get_backend(torch.device(ops.info.torch_device)).name().startswith("nccl")):
            return f"{launch.name} does not run over NCCL"
    return None

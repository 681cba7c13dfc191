"""Real ranks, started by torchrun: two over gloo on the simulator, and two over NCCL on one GPU."""

import subprocess
import sys

import pytest


@pytest.mark.devabs(backend=["sim", "cuda"])
def test_ranks(devabs_device):
    checks = "ddp", "fsdp", "fsdp_inside", "whole_steps", "overlap", "captured"
    ranks = 2
    torchrun = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    local = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    script = ["-m", "ranks", devabs_device.type, *checks]
    done = subprocess.run([*torchrun, *local, *script], capture_output=True, text=True)
    assert done.returncode == 0 and all(done.stdout.count(f"{check} passed") == ranks for check in checks), (
        done.stdout + done.stderr
    )

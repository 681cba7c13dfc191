"""Apple's GPUs, on which torch has one stream. Not run on Apple hardware."""

import torch

from devabs.backends.accelerator import OneStream
from devabs.overrides import hookimpl


class MpsBackend(OneStream):
    name = "mps"

    @hookimpl
    def synchronize_device(self, index: int) -> None:
        torch.mps.synchronize()

"""The devices that torch calls ``cuda``."""

import torch

from devabs.backends.cuda.nvidia import Nvidia
from devabs.backends.cuda.rocm import Rocm


class CudaBackend(Rocm if torch.version.hip else Nvidia):  # type: ignore[misc]
    """The backend for the installed torch."""

"""The ``ipex`` backend: XPU devices, with intel-extension-for-pytorch loaded. Not run on Intel hardware."""

import importlib
from importlib import metadata

from devabs import BackendUnavailable, hookimpl
from devabs.backends.xpu import XpuStreams

EXTENSION = "intel-extension-for-pytorch"
INSTEAD = "native XPU (the xpu backend) is in use instead"


class IpexBackend(XpuStreams):
    name = "ipex"
    device_type = "xpu"

    @hookimpl
    def device_count(self) -> int:
        # Versions come from metadata, because importing the extension beside another torch ends the process.
        try:
            extension, torch = metadata.version(EXTENSION), metadata.version("torch")
        except metadata.PackageNotFoundError as missing:
            raise BackendUnavailable(f"{missing.name} is not installed; {INSTEAD}") from None
        wanted = extension.split(".")[:2]
        if torch.split(".")[:2] != wanted:
            raise BackendUnavailable(
                f"{EXTENSION} {extension} needs torch {'.'.join(wanted)} and this is torch {torch}, "
                f"so it was not imported; {INSTEAD}"
            )
        importlib.import_module(EXTENSION.replace("-", "_"))
        try:
            return super().device_count()
        except BackendUnavailable as reason:
            raise BackendUnavailable(f"{EXTENSION} {extension} is loaded, but {reason}") from None

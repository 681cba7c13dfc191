"""The options that take effect at run time. Functions that differ only in these share most kernels."""

from dataclasses import dataclass
from typing import Literal

from devabs.errors import UsageError
from devabs.overrides import DeviceOpOverrides


@dataclass(frozen=True)
class Options:
    streams: Literal["auto"] | int = "auto"
    replay: Literal["auto", "require", False] = "auto"
    on_race: Literal["auto", "repair", "raise"] = "auto"
    speculate: bool = True
    own_kernels: bool = True
    wrapper: Literal["python", "cpp"] = "python"
    capture_collectives: bool = False
    check: bool = True

    def __post_init__(self) -> None:
        if self.streams != "auto" and (type(self.streams) is not int or self.streams < 1):
            raise UsageError(f"streams={self.streams!r} is not valid. Pass 'auto' or a whole number from 1.")
        if self.replay is not False and self.replay not in ("auto", "require"):
            raise UsageError(f"replay={self.replay!r} is not valid. Pass 'auto', 'require' or False.")
        if self.on_race not in ("auto", "repair", "raise"):
            raise UsageError(f"on_race={self.on_race!r} is not valid. Pass 'auto', 'repair' or 'raise'.")
        if self.wrapper not in ("python", "cpp"):
            raise UsageError(f"wrapper={self.wrapper!r} is not valid. Pass 'python' or 'cpp'.")
        for name in ("speculate", "own_kernels", "capture_collectives", "check"):
            if not isinstance(getattr(self, name), bool):
                raise UsageError(f"{name}={getattr(self, name)!r} is not valid. Pass True or False.")

    def stream_limit(self, ops: DeviceOpOverrides, replayed: bool) -> int:
        return max(1, ops.auto_streams(replayed)) if self.streams == "auto" else self.streams

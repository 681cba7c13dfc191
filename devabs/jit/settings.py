"""All that ``compile`` was told."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from devabs.execution.options import Options


@dataclass(frozen=True)
class Settings:
    device: str | None
    options: Options
    inductor: Mapping[str, Any] | None  # None asks for eager's kernels.
    dynamo: Mapping[str, Any]  # The keywords of torch._dynamo.optimize.
    name: str | None = None
    plans_each_size: bool = False  # This is for inference on a few sets of sizes. See ``PlannedForEachSize``.

    @property
    def fullgraph(self) -> bool:
        return bool(self.dynamo.get("nopython"))

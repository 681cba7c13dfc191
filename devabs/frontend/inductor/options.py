"""Inductor's settings and its folder. Reading them imports none of the compiler, which a stored trace does not need."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

import torch
from torch._inductor import config
from torch._inductor.runtime.cache_dir_utils import cache_dir

from devabs.compat import settings
from devabs.errors import UsageError

# Of a graph whose checks of indices can move: one that may turn out to write no input, or either kind of step.
Kind = Literal["pure", "decoder", "step"]


def cache_folder() -> Path | None:
    """Return ours, inside Inductor's."""
    is_off = config.force_disable_caches or torch.compiler.config.force_disable_caches
    return None if is_off else Path(cache_dir(), "devabs")


def checked_options(options: Mapping[str, Any] | None, mode: str | None) -> dict[str, Any]:
    """Return Inductor's settings for ``options`` and ``mode``, which mean what they do in torch.compile."""
    if options is not None and not isinstance(options, Mapping):
        raise UsageError(f"options must be a dict of Inductor settings, not {type(options).__name__}.")
    try:
        return dict(torch._TorchCompileInductorWrapper(mode, dict(options or {}), None).config)
    except (RuntimeError, AttributeError, TypeError) as error:
        problem = str(error).partition(", known options")[0].rstrip(".")
        raise UsageError(f"{problem}. torch._inductor.list_options() lists the options.") from None


def settings_of(module: torch.fx.GraphModule, options: Mapping[str, Any]) -> settings.Traced | None:
    """Return torch's settings that a graph is compiled for."""
    names = "max_autotune", "max_autotune_gemm", "freezing"
    return settings.compiled_in(module, any(options.get(name, getattr(config, name)) for name in names))

"""Keeps Dynamo out of loggers, whose few operators are not worth a compile for each name and value."""

import re
from collections.abc import Mapping
from types import CodeType
from typing import Any

from devabs.frontend.dynamo.as_eager import break_at

_REPORTERS = re.compile(r"(logging|tqdm|wandb|mlflow|tensorboardX?|torch\.utils\.tensorboard)[.:]")
_LIGHTNINGS = re.compile(r"(lightning\.pytorch|pytorch_lightning)\.core\.module:log(_dict)?$")


def is_a_reporter(scope: Mapping[str, Any], code: CodeType) -> bool:
    name = f"{scope.get('__name__')}:{code.co_name}"
    return bool(_REPORTERS.match(name) or _LIGHTNINGS.match(name))


def break_at_logging(function: Any) -> None:
    """Dynamo would trace most of Lightning's ``log`` before it found that it must break there."""
    if _LIGHTNINGS.match(f"{getattr(function, '__module__', '')}:{getattr(function, '__name__', '')}"):
        break_at("a logger's call", "It runs in eager.")

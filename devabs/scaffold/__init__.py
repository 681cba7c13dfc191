"""``devabs new-backend``: writes an installable plugin from the templates beside this file."""

import re
import shutil
import string
import tempfile
from importlib import resources
from pathlib import Path

from devabs.errors import UsageError
from devabs.overrides import registry
from devabs.overrides.validate import NAME

# A backend's name is also its pytest marker.
_PYTESTS_OWN = {"devabs", "filterwarnings", "parametrize", "skip", "skipif", "timeout", "usefixtures", "xfail"}
_FILES = {"pyproject": "pyproject.toml", "readme": "README.md", "backend": "devabs_{}.py", "tests": "tests/test_{}.py"}


def write_plugin(name: str, parent: Path) -> Path:
    """Write the plugin into a new folder under ``parent``, whole or not at all, and return the folder."""
    if not re.fullmatch(NAME, name) or name.endswith("_"):
        raise UsageError(
            f"{name!r} cannot name a backend. Use lower-case letters, digits and underscores, as in my_npu."
        )
    if name in _PYTESTS_OWN or name in registry.known_names():
        raise UsageError(f"The name {name!r} is taken, by a backend or a pytest marker. Choose another.")
    folder = parent / f"devabs-{name.replace('_', '-')}"
    if folder.exists():
        raise UsageError(f"{folder} exists. Remove it, or choose another name or --directory.")
    values = {"name": name, "distribution": folder.name, "cls": name.title().replace("_", "")}
    try:
        parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=parent) as scratch:
            for template, path in _FILES.items():
                text = resources.files(__name__).joinpath(f"{template}.template").read_text("utf-8")
                target = Path(scratch, folder.name, path.format(name))
                target.parent.mkdir(parents=True, exist_ok=True)
                target.write_text(string.Template(text).substitute(values), "utf-8")
            shutil.move(Path(scratch, folder.name), folder)
    except OSError as error:
        raise UsageError(f"Cannot write {folder}: {error.strerror}. Choose another --directory.") from error
    return folder

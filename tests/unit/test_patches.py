"""The table of patches to torch is true and whole."""

import sys
import types
import uuid

import pytest
import torch
from helpers import Branches, ints

import devabs
from devabs.compat import patches

NEEDED = [name for name, patch in patches.PATCHES.items() if patch.is_needed()]


@pytest.mark.parametrize("name", NEEDED)
def test_each_seam_is_where_the_table_says(name):
    assert patches.seams(name)


@pytest.mark.parametrize("change", [{"targets": "torch.fx:Node.no_such_method"}, {"takes": "self position"}])
def test_a_seam_that_has_moved_is_named_and_nothing_is_patched(change, monkeypatch):
    sound = patches.Patch(patches.RESULTS, "torch.fx:Node.update_arg", "self idx", "")
    before = torch.fx.Node.update_arg
    monkeypatch.setattr(patches, "PATCHES", {"sound": sound, "moved": sound._replace(**change)})
    with pytest.raises(devabs.CompileError, match=r"devabs patches torch\.fx:Node"):
        patches.install(sound=print, moved=print)
    assert torch.fx.Node.update_arg is before


def test_compiling_makes_the_tables_patches_and_no_others():
    with torch.compiler.config.patch(cache_key_tag=str(uuid.uuid4())):  # A graph from a cache needs fewer of them.
        devabs.compile(Branches(), device="cpu")(ints(4, 16)).sum().backward()
    modules = [module for name, module in list(sys.modules.items()) if name.startswith("torch.") and module]
    classes = [value for module in modules for value in vars(module).values() if issubclass(type(value), type)]
    named = (item for owner in modules + classes for item in vars(owner).items())
    members = (value for name, value in named if not name.startswith("__compiled_fn"))  # Dynamo's, for torch's frames
    ours = {value.__code__.co_filename for value in members if type(value) is types.FunctionType}
    assert {path for path in ours if path.startswith(devabs.__path__[0])} == {patches.__file__}
    missing = {name for name in NEEDED if not (patches.is_made(name) or patches.PATCHES[name].needs_cuda)}
    assert missing <= {"shutdown", "run_backward", "refuse_double_backward"}

"""What compiled code depends on, and AOTAutograd's cache leaves out of its key."""

import contextlib
import inspect
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import torch
from torch._guards import TracingContext
from torch._inductor.custom_graph_pass import get_hash_for_files
from torch._subclasses import FakeTensorMode
from torch.fx import GraphModule
from torch.utils._sympy.symbol import SymT, symbol_is_type

from devabs.compat import patches, settings
from devabs.frontend import aten
from devabs.frontend.descriptions import Describer, digest, reached_from
from devabs.frontend.fx import facts

_traced_under = settings.current()
_users_tag: ContextVar[str] = ContextVar("devabs_users_tag")


@contextlib.contextmanager
def tagged(text: str) -> Iterator[None]:
    config: Any = torch.compiler.config
    patches.install(tuning_key=_tuning_key)
    with (
        patches.holding(_users_tag, _users_tag.get(config.cache_key_tag)),
        config.patch(cache_key_tag=config.cache_key_tag + text * (text not in config.cache_key_tag)),
    ):
        yield


def _tuning_key(original: Any, *args: Any, **kwargs: Any) -> Any:
    """The key has a hash of the kernel's source, which shows all that our tag stands for."""
    config: Any = torch.compiler.config
    with config.patch(cache_key_tag=_users_tag.get(config.cache_key_tag)):
        return original(*args, **kwargs)


def float_conditions() -> list[str]:
    """Return what the trace has assumed so far about its Python floats, whose values the graph does not show."""
    shape_env = getattr(getattr(TracingContext.try_get(), "fake_mode", None), "shape_env", None)
    conditions = [guard.expr for guard in shape_env.guards] if shape_env else []
    return [str(each) for each in conditions if any(symbol_is_type(s, SymT.FLOAT) for s in each.free_symbols)]


def tag(module: GraphModule, compiled_in: settings.Traced | None) -> str:
    ours = [*Path(aten.__file__).parent.glob("*.py"), *Path(__file__).parent.glob("*.py")]
    code = get_hash_for_files(tuple(sorted(map(str, ours))))
    # The graph shows only the names of these, and any may have been patched.
    called = digest(list(map(Describer().whole, (torch.Tensor, *_functions_under(module)))))
    return repr((code.hex(), called, compiled_in and compiled_in.read(), float_conditions(), torch.get_default_dtype()))


def _functions_under(module: GraphModule) -> Iterator[Any]:
    return reached_from(each for each in facts.functions_of(module) if inspect.isfunction(each))


def refresh_fake_tensors() -> None:
    """Their cache, too, keeps a convolution's layout whichever library would now decide it."""
    global _traced_under
    if _traced_under != (now := settings.current()):
        _traced_under = now
        FakeTensorMode.cache_clear()


def keep_out(graph: Any) -> None:
    """Have AOTAutograd's entry for this graph always miss. Inductor's own, which holds the kernels, still serves."""
    graph._fx_graph_cache_key = "f" + "0" * 51


def is_unfit(inputs: Sequence[Any]) -> bool:
    """Say whether that cache must stay off.

    It compiles for the way that inputs share memory, and does not note which.
    """
    storages = [facts.buffer_of(value) for value in inputs if isinstance(value, torch.Tensor)]
    return len(set(storages)) < len(storages) or torch._functorch.config.bundled_autograd_cache

"""One backend's hooks, bound once so that a call costs a method call and not a trip through pluggy."""

import functools
import types
from collections.abc import Callable, Sequence
from typing import Any

from devabs.errors import BackendUnavailable
from devabs.overrides.contract import CAPABILITIES, STREAM_HOOKS, hookimpl
from devabs.overrides.hooks.codegen import CodegenHooks
from devabs.overrides.hooks.cpp import CppHooks
from devabs.overrides.hooks.graphs import GraphHooks
from devabs.overrides.hooks.kernels import KernelHooks
from devabs.overrides.hooks.memory import MemoryHooks
from devabs.overrides.validate import SPECS, arguments, check_backend, marked_hooks, new_manager


class DeviceOpOverrides(GraphHooks, MemoryHooks, KernelHooks, CodegenHooks, CppHooks):
    """A backend as the core sees it. Every hook is an attribute, called positionally and without ``ops``."""

    def __init__(self, plugin: object, origin: str) -> None:
        self.plugin, self.origin = plugin, origin
        self.info, self._hooks = check_backend(plugin)
        self.name = self.info.name
        self.capabilities = frozenset(
            [name for name, hooks in CAPABILITIES.items() if hooks[0] in self._hooks]
            + ["multi_stream_capture"] * self.info.multi_stream_capture
            + list(self.info.binds)
        )
        self.queues_on_host = "launch" in self.capabilities
        self.devices = 0  # These are counted once, when the backend is first found usable.
        self.generation = 0  # It changes with the bindings, and so with the text that the codegen hooks give.
        self.bind(())

    def bind(self, wrappers: Sequence[object]) -> None:
        """Bind every hook, inside these wrapping plugins and the backend's own wrappers."""
        self.generation += 1
        wrapping = [marked_hooks(plugin)[1] for plugin in (self.plugin, *wrappers)]
        wrapped = {name for hooks in wrapping for name in hooks}
        self.streams_are_wrapped = bool(wrapped & STREAM_HOOKS)
        self.replay_is_wrapped = self.streams_are_wrapped or bool(wrapped.intersection(CAPABILITIES["capture"]))
        # The backend's own text would go round a wrapped hook; the default text calls it.
        bypassing = {f"codegen_{name}" for name in wrapped}
        for name, spec in SPECS.items():
            fn = spec if name in bypassing else self._hooks.get(name, spec)
            bound = self._positional(name, fn)
            if name in wrapped:
                bound = self._inside(name, bound, [hooks[name] for hooks in wrapping if name in hooks])
            setattr(self, name, _with_defaults(bound, spec) if spec.__defaults__ else bound)

    def _positional(self, name: str, fn: Callable[..., Any]) -> Callable[..., Any]:
        given = [argument for argument in arguments(SPECS[name]) if argument != "ops"]
        taken = [argument for argument in arguments(fn) if argument in (*given, "ops")]
        if taken == arguments(fn) == given:
            return fn
        if taken == arguments(fn) == ["ops", *given]:
            return functools.partial(fn, self)
        # Generated, because an adapter that loops over names costs more than most hooks do.
        passed = ", ".join(f"{argument}={argument}" for argument in taken)
        return eval(f"lambda {', '.join(given)}: _hook({passed})", {"_hook": fn, "ops": self})

    def _inside(self, name: str, bound: Callable[..., Any], wrappers: list[Callable[..., Any]]) -> Callable[..., Any]:
        given = [argument for argument in arguments(SPECS[name]) if argument != "ops"]
        names = ", ".join(given)
        manager = new_manager()
        for fn in (hookimpl(eval(f"lambda {names}: _hook({names})", {"_hook": bound})), *wrappers):
            holder = types.ModuleType(f"{name}-{len(manager.get_plugins())}")
            setattr(holder, name, fn)
            manager.register(holder)
        hook = getattr(manager.hook, name)
        return lambda *values: hook(ops=self, **dict(zip(given, values)))

    def why_absent(self) -> str | None:
        """Return why the backend says that it has no device, or None if it has one."""
        try:
            return None if self.device_count() > 0 else "it reports no devices"
        except BackendUnavailable as reason:
            return str(reason)

    def why_unavailable(self) -> str | None:
        """This is the same, also where it fails to say."""
        try:
            return self.why_absent()
        except Exception as error:
            return f"its device_count hook raised {error!r}"

    def __repr__(self) -> str:
        return f"<DeviceOpOverrides {self.name}>"


def _with_defaults(bound: Callable[..., Any], spec: Any) -> Callable[..., Any]:
    """Let callers leave out the last arguments, where the specification does."""
    count = len(arguments(spec)) - 1
    return lambda *values: bound(*values, *spec.__defaults__[len(spec.__defaults__) - count + len(values) :])

"""Checks a plugin against the contract before any state changes, so a rejected one leaves nothing behind."""

import difflib
import functools
import inspect
import re
import types
from collections.abc import Callable
from typing import Any

import pluggy

from devabs.errors import PluginError
from devabs.overrides.contract import BINDS, CAPABILITIES, CONTRACT_VERSION, PROJECT, REQUIRED, BackendInfo, hookspec
from devabs.overrides.hooks.codegen import CodegenHooks
from devabs.overrides.hooks.cpp import CppHooks
from devabs.overrides.hooks.graphs import GraphHooks
from devabs.overrides.hooks.kernels import KernelHooks
from devabs.overrides.hooks.memory import MemoryHooks
from devabs.overrides.hooks.streams import StreamHooks

Hooks = dict[str, Callable[..., Any]]

NAME = r"[a-z][a-z0-9_]*"

SPECS: Hooks = {
    name: getattr(group, name)
    for group in (StreamHooks, GraphHooks, MemoryHooks, KernelHooks, CodegenHooks, CppHooks)
    for name in vars(group)
    if hasattr(getattr(group, name), f"{PROJECT}_spec")
}
_REPLACED = {
    "bind_addresses": "BoundGraph.move",
    "bind_sizes": "BoundGraph.replay",
    "replay_ahead": "BoundGraph.commit_rng",
    "capture_draws": "the uses_rng argument of capture",
    "resizes_library_calls": "BackendInfo.resizes_library_calls",
}


def arguments(fn: Callable[..., Any]) -> list[str]:
    """Return the names of a function's arguments. A specification's ``self`` is what plugins call ``ops``."""
    return ["ops" if name == "self" else name for name in inspect.signature(fn).parameters]


@functools.cache
def _specifications() -> types.ModuleType:
    """Return the hooks as plain functions, since pluggy passes neither ``self`` nor an argument with a default."""
    module = types.ModuleType("hooks")
    vars(module).update({name: hookspec(eval(f"lambda {', '.join(arguments(fn))}: 0")) for name, fn in SPECS.items()})
    return module


def new_manager() -> pluggy.PluginManager:
    manager = pluggy.PluginManager(PROJECT)
    manager.add_hookspecs(_specifications())
    return manager


def label(plugin: object) -> str:
    return plugin.__name__ if inspect.ismodule(plugin) else f"{type(plugin).__module__}.{type(plugin).__qualname__}"


def _rejected(plugin: object, problem: str) -> PluginError:
    return PluginError(f"The plugin {label(plugin)} {problem}")


def marked_hooks(plugin: object) -> tuple[Hooks, Hooks]:
    """Return a plugin's implementations and its wrappers, by hook name."""
    manager, plain, wrappers = new_manager(), {}, {}
    for attribute in dir(plugin):
        if not inspect.isroutine(inspect.getattr_static(plugin, attribute, None)):
            continue
        options = manager.parse_hookimpl_opts(plugin, attribute)
        if options is None:
            if attribute in SPECS:
                raise _rejected(plugin, f"defines {attribute} without the decorator. Put @devabs.hookimpl above it.")
            continue
        name, fn = options.get("specname") or attribute, getattr(plugin, attribute)
        if name in SPECS:
            _check_arguments(plugin, name, fn)
        elif options.get("optionalhook"):
            continue
        if options.get("wrapper") or options.get("hookwrapper"):
            wrappers[name] = fn
        else:
            plain[name] = fn
    return plain, wrappers


def _check_arguments(plugin: object, name: str, fn: Callable[..., Any]) -> None:
    offered = arguments(SPECS[name])
    for parameter in inspect.signature(fn).parameters.values():
        if parameter.name not in offered and parameter.default is parameter.empty:
            raise _rejected(
                plugin,
                f"gives {name} the argument {parameter.name!r}, which the hook does not have. "
                f"Take any of: {', '.join(offered) or 'no arguments'}.",
            )


def _check_names(plugin: object, names: set[str]) -> None:
    for name in sorted(names - set(SPECS)):
        if name in _REPLACED:
            raise _rejected(
                plugin,
                f"implements {name}, whose place bind_graph has taken. Use {_REPLACED[name]}, as CHANGELOG.md shows.",
            )
        close = difflib.get_close_matches(name, SPECS, 1)
        remedy = f"Did you mean {close[0]}?" if close else "Remove its @hookimpl, or see docs/hooks.md."
        raise _rejected(plugin, f"implements {name}, which is not a hook. {remedy}")


def check_backend(plugin: object) -> tuple[BackendInfo, Hooks]:
    """Return what a backend plugin is and the hooks that it implements, or raise ``PluginError``."""
    hooks, wrappers = marked_hooks(plugin)
    # The version goes first: a newer contract explains hooks that are unknown here.
    info = _check_info(plugin, hooks["describe"]()) if "describe" in hooks else None
    _check_names(plugin, {*hooks, *wrappers})
    missing = [name for name in REQUIRED if name not in hooks]
    if missing or info is None:
        raise _rejected(plugin, f"lacks the required hooks: {', '.join(missing)}. Implement them with @hookimpl.")
    for capability, names in CAPABILITIES.items():
        absent = [name for name in names if name not in hooks]
        if absent and len(absent) < len(names):
            raise _rejected(plugin, f"has part of the {capability!r} capability. Also implement {', '.join(absent)}.")
    if {"cpp_preamble", "launch"} <= hooks.keys() and not {"cpp_launch", "cpp_drain"} <= hooks.keys():
        raise _rejected(plugin, "has launch and part of the 'cpp' capability. Also implement cpp_launch and cpp_drain.")
    if info.multi_stream_capture and "capture" not in hooks:
        raise _rejected(plugin, "declares multi_stream_capture but has no capture hook. Add it or drop the flag.")
    if info.binds and not {"capture", "bind_graph"} <= hooks.keys():
        raise _rejected(plugin, f"declares that it binds {info.binds[0]!r}. Also implement capture and bind_graph.")
    return info, hooks


def _check_info(plugin: object, info: object) -> BackendInfo:
    if not isinstance(info, BackendInfo):
        raise _rejected(plugin, f"returns {info!r} from describe. Return a devabs.BackendInfo.")
    if info.contract > CONTRACT_VERSION:
        raise _rejected(
            plugin,
            f"targets contract version {info.contract}, and this devabs has version {CONTRACT_VERSION}. "
            "Upgrade devabs, or install an older release of the plugin.",
        )
    if not (isinstance(info.name, str) and re.fullmatch(NAME, info.name)):
        raise _rejected(plugin, f"is named {info.name!r}. Use lower-case letters, digits and underscores.")
    if not set(info.binds) <= set(BINDS):
        raise _rejected(plugin, f"declares binds={info.binds!r}. Give a tuple of any of {', '.join(BINDS)}.")
    return info


def check_wrapper(plugin: object) -> None:
    """Check a plugin that only wraps other backends' hooks."""
    hooks, wrappers = marked_hooks(plugin)
    _check_names(plugin, {*hooks, *wrappers})
    if hooks or not wrappers:
        raise _rejected(plugin, "must mark every hook with @hookimpl(wrapper=True) to wrap other backends.")
    try:
        new_manager().register(plugin)
    except pluggy.PluginValidationError as error:
        raise _rejected(plugin, f"is not a valid wrapper: {error}") from error

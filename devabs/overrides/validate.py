"""Checks a plugin against the contract before any state changes, so a rejected one leaves nothing behind."""

import difflib
import inspect
import re
from collections.abc import Callable
from typing import Any

import pluggy

from devabs.errors import PluginError
from devabs.overrides import codegen_hooks, cpp_hooks, runtime_hooks
from devabs.overrides.contract import CAPABILITIES, CONTRACT_VERSION, PROJECT, REQUIRED, BackendInfo

Hooks = dict[str, Callable[..., Any]]

NAME = r"[a-z][a-z0-9_]*"

_MODULES = (runtime_hooks, codegen_hooks, cpp_hooks)
SPECS: Hooks = {name: fn for module in _MODULES for name, fn in vars(module).items() if hasattr(fn, f"{PROJECT}_spec")}


def arguments(fn: Callable[..., Any]) -> list[str]:
    return list(inspect.signature(fn).parameters)


def new_manager() -> pluggy.PluginManager:
    manager = pluggy.PluginManager(PROJECT)
    for module in _MODULES:
        manager.add_hookspecs(module)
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

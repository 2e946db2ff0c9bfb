"""Registers a plugin's hooks with pluggy, and explains each mistake in them."""

import inspect
from collections.abc import Callable
from typing import Any

import pluggy

from llmgate.errors import ConfigError, suggest
from llmgate.hooks.loader import Plugin
from llmgate.hooks.specs import HOOKS

_MANAGERS = ("handle", "admit", "attempt", "lifespan")
_SYNCHRONOUS = ("endpoints", "server_kinds")


class _Hooked:
    """Holds only a plugin's hooks, since pluggy compares plugins with `==` and reads every attribute."""


def register(manager: pluggy.PluginManager, plugin: Plugin) -> None:
    hooked = _Hooked()
    for attribute in dir(plugin.instance):
        found = inspect.getattr_static(plugin.instance, attribute, None)
        marks = getattr(getattr(found, "__func__", found), "llmgate_impl", None) if callable(found) else None
        if marks is not None:
            function = getattr(plugin.instance, attribute)
            _check_hook(plugin.name, marks.get("specname") or attribute, function, marks)
            setattr(hooked, attribute, function)
        elif attribute in HOOKS and inspect.isfunction(found) and _looks_like_a_hook(plugin.instance, attribute):
            raise ConfigError(f"plugin {plugin.name!r}: Put @hookimpl above its {attribute}(), or rename that.")
    if not vars(hooked):
        unmarked = next((hook for hook in HOOKS if callable(getattr(plugin.instance, hook, None))), None)
        fix = f"Put @hookimpl above its {unmarked}()." if unmarked else "Mark each with @hookimpl."
        raise ConfigError(f"plugin {plugin.name!r} has no hooks. {fix}")
    try:
        manager.register(hooked, plugin.name)
        manager.check_pending()
    except pluggy.PluginValidationError as error:
        raise ConfigError(f"plugin {plugin.name!r}: {error}") from None


def _looks_like_a_hook(instance: object, name: str) -> bool:
    """An `authenticate` that is passed over leaves the gateway open, so it counts even with no arguments."""
    arguments = inspect.signature(getattr(instance, name)).parameters.keys()
    return arguments <= set(HOOKS[name]) and (bool(arguments) or name == "authenticate")


def _check_hook(plugin: str, hook: str, function: Callable[..., Any], marks: dict[str, Any]) -> None:
    where = f"plugin {plugin!r}"
    if hook not in HOOKS:
        if marks.get("optionalhook"):
            return
        hint = suggest(hook, HOOKS) or f" The hooks are {', '.join(HOOKS)}."
        raise ConfigError(f"{where}: there is no hook {hook!r}.{hint}")
    if any(marks.get(option) for option in ("wrapper", "hookwrapper", "tryfirst", "trylast")):
        raise ConfigError(f"{where}: {hook} cannot use pluggy's wrappers or ordering. Use `handle`, or set `stage`.")
    for name, parameter in inspect.signature(function).parameters.items():
        if parameter.kind is not parameter.POSITIONAL_OR_KEYWORD or parameter.default is not parameter.empty:
            raise ConfigError(f"{where}: {hook}'s argument {name!r} must be a plain one, with no default.")
        if name not in HOOKS[hook]:
            offered = f" It may take {', '.join(HOOKS[hook]) or 'none'}."
            raise ConfigError(f"{where}: {hook} has no argument {name!r}.{suggest(name, HOOKS[hook])}{offered}")
    is_async = inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function)
    if hook in _MANAGERS and (is_async or inspect.isgeneratorfunction(function)):
        fix = "Make it an `async def` that yields, with @asynccontextmanager below @hookimpl."
        raise ConfigError(f"{where}: {hook} must return an async context manager. {fix}")
    if hook == "translates" and is_async:
        raise ConfigError(f"{where}: {hook} must answer at once. Make it a plain `def`.")
    if hook in _SYNCHRONOUS and is_async:
        raise ConfigError(f"{where}: {hook} runs before there is an event loop. Make it a plain `def`.")

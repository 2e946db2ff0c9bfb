"""pluggy declares, registers and validates the hooks; this composes them, once, into plain function calls."""

from __future__ import annotations

import contextlib
import functools
import inspect
import logging
import operator
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import pluggy
from msgspec import Struct

from llmgate.call import Call, CallNext, Replying
from llmgate.dispatch import Dispatch
from llmgate.errors import ConfigError, PluginError, suggest
from llmgate.hookspecs import Hooks
from llmgate.plugins import Plugin
from llmgate.relay.exchange import Exchange

logger = logging.getLogger("llmgate")
T = TypeVar("T")

HOOKS = {name: tuple(inspect.signature(spec).parameters)[1:] for name, spec in vars(Hooks).items() if name[0] != "_"}
_MANAGERS = ("handle", "admit", "attempt", "lifespan")
_SYNCHRONOUS = ("endpoints",)


class Step(Struct, frozen=True):
    """One plugin's part in one hook. `run` takes all of the hook's arguments, by position."""

    plugin: str
    run: Callable[..., Any]

    @staticmethod
    async def settle(result: Any) -> Any:
        return await result if inspect.isawaitable(result) else result

    async def listed(self, hook: str, kind: type[T], *arguments: Any) -> Sequence[T]:
        answer = await self.settle(self.run(*arguments))
        if not isinstance(answer, list | tuple) or not all(isinstance(item, kind) for item in answer):
            raise ConfigError(f"plugin {self.plugin!r}: {hook} must return a list of {kind.__name__}.")
        return answer


class Chain:
    def __init__(self, plugins: Sequence[Plugin]) -> None:
        self.plugins = sorted(plugins, key=lambda plugin: plugin.stage)
        manager = pluggy.PluginManager("llmgate")
        manager.add_hookspecs(Hooks)
        for plugin in self.plugins:
            _register(manager, plugin)
        order = {plugin.name: index for index, plugin in enumerate(self.plugins)}
        self.steps = {
            hook: [
                Step(impl.plugin_name, _pruned(impl, arguments))
                for impl in sorted(getattr(manager.hook, hook).get_hookimpls(), key=lambda i: order[i.plugin_name])
            ]
            for hook, arguments in HOOKS.items()
        }
        listed = {plugin.name for plugin in plugins if not plugin.default}
        self.steps["route"].sort(key=lambda step: step.plugin in listed)
        self.steps["models"].reverse()  # Names travel outwards, the opposite way to a rewrite.

        self.authenticate = self.steps["authenticate"]
        self.rewrite = self.steps["rewrite"]
        self.route = self.steps["route"]
        self.observe = self.steps["observe"]
        self.admit = _the_one_admit(self.steps["admit"])
        relay: CallNext = Exchange
        self.attempt = functools.reduce(_attempt_around, reversed(self.steps["attempt"]), relay)
        dispatch: CallNext = functools.partial(Dispatch, self)
        self.handle = functools.reduce(_handle_around, reversed(self.steps["handle"]), dispatch)

    async def reports(self, hook: str, *arguments: Any) -> dict[str, Any]:
        """Every plugin's answer or exception, by its name, since an operator still needs the others'."""
        found = {}
        for step in self.steps[hook]:
            try:
                found[step.plugin] = await step.settle(step.run(*arguments))
            except Exception as error:
                logger.exception("Plugin %r failed in its %s hook.", step.plugin, hook)
                found[step.plugin] = error
        return found

    def culprit(self, error: BaseException) -> str | None:
        """The plugin whose code is nearest to where an error was raised. Found afterwards, at no cost to calls."""
        if isinstance(error, PluginError):
            return error.plugin
        frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
        for frame in reversed(frames):
            module = frame.f_globals.get("__name__")
            at_home = [
                p for p in self.plugins if module in (type(p.instance).__module__, getattr(p.instance, "__name__", 0))
            ]
            itself = [p for p in self.plugins if frame.f_locals.get("self") is p.instance]
            if itself or len(at_home) == 1:
                return (itself or at_home)[0].name
        return None


@contextlib.contextmanager
def blaming(step: Step, hook: str) -> Iterator[None]:
    """For a hook that runs while the gateway is put together, where nobody is shown a traceback."""
    try:
        yield
    except ConfigError:
        raise
    except Exception as error:
        last = traceback.extract_tb(error.__traceback__)[-1]
        where = f"at line {last.lineno} of {last.filename}"
        raise ConfigError(f"plugin {step.plugin!r}: {hook} raised {error!r}, {where}.") from error


class _Hooked:
    """Holds only a plugin's hooks, since pluggy compares plugins with `==` and reads every attribute."""


def _register(manager: pluggy.PluginManager, plugin: Plugin) -> None:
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
    if hook in _SYNCHRONOUS and is_async:
        raise ConfigError(f"{where}: {hook} runs before there is an event loop. Make it a plain `def`.")


def _pruned(impl: pluggy.HookImpl, arguments: tuple[str, ...]) -> Callable[..., Any]:
    function = impl.function
    positions = [arguments.index(name) for name in impl.argnames]
    if impl.argnames == arguments:
        return function
    if len(positions) > 1:
        pick = operator.itemgetter(*positions)
        return lambda *given: function(*pick(given))
    if positions:
        only = positions[0]
        return lambda *given: function(given[only])
    return lambda *given: function()


def _the_one_admit(steps: list[Step]) -> Step:
    if len(steps) == 1:
        return steps[0]
    if not steps:
        raise ConfigError("no plugin provides `admit`. Enable `slots`, or list another that does.")
    names = " and ".join(repr(step.plugin) for step in steps)
    raise ConfigError(f"{names} provide `admit`, and only one may. Turn one off with `enabled = false`.")


def _handle_around(call_next: CallNext, step: Step) -> CallNext:
    run = step.run

    def handle(call: Call) -> Replying:
        replying: Replying = run(call, call_next)
        if not hasattr(replying, "__aenter__"):
            raise _not_a_manager(step, "handle")
        return replying

    return handle


def _attempt_around(call_next: CallNext, step: Step) -> CallNext:
    run = step.run

    def attempt(call: Call) -> Replying:
        assert call.lease is not None
        replying: Replying = run(call, call.lease.backend, call_next)
        if not hasattr(replying, "__aenter__"):
            raise _not_a_manager(step, "attempt")
        return replying

    return attempt


def _not_a_manager(step: Step, hook: str) -> PluginError:
    return PluginError(step.plugin, f"{hook} must return call_next(call), or be an @asynccontextmanager that yields")

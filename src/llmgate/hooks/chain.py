"""pluggy declares, registers and validates the hooks; this composes them, once, into plain function calls."""

import contextlib
import functools
import inspect
import logging
import traceback
from collections.abc import Callable, Iterator, Sequence
from operator import itemgetter
from typing import Any, Self, TypeVar

import pluggy
from msgspec import Struct

from llmgate.call import Call, CallNext, Replying
from llmgate.errors import ConfigError, PluginError
from llmgate.hooks.loader import Plugin
from llmgate.hooks.specs import HOOKS, Hooks
from llmgate.hooks.validation import register

logger = logging.getLogger("llmgate")
T = TypeVar("T")


class Step(Struct, frozen=True):
    """One plugin's part in one hook. `run` takes all of the hook's arguments, by position."""

    plugin: str
    run: Callable[..., Any]

    async def ask(self, *arguments: Any) -> Any:
        return await awaited(self.run(*arguments))

    def listed(self, hook: str, kind: type[T], answer: object) -> Sequence[T]:
        if not isinstance(answer, list | tuple) or not all(isinstance(item, kind) for item in answer):
            raise ConfigError(f"plugin {self.plugin!r}: {hook} must return a list of {kind.__name__}.")
        return answer


async def awaited(result: Any) -> Any:
    """A plain hook may be `def` or `async def`."""
    return await result if inspect.isawaitable(result) else result


class Chain:
    """`dispatch` is the innermost part of `handle`, and `relay` of `attempt`."""

    def __init__(self, plugins: Sequence[Plugin], dispatch: Callable[[Self, Call], Replying], relay: CallNext) -> None:
        self.plugins = sorted(plugins, key=lambda plugin: plugin.stage)
        manager = pluggy.PluginManager("llmgate")
        manager.add_hookspecs(Hooks)
        for plugin in self.plugins:
            register(manager, plugin)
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
        self.attempt = self._nested("attempt", relay)
        self.handle = self._nested("handle", functools.partial(dispatch, self))

    def _nested(self, hook: str, innermost: CallNext) -> CallNext:
        return functools.reduce(functools.partial(_around, hook), reversed(self.steps[hook]), innermost)

    async def reports(self, hook: str, *arguments: Any) -> dict[str, Any]:
        """Every plugin's answer or exception, by its name, since an operator still needs the others'."""
        found = {}
        for step in self.steps[hook]:
            try:
                found[step.plugin] = await step.ask(*arguments)
            except Exception as error:
                logger.exception("Plugin %r failed in its %s hook.", step.plugin, hook)
                found[step.plugin] = error
        return found

    def plugin_that_raised(self, error: BaseException) -> str | None:
        """The plugin whose code is nearest to where an error was raised. Found afterwards, at no cost to calls."""
        if isinstance(error, PluginError):
            return error.plugin
        frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
        for frame in reversed(frames):
            module = frame.f_globals.get("__name__")
            in_module = [
                p for p in self.plugins if module in (type(p.instance).__module__, getattr(p.instance, "__name__", 0))
            ]
            itself = [p for p in self.plugins if frame.f_locals.get("self") is p.instance]
            if itself or len(in_module) == 1:
                return (itself or in_module)[0].name
        return None


@contextlib.contextmanager
def as_config_error(step: Step, hook: str) -> Iterator[None]:
    """For a hook that runs while the gateway is put together, where nobody is shown a traceback."""
    try:
        yield
    except ConfigError:
        raise
    except Exception as error:
        last = traceback.extract_tb(error.__traceback__)[-1]
        where = f"at line {last.lineno} of {last.filename}"
        raise ConfigError(f"plugin {step.plugin!r}: {hook} raised {error!r}, {where}.") from error


def _pruned(impl: pluggy.HookImpl, arguments: tuple[str, ...]) -> Callable[..., Any]:
    function, positions = impl.function, [arguments.index(name) for name in impl.argnames]
    if impl.argnames == arguments:
        return function
    if len(positions) > 1:
        pick = itemgetter(*positions)
        return lambda *given: function(*pick(given))
    return (lambda *given: function(given[positions[0]])) if positions else lambda *given: function()


def _the_one_admit(steps: list[Step]) -> Step:
    if len(steps) == 1:
        return steps[0]
    if not steps:
        raise ConfigError("no plugin provides `admit`. Enable `slots`, or list another that does.")
    names = " and ".join(repr(step.plugin) for step in steps)
    raise ConfigError(f"{names} provide `admit`, and only one may. Turn one off with `enabled = false`.")


def _around(hook: str, call_next: CallNext, step: Step) -> CallNext:
    run, with_backend = step.run, hook == "attempt"

    def enter(call: Call) -> Replying:
        lease = call.lease if with_backend else None
        replying: Replying = run(call, lease.backend, call_next) if lease else run(call, call_next)
        if not hasattr(replying, "__aenter__"):
            problem = f"{hook} must return call_next(call), or be an @asynccontextmanager that yields"
            raise PluginError(step.plugin, problem)
        return replying

    return enter

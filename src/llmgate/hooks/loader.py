"""Finds plugins by name, and makes the list that a gateway runs."""

import functools
import importlib
import importlib.util
import inspect
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path
from typing import Any

from llmgate.config.validation import check_options, convert, parameters, unknown_key
from llmgate.errors import ConfigError, suggest
from llmgate.hooks.specs import Position, Stage
from llmgate.protocol import Json

GROUP = "llmgate.plugins"
DEFAULTS = (
    *("limits", "health", "balance", "affinity", "slots", "failover", "heartbeat", "fanout"),
    *("followups", "responses", "translate", "repair", "ollama", "log", "calls", "metrics", "status", "admin"),
)


@dataclass(eq=False)
class Plugin:
    """One entry of the chain."""

    name: str
    instance: Any
    default: bool = False
    made_from: tuple[str, dict[str, Any]] | None = None
    """Its `use` and options, so that a reload can keep it if that has not changed."""

    @property
    def stage(self) -> Stage | Position:
        stage = getattr(self.instance, "stage", Stage.DEFAULT)
        if not isinstance(stage, Stage | Position):
            raise ConfigError(f"plugin {self.name!r}: stage must be a llmgate.Stage, such as Stage.VOTE.before.")
        return stage


class Installed:
    """The entry points of one group. Each is imported only when it is used."""

    def __init__(self, group: str = GROUP) -> None:
        self.points: dict[str, list[EntryPoint]] = {}
        for point in entry_points(group=group):
            self.points.setdefault(point.name, []).append(point)

    def load(self, name: str) -> Any:
        if name not in self.points:
            hint = suggest(name, self.points) or " Install its distribution. `llmgate plugins` lists those installed."
            raise ConfigError(f"unknown plugin {name!r}.{hint}")
        first, *others = self.points[name]
        if others:
            owners = " and ".join(sorted(point.dist.name if point.dist else "?" for point in self.points[name]))
            raise ConfigError(f"two entry points are named {name!r}, from {owners}. Uninstall one.")
        try:
            return first.load()
        except Exception as error:
            raise ConfigError(f"plugin {name!r} cannot be imported: {error!r}.") from error

    def name_of(self, instance: object) -> str:
        """An instance of an installed class goes by its entry point's name, and so replaces that default."""
        if isinstance(name := getattr(instance, "name", None), str):
            return name
        for kind in type(instance).__mro__:
            for name, points in self.points.items():
                if points[0].value == f"{kind.__module__}:{kind.__qualname__}":
                    return name
        return str(getattr(instance, "__name__", type(instance).__name__))


def load_plugins(entries: Iterable[Any], directory: Path, running: Sequence[Plugin] = ()) -> list[Plugin]:
    """The defaults, then the listed plugins in order. Listing a default sets its options and leaves it in place."""
    installed = Installed()
    make = functools.partial(_make, installed, directory, {plugin.name: plugin for plugin in running})
    listed: dict[str, Plugin | None] = {}
    for index, entry in enumerate(entries):
        where = f"plugins[{index}]"
        plugin: Plugin | None
        if isinstance(entry, str | Mapping):
            options = {"use": entry} if isinstance(entry, str) else dict(entry)
            if "use" not in options:
                near = next((key for key in options if key not in ("name", "enabled") and suggest(key, ["use"])), None)
                raise unknown_key(where, near, ["use"]) if near else ConfigError(f"{where}: missing key 'use'.")
            use = convert(options.pop("use"), str, f"{where}.use")
            name = convert(options.pop("name", use.rpartition(":")[2]), str, f"{where}.name")
            enabled = convert(options.pop("enabled", True), bool, f"{where}.enabled")
            if not enabled and ":" not in use and use not in installed.points:
                raise ConfigError(f"{where}.use: unknown plugin {use!r}.{suggest(use, installed.points)}")
            plugin = make(name, use, options, where) if enabled else None
        elif inspect.isclass(entry):
            raise ConfigError(f"{where}: give an instance, as in {entry.__name__}(), not the class.")
        elif isinstance(entry, int | float | list | None):
            raise ConfigError(f"{where}: expected a plugin's name or a table.")
        else:
            name = base = installed.name_of(entry)
            while name in listed and not hasattr(entry, "name"):
                name = f"{base}-{index + 1}" if name == base else f"{name}+"
            plugin = next((old for old in running if old.instance is entry), Plugin(name, entry))
            name = plugin.name
        if name in listed:
            raise ConfigError(f"{where}: {name!r} is listed twice. Give each a different `name`.")
        listed[name] = plugin
    defaults = [listed.pop(name) if name in listed else make(name, name, {}, name) for name in DEFAULTS]
    for plugin in filter(None, defaults):
        plugin.default = True
    return [plugin for plugin in (*defaults, *listed.values()) if plugin is not None]


def _make(
    installed: Installed, directory: Path, running: Mapping[str, Plugin], name: str, use: str, options: Json, where: str
) -> Plugin:
    if name in running and running[name].made_from == (use, options):
        return running[name]
    try:
        factory = _import(use, directory) if ":" in use else installed.load(use)
    except ConfigError as error:
        raise ConfigError(f"{where}.use: {error}") from error.__cause__
    if not callable(factory):
        raise ConfigError(f"{where}.use: {use!r} must name a class, or a function that returns a plugin.")
    where = f"{where} ({use})"
    for reserved in {"use", "name", "enabled"}.intersection(parameters(factory)):
        if parameters(factory)[reserved].default is inspect.Parameter.empty:
            raise ConfigError(f"{where}: its option {reserved!r} can never be set, since that key is the gateway's.")
    keywords = check_options(factory, options, where, directory)
    try:
        return Plugin(name, factory(**keywords), made_from=(use, options))
    except (ConfigError, ValueError) as error:
        raise ConfigError(f"{where}: {error}") from None
    except Exception as error:
        raise ConfigError(f"{where}: it raised {error!r} while starting.") from error


def _import(use: str, directory: Path) -> Callable[..., Any]:
    """`module:Class`, from beside the configuration file or from anywhere that Python imports."""
    module_name, _, attribute = use.partition(":")
    module_name = module_name.removesuffix(".py")
    beside = directory / f"{module_name}.py"
    try:
        if beside.is_file():
            # Under a name of its own, so that two gateways' `rules.py` stay apart and shadow nothing.
            unique = f"llmgate_local_{abs(hash(beside.resolve()))}_{module_name}"
            spec = importlib.util.spec_from_file_location(unique, beside)
            assert spec is not None and spec.loader is not None
            sys.modules[unique] = module = importlib.util.module_from_spec(spec)
            _with_path(directory, functools.partial(spec.loader.exec_module, module))
        else:
            module = _with_path(directory, lambda: importlib.import_module(module_name))
    except Exception as error:
        raise ConfigError(f"{module_name!r} cannot be imported: {type(error).__name__}: {error}.") from error
    if not hasattr(module, attribute):
        raise ConfigError(f"{module_name!r} has no {attribute!r}.{suggest(attribute, dir(module))}")
    factory: Callable[..., Any] = getattr(module, attribute)
    return factory


def _with_path(directory: Path, load: Callable[[], Any]) -> Any:
    sys.path.append(str(directory))
    try:
        return load()
    finally:
        sys.path.remove(str(directory))

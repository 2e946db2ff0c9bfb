"""Checks options against type hints, with messages that name the key and the fix."""

import contextlib
import functools
import inspect
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any, ParamSpec, TypeVar, get_type_hints

import msgspec
import msgspec.inspect as shapes

from llmgate.errors import ConfigError, suggest

P = ParamSpec("P")
T = TypeVar("T")

_WORDS = {
    "`int`": "a whole number",
    "`float`": "a number",
    "`str`": "a string",
    "`bool`": "true or false",
    "`array`": "a list",
    "`object`": "a table",
    "`object | array`": "a table or a list",
    "Object missing required field": "missing key",
}


def checked(init: Callable[P, None]) -> Callable[P, None]:
    """Makes an `__init__` check and convert what Python code passes it, as if it came from TOML."""

    @functools.wraps(init)
    def checking(*args: Any, **kwargs: Any) -> None:
        self, *rest = args
        names = [p.name for p in list(inspect.signature(init).parameters.values())[1:] if p.kind != p.KEYWORD_ONLY]
        if len(rest) > len(names):
            raise TypeError(f"{type(self).__name__} takes its options as keywords")
        options = dict(zip(names, rest, strict=False)) | kwargs
        call: Callable[..., None] = init
        call(self, **check_options(type(self), options, type(self).__name__))

    return checking


@functools.cache
def parameters(factory: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    """A class's or function's keywords, with their annotations resolved."""
    function = inspect.unwrap(factory.__init__) if inspect.isclass(factory) else factory
    try:
        hints = get_type_hints(factory if hasattr(factory, "__struct_fields__") else function, include_extras=True)
    except (NameError, TypeError):
        hints = _resolvable_hints(function)
    found = inspect.signature(factory).parameters.values()
    return {p.name: p.replace(annotation=hints.get(p.name, Any)) for p in found if p.kind != p.VAR_POSITIONAL}


def _resolvable_hints(function: Callable[..., Any]) -> dict[str, Any]:
    """Those that only a type checker can resolve are left unchecked."""
    hints: dict[str, Any] = {}
    for name, hint in getattr(function, "__annotations__", {}).items():
        with contextlib.suppress(NameError, TypeError):
            alone = SimpleNamespace(__annotations__={name: hint})
            hints |= get_type_hints(alone, getattr(function, "__globals__", {}), include_extras=True)
    return hints


def check_options(
    factory: Callable[..., Any], options: Mapping[str, Any], where: str, directory: Path | None = None
) -> dict[str, Any]:
    """The keywords to call `factory` with. A `Path` is taken from `directory`."""
    known = dict(parameters(factory))
    open_ended = [known.pop(name) for name, p in list(known.items()) if p.kind == p.VAR_KEYWORD]
    result = {}
    for key, value in options.items():
        if key in known:
            result[key] = convert(value, known[key].annotation, f"{where}.{key}".lstrip("."), directory)
        elif open_ended:
            result[key] = value
        else:
            raise unknown_key(where, key, list(known))
    for name, parameter in known.items():
        if parameter.default is parameter.empty and name not in options:
            raise ConfigError(f"{where}: missing key {name!r}.")
    return result


def convert(value: Any, hint: Any, where: str, directory: Path | None = None) -> Any:
    def custom(wanted: Any, given: Any) -> Any:
        if wanted is Path and isinstance(given, str | Path):
            if not given:
                raise ValueError("expected a path, got an empty string")
            try:
                return (directory or Path()) / Path(given).expanduser()
            except RuntimeError:
                raise ValueError("the home folder that its ~ stands for is not known") from None
        if isinstance(given, wanted):
            return given
        raise TypeError(f"Expected `{getattr(wanted, '__name__', wanted)}`, got `{type(given).__name__}`")

    try:
        shape = shapes.type_info(hint)
    except TypeError:
        return value  # A type that msgspec cannot check, such as a union of two classes.
    _check_spelling(value, shape, where)
    try:
        # Not strict, because `${SLOTS}` can only give a string.
        return msgspec.convert(value, hint, strict=False, dec_hook=custom)
    except msgspec.ValidationError as error:
        problem, _, path = str(error).replace(" | null`", "`").partition(" - at `$")
        if path.startswith("[...]") and isinstance(value, dict):  # msgspec does not say which key.
            for key in value if len(value) > 1 else ():
                convert({key: value[key]}, hint, where, directory)
            path = path.replace("[...]", f".{next(iter(value))}", 1)
        for technical, plain in _WORDS.items():
            problem = problem.replace(technical, plain)
        problem = re.sub(r"^Expected", "expected", problem).rstrip(".")
        raise ConfigError(f"{where}{path.rstrip('`')}: {problem}.") from None


def unknown_key(where: str, key: str, known: list[str]) -> ConfigError:
    hint = suggest(key, known) or (f" The keys are {', '.join(known)}." if known else " It takes none.")
    return ConfigError(f"{where}: unknown key {key!r}.{hint}".removeprefix(": "))


def _check_spelling(value: Any, shape: shapes.Type, where: str) -> None:
    """msgspec passes over unknown keys, and suggests nothing for a wrong choice."""
    if isinstance(shape, shapes.Metadata):
        _check_spelling(value, shape.type, where)
    elif isinstance(shape, shapes.UnionType):
        for member in shape.types:
            _check_spelling(value, member, where)
    elif isinstance(shape, shapes.StructType | shapes.DataclassType | shapes.TypedDictType) and isinstance(value, dict):
        fields = {field.encode_name: field.type for field in shape.fields}
        for key, item in value.items():
            if key not in fields:
                raise unknown_key(where, key, list(fields))
            _check_spelling(item, fields[key], f"{where}.{key}")
    elif isinstance(shape, shapes.CollectionType) and isinstance(value, list | tuple):
        for index, item in enumerate(value):
            _check_spelling(item, shape.item_type, f"{where}[{index}]")
    elif isinstance(shape, shapes.DictType) and isinstance(value, dict):
        for key, item in value.items():
            # TOML reads qwen2.5 as the table qwen2, with a key 5.
            rest = next((k for k in item if str(k)[:1].isdigit()), None) if isinstance(item, dict) else None
            if rest and not isinstance(shape.value_type, shapes.DictType | shapes.AnyType):
                raise ConfigError(f'{where}: put a name with a dot in quotes, as in "{key}.{rest}".')
            _check_spelling(item, shape.value_type, f"{where}.{key}")
    elif isinstance(shape, shapes.LiteralType) and isinstance(value, str) and value not in shape.values:
        choices = [str(choice) for choice in shape.values]
        raise ConfigError(f"{where}: {value!r} is not one of {', '.join(choices)}.{suggest(value, choices)}")

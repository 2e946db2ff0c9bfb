import inspect
import json
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec

from llmgate import Backend, ConfigError
from llmgate.backends.kinds import BUILT_IN
from llmgate.cli.common import Run
from llmgate.config.settings import Settings
from llmgate.config.validation import parameters
from llmgate.hooks.loader import Installed
from llmgate.protocol import Json

_VARIABLE = {"type": "string", "pattern": r"\$\{"}
_COMMON = {"use": {"type": "string"}, "name": {"type": "string"}, "enabled": {"type": "boolean"}}


def command(parser: ArgumentParser) -> Run:
    """Print a JSON Schema of the configuration, for editors, with the installed plugins' options."""
    return _run


def _run(options: Namespace) -> None:
    installed, cases, factories = Installed(), [], []
    for name in sorted(installed.points):
        try:
            factories.append(installed.load(name))
            own = _table(factories[-1])
        except ConfigError as error:
            print(f"llmgate: {error} It is left out.", file=sys.stderr)
            continue
        own["properties"] |= _COMMON
        turned_off = {"properties": {"enabled": {"const": False}}, "required": ["enabled"]}
        chosen = {"properties": {"use": {"const": name}}, "required": ["use"], "not": turned_off}
        cases.append({"if": chosen, "then": own})
    use = {"anyOf": [{"enum": sorted(installed.points)}, {"type": "string", "pattern": ":"}, _VARIABLE]}
    plugin = {"type": "object", "properties": _COMMON | {"use": use}, "required": ["use"], "allOf": cases}
    backend = _table(Backend)
    del backend["properties"]["app"]
    kinds = {"enum": list(BUILT_IN)}
    if any(hasattr(factory, "server_kinds") for factory in factories):
        kinds = {"examples": list(BUILT_IN)}
    backend["properties"]["kind"] = {"anyOf": [kinds, _VARIABLE]}
    backend["properties"]["transport"] = {"enum": ["direct", "httpx"], "default": "direct"}
    schema: Json = _table(Settings) | {"description": "The configuration of llmgate."}
    schema["properties"] |= {
        "backends": {"type": "array", "items": {"anyOf": [{"type": "string"}, backend]}},
        "plugins": {"type": "array", "items": {"if": {"type": "string"}, "then": use, "else": plugin}},
    }
    print(json.dumps({"$schema": "http://json-schema.org/draft-07/schema#", **schema}, indent=2))


def _table(factory: Callable[..., Any]) -> Json:
    named = {name: p for name, p in parameters(factory).items() if p.kind != p.VAR_KEYWORD}
    properties = {name: _of_hint(parameter.annotation) for name, parameter in named.items()}
    for name, parameter in named.items():
        if isinstance(parameter.default, str | int | float | tuple):
            properties[name]["default"] = msgspec.to_builtins(parameter.default, enc_hook=str)
    return {
        "type": "object",
        "description": (inspect.getdoc(factory) or "").partition("\n")[0],
        "properties": properties,
        "required": [name for name, parameter in named.items() if parameter.default is parameter.empty],
        "additionalProperties": len(named) < len(parameters(factory)),
    }


def _of_hint(hint: Any) -> Json:
    def custom(kind: type) -> Json:
        return {"type": "string"} if kind is Path else {"description": f"A {kind.__name__}."}

    try:
        (schema,), definitions = msgspec.json.schema_components([hint], schema_hook=custom, ref_template="{name}")
    except TypeError:
        return {}
    return _as_loaded(schema, definitions)


def _as_loaded(schema: Json, definitions: dict[str, Json]) -> Json:
    """As the gateway reads it: a variable may stand for any value, and a table has no unknown key."""
    if "$ref" in schema:
        others = {name: other for name, other in definitions.items() if name != schema["$ref"]}
        return _as_loaded(definitions.get(schema["$ref"], {}), others)  # A type that holds itself is left open.
    result = dict(schema)
    for key in ("items", "additionalProperties"):
        if isinstance(schema.get(key), dict):
            result[key] = _as_loaded(schema[key], definitions)
    if "anyOf" in schema:
        result["anyOf"] = [_as_loaded(one, definitions) for one in schema["anyOf"] if one != {"type": "null"}]
    if "properties" in schema:
        result["properties"] = {name: _as_loaded(one, definitions) for name, one in schema["properties"].items()}
        result["additionalProperties"] = False
    if schema.get("format") == "decimal":
        return {"type": ["number", "string"]}
    if "enum" in schema or schema.get("type") in ("integer", "number", "boolean"):
        return {"anyOf": [result, _VARIABLE]}
    return result

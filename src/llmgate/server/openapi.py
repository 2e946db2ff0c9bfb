"""Describes a gateway's routes, for a host's OpenAPI document."""

import re
from collections.abc import Iterator

from starlette.routing import Route

from llmgate.protocol.jsontext import Json
from llmgate.routes import Endpoint, ModelRoute
from llmgate.server.router import Router

_SCHEME = "llmgate"
_ANSWERS = {"200": {"description": "The answer."}, "default": {"description": "An error, in the route's dialect."}}
_PARAMETER = re.compile(r"\{(\w+)(?::\w+)?\}")
_AUDIENCE = {"viewers": "For admins. Viewers may read it.", "admins": "For admins."}


def describe(router: Router, prefix: str, *, authenticated: bool) -> Json:
    """The `paths` and `components` of a document."""
    paths: dict[str, Json] = {}
    routes = {route.path: route for route in router.gated.values()}
    described = [*map(_of_model_route, routes.values()), *(one for e in router.endpoints for one in _of_endpoint(e))]
    for path, method, public, operation in described:
        path, operation = (
            prefix + _PARAMETER.sub(r"{\1}", path),
            operation | {"tags": ["llmgate"], "responses": _ANSWERS},
        )
        operation["operationId"] = "llmgate_" + re.sub(r"\W", "_", f"{method}{path}")
        if names := _PARAMETER.findall(path):
            operation["parameters"] = [
                {"name": n, "in": "path", "required": True, "schema": {"type": "string"}} for n in names
            ]
        operation["security"] = [{_SCHEME: []}] if authenticated and not public else []
        paths.setdefault(path, {}).setdefault(method, operation)
    schemes = {_SCHEME: {"type": "http", "scheme": "bearer"}} if authenticated else {}
    return {"paths": paths, "components": {"securitySchemes": schemes}}


def _of_model_route(route: ModelRoute) -> tuple[str, str, bool, Json]:
    """The gateway passes on fields that it does not know, so the schema has only those that it reads."""
    operation, properties = route.operation, dict[str, Json](model={"type": "string"})
    properties |= {name: {} for name in (*operation.preamble, *operation.text)}
    properties |= {name: {"examples": [[{"role": "user", "content": "Hello"}]]} for name in operation.messages}
    if operation.max_tokens:
        properties["stream"] = {"type": "boolean", "default": route.streams}
    schema = {"type": "object", "properties": properties, "required": ["model"] if route.needs_model else []}
    content = {"multipart/form-data" if route.body == "form" else "application/json": {"schema": schema}}
    summary = f"Calls a model ({route.name})"
    return route.path, "post", False, {"summary": summary, "requestBody": {"required": True, "content": content}}


def _of_endpoint(endpoint: Endpoint) -> Iterator[tuple[str, str, bool, Json]]:
    if isinstance(route := endpoint.route, Route) and route.include_in_schema:
        for method in sorted((route.methods or {"GET"}) - {"HEAD"}):
            about: Json = {"summary": route.path} | (
                {"description": _AUDIENCE[endpoint.access]} if endpoint.access in _AUDIENCE else {}
            )
            if method in ("POST", "PUT", "PATCH"):
                about["requestBody"] = {"content": {"application/json": {"schema": {"type": "object"}}}}
            yield route.path, method.lower(), endpoint.access == "anyone", about

"""Decides what a path means, so that no spelling of it gets round the slots."""

import posixpath
import re
from collections.abc import Iterable
from fnmatch import fnmatchcase

from msgspec.structs import replace
from starlette.routing import BaseRoute, Match
from starlette.types import Scope

from llmgate.errors import ConfigError
from llmgate.routes import MODEL_ROUTES, Endpoint, ModelRoute, passthrough_route

# Servers disagree on what these mean in a path.
_AMBIGUOUS = re.compile(r"[\x00-\x20\x7f\\;%?#]|[^\x00-\x7f]")


def own_path(scope: Scope) -> str:
    """The path below the mount. Starlette leaves the prefix in and names it in root_path; Litestar cuts it off."""
    path: str = scope["path"]
    root = scope.get("root_path")
    if root:
        root = root.rstrip("/")
        if path.startswith(root) and path[len(root) : len(root) + 1] in ("", "/"):
            return path[len(root) :]
    return path


def normalise(path: str) -> str:
    path = posixpath.normpath("/" + path.lstrip("/"))
    # Anthropic's SDK adds its own /v1 to a base URL that was copied from OpenAI's.
    return path[3:] if path.startswith("/v1/v1/") else path


class Router:
    def __init__(self, added: Iterable[tuple[str, object]], passthrough: Iterable[str]) -> None:
        self.gated: dict[str, ModelRoute] = {}
        self.endpoints: list[Endpoint] = []
        self._patterns: list[ModelRoute] = []
        self._passthrough = [pattern if pattern == "*" else normalise(pattern) for pattern in passthrough]
        for plugin, item in (*added, *(("", route) for route in MODEL_ROUTES)):
            if isinstance(item, ModelRoute) and "*" in item.path and not item.gated:
                self._patterns.append(item)
            elif isinstance(item, ModelRoute):
                for spelling in (item.path, _other_spelling(item.path)):
                    self.gated.setdefault(spelling.lower(), item)
            elif isinstance(item, Endpoint | BaseRoute):
                self.endpoints.append(endpoint := item if isinstance(item, Endpoint) else Endpoint(item))
                if type(endpoint.route).__module__.startswith("fastapi."):
                    fix = "Give Starlette's Route, or a Mount of a FastAPI app."
                    raise ConfigError(f"plugin {plugin!r}: FastAPI's routes work only inside its app. {fix}")
            else:
                raise ConfigError(f"plugin {plugin!r}: endpoints must return a list of Route, Endpoint or ModelRoute.")

    def paths(self) -> set[str]:
        """Those that have no parameter."""
        added = {getattr(endpoint.route, "path", "/") for endpoint in self.endpoints}
        return {route.path for route in self.gated.values()} | {path for path in added if "{" not in path}

    def model_route(self, path: str) -> ModelRoute | None:
        return self.gated.get(path.lower())

    def endpoint(self, scope: Scope, path: str) -> tuple[Endpoint, Scope] | None:
        """The best match, which may be one for another method, and the scope to call it with."""
        root = scope.get("root_path", "").rstrip("/")
        partial = None
        for spelling in (path, f"/v1{path}"):
            inner = {**scope, "root_path": root, "path": root + spelling, "path_params": {}}
            for endpoint in self.endpoints:
                match, child = endpoint.route.matches(inner)
                if match is Match.FULL:
                    return endpoint, inner | dict(child)
                if match is Match.PARTIAL and partial is None:
                    partial = endpoint, inner | dict(child)
        return partial

    def passthrough(self, path: str) -> ModelRoute | None:
        if _AMBIGUOUS.search(path):
            return None
        for pattern in self._passthrough:
            if fnmatchcase(path, pattern):
                return passthrough_route(path)
            if pattern == _other_spelling(path):
                return passthrough_route(pattern)
        for route in self._patterns:
            for spelling in (path, _other_spelling(path)):
                if fnmatchcase(spelling, route.path):
                    return replace(route, path=spelling)
        return None


def _other_spelling(path: str) -> str:
    return path[3:] if path.startswith("/v1/") else f"/v1{path}"

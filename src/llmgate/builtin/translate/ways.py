"""Decides whether a call goes to a backend as it is, or through which of the backend's other routes."""

import re
from collections.abc import Mapping
from typing import Literal

from cachetools import TTLCache
from msgspec import Struct
from xxhash import xxh3_64_intdigest as digest

from llmgate import Backend, BackendError, Call, Failure, ModelRoute, matches
from llmgate.builtin.translate.features import features
from llmgate.builtin.translate.sending import BLAMES_CAP
from llmgate.protocol import ANTHROPIC, OPENAI, RESPONSES

Mode = Literal["auto", "always", "never"]

CHAT = ModelRoute("/v1/chat/completions", "chat", OPENAI)
MESSAGES = ModelRoute("/v1/messages", "messages", ANTHROPIC)
EMBEDDINGS = ModelRoute("/v1/embeddings", "embeddings")
_RESPONSES = ModelRoute("/v1/responses", "responses", RESPONSES)
COUNT_INPUT = ModelRoute("/v1/responses/input_tokens", "passthrough", RESPONSES, gated=False)
COUNTED = {"/v1/messages/count_tokens": MESSAGES, COUNT_INPUT.path: _RESPONSES}
"""For each path that counts a request's tokens, the route of that request."""

_OTHER_ROUTES = {
    CHAT.path: (MESSAGES,),
    MESSAGES.path: (CHAT,),
    **dict.fromkeys((_RESPONSES.path, "/v1/responses/compact", "/api/chat", "/api/generate"), (CHAT, MESSAGES)),
    **dict.fromkeys(("/api/embed", "/api/embeddings"), (EMBEDDINGS,)),
}
_BLAMES_THINKING = re.compile("thinking|reasoning", re.IGNORECASE)
_LACKS = "the backend lacks the route"
_MISSING_SECONDS = 600  # A server can be upgraded between two probes. Asking again costs one 404.
_CONVERSATION_SECONDS = 3600


class Way(Struct, frozen=True):
    route: ModelRoute
    why: str


class Ways:
    def __init__(self, mode: Mode, backends: Mapping[str, Mode]) -> None:
        self._mode, self._backends = mode, backends
        self._missing: TTLCache[tuple[object, ...], bool] = TTLCache(10_000, _MISSING_SECONDS)
        self._conversations: TTLCache[tuple[str, int], bool] = TTLCache(100_000, _CONVERSATION_SECONDS)

    def other_route(self, backend: Backend, route: ModelRoute) -> ModelRoute | None:
        """The route through which a backend could serve this one's calls."""
        others = _OTHER_ROUTES.get(route.backend_path, ()) if route.gated else ()
        if (others == (MESSAGES,) and backend.has_route(route)) or not others or self._mode_of(backend) == "never":
            return None
        return next(filter(backend.has_route, others), None)

    def choose(self, call: Call, backend: Backend) -> Way | None:
        """None is the call's own route."""
        route = own_route(call)
        if (other := self.other_route(backend, route)) is None:
            return None
        if not backend.has_route(route) or any(_missing_key(backend, r) in self._missing for r in (route, call.route)):
            return Way(other, _LACKS)
        if self._mode_of(backend) == "always":
            return Way(other, "the operator asks for it")
        if "continues" in call.notes:
            return Way(other, "it continues a stream")
        if call.notes.get("chat_fields") and other is CHAT:
            return Way(other, "it has settings that only chat has")
        if lost := _lost(call, backend, route):
            return Way(other, f"the backend's own route loses {', '.join(sorted(lost))}")
        if (
            self._conversations
            and (key := _conversation(call, later=True))
            and (backend.key, key) in self._conversations
        ):
            return Way(other, "its earlier turns were translated")
        return None

    def after_refusal(self, call: Call, backend: Backend, error: BackendError, *, missing: bool) -> Way | None:
        """The way to try next, if the backend's own route is `missing` or has refused what chat would take."""
        if (other := self.other_route(backend, own_route(call))) is None:
            return None
        if missing:
            return Way(other, _LACKS)
        refused = error.failure in (Failure.REJECTED, Failure.OVERFLOW) and not backend.server_kind.hosted
        about_cap = call.max_tokens and BLAMES_CAP.search(error.message)
        if refused and (about_cap or (call.get("thinking") and _BLAMES_THINKING.search(error.message))):
            return Way(other, f"the backend's own route refuses {'the token cap' if about_cap else 'thinking'}")
        return None

    def found_missing(self, call: Call, backend: Backend) -> None:
        self._missing[_missing_key(backend, call.route)] = True

    def translated(self, call: Call, backend: Backend) -> None:
        """The server may render the two ways differently, so a conversation that changed ways would lose its cache."""
        if call.route.gated and backend.has_route(call.route) and (key := _conversation(call, later=False)):
            self._conversations[backend.key, key] = True

    def _mode_of(self, backend: Backend) -> Mode:
        return next((mode for glob, mode in self._backends.items() if matches(glob, backend.name)), self._mode)


def has_other_routes(call: Call) -> bool:
    route = own_route(call)
    return route.gated and route.backend_path in _OTHER_ROUTES


def own_route(call: Call) -> ModelRoute:
    return call.route if call.route.gated else COUNTED.get(call.route.path, call.route)


def _missing_key(backend: Backend, route: ModelRoute) -> tuple[object, ...]:
    """A backend that has been down, or has other options or models, may be another server."""
    return backend, backend.evictions, backend.revision, backend.kind, hash(tuple(backend.models)), route.backend_path


def _lost(call: Call, backend: Backend, route: ModelRoute) -> set[str]:
    kind, path = backend.server_kind, route.backend_path
    lost = {name for name in kind.unsupported_fields.get(path, ()) if call.get(name)}
    if path in kind.loses:
        if call.shared.get("translate.features", (None,))[0] is not call.body:
            call.shared["translate.features"] = call.body, features(call)
        lost |= call.shared["translate.features"][1].intersection(kind.loses[path])
    return lost


def _conversation(call: Call, *, later: bool) -> int | None:
    """Names it by how it starts. With `later`, a first turn has no name."""
    parts, preamble = call.prompt_parts()
    if len(parts) <= preamble + later:
        return None
    return digest(b"".join([ascii((call.caller.name, call.model, call.path)).encode(), *parts[: preamble + 1]]))

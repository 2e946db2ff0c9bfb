"""The attention caches of the calls that pass through a node, limited in number, tokens and idle time."""

from collections.abc import Callable
from dataclasses import dataclass
from time import monotonic
from typing import Any

from cachetools import TTLCache

from llmgate import GatewayError


@dataclass
class Session:
    cache: Any
    tokens: int = 0


class Sessions:
    def __init__(
        self,
        new_cache: Callable[[], Any],
        max_sessions: int,
        context: int,
        expiry: float,
        clock: Callable[[], float] = monotonic,
    ) -> None:
        self._new_cache = new_cache
        self._context = context
        self._open: TTLCache[str, Session] = TTLCache(max_sessions, expiry, clock)

    def __len__(self) -> int:
        return len(self._open)

    def extend(self, name: str, position: int | None, tokens: int) -> Any:
        """The cache for a session's next tokens. A lost cache is an error: going on without it would give nonsense."""
        session = self._open.get(name)
        held = session.tokens if session else 0
        if position not in (None, held):
            message = f"The session is at token {held}, not {position}: it expired, or the node restarted."
            raise GatewayError(409, message, code="session_lost")
        if held + tokens > self._context:
            raise GatewayError(413, f"A session holds at most {self._context} tokens (--context).", code="session_full")
        if session is None:
            if (count := len(self._open)) >= self._open.maxsize:  # Evicting one would break a running call.
                raise GatewayError(503, f"The node has {count} sessions already (--sessions).", code="node_busy")
            session = Session(self._new_cache())
        session.tokens += tokens
        self._open[name] = session  # Storing it again restarts its expiry.
        return session.cache

    def close(self, name: str) -> None:
        self._open.pop(name, None)

    def sweep(self) -> None:
        self._open.expire()

"""Where Redis is. The URL may hold a password, so show only `address` and `describe_error`."""

import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any
from urllib.parse import urlsplit

from redis import RedisError
from redis.asyncio.connection import AbstractConnection, Connection, parse_url

from llmgate import ConfigError

_BAD_URL = (
    "url must be like redis://user:password@host:6379/0, rediss://host or unix:///path, "
    "with a password's special characters percent-encoded, and only redis-py's connection options after a `?`."
)
# The client has its own timeouts, and reads replies as RESP2's bytes.
_FIXED = {"protocol": 2, "decode_responses": False, "socket_timeout": None, "health_check_interval": 0}


class Server:
    def __init__(self, url: str) -> None:
        self.url = url
        try:
            self._settings = settings = _parse(url)
            self._connection()
        except (ValueError, TypeError, RedisError):
            raise ConfigError(_BAD_URL) from None  # The cause may quote the password.
        self.database: int = settings.get("db", 0)
        self.address: str = settings.get("path") or f"{settings['host']}:{settings.get('port', 6379)}"

    @asynccontextmanager
    async def connect(self) -> AsyncIterator[AbstractConnection]:
        """It opens with its first command."""
        connection = self._connection()
        try:
            yield connection
        finally:
            await connection.disconnect(nowait=True)

    def describe_error(self, error: Exception) -> str:
        """Redis quotes the arguments of a command that it does not know, and `AUTH` may be one."""
        message = "no answer in time" if isinstance(error, TimeoutError) else str(error) or type(error).__name__
        message = message.partition(", with args")[0]
        if password := self._settings.get("password"):
            message = message.replace(password, "***")
        return message.rstrip(".")

    def _connection(self) -> AbstractConnection:
        settings: dict[str, Any] = self._settings | _FIXED
        connection: AbstractConnection = settings.pop("connection_class", Connection)(**settings)
        return connection


def _parse(url: str) -> dict[str, Any]:
    """redis-py would take a password with a `/` in it for a port and a database, and fall back on localhost."""
    parts, settings = urlsplit(url), dict(parse_url(url))
    if parts.scheme == "unix":
        complete = bool(parts.path) and not parts.hostname
    else:
        complete = bool(parts.hostname and re.fullmatch(r"/?\d*", parts.path))
    if not complete or parts.fragment or "@" in parts.path + parts.query:
        raise ValueError
    return settings

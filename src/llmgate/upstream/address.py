"""A backend's URL, as people paste it."""

import re
from typing import Self
from urllib.parse import parse_qsl, quote, unquote, urlsplit

from msgspec import Struct

from llmgate.errors import ConfigError
from llmgate.routes import MODEL_ROUTES

_PORTS = {"http": 80, "https": 443}
_ROOT = "/."  # A bare slash is too easily pasted to mean it.
_ROUTE_TAILS = sorted({route.path.removeprefix("/v1") for route in MODEL_ROUTES} | {"/models"}, key=len, reverse=True)


class Address(Struct, frozen=True):
    scheme: str
    host: str
    port: int
    base: str
    """The path that an SDK would be given."""
    query: tuple[tuple[str, str], ...] = ()
    login: tuple[str, str] | None = None

    @classmethod
    def parse(cls, url: str) -> Self:
        url = url.strip()
        try:
            parts = urlsplit(url if "://" in url else f"http://{url}")
            port = parts.port
            host = (parts.hostname or "").encode("idna").decode()
        except ValueError:
            raise ConfigError("the URL has a malformed host or port.") from None
        if port == 0:
            raise ConfigError("the URL's port cannot be 0.")
        if parts.scheme not in _PORTS:
            raise ConfigError(f"the URL must start with http:// or https://, not {parts.scheme}://.")
        if not re.fullmatch(r"[\w.:%-]+", host):
            raise ConfigError("the URL names no host, or a malformed one.")
        if host in _PORTS and port is None and parts.path:
            raise ConfigError(f"the URL must start with {host}://.")
        if re.search("[^/]@", parts.path):  # What is taken for its host may be a secret.
            raise ConfigError("the URL has an @ after a /. Write / in a login as %2F, and @ in a path as %40.")
        path = quote(parts.path, safe="/%:@").rstrip("/")
        path = next((path.removesuffix(tail) for tail in _ROUTE_TAILS if path.endswith(tail)), path)
        login = (unquote(parts.username), unquote(parts.password or "")) if parts.username else None
        query = tuple(parse_qsl(parts.query, keep_blank_values=True))
        base = "" if path == _ROOT else path or "/v1"
        return cls(parts.scheme, host, port or _PORTS[parts.scheme], base, query, login)

    @property
    def authority(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return host if self.port == _PORTS[self.scheme] else f"{host}:{self.port}"

    def locate(self, path: str) -> str:
        """Where the server has one of the gateway's paths: `/v1` stands for the base, and the rest lie beside it."""
        if path.startswith("/v1/"):
            return self.base + path[3:]
        if path.startswith("/../"):  # Beside the base, whatever its last part is called.
            return self.base.rpartition("/")[0] + path[3:]
        return self.base.removesuffix("/v1") + path

    def __str__(self) -> str:
        """With no login and no query, which may be secret."""
        return f"{self.scheme}://{self.authority}{self.base or _ROOT}"

    __repr__ = __str__

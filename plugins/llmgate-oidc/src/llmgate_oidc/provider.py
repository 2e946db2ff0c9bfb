"""Fetches an identity provider's signing keys."""

import ipaddress
import json
import ssl
from pathlib import Path
from typing import Any, NamedTuple

import anyio
import httpx
import jwt

from llmgate import ConfigError, printable

_LARGEST_DOCUMENT = 1024 * 1024
_SHORTEST_RSA_BITS = 2048
KEY_TYPES = {
    **dict.fromkeys(("RS256", "RS384", "RS512", "PS256", "PS384", "PS512"), "RSA"),
    **dict.fromkeys(("ES256", "ES384", "ES512"), "EC"),
    "EdDSA": "OKP",
}
"""By algorithm. None is symmetric, so a public key can never serve as a secret."""


class ProviderError(Exception):
    """The message is fit for the log, and not for a client."""


class SigningKey(NamedTuple):
    jwk: dict[str, Any]
    public: Any

    def fits(self, algorithm: str) -> bool:
        return bool(self.jwk["kty"] == KEY_TYPES[algorithm] and self.jwk.get("alg", algorithm) == algorithm)


class Provider:
    def __init__(self, issuer: str, jwks_url: str | None, ca_file: Path | None, timeout: float) -> None:
        self._issuer = issuer
        self._jwks_url = jwks_url
        self._ca_file = ca_file
        self._timeout = timeout
        if not _is_safe(jwks_url or issuer, allow_http=True):
            option = "jwks_url" if jwks_url else "issuer"
            raise ConfigError(f"`{option}` must be an https URL with no user name. Only loopback may use http.")
        self._is_local = _is_loopback(httpx.URL(jwks_url or issuer).host)

    def client(self) -> httpx.AsyncClient:
        """It blocks while it loads certificates."""
        try:
            verify = ssl.create_default_context(cafile=self._ca_file) if self._ca_file else True
        except OSError as error:
            raise ConfigError(f"`ca_file` cannot be read as PEM certificates: {error.strerror}.") from None
        headers = {"accept": "application/json", "accept-encoding": "identity"}
        return httpx.AsyncClient(verify=verify, trust_env=not self._is_local, timeout=None, headers=headers)

    async def signing_keys(self, client: httpx.AsyncClient) -> list[SigningKey]:
        with anyio.move_on_after(self._timeout):
            url = self._jwks_url or await self._discover(client)
            if not isinstance(listed := (await _document(client, url)).get("keys"), list):
                raise ProviderError(f"{_shown(url)} has no list of `keys`.")
            return [key for jwk in listed if (key := _signing_key(jwk))]
        raise ProviderError(f"it did not answer within {self._timeout:g} s.")

    async def _discover(self, client: httpx.AsyncClient) -> str:
        document = await _document(client, f"{self._issuer.rstrip('/')}/.well-known/openid-configuration")
        if (stated := document.get("issuer")) != self._issuer:
            raise ProviderError(f"it calls itself {str(stated)[:200]!r}, and `issuer` must be exactly that.")
        if not isinstance(url := document.get("jwks_uri"), str) or not _is_safe(url, allow_http=self._is_local):
            raise ProviderError("its `jwks_uri` is not an https URL.")
        return url


async def _document(client: httpx.AsyncClient, url: str) -> dict[str, Any]:
    body = bytearray()
    try:
        async with client.stream("GET", url) as response:
            if response.status_code != 200:
                raise ProviderError(f"{_shown(url)} answered with the status {response.status_code}.")
            async for chunk in response.aiter_bytes():
                body += chunk
                if len(body) > _LARGEST_DOCUMENT:
                    raise ProviderError(f"{_shown(url)} is larger than 1 MiB.")
        document = json.loads(body)
    except httpx.HTTPError as error:
        cause = printable(str(error)[:200]).rstrip(".") or type(error).__name__
        raise ProviderError(f"{_shown(url)} cannot be reached: {cause}.") from None
    except (ValueError, RecursionError):
        document = None
    if not isinstance(document, dict):
        raise ProviderError(f"{_shown(url)} is not a JSON object.")
    return document


def _signing_key(jwk: Any) -> SigningKey | None:
    """None for one that must not verify a token. The others in its set still can."""
    # With `d`, the private key is published too.
    if not isinstance(jwk, dict) or jwk.get("kty") not in KEY_TYPES.values() or "d" in jwk:
        return None
    try:
        if jwk.get("use", "sig") != "sig" or "verify" not in jwk.get("key_ops", ["verify"]):
            return None
        public = jwt.PyJWK(jwk).key
    except (jwt.PyJWTError, ValueError, TypeError, KeyError):
        return None
    return None if jwk["kty"] == "RSA" and public.key_size < _SHORTEST_RSA_BITS else SigningKey(jwk, public)


def _is_safe(text: str, *, allow_http: bool) -> bool:
    try:
        url = httpx.URL(text)
    except (httpx.InvalidURL, ValueError):
        return False
    secure = url.scheme == "https" or (allow_http and url.scheme == "http" and _is_loopback(url.host))
    return secure and bool(url.host) and not url.userinfo


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _shown(url: str) -> str:
    """Its query may hold a secret."""
    return printable(url.partition("?")[0][:200])

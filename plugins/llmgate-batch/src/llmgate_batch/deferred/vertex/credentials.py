"""Signs requests with Google's own library. This is the only module that needs the `vertex` extra."""

import asyncio
import threading
from collections.abc import AsyncGenerator
from pathlib import Path
from typing import Any

import google.auth
import httpx
import requests
from google.auth.exceptions import DefaultCredentialsError, GoogleAuthError, TransportError
from google.auth.transport.requests import Request
from google.oauth2.service_account import Credentials

from llmgate import ConfigError
from llmgate_batch.deferred.provider import ProviderError

_SCOPES = ["https://www.googleapis.com/auth/cloud-platform"]


class GoogleAuth(httpx.Auth):
    """A token lasts an hour, and a job may last days."""

    def __init__(self, key_file: Path | None, proxy: str | None, ca_file: Path | None) -> None:
        self._credentials: Any = _service_account(key_file) if key_file else None
        self._proxy = proxy
        self._ca_file = ca_file
        self._refreshing = threading.Lock()

    async def async_auth_flow(self, request: httpx.Request) -> AsyncGenerator[httpx.Request, httpx.Response]:
        token = await self._sign(request)
        if (yield request).status_code == 401:  # The token was revoked, or this machine's clock is wrong.
            await self._sign(request, refused=token)
            yield request

    async def _sign(self, request: httpx.Request, refused: str | None = None) -> str:
        if self._needs_token(refused):
            await asyncio.to_thread(self._refresh, refused)
        self._credentials.apply(request.headers)
        return str(self._credentials.token)

    def _needs_token(self, refused: str | None) -> bool:
        return self._credentials is None or not self._credentials.valid or self._credentials.token == refused

    def _refresh(self, refused: str | None) -> None:
        """The library's own words are left out, since they may quote the credentials."""
        with self._refreshing, requests.Session() as session:
            session.trust_env = False
            session.verify = str(self._ca_file) if self._ca_file else True
            session.proxies = {"https": self._proxy} if self._proxy else {}  # A metadata server is local, on http.
            try:
                self._credentials = self._credentials or google.auth.default(_SCOPES)[0]
                if self._needs_token(refused):
                    self._credentials.refresh(Request(session))
            except DefaultCredentialsError:
                raise ProviderError("the gateway has no Google credentials; set `credentials`", 401) from None
            except (GoogleAuthError, OSError) as error:
                if isinstance(error, TransportError | OSError) or error.retryable:
                    raise ProviderError("Google's token service did not answer", sent=False) from None
                raise ProviderError("Google's token service refused the gateway's credentials", 401) from None


def _service_account(key_file: Path) -> Any:
    try:
        return Credentials.from_service_account_file(key_file, scopes=_SCOPES)  # type: ignore[no-untyped-call]
    except OSError as error:
        raise ConfigError(f"credentials: {key_file} cannot be read ({error.strerror}).") from None
    except (ValueError, TypeError, AttributeError, GoogleAuthError):
        raise ConfigError(
            f"credentials: {key_file} is not a service account's JSON key. "
            "For another kind of file, leave this out and set GOOGLE_APPLICATION_CREDENTIALS."
        ) from None

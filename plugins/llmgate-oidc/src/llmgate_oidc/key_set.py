"""Keeps the provider's signing keys up to date, without letting bad tokens flood it."""

import asyncio
import contextlib
import logging
import math
from collections.abc import AsyncIterator
from time import monotonic
from typing import Any

import anyio
import httpx

from llmgate import GatewayError
from llmgate_oidc.provider import Provider, ProviderError, SigningKey

logger = logging.getLogger("llmgate.oidc")


class KeySet:
    def __init__(self, provider: Provider, issuer: str, *, refresh: float, cooldown: float, max_stale: float) -> None:
        self.keys: list[SigningKey] = []
        """The same list, until the provider's keys change."""
        self._provider = provider
        self._issuer = issuer
        self._refresh, self._cooldown, self._max_stale = refresh, cooldown, max_stale
        self._fetched_at = self._asked_at = -math.inf
        self._problem: str | None = None
        self._wanted = asyncio.Event()
        self._fetch_ended = asyncio.Event()

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """The start does not wait for the provider. The first tokens do."""
        async with await asyncio.to_thread(self._provider.client) as client:
            fetching = asyncio.create_task(self._keep_fetching(client))
            try:
                yield
            finally:
                fetching.cancel()
                await asyncio.wait([fetching])

    @property
    def trusted(self) -> bool:
        return monotonic() - self._fetched_at <= self._max_stale

    async def refetch(self) -> None:
        """Fetches the keys, unless a token asked for that lately. Raises a 503 if the last fetch failed."""
        if self._problem is None:
            if self._fetch_ended.is_set() and (monotonic() >= self._asked_at + self._cooldown or not self.trusted):
                self._asked_at = monotonic()
                self._fetch_ended.clear()
                self._wanted.set()
            await self._fetch_ended.wait()
        if self._problem is not None:
            message = "The gateway cannot reach the identity provider to check the token. Try again."
            raise GatewayError(503, message, code="provider_unavailable", retry_after=math.ceil(self._cooldown))

    def status(self) -> dict[str, Any]:
        age = monotonic() - self._fetched_at
        return {
            "available": self._problem is None and self.trusted,
            "error": self._problem,
            "signing_keys": len(self.keys),
            "seconds_since_fetch": round(age, 1) if math.isfinite(age) else None,
        }

    async def _keep_fetching(self, client: httpx.AsyncClient) -> None:
        while True:
            self._wanted.clear()
            self._fetch_ended.clear()
            try:
                self._replace(await self._provider.signing_keys(client))
            except Exception as error:  # Whatever it is, fetching must go on.
                self._note_failure(error)
            finally:
                self._fetch_ended.set()
            with anyio.move_on_after(self._refresh if self._problem is None else self._cooldown):
                await self._wanted.wait()

    def _replace(self, keys: list[SigningKey]) -> None:
        if self._problem is not None:
            logger.warning("The identity provider %s is back.", self._issuer)
        if not keys and (self.keys or math.isinf(self._fetched_at)):
            logger.warning("The identity provider %s lists no usable signing key.", self._issuer)
        if [key.jwk for key in keys] != [key.jwk for key in self.keys]:
            self.keys = keys
        self._fetched_at, self._problem = monotonic(), None

    def _note_failure(self, error: Exception) -> None:
        expected = isinstance(error, ProviderError)
        problem = str(error) if expected else f"{type(error).__name__}."
        if problem != self._problem:
            logger.warning("The keys of %s cannot be fetched: %s", self._issuer, problem, exc_info=not expected)
        self._problem = problem

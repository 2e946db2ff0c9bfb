"""Keeps a node registered with its tracker."""

from __future__ import annotations

import asyncio
import contextlib
import logging

import anyio
import msgspec

from llmgate import Seconds
from llmgate_mesh.client import Client, PeerError
from llmgate_mesh.network import ANYWHERE
from llmgate_mesh.tracker.app import Registration

logger = logging.getLogger("llmgate")

_TIMEOUT = 5
_RETRY_SECONDS = 1.0


class _Welcome(msgspec.Struct):
    node_id: str
    expires_in: Seconds


class Membership:
    def __init__(self, tracker: str, token: str, endpoint: str, model: str, layers: range) -> None:
        self._url = f"{tracker}/v1/nodes"
        self._client = Client(ANYWHERE, token, _TIMEOUT)
        self._registration = msgspec.json.encode(Registration(endpoint, layers[0], layers[-1], model))

    async def keep(self) -> None:
        """Until it is cancelled, when it leaves. The node serves the routes that it is in, tracker or no tracker."""
        said, registered = "", False
        try:
            while True:
                try:
                    welcome = (await self._client.ask("POST", self._url, self._registration)).read(_Welcome)
                except PeerError as error:
                    level, news, pause = logging.WARNING, f"Registering failed: {error}.", _RETRY_SECONDS
                else:
                    level, news, pause = logging.INFO, f"Registered as {welcome.node_id!r}.", welcome.expires_in / 3
                    registered = True
                if news != said:
                    logger.log(level, "%s", said := news)
                await asyncio.sleep(pause)
        finally:
            with anyio.CancelScope(shield=True), contextlib.suppress(PeerError):
                if registered:
                    await self._client.ask("DELETE", self._url)
            await self._client.aclose()

"""Keeps a node registered with its tracker."""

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


class _Registered(msgspec.Struct):
    node_id: str
    expires_in: Seconds


class Membership:
    def __init__(self, tracker: str, token: str, endpoint: str, model: str, layers: range) -> None:
        self._url = f"{tracker}/v1/nodes"
        self._client = Client(ANYWHERE, token, _TIMEOUT)
        self._registration = msgspec.json.encode(Registration(endpoint, layers[0], layers[-1], model))

    async def keep_alive(self) -> None:
        """Runs until cancelled, and then deregisters. The node keeps serving its routes if the tracker is down."""
        last_logged, registered = "", False
        try:
            while True:
                try:
                    reply = (await self._client.request("POST", self._url, self._registration)).read(_Registered)
                except PeerError as error:
                    level, message, pause = logging.WARNING, f"Registering failed: {error}.", _RETRY_SECONDS
                else:
                    level, message, pause = logging.INFO, f"Registered as {reply.node_id!r}.", reply.expires_in / 3
                    registered = True
                if message != last_logged:
                    logger.log(level, "%s", last_logged := message)
                await asyncio.sleep(pause)
        finally:
            with anyio.CancelScope(shield=True), contextlib.suppress(PeerError):
                if registered:
                    await self._client.request("DELETE", self._url)
            await self._client.aclose()

"""Keeps one caller from taking the store: its share of the disk, and its uploads at once."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from weakref import WeakValueDictionary

from llmgate import GatewayError
from llmgate_batch.batches.store import Store

_UPLOADS_AT_ONCE = 4


class Shares:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._uploads = WeakValueDictionary[str, asyncio.Semaphore]()

    @asynccontextmanager
    async def uploading(self, owner: str) -> AsyncIterator[None]:
        """Later uploads wait unread, so they hold no file, thread or memory."""
        async with self._uploads.setdefault(owner, asyncio.Semaphore(_UPLOADS_AT_ONCE)):
            yield

    async def require_space(self, owner: str, size: int, *, written: bool = False) -> None:
        """A caller may hold as much as it leaves for the others."""
        to_write = 0 if written else size
        self._store.require_space(to_write)
        held = await self._store.bytes_of(owner)
        if held and held + size > self._store.spare_bytes() - to_write:
            message = f"Your files and jobs take {held} bytes, which is your share of the store. Delete some files."
            raise GatewayError(413, message, code="limit_exceeded")

"""One caller's stored responses, as memos."""

import asyncio
import json
from collections.abc import Iterable

from msgspec import Struct, convert
from msgspec.json import Decoder

from llmgate import Call, GatewayError, MemoStore
from llmgate.protocol import Json, encode, loads

_LONGEST_ID = 500
_RUNNING_SECONDS = 15


class Stored(Struct, tag_field="version", tag=1):
    response: Json | None
    """None once it has been deleted, so that a backend's own copy is not used in its place."""
    input: list[Json] | None = None
    """The whole conversation before it, so that it outlives earlier turns. None if a backend holds part of that."""


class _Answer(Struct):
    response: Json | None


_WITHOUT_INPUT = Decoder(_Answer)


class Store:
    def __init__(self, call: Call, memos: MemoStore, seconds: float) -> None:
        self._caller, self._stores = call.caller.name, call.gateway.stores
        self._memos, self._seconds = memos, seconds

    async def get(self, response_id: str) -> Stored | None:
        found = await self._memos.get(self._key("response", response_id))
        if found is None and self._memos is self._stores.memos and self._stores.unavailable():
            raise GatewayError(503, "The store of responses cannot be reached.", code="store_unavailable")
        return None if found is None else convert(loads(found), Stored)

    async def items(self, item_ids: Iterable[str]) -> dict[str, Json]:
        """Those that are in the output of a response. Each response is read once, and without its input."""
        wanted = set(item_ids)
        holders = await asyncio.gather(*(self._memos.get(self._key("item", name)) for name in wanted))
        found: dict[str, Json] = {}
        for holder in set(filter(None, holders)):
            stored = await self._memos.get(self._key("response", holder.decode()))
            response = _WITHOUT_INPUT.decode(stored).response if stored else None
            found |= {item["id"]: item for item in (response["output"] if response else ()) if item.get("id") in wanted}
            await asyncio.sleep(0)
        return found

    async def put(self, response: Json, items: list[Json] | None) -> None:
        name, output = str(response["id"]), response.setdefault("output", [])
        memos = {self._key("item", item["id"]): name.encode() for item in output if isinstance(item.get("id"), str)}
        memos[self._key("response", name)] = encode(Stored(response, items))
        await asyncio.gather(*(self._memos.put(key, value, self._seconds) for key, value in memos.items()))

    async def delete(self, response_id: str) -> None:
        await self._memos.put(self._key("response", response_id), encode(Stored(None)), self._seconds)

    async def mark(self, state: str, response_id: str) -> None:
        """Tells other workers, for a short while, that a background response is "running" or "cancelled"."""
        await self._memos.put(self._key(state, response_id), b"1", _RUNNING_SECONDS)

    async def is_marked(self, state: str, response_id: str) -> bool:
        return await self._memos.get(self._key(state, response_id)) is not None

    def _key(self, kind: str, name: str) -> str:
        return f"responses/1/{json.dumps([self._caller, kind, name[:_LONGEST_ID]])}"

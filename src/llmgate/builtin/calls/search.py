"""Finds calls among those that have ended and those that still run."""

import re
from collections.abc import Mapping
from contextlib import aclosing
from dataclasses import dataclass
from itertools import islice
from operator import attrgetter
from typing import Annotated, Literal, Self

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace

from llmgate import Gateway, History, Pool, invalid
from llmgate.builtin.calls import entries
from llmgate.builtin.calls.entries import Entry

_OUR_ID = re.compile(r"(req_[0-9a-f]{24})(-\d+)?")  # A backend's log has the number of a later attempt too.
_STARTED = attrgetter("record.started")


class Query(Struct, frozen=True, forbid_unknown_fields=True):
    id: str = ""
    caller: str = ""
    model: str = ""
    backend: str = ""
    outcome: Literal["", "ok", "failed", "cancelled", "running"] = ""
    status: int = 0
    limit: Annotated[int, Meta(ge=1, le=1000)] = 50

    @classmethod
    def parse(cls, given: Mapping[str, str]) -> Self:
        try:
            query = msgspec.convert({name: value for name, value in given.items() if value}, cls, strict=False)
        except msgspec.ValidationError as error:
            known = "The parameters are id, caller, model, backend, outcome (ok, failed, cancelled or running)"
            raise invalid(f"{str(error)[:200]}. {known}, status and limit.") from None
        return replace(query, id=entries.shortened_id(query.id))

    def matches(self, entry: Entry, pool: Pool) -> bool:
        record, attempts = entry.record, entry.record.attempts
        models = {record.requested_model, record.model, *(attempt.model for attempt in attempts)}
        return (
            self.id in ("", record.id, entry.client_request_id, record.notes.get("trace_id"))
            and self.caller in ("", record.caller)
            and (not self.model or any(self.model in (model, *pool.names(model)) for model in models))
            and self.backend in ("", record.backend, *(attempt.backend for attempt in attempts))
            and self.outcome in ("", entry.outcome)
            and self.status in (0, None if entry.running else record.status)
        )

    def telling_bytes(self) -> bytes:
        """What every matching entry holds, so that the store can pass over most of the others."""
        if name := self.id or self.caller or self.backend:
            return msgspec.json.encode(name)
        if self.status:
            return b'"status":%d' % self.status
        return b'"outcome":"%b"' % self.outcome.encode() if self.outcome not in ("", "running") else b""


@dataclass
class Search:
    gateway: Gateway
    ended: History
    running: History

    async def find(self, query: Query) -> list[Entry]:
        """Newest first. Our own id finds only its call, whatever ids clients have chosen."""
        if ours := _OUR_ID.fullmatch(query.id):
            exact = replace(query, id=ours[1], limit=1)
            if found := await self._find(exact, b'{"record":{"id":"%b"' % ours[1].encode()):
                return found
        return await self._find(query, query.telling_bytes())

    async def _find(self, query: Query, telling: bytes) -> list[Entry]:
        running = sorted(await self._running(query, telling), key=_STARTED)
        ended = {} if query.outcome == "running" else await self._read(self.ended, query, telling)
        # On a busy pool, running calls would fill the list. The oldest are those that somebody may ask about.
        most = max(query.limit // 10, query.limit - len(ended), 1)
        found = {entry.record.id: entry for entry in running[:most] if entry.record.id not in ended}
        found |= islice(ended.items(), query.limit - len(found))
        return sorted(found.values(), key=_STARTED, reverse=True)

    async def _running(self, query: Query, telling: bytes) -> list[Entry]:
        if query.status or query.outcome not in ("", "running"):
            return []
        elsewhere = await self._read(self.running, query, telling) if self.gateway.shares_state else {}
        here = entries.running(self.gateway, self.gateway.in_progress.values())
        matching = (
            entry for entry in here if query.matches(entry, self.gateway.pool) and telling in entries.encode(entry)
        )
        return [*elsewhere.values(), *islice(matching, query.limit)]

    async def _read(self, history: History, query: Query, telling: bytes) -> dict[str, Entry]:
        """Only the newest entry for each call counts."""
        found: dict[str, Entry] = {}
        seen = set()
        async with aclosing(self.gateway.stores.history.read(history, telling)) as stored:
            async for raw in stored:
                try:
                    entry = entries.decode(raw)
                except msgspec.ValidationError:
                    continue  # A plugin put something of another type in that record.
                if entry.record.id not in seen and query.matches(entry, self.gateway.pool):
                    found[entry.record.id] = entry
                    if len(found) == query.limit:
                        break
                seen.add(entry.record.id)
        return found
